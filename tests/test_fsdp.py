"""FSDP is modelled as accelerate and torch run it. The real runs here are one rank of a fake process group."""

import gc
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from small_models import GPT2, LLAMA, TINY_LLAMA, Net, from_config
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import dryfit
from dryfit._capture import losses
from dryfit._capture.source import Example
from dryfit._commands.bench.distributed import distribute
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.trace_file import save_trace
from dryfit._ir.verify import verify_program
from dryfit._pipeline.chain import Chain
from dryfit._predict.session import ModelSession
from dryfit._runtime.passes import Passes
from dryfit._transform.program import program_of
from dryfit._workload.mesh import resolved

RANKS = 2
MIXED = {"precision": "amp-bf16", "parallel": f"fsdp={RANKS}"}
TOKENS = {name: torch.ones(2, 8, dtype=torch.int64) for name in ("input_ids", "labels")}
BERT = TINY_LLAMA | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
MODELS = {
    "untied": TINY_LLAMA,
    "tied": TINY_LLAMA | {"tie_word_embeddings": True},
    "tied, with positions in the root": GPT2,
    "untied, with positions in the root": GPT2 | {"tie_word_embeddings": False},
}


@pytest.fixture
def fake_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield
    dist.destroy_process_group()


class Collectives(TorchDispatchMode):
    """Lists each collective of a real FSDP model: its kind, its bytes, and the bytes of whole weights at that time."""

    def __init__(self, model):
        super().__init__()
        states = {module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)}
        groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
        self.parameters = [parameter for group in groups for parameter in group.fsdp_params]
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            kind = "all_gather" if "gather" in op.name() else "reduce_scatter"
            whole = sum(t.untyped_storage().nbytes() for p in self.parameters for t in p.all_gather_outputs)
            self.seen.append((kind, max(args[0].nbytes, args[1].nbytes), whole))
        return op(*args, **kwargs or {})


def one_pass(trace):
    program = program_of(trace)
    return replace(program.trace, ops=program.first_step[0].ops)


def predicted_collectives(trace):
    sharded, whole, seen = one_pass(trace), {}, []
    for op in sharded.ops:
        if op.stream == "communication":
            seen.append(
                (op.kernel.name.removeprefix("dryfit."), sharded.storages[op.writes[0]].nbytes, sum(whole.values()))
            )
        whole |= {s: sharded.storages[s].nbytes for s in op.allocates if sharded.storages[s].role == "weight"}
        whole = {storage: nbytes for storage, nbytes in whole.items() if storage not in op.frees}
    return seen


def prepared_by_accelerate(model):
    fsdp_utils = pytest.importorskip("accelerate.utils.fsdp_utils")
    from accelerate import FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    plugin.set_mixed_precision("bf16")
    accelerator = SimpleNamespace(  # an Accelerator refuses FSDP on a CPU
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=init_device_mesh("cpu", (RANKS,), mesh_dim_names=("dp_shard",)),
        parallelism_config=SimpleNamespace(fsdp_dim_names=["dp_shard"]),
        mixed_precision="bf16",
        is_main_process=True,
        device=torch.device("cpu"),
    )
    return fsdp_utils.fsdp2_prepare_model(accelerator, model)


def prepared_by_bench(model, workload):
    return distribute(Passes(model, Example((), {}), workload, torch.device("cpu"), None), ()).model


def real_collectives(model, loss):
    with Collectives(model) as collectives:
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model)
        value.backward()
    return collectives.seen


