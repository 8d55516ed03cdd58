"""Offloading, and FSDP's settings, against the arithmetic of bytes and of link speeds."""

import random
from dataclasses import replace

import pytest
from small_models import LLAMA, MIXTRAL

import dryfit
from dryfit._base.errors import WorkloadError
from dryfit._estimate.host_memory import offloaded_bytes
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.equivalence import first_difference
from dryfit._ir.folding import unfolded
from dryfit._ir.program import Part
from dryfit._ir.trace import LIFETIME, Op, Storage
from dryfit._ir.verify import verify_program
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession
from dryfit._transform.program import as_stored, program_of
from dryfit._workload.mesh import resolved

BLOCKS, WIDTH, SEQ = 6, 1024, 512
MODEL = LLAMA | {"num_hidden_layers": BLOCKS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
GPU = find_gpu("a100")
PCIE_4_BYTES_PER_SECOND = 25e9  # what copies get of 31.5


@pytest.fixture
def session(config_file):
    return ModelSession(config_file(MODEL), None, None, None, {"seq": SEQ, "precision": "mixed-bf16", "gpu": GPU.id})


def traced(session, **options):
    return session.trace(resolved(session.workload.replace(**options)))


def held_bytes(program, role, *, on_gpu):
    """Return the bytes of a role that are alive when the first step ends."""
    storages, live = program.trace.storages, set(program.trace.resident)
    for op in (op for part in program.first_step for op in part.ops):
        live = live.union(op.allocates).difference(op.frees) if op.allocates or op.frees else live
    return sum(storages[s].nbytes for s in live if storages[s].role == role and (storages[s].device == "gpu") == on_gpu)


def moved_bytes(program, name):
    parts = program.later_step
    return sum(op.kernel.arguments["bytes"] * n for ops, n in parts for op in ops if op.kernel.name == f"dryfit.{name}")


@pytest.mark.parametrize("ranks", [1, 4])
def test_fsdp_moves_sixteen_bytes_a_parameter_to_the_host(session, ranks):
    trace = traced(session, gpus=ranks, parallel="fsdp", offload="weights")
    program, share = program_of(trace), sum(parameter.spec.numel for parameter in trace.parameters) // ranks
    for role, size in {"weight": 4, "gradient": 4, "optimizer": 8}.items():
        assert (held_bytes(program, role, on_gpu=False), held_bytes(program, role, on_gpu=True)) == (size * share, 0)
    assert moved_bytes(program, "to_host") == 4 * share
    assert moved_bytes(program, "to_gpu") == pytest.approx(2 * 4 * share, rel=0.03)  # the head comes only once
    result = dryfit.memory(trace)
    assert result.host_bytes == ranks * (3 * 2**30 + offloaded_bytes(program)) > ranks * 16 * share
    assert "No run on a GPU has checked" in " ".join(result.warnings)


def test_pinned_blocks_are_powers_of_two_and_are_reused_only_by_their_like(session):
    storages = [Storage(nbytes, "activation", device="pinned") for nbytes in (600, 1000, 1025)]
    ops = [Op(LIFETIME, "forward", allocates=(number,), frees=(number,)) for number in range(3)]
    program = program_of(traced(session))
    trace = replace(program.trace, storages=storages, resident=())
    assert offloaded_bytes(replace(program, trace=trace, first_step=[Part(ops)], later_step=[])) == 1024 + 2048


def test_offloaded_checkpoints_are_the_blocks_inputs_and_cost_their_copies(session):
    kept, waiting, beside = (
        traced(session, checkpointing=True, batch=16, offload=offload, habit=f"offload_streams={streams}")
        for offload, streams in (("none", False), ("activations", False), ("activations", True))
    )
    input_bytes = 16 * SEQ * WIDTH * 2
    assert offloaded_bytes(program_of(waiting)) == moved_bytes(program_of(waiting), "to_gpu") == BLOCKS * input_bytes
    at_loss = [
        next(point for point in dryfit.memory(trace).timeline if point.module == "lm_head").contents.activations
        for trace in (kept, waiting)
    ]
    assert at_loss[0] - at_loss[1] == BLOCKS * input_bytes
    plain, slowed, hidden = (predict(trace, GPU).speed().step_seconds for trace in (kept, waiting, beside))
    copying_seconds = 2 * BLOCKS * input_bytes / PCIE_4_BYTES_PER_SECOND
    assert slowed - plain == pytest.approx(copying_seconds, rel=0.1)
    assert hidden - plain < 0.2 * copying_seconds


@pytest.mark.parametrize("checkpointing", [False, True])
def test_offloading_treats_identical_blocks_alike(session, checkpointing):
    workload = session.workload.replace(
        offload="activations", checkpointing=checkpointing, habit="offload_streams=true"
    )
    short, whole = (as_stored(session.trace(workload, folded=folded)) for folded in (True, False))
    assert len(short.ops) < len(whole.ops) and first_difference(unfolded(short), whole) is None


def test_frozen_shards_are_fp32_only_under_torchtitan_and_adapters_are_gathered_in_16_bits(config_file):
    for trainer, frozen_dtype in {"transformers": "bfloat16", "torchtitan": "float32"}.items():
        options = {"trainer": trainer, "precision": "mixed-bf16", "lora": 2, "parallel": "fsdp=2", "seq": 8}
        trace = dryfit.trace(config_file(LLAMA), recompute="none", **options)
        assert {parameter.spec.dtype for parameter in trace.parameters} == {"bfloat16"}
        shards = {(own.spec.requires_grad, own.spec.dtype) for own in program_of(trace).trace.parameters}
        assert shards == {(True, "float32"), (False, frozen_dtype)}


def test_experts_are_sharded_only_among_the_ranks_that_hold_them(config_file):
    trace = dryfit.trace(config_file(MIXTRAL), seq=16, precision="bf16", gpus=4, parallel="fsdp=4,expert=2")
    program = program_of(trace)
    verify_program(program)
    assert (
        held_bytes(program, "weight", on_gpu=True) == sum(parameter.spec.nbytes for parameter in trace.parameters) // 4
    )


def test_a_pipeline_of_torchtitan_gathers_and_reduces_once_a_step(session):
    options = {"gpus": 4, "parallel": "fsdp=2,pipeline=2", "microbatches": 4}
    each, once = (
        program_of(traced(session, habit=f"fsdp_whole_in_pipelines={is_once}", **options)) for is_once in (False, True)
    )
    whole_bytes = sum(parameter.spec.nbytes for parameter in traced(session).parameters)
    assert moved_bytes(once, "all_gather") == moved_bytes(once, "reduce_scatter") == whole_bytes
    assert moved_bytes(each, "reduce_scatter") == 4 * whole_bytes


def test_fsdp1_inside_checkpoints_holds_an_input_and_a_gradient_for_each_block(session):
    options = {"trainer": "transformers", "parallel": "fsdp=2", "precision": "bf16", "batch": 1, "lora": 8}
    trace = traced(session, checkpointing=True, habit="fsdp_version=1", **options)
    old = replace(trace, workload=trace.workload.replace(habit=["fsdp_version=1", "fsdp_inside_checkpoints=true"]))
    programs = [program_of(each) for each in (trace, old)]
    verify_program(programs[1])
    today, before = (sum(s.nbytes for s in each.trace.storages if s.role == "activation") for each in programs)
    assert before - today == BLOCKS * 2 * SEQ * WIDTH * 2
    assert [any("fsdp_inside_checkpoints=true" in note for note in p.trace.warnings) for p in programs] == [True, False]


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_settings_is_well_formed_and_offloading_never_speeds_it_up(session, seed):
    rng = random.Random(seed)
    switches = ("fsdp_reduce_fp32", "fsdp_sync_each_batch", "fsdp_whole_in_pipelines", "fsdp_pin_memory")
    habits = [f"{name}={rng.random() < 0.5}" for name in (*switches, "offload_streams")]
    meshes = ("fsdp=1", "fsdp=4", "ddp=2,fsdp=2", "fsdp=2,pipeline=2")
    options = {"parallel": meshes[seed % 4], "accumulate": rng.choice((1, 2, 4)), "keep_grads": rng.random() < 0.5}
    trace = traced(session)
    workload = trace.workload.replace(habit=[*habits, f"fsdp_version={1 + seed // 4}"], keep_gathered=seed % 3 == 0)
    plain, offloading = (
        predict(replace(trace, workload=resolved(workload.replace(offload=offload, **options))), GPU)
        for offload in ("none", "weights,activations")
    )
    verify_program(offloading.fullest_program, is_stage=offloading.pipeline is not None)
    assert offloading.footprint().peak_allocated_bytes < plain.footprint().peak_allocated_bytes
    speed = offloading.speed()
    assert speed.step_seconds > plain.speed().step_seconds
    assert sum(speed.seconds_by_bound.values()) == pytest.approx(speed.step_seconds)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"offload": "optimizer"}, "--offload optimizer,weights"),
        ({"offload": "weights", "optimizer": "adamw-8bit"}, "--optimizer adamw-fused"),
    ],
)
def test_what_fsdp_cannot_offload_is_refused(session, options, advice):
    with pytest.raises(WorkloadError, match=advice):
        dryfit.memory(traced(session, parallel="fsdp=2", **options))


