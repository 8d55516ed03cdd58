"""Runs the IR's verifier after every rewrite, and shows that it notices each kind of fault."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from small_models import GPT2, LLAMA, MIXTRAL, meta_blocks
from torch import nn

import dryfit
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.collectives import collective
from dryfit._ir.trace import LIFETIME, Op
from dryfit._ir.trace_file import parse_trace
from dryfit._ir.verify import MalformedTrace, verify_program, verify_trace
from dryfit._pipeline.chain import Chain
from dryfit._transform.fsdp.gathered_pass import gathered_pass
from dryfit._transform.fusion import fuse
from dryfit._transform.program import as_stored, loop_of
from dryfit._transform.replication import data_parallel
from dryfit._transform.sharding import shard
from dryfit._transform.tensor_parallel import tensor_parallel
from dryfit._workload.mesh import Group, mesh_of, resolved

GENERATE = {"mode": "generate", "new_tokens": 6}
RUNS = {
    "llama": (LLAMA, {}),
    "llama amp checkpointed": (LLAMA, {"precision": "amp-fp16", "checkpointing": True, "chunked_loss": True}),
    "llama selective fp8": (LLAMA, {"precision": "bf16", "recompute": "selective", "fp8": "tensorwise"}),
    "llama qlora": (LLAMA, {"precision": "amp-bf16", "lora": 4, "quant": "nf4"}),
    "llama fused": (LLAMA, {"trainer": "axolotl", "lora": 4, "fused_kernels": True, "loss_kernel": "fused-linear"}),
    "llama int8 infer": (LLAMA, {"precision": "fp16", "mode": "infer", "quant": "int8"}),
    "llama generate": (LLAMA, {"precision": "bf16", "quant": "nf4", **GENERATE}),
    "gpt2 tied": (GPT2 | {"vocab_size": 97, "resid_pdrop": 0.1}, {"attention": "eager"}),
    "gpt2 generate": (GPT2, GENERATE),
    "experts": (MIXTRAL, {"precision": "bf16"}),
    "experts generate": (MIXTRAL, {"precision": "bf16", **GENERATE}),
    "encoder": (None, {}),
    "encoder infer": (None, {"mode": "infer"}),
}
MESHES = [{}, {"parallel": "tensor=2"}, {"parallel": "fsdp=3"}, {"parallel": "fsdp=2,tensor=2"}]
MESHES.append({"parallel": "fsdp=2", "compile": True})
TRAINING_MESHES = [
    {"parallel": "ddp=2,tensor=2", "accumulate": 3},
    {"parallel": "fsdp=2,tensor=2", "sequence_parallel": True},
    {"parallel": "dataparallel=2", "optimizer": "sgd"},
    {"parallel": "zero1=2", "keep_grads": True, "optimizer": "adamw-8bit"},
    {"parallel": "zero2=2,tensor=2", "accumulate": 2},
    {"parallel": "ddp=2,fsdp=2", "accumulate": 2, "optimizer": "adamw-fused", "offload": "weights,activations"},
]


@pytest.fixture(scope="module", params=RUNS)
def captured(request, tmp_path_factory):
    config, options = RUNS[request.param]
    if config is None:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(3)))
        return dryfit.trace(model, args=(torch.ones(2, 5, 16),), **options)
    path = tmp_path_factory.mktemp("model") / "config.json"
    path.write_text(json.dumps(config | ({"num_hidden_layers": 2} if "num_hidden_layers" in config else {})))
    return dryfit.trace(str(path), seq=16, batch=4, gpu="h100", **options)


def with_options(trace, options):
    return replace(trace, workload=resolved(trace.workload.replace(**options)))


def verify_every_rewrite(captured):
    mesh = mesh_of(captured.workload)
    verify_trace(captured)
    if mesh.tensor > 1:
        verify_trace(tensor_parallel(captured, mesh))
    stored = as_stored(captured)
    verify_trace(stored)
    if mesh.policy.parameters.is_sharded:
        verify_trace(gathered_pass(stored, mesh).trace)
    elif mesh.policy.gradients.is_sharded:
        verify_trace(shard(stored, mesh))
    elif mesh.in_one_process:
        verify_trace(data_parallel(stored, mesh))
    verify_trace(fuse(stored), has_lifetimes=False)
    verify_program(loop_of(stored))
    verify_program(loop_of(with_options(stored, {"compile": True}), fusing=True), has_lifetimes=False)


def test_every_rewrite_keeps_the_trace_well_formed(captured):
    for options in MESHES + (TRAINING_MESHES if captured.workload.mode == "train" else []):
        verify_every_rewrite(with_options(captured, options))


@pytest.mark.parametrize("parallel", ["pipeline=2", "pipeline=2,tensor=2", "pipeline=2,fsdp=2"])
def test_pipeline_stages_are_well_formed(captured, parallel):
    trace = with_options(captured, {"parallel": parallel, "microbatches": 4})
    chain = Chain([(trace, find_gpu("h100"))] * 2)
    middle = chain.pieces.count // 2
    for stage, chunk in enumerate((range(middle), range(middle, chain.pieces.count))):
        verify_trace(chain.stage_costs[stage].stages.trace_of([chunk]), is_stage=True)
        verify_program(chain.program(stage, [chunk]), is_stage=True)


def test_a_ring_of_eager_attention_can_be_compiled_and_cast(config_file):
    options = {"attention": "eager", "precision": "bf16", "parallel": "context=2", "seq": 16, "gpu": "h100"}
    trace = dryfit.trace(config_file(LLAMA | {"num_hidden_layers": 1}), **options)
    for option in ({"compile": True}, {"fp8": "tensorwise"}):
        verify_program(loop_of(as_stored(with_options(trace, option))))


def test_a_trace_in_format_1_can_be_rewritten():
    path = Path(__file__).parent / "stored" / "v1" / "trace.json"
    verify_every_rewrite(with_options(parse_trace(path, path.read_text()), {"parallel": "fsdp=2"}))


def first_product(trace):
    return next(index for index, op in enumerate(trace.ops) if op.kernel.name == "aten.mm")


def with_op_before_product(trace, op):
    index = first_product(trace)
    return replace(trace, ops=[*trace.ops[:index], op, *trace.ops[index:]])


def with_product_weight(trace, **changes):
    index, ops = first_product(trace), list(trace.ops)
    activation, weight = ops[index].kernel.inputs
    ops[index] = ops[index].running(replace(ops[index].kernel, inputs=(activation, weight._replace(**changes))))
    return replace(trace, ops=ops)


def lifetime(trace, **storages):
    return with_op_before_product(trace, Op(LIFETIME, "forward", **storages))


def all_reduce(trace, group):
    return with_op_before_product(trace, Op(collective("all_reduce", 8, group), "forward"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: lifetime(t, frees=(t.parameters[0].storage,)), "uses storage .* not alive"),
        (lambda t: lifetime(t, frees=t.ops[first_product(t)].writes), "frees storage .* not alive"),
        (lambda t: lifetime(t, allocates=t.resident[:1]), "which is alive"),
        (lambda t: lifetime(t, allocates=(len(t.storages),)), "does not exist"),
        (lambda t: with_product_weight(t, strides=(1, 512)), "reaches past"),
        (lambda t: with_product_weight(t, shape=(128, 1024)), "multiplies"),
        (lambda t: with_product_weight(t, strides=(1,)), "impossible operand"),
        (lambda t: all_reduce(t, Group(("diagonal",), 2)), "not axes of a mesh"),
        (lambda t: all_reduce(t, Group(("tensor",), 2)), "not part of"),
        (lambda t: replace(t, resident=t.resident[1:]), "not resident"),
    ],
)
def test_the_verifier_notices(damage, message):
    trace = dryfit.trace(meta_blocks(2), args=(torch.ones(8, 256),))
    verify_trace(trace)
    with pytest.raises(MalformedTrace, match=message):
        verify_trace(damage(trace))
