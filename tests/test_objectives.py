"""DPO and GRPO, against arithmetic and against the modes that they are made of.

benchmarks/run_objectives.py compares them with dry runs of TRL's own trainers.
"""

import json

import pytest
from small_models import LLAMA, MINI_T5

import dryfit
from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._ir.equivalence import first_difference
from dryfit._ir.folding import repeats_of, unfolded
from dryfit._ir.verify import verify_program
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession

LAYERS, KEY_WIDTH, VOCABULARY, WIDTH = 2, 128, 1024, 256
DPO = {"objective": "dpo", "batch": 2, "seq": 32, "precision": "bf16", "gpu": "l4"}
GRPO = DPO | {"objective": "grpo", "batch": 8, "new_tokens": 9}
L4 = find_gpu("l4", known_gpus(None, ()))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "config.json"
    path.write_text(json.dumps(LLAMA | {"num_hidden_layers": LAYERS}))
    return str(path)


@pytest.fixture(scope="module")
def dpo(model):
    return dryfit.trace(model, **DPO)


@pytest.fixture(scope="module")
def grpo(model):
    return dryfit.trace(model, **GRPO, accumulate=4, habit=["kl_beta=0.1"])


def with_options(trace, **options):
    """Return the trace under options that change only its loop."""
    return type(trace)(**vars(trace) | {"workload": trace.workload.replace(**options)})


def with_habits(trace, *habits):
    return with_options(trace, habit=(*trace.workload.habit, *habits))


def held(memory, name):
    return [getattr(point.contents, name) for point in memory.timeline]


def test_dpo_runs_both_rows_of_each_pair_through_both_models(model, dpo):
    one_pass = dryfit.profile(model, batch=4, seq=32, precision="bf16", gpu="l4")
    assert dryfit.profile(dpo).forward_flops == 2 * one_pass.forward_flops
    speed = dryfit.speed(dpo)
    assert speed.samples_per_second * speed.step_seconds == pytest.approx(2)
    assert speed.tokens_per_second * speed.step_seconds == pytest.approx(4 * 32)
    assert any("No run on a GPU" in warning for warning in speed.warnings)


@pytest.mark.parametrize(("parallel", "share"), [(None, 1), ("zero2=4", 1), ("fsdp=4", 1 / 4), ("zero3=4", 1 / 4)])
def test_the_reference_is_sharded_only_where_weights_are(dpo, parallel, share):
    memory = dryfit.memory(with_habits(dpo, "param_persistence_threshold=0"), parallel=parallel)
    whole_bytes = 2 * dryfit.profile(dpo).params
    assert min(held(memory, "reference_model")) == pytest.approx(share * whole_bytes, rel=0.01)
    if parallel == "fsdp=4":  # it is one unit
        assert max(held(memory, "reference_model")) == pytest.approx((1 + share) * whole_bytes, rel=0.01)


def test_lora_and_precomputing_need_no_second_model(model, dpo):
    adapted = dryfit.trace(model, **DPO, lora=4, lora_dropout=0.1)
    assert not any(held(dryfit.memory(adapted), "reference_model"))
    assert not any("dropout" in op.kernel.name for op in adapted.ops)
    phases = {op.phase for op in adapted.ops if "lora_A" in adapted.module_name(op)}
    assert phases == {"forward", "backward"} and any(op.phase == "reference" for op in adapted.ops)

    precomputed = dryfit.trace(model, **DPO, habit=["reference=precomputed"])
    assert not any(held(dryfit.memory(precomputed), "reference_model"))
    sharded = dryfit.memory(precomputed, parallel="fsdp=4")  # which still gathers a second model before it trains
    assert {point.step for point in sharded.timeline if point.contents.reference_model} == {1}
    assert 2 * dryfit.profile(precomputed).forward_flops == dryfit.profile(dpo).forward_flops


def test_llamafactory_has_whole_logits_and_a_reference_in_16_bits(model):
    trace = dryfit.trace(model, **DPO | {"precision": "amp-bf16"}, trainer="llamafactory")
    assert 4 * 4 * 32 * VOCABULARY in {storage.nbytes for storage in trace.storages}
    table_bytes = 2 * VOCABULARY * WIDTH  # which is counted in fp32
    expected = 2 * dryfit.profile(trace).params + table_bytes
    assert max(held(dryfit.memory(trace), "reference_model")) == pytest.approx(expected, rel=0.01)
    verify_program(predict(trace, L4).fullest_program)