def test_options_without_effect_are_named(session):
    unrecomputed = traced(session, offload="activations", habit="offloaded_activations=checkpoints")
    assert "add --checkpointing" in " ".join(dryfit.memory(unrecomputed).warnings)
    assert "--keep-gathered" in " ".join(dryfit.memory(traced(session, gpus=2, keep_gathered=True)).warnings)


def test_a_quantized_model_must_fit_whole_unless_it_is_loaded_to_the_host(config_file, tmp_path):
    model = config_file(MODEL | {"hidden_size": 4096, "intermediate_size": 64, "num_hidden_layers": 14})
    options = {"trainer": "trl", "precision": "bf16", "lora": 1, "quant": "nf4", "batch": 1, "seq": 16, "gpu": "l4"}
    options |= {"parallel": "fsdp=8", "lora_targets": "q_proj", "remedies": False}
    roomy, whole_bytes = dryfit.memory(model, **options), 14 * 3 * 4096**2 * 4.5 / 8
    usable_bytes = find_gpu("l4").usable_bytes - roomy.capacity_bytes + 0.95 * whole_bytes
    (cards := tmp_path / "cards.csv").write_text(f"id,like,usable_gib\nsmall,l4,{usable_bytes / 2**30}\n")
    options |= {"gpu": "small", "hardware": cards}
    whole, staged = (dryfit.memory(model, **options, habit=f"fsdp_loads_on_gpu={on}") for on in (True, False))
    assert (whole.fits, staged.fits) == (False, True) and whole.headroom_bytes < 0 and "loaded" in whole.warnings[0]
    assert "loaded" in dryfit.memory(model, **options | {"parallel": "zero3=8"}).warnings[0]
