"""Plans under a real trainer: its own settings, uneven samples, and the host's memory."""

import json
from itertools import product

import pytest
import yaml
from small_models import LLAMA, MINI_LLAMA

import dryfit
from dryfit._hardware.gpus import GIB
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import ModelSession
from dryfit._trainer_configs.writing.rewriter import Rewriter
from dryfit._workload.sharded_precision import as_resharded
from dryfit._workload.trainer_support import objections

MODEL = LLAMA | {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 2, "vocab_size": 65536}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(MODEL))
    (folder / "cards.csv").write_text("id,like,usable_gib\nsmall,rtx-3090,3.5\nmedium,rtx-3090,6.5\n")
    rows = ({"input_ids": [1] * length} for length in (100, 200, 200, 500) * 25)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "job.yml").write_text(
        f"base_model: {folder / 'model'}\nsequence_len: 1024\nmicro_batch_size: 2\ngradient_accumulation_steps: 1\n"
        "gradient_checkpointing: true\nflash_attention: true\nnum_epochs: 3\nbf16: true\n"
    )
    return folder


def test_the_plan_of_a_config_is_the_best_that_its_trainer_runs(folder):
    config = folder / "job.yml"
    options = {"hardware": folder / "cards.csv", "gpu": "medium", "gpus": 1, "data": folder / "rows.jsonl"}
    plan = dryfit.plan(config, exact=True, **options)
    assert (plan.samples, plan.global_batch, plan.tokens) == (300, 2, 300 * 250)
    assert f"--data {options['data']} " in plan.next_command

    session = ModelSession(config, None, None, None, options)
    predictor, rates = Predictor(session), []
    for batch, checkpointing, is_lean in product((1, 2), (False, True), (False, True)):
        kernels = {"fused_kernels": is_lean, "loss_kernel": "fused-linear" if is_lean else None}
        workload = session.workload.replace(batch=batch, accumulate=2 // batch, checkpointing=checkpointing, **kernels)
        if not any(objections(workload)) and predictor.footprint(workload, 0.05).fits:
            rates.append(predictor.speed(workload).samples_per_second)
    assert len(rates) > 1 and plan.best.samples_per_second == pytest.approx(max(rates))
    assert not plan.best.checkpointing and "--no-checkpointing" in plan.best.flags


def test_a_files_liger_kernels_count_only_for_a_model_that_liger_has(tmp_path):
    path = tmp_path / "job.yml"
    for name, is_patched in (("gpt2", False), ("llama-3-8b", True)):
        path.write_text(f"model_name_or_path: {name}\nstage: sft\nfinetuning_type: full\nenable_liger_kernel: true\n")
        session = ModelSession(path, None, None, None, {})
        assert session.workload.fused_kernels == (session.workload.loss_kernel == "fused-linear") == is_patched
        assert any("Liger" in warning for warning in session.warnings) != is_patched
        by_flag = ModelSession(name, None, None, None, {"trainer": "axolotl", "fused_kernels": True})
        assert any("too low" in warning for warning in by_flag.warnings) != is_patched


@pytest.mark.parametrize(("host_gib", "has_plan"), [(64, True), (8, False)])
def test_offloading_is_planned_where_nothing_else_fits_if_the_host_has_room(
    folder, tmp_path, monkeypatch, host_gib, has_plan
):
    monkeypatch.setattr("dryfit._commands.plan.api.changes_that_fit", lambda *_: ([], []))  # which takes long
    prices = tmp_path / "prices.csv"
    prices.write_text(f"gpu,gpus,usd_per_hour,provider,instance,host_gib\nsmall,1,1,mine,box,{host_gib}\n")
    options = {"hardware": folder / "cards.csv", "gpu": "small", "prices": prices, "batch": 1, "global_batch": 1}
    plan = dryfit.plan(folder / "job.yml", **options, emit=tmp_path / "job")
    if has_plan:
        rented = yaml.safe_load((tmp_path / "job/sky.yaml").read_text())["resources"]
        assert int(rented["memory"].removesuffix("+")) * GIB >= plan.best.host_bytes
        assert "optimizer" in plan.best.offload and 8 * GIB < plan.best.host_bytes < 64 * GIB
    else:
        assert not plan.plans and "host memory" in plan.ruled_out[0].reason


def test_a_habit_that_refines_something_that_is_off_gets_a_warning():
    def warnings(**options):
        return ModelSession("gpt2", None, None, None, options).warnings

    habits = ["fsdp_version=1", "kl_beta=1", "reentrant=true"]
    assert warnings(habit=habits) == [
        "--habit kl_beta was ignored, for want of --objective dpo or grpo",
        "--habit reentrant was ignored, for want of --checkpointing",
        "--habit fsdp_version was ignored, for want of --parallel fsdp",
    ]
    assert not warnings(habit=habits, objective="grpo", checkpointing=True, gpus=2, parallel="fsdp")


def test_a_trainers_saved_trace_does_not_stand_for_other_dtypes(config_file, tmp_path):
    """TRL keeps adapters in fp32 unless the model is quantized, and DeepSpeed casts them and drops autocast."""
    saved = tmp_path / "step.trace"
    dryfit.trace(config_file(MINI_LLAMA), trainer="trl", precision="bf16", lora=2, seq=8, output=saved)
    assert dryfit.memory(saved, gpus=2).peak_allocated_bytes
    for change in ({"quant": "nf4"}, {"gpus": 2, "parallel": "zero2"}):
        with pytest.raises(dryfit.DryfitError, match=r"changes? the trace"):
            dryfit.memory(saved, **change)


def test_a_search_that_shards_counts_the_upcast_weights_and_its_flags_say_so():
    def asked(**options):
        return ModelSession("gpt2", None, None, None, {"trainer": "axolotl", "gpus": 2, **options}).workload

    assert as_resharded(asked(), asked().replace(parallel="fsdp")) == asked(parallel="fsdp")
    assert asked(parallel="fsdp").precision == "amp-bf16"
    assert "bf16" in asked(parallel="fsdp", precision="bf16").flags()


@pytest.mark.parametrize("old_way", ["unsloth", "offload"])
@pytest.mark.parametrize("gpu", ["t4", "l4"])
def test_axolotls_older_offload_can_be_written_off_on_any_card(tmp_path, old_way, gpu):
    path = tmp_path / "job.yml"
    path.write_text(f"base_model: gpt2\nadapter: lora\nlora_r: 8\ngradient_checkpointing: {old_way}\n")
    session = ModelSession(path, None, None, None, {"gpu": gpu})
    assert session.workload.checkpointing == (old_way == "unsloth")
    wanted = session.workload.replace(checkpointing=False, offload=())
    assert [edit.text for edit in Rewriter(session.config, session.base).rewrite(wanted).edits] == [
        "gradient_checkpointing: false"
    ]