def test_grpo_generates_for_every_micro_batch_at_once_beside_the_optimizer(model, grpo):
    memory = dryfit.memory(grpo)
    fullest = max(reversed(memory.timeline), key=lambda point: point.contents.cache).contents
    assert fullest.cache == pytest.approx(2 * LAYERS * KEY_WIDTH * 2 * (8 * 4) * (32 + 9 - 1), rel=0.3)
    assert fullest.optimizer_state > 0 and fullest.gradients == 0
    assert not any(point.contents.cache for point in memory.timeline if point.phase == "backward")

    alone = dryfit.profile(model, mode="generate", batch=8 * 4, seq=32, new_tokens=9, precision="bf16", gpu="l4")
    one_pass = dryfit.profile(model, batch=8, seq=32 + 9, precision="bf16", gpu="l4").forward_flops
    one_pass -= 2 * 8 * 32 * WIDTH * VOCABULARY  # no prompt reaches the head
    assert dryfit.profile(grpo).forward_flops == alone.forward_flops // 4 + 2 * one_pass


def test_iterations_share_a_generation_and_keep_its_log_probabilities(model, grpo):
    once = dryfit.speed(grpo).seconds_by_phase
    twice = dryfit.speed(model, **GRPO, accumulate=4, habit=["kl_beta=0.1", "iterations=2"]).seconds_by_phase
    assert "scoring" not in once and twice["scoring"] == pytest.approx(twice["reference"], rel=0.05)
    for phase, share in (("decode", 0.5), ("reference", 0.5), ("backward", 1)):
        assert twice[phase] == pytest.approx(share * once[phase], rel=0.05)


def test_a_generation_within_a_step_meets_the_gradients(grpo):
    program = predict(with_options(with_habits(grpo, "steps_per_generation=4"), accumulate=8), L4).fullest_program
    phases = [op.phase for part in program.later_step for op in part.ops]
    assert phases.index("backward") < phases.index("prefill")
    assert (
        sum(
            part.repeats * program.trace.repeats("prefill")
            for part in program.later_step
            if part.ops and part.ops[0].phase == "prefill"
        )
        == 2
    )


def test_vllm_takes_its_share_unless_it_sleeps_or_is_elsewhere(grpo):
    def peak_bytes(*habits):
        return predict(with_habits(grpo, *habits), L4).footprint().peak_allocated_bytes

    elsewhere, share_bytes = peak_bytes("vllm=server"), 0.3 * L4.usable_bytes
    assert peak_bytes("vllm=colocate") - elsewhere == pytest.approx(share_bytes, rel=0.001)
    assert share_bytes < peak_bytes("vllm=colocate", "vllm_sleep=true") < peak_bytes("vllm=colocate")
    with pytest.raises(WorkloadError, match="cannot hold its"):
        peak_bytes("vllm=colocate", "vllm_memory_share=0.0001")
    own, served = (predict(with_habits(grpo, f"vllm={how}"), L4).speed().seconds_by_phase for how in ("off", "server"))
    assert served["decode"] < own["decode"] / 2


@pytest.mark.parametrize("parallel", [None, "ddp=2", "zero2=2", "zero3=2", "fsdp=3", "fsdp=2,tensor=2"])
def test_the_programs_are_well_formed(dpo, grpo, parallel):
    sleeping = with_habits(grpo, "vllm=colocate", "vllm_sleep=true")
    for trace in (with_options(dpo, accumulate=3), grpo, sleeping):
        verify_program(predict(with_options(trace, parallel=parallel), L4).fullest_program)


def test_folding_is_exact(config_file):
    options = GRPO | {"lora": 2, "new_tokens": 5, "habit": ["kl_beta=0.1"]}
    session = ModelSession(config_file(LLAMA | {"num_hidden_layers": 7}), None, None, None, options)
    folded = session.trace(session.workload, folded=True)
    assert repeats_of(folded) and first_difference(unfolded(folded), session.trace(session.workload)) is None


def test_a_saved_trace_keeps_its_rollout(grpo, tmp_path):
    dryfit.trace(grpo, output=tmp_path / "grpo.json")
    assert dryfit.speed(tmp_path / "grpo.json").step_seconds == dryfit.speed(grpo).step_seconds
    with pytest.raises(WorkloadError, match="--accumulate changes the trace"):
        dryfit.speed(tmp_path / "grpo.json", accumulate=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (DPO | {"parallel": "pipeline=2"}, "does not run in a pipeline"),
        (DPO | {"trainer": "megatron"}, "has no DPO"),
        (DPO | {"new_tokens": 4}, "applies to generation only"),
        (GRPO | {"parallel": "context=2"}, "cannot split"),
        (GRPO | {"habit": ["reference=precomputed"]}, "none is scored ahead"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(WorkloadError, match=message):
        dryfit.memory(model, **options)


def test_only_causal_language_models_have_these_objectives(config_file):
    with pytest.raises(WorkloadError, match="causal language model"):
        dryfit.memory(config_file(MINI_T5), **DPO)


def test_what_has_no_effect_or_would_fail_is_named(model, grpo):
    session = ModelSession(model, None, None, None, DPO | {"habit": ["iterations=2"], "loss_kernel": "in-place"})
    assert [warning.split()[1] for warning in session.warnings] == ["in-place", "iterations"]
    assert any("TRL will refuse" in note for note in predict(with_habits(grpo, "generations=5"), L4).speed().warnings)