def comparable(collectives):
    """Keep the whole bytes only at the reductions that run beside backward, where no prefetch or order blurs them."""
    return [entry if entry[0] == "reduce_scatter" else entry[:2] for entry in collectives[:-2]] + [
        entry[:2] for entry in collectives[-2:]
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("trains_embedding", [True, False])
def test_collectives_and_whole_weights_are_accelerates(fake_ranks, name, trains_embedding):
    models = [from_config(MODELS[name]) for _ in range(2)]
    for model in models:
        model.get_input_embeddings().requires_grad_(trains_embedding)
    trace = dryfit.trace(models[0], kwargs=TOKENS, **MIXED)
    real = real_collectives(prepared_by_accelerate(models[0]), lambda model: model(**TOKENS).loss)
    assert comparable(predicted_collectives(trace)) == comparable(real)
    assert real_collectives(prepared_by_bench(models[1], trace.workload), lambda model: model(**TOKENS).loss) == real


def peak_live_bytes(sharded):
    """The peak of one pass without CUDA's allocator and workspaces, which a CPU does not have."""
    live, peak = set(sharded.resident), 0
    for op in sharded.ops:
        live.update(op.allocates)
        peak = max(peak, sum(sharded.storages[storage].nbytes for storage in live))
        live.difference_update(op.frees)
    return peak


@pytest.mark.parametrize(("is_tied", "seq"), [(False, 4), (True, 4), (False, 96)])
def test_the_peak_is_that_of_accelerates_run(fake_ranks, is_tied, seq):
    settings = TINY_LLAMA | {"hidden_size": 64, "vocab_size": 4096, "tie_word_embeddings": is_tied}
    model = from_config(settings, attn_implementation="eager")
    inputs = dict.fromkeys(TOKENS, torch.ones(1, seq, dtype=torch.int64)) | {"use_cache": False}
    predicted_bytes = peak_live_bytes(one_pass(dryfit.trace(model, kwargs=inputs, **MIXED)))
    shard_bytes = sum(parameter.to_local().nbytes for parameter in prepared_by_accelerate(model).parameters())
    gc.collect()  # or an earlier test's tensors may be freed during the run
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    real_bytes = shard_bytes + max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert predicted_bytes == pytest.approx(real_bytes, rel=0.005)


@pytest.mark.parametrize("name", ["untied", "tied"])
def test_bench_reduces_every_gradient_once_under_the_chunked_loss(fake_ranks, monkeypatch, name):
    monkeypatch.setattr(losses, "LOSS_CHUNK_TOKENS", 6)
    model = from_config(MODELS[name])
    trace, weights = dryfit.trace(model, kwargs=TOKENS, chunked_loss=True, **MIXED), model.num_parameters()
    loss = partial(losses.forward_to_loss, example=Example((), TOKENS), workload=trace.workload, custom=None)
    real = real_collectives(prepared_by_bench(model, trace.workload), loss)
    assert sum(nbytes for kind, nbytes, _ in real if kind == "reduce_scatter") == 2 * weights


def normed_blocks():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())

    return Net(
        lambda m, x: m.blocks(m.norm(m.stem(x))),
        stem=nn.Conv2d(2, 4, 1),
        norm=nn.BatchNorm2d(4),
        blocks=nn.Sequential(block(), block()),
    )


def test_batch_norms_are_units_in_fp32(fake_ranks):
    model, image = normed_blocks(), torch.ones(2, 2, 3, 3)
    trace = dryfit.trace(model, args=(image,), **MIXED)
    verify_program(program_of(trace))
    real = real_collectives(prepared_by_bench(model, trace.workload), lambda model: model(image).sum())
    assert sorted(entry[:2] for entry in predicted_collectives(trace)) == sorted(entry[:2] for entry in real)
    assert ("all_gather", 2 * 4 * 4) in [entry[:2] for entry in real]


def test_mixed_precision_is_16_bit_weights_under_autocast(config_file):
    session = ModelSession(config_file(BERT), None, None, None, {"seq": 8})

    def dtypes(name, **options):
        trace = session.trace(session.workload.replace(**options))
        return {op.kernel.inputs[0].dtype for op in trace.ops if op.kernel.name == f"aten.{name}"}

    assert dtypes("native_layer_norm", precision="bf16") == {"bfloat16"}
    assert dtypes("native_layer_norm", **MIXED) == {"float32"}
    assert (dtypes("embedding", precision="amp-bf16"), dtypes("embedding", **MIXED)) == ({"float32"}, {"bfloat16"})


def test_adapters_are_gathered_in_16_bits_and_buffers_are_not_cast(config_file):
    trace = dryfit.trace(config_file(TINY_LLAMA), seq=8, lora=2, **MIXED)
    assert {parameter.spec.dtype for parameter in trace.parameters} == {"bfloat16"}
    plain = dryfit.trace(config_file(TINY_LLAMA), seq=8, precision="fp32")
    buffers = [[storage.nbytes for storage in t.storages if storage.role == "buffer"] for t in (trace, plain)]
    assert buffers[0] == buffers[1]
    assert any("differ in their numerics" in note for note in dryfit.memory(trace).assumptions)


