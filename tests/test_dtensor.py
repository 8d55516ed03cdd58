"""Compares one rank's trace with what torch's own DTensor runs, on a process group that sends nothing."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from small_models import LLAMA, Net, from_config
from torch import nn
from torch._subclasses import FakeTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import dryfit
from dryfit._ir.flops import factor_positions
from dryfit._ir.kinds import kind_of
from dryfit._transform.program import as_stored

COMPARED = ("mm", "addmm", "bmm", "silu", "silu_backward", "gelu", "gelu_backward", "_softmax_backward_data")
COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
}


@pytest.fixture(params=[2, 4])
def mesh(request):
    dist.init_process_group("fake", rank=0, world_size=request.param, store=FakeStore())
    yield init_device_mesh("cpu", (request.param,))
    dist.destroy_process_group()


class LocalOps(TorchDispatchMode):
    """Counts the ops that DTensor runs on rank 0's own tensors."""

    def __init__(self):
        super().__init__()
        self.phase, self.kernels, self.collectives = "forward", Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if isinstance(result, torch.Tensor) and not isinstance(result, FakeTensor) and not result.is_meta:
            if name in COLLECTIVES:
                self.collectives[self.phase, COLLECTIVES[name], max(result.nbytes, args[0].nbytes)] += 1
            elif name in COMPARED:
                shapes = tuple(tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor))
                self.kernels[self.phase, name, shapes, tuple(result.shape)] += 1
        return result


def run_by_dtensor(model, loss_of):
    with LocalOps() as ops:
        loss = loss_of()
        ops.phase = "backward"
        loss.backward()
    shapes = {name: (p.to_local() if isinstance(p, DTensor) else p).shape for name, p in model.named_parameters()}
    return shapes, ops.kernels, ops.collectives


def predicted(trace):
    local, kernels, collectives = as_stored(trace), Counter(), Counter()
    for op in local.ops:
        kernel, name = op.kernel, op.kernel.name.partition(".")[2]
        if kind_of(kernel) == "communication":
            collectives[op.phase, name, kernel.arguments["bytes"]] += 1
        elif name in COMPARED or factor_positions(kernel):
            kernels[op.phase, name, tuple(spec.shape for spec in kernel.inputs), kernel.outputs[0].shape] += 1
    return {parameter.name: parameter.spec.shape for parameter in local.parameters}, kernels, collectives


@pytest.mark.parametrize("options", [{}, {"attention_bias": True, "mlp_bias": True, "vocab_size": 1001}])
def test_llama_runs_the_kernels_and_collectives_of_dtensor(mesh, options):
    model = from_config(LLAMA | {"num_hidden_layers": 2} | options, attn_implementation="eager")
    tokens = torch.zeros(2, 24, dtype=torch.int64)

    def loss(output):
        return nn.functional.cross_entropy(output.logits.flatten(0, 1), tokens.flatten().to(output.logits.device))

    trace = dryfit.trace(model, args=(tokens,), loss=loss, gpus=mesh.size(), parallel="tensor")

    # With one DTensor as the input of a whole attention or MLP, its gradient is all-reduced once, as in torchtitan.
    whole = {"hidden_states": Replicate()}
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn": PrepareModuleInput(input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    with loss_parallel():
        real = run_by_dtensor(model, lambda: loss(model(tokens)))
    for ours, theirs in zip(predicted(trace), real, strict=True):
        assert ours == theirs


def test_sequence_parallelism_runs_the_kernels_and_collectives_of_torchtitans_plan(mesh):
    model = from_config(LLAMA | {"num_hidden_layers": 2}, attn_implementation="eager")
    tokens = torch.zeros(2, 24, dtype=torch.int64)
    inputs = {"position_ids": torch.arange(24)[None], "attention_mask": torch.zeros(2, 1, 24, 24)}

    def loss(output):
        return nn.functional.cross_entropy(output.logits.flatten(0, 1), tokens.flatten().to(output.logits.device))

    options = {"gpus": mesh.size(), "parallel": "tensor", "sequence_parallel": True}
    trace = dryfit.trace(model, args=(tokens,), kwargs=inputs, loss=loss, **options)
    by_tokens, whole = {"hidden_states": Shard(1)}, {"hidden_states": Replicate()}
    norms = ("model.layers.*.input_layernorm", "model.layers.*.post_attention_layernorm", "model.norm")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        **{name: SequenceParallel(use_local_output=True) for name in norms},
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts=by_tokens, desired_input_kwarg_layouts=whole
        ),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=Shard(1)),
        **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    with loss_parallel():
        shapes, kernels, collectives = run_by_dtensor(model, lambda: loss(model(tokens, **inputs)))
    collectives["backward", "all_reduce", 4 * 256] += 5  # DTensor leaves the norms' gradients for the optimizer to sum
    assert predicted(trace) == (shapes, kernels, collectives)


def test_an_op_along_the_sharded_dimension_gathers_as_dtensor_does(mesh):
    def block(module, x):
        return x + module.down(nn.functional.gelu(module.up(x)).cumsum(-1))

    model = nn.Sequential(*(Net(block, up=nn.Linear(32, 128), down=nn.Linear(128, 32)) for _ in range(2)))
    x = torch.ones(6, 32)
    shapes, kernels, collectives = predicted(
        dryfit.trace(model, args=(x,), mode="infer", gpus=mesh.size(), parallel="tensor")
    )
    plan = {"*.up": ColwiseParallel(use_local_output=False), "*.down": RowwiseParallel()}
    parallelize_module(model, mesh, plan)
    with torch.no_grad(), LocalOps() as real:
        model(x)
    assert (kernels, collectives) == (real.kernels, real.collectives)
    assert shapes == {name: parameter.to_local().shape for name, parameter in model.named_parameters()}