def test_an_embedding_that_the_root_computes_with_stays_in_the_root():
    model = from_config(TINY_LLAMA)
    model.model.norm.register_forward_hook(lambda _, __, states: states + model.model.embed_tokens.weight[0])
    trace = dryfit.trace(model, kwargs=TOKENS, **MIXED)
    assert "embedding_unit" not in trace.facts
    verify_program(program_of(trace))


@pytest.mark.parametrize(
    "options",
    [
        {"checkpointing": True, "chunked_loss": True},
        {"lora": 4, "quant": "nf4"},
        {"mode": "generate", "new_tokens": 5},
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_mixed_precision_gives_valid_programs(config_file, is_tied, options):
    trace = dryfit.trace(config_file(LLAMA | {"tie_word_embeddings": is_tied}), seq=16, **MIXED, **options)

    def on(parallel, **more):
        return replace(trace, workload=resolved(trace.workload.replace(gpus=4, parallel=parallel, **more)))

    verify_program(program_of(on("fsdp=2,tensor=2")))
    chain = Chain([(on("fsdp=2,pipeline=2", microbatches=4), find_gpu("h100"))] * 2)
    for cut in (1, chain.pieces.count // 2, chain.pieces.count - 1):
        for stage, chunk in enumerate((range(cut), range(cut, chain.pieces.count))):
            verify_program(chain.program(stage, [chunk]), is_stage=True)


def test_a_trace_that_was_saved_without_autocast_still_works_and_warns(config_file, tmp_path):
    plain = dryfit.trace(config_file(TINY_LLAMA), seq=8, precision="bf16")
    old = replace(plain, workload=resolved(plain.workload.replace(**MIXED)), facts={})
    save_trace(old, tmp_path / "old.json")
    result, new = dryfit.memory(tmp_path / "old.json"), dryfit.memory(config_file(TINY_LLAMA), seq=8, **MIXED)
    assert result.timeline[-1].contents.optimizer_state == new.timeline[-1].contents.optimizer_state
    assert "without the autocast" in result.warnings[0] and not new.warnings


VARIANTS = {
    "fp32 reductions": {"habit": "fsdp_reduce_fp32=true"},
    "kept gathered": {"keep_gathered": True},
    "no_sync": {"accumulate": 3, "habit": "fsdp_sync_each_batch=false"},
    "no_sync in fp32": {"accumulate": 2, "habit": ("fsdp_sync_each_batch=false", "fsdp_reduce_fp32=true")},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_mixed_bf16_has_the_collectives_and_the_peak_of_torchs_run(fake_ranks, name, monkeypatch):
    # On a CPU without bf16 instructions, oneDNN takes fp32 scratch for each product, which no GPU would.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = from_config(TINY_LLAMA | {"hidden_size": 128, "num_hidden_layers": 3}, attn_implementation="eager")
    inputs = TOKENS | {"use_cache": False}
    options = {"precision": "mixed-bf16", "parallel": f"fsdp={RANKS}", "optimizer": "none"} | VARIANTS[name]
    program = program_of(dryfit.trace(model, kwargs=inputs, **options))
    workload, ops = program.trace.workload, [op for part in program.first_step for op in part.ops * part.repeats]
    verify_program(program)

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if "fp32" in name else torch.bfloat16)
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (RANKS,)), mp_policy=policy)
    for unit in (model.model.embed_tokens, *model.model.layers):
        shard(unit, reshard_after_forward=not workload.keep_gathered)
    shard([model.model.norm, model.lm_head], reshard_after_forward=False)
    shard(model)
    gc.collect()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profiler, Collectives(model) as collectives:
        for number in range(1, workload.accumulate + 1):
            model.set_requires_gradient_sync(number == workload.accumulate)
            model(**inputs).loss.backward()

    sent = [op.kernel for op in ops if op.stream == "communication"]
    predicted = [(kernel.name.removeprefix("dryfit."), kernel.arguments["bytes"]) for kernel in sent]
    assert predicted == [entry[:2] for entry in collectives.seen]
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    real_bytes = sum(parameter.to_local().nbytes for parameter in model.parameters())
    real_bytes += max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak_live_bytes(replace(program.trace, ops=ops)) == pytest.approx(real_bytes, rel=0.03)
