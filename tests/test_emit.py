"""The files that run a plan, read by the tools that they are for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from safetensors.torch import load_file
from small_models import GPT2, LLAMA, from_config

import dryfit

SKYPILOT = Path(__file__).parents[1] / ".venv/skypilot/bin/python"
SET_UPS = {
    "one": {"gpus": 1, "lora": 4},
    "ddp": {"gpus": 16, "parallel": "ddp", "checkpointing": True},
    "zero2": {"gpus": 4, "parallel": "zero2"},
    "fsdp": {"gpus": 8, "parallel": "fsdp", "accumulate": 2},
    "hybrid": {"parallel": "ddp=2,fsdp=8"},
}


@pytest.fixture(scope="module", params=SET_UPS)
def emitted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emit")
    (folder / "a $(model).json").write_text(json.dumps(LLAMA))
    options = {"seq": 16, "samples": 3200, "global_batch": 32, "gpu": "h100-sxm"} | SET_UPS[request.param]
    return dryfit.plan(folder / "a $(model).json", emit=folder / "run", **options).plans[0], folder / "run"


def test_accelerate_reads_its_config_as_the_plan(emitted):
    plan, folder = emitted
    config = load_config_from_file(str(folder / "accelerate.yaml"))
    assert (config.num_processes, config.num_machines) == (plan.gpus, plan.instances)
    if "fsdp" in (plan.parallel or ""):
        line = ["--config_file", str(folder / "accelerate.yaml"), "--main_process_ip", "127.0.0.1", "train.py"]
        arguments = _validate_launch_command(launch_command_parser().parse_args(line))[0]
        environment = prepare_multi_gpu_env(arguments)
        assert (environment["FSDP_VERSION"], environment["ACCELERATE_MIXED_PRECISION"]) == ("2", "bf16")
        assert environment.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE") == ("2" if "ddp" in plan.parallel else None)
    if plan.parallel == "zero2":
        deepspeed = HfDeepSpeedConfig(str(folder / "deepspeed.json"))
        assert deepspeed.is_zero2() and deepspeed.get_value("train_batch_size") == 32


def test_trainer_reads_its_arguments_as_the_plan(emitted):
    plan, folder = emitted
    written = json.loads((folder / "trainer_args.json").read_text())
    assert written.pop("deepspeed", None) == ("deepspeed.json" if plan.parallel == "zero2" else None)
    (arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_dict(written | {"use_cpu": True})
    assert arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * plan.gpus == 32
    assert (arguments.max_steps, arguments.activation_checkpointing) == (100, plan.checkpointing)
    assert arguments.bf16 == (plan.precision == "amp-bf16")


def test_the_task_rents_the_plans_machines_and_no_users_text_reaches_a_shell(emitted):
    plan, folder = emitted
    task = yaml.safe_load((folder / "sky.yaml").read_text())
    assert (task["num_nodes"], task["resources"]) == (
        plan.instances,
        {"infra": plan.provider, "instance_type": plan.instance},
    )
    assert "model)" not in (folder / "launch.sh").read_text() + task["run"] + task["setup"]
    subprocess.run(["sh", "-n", folder / "launch.sh"], check=True)


@pytest.mark.skipif(not SKYPILOT.exists(), reason="needs SkyPilot, which .ci/run installs apart")
def test_skypilots_schema_accepts_the_task(tmp_path, config_file):
    for name, gpu in (("rented", "h100-sxm"), ("own", "rtx-3070")):
        dryfit.plan(config_file(LLAMA), seq=8, gpu=gpu, gpus=16, batch=2, global_batch=32, emit=tmp_path / name)
    script = """if 1:
        import sys, yaml
        from sky.utils import common_utils, schemas
        for path in sys.argv[1:]:
            common_utils.validate_schema(yaml.safe_load(open(path)), schemas.get_task_schema())
    """
    environment = os.environ | {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = [SKYPILOT, "-c", script, tmp_path / "rented/sky.yaml", tmp_path / "own/sky.yaml"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_emitted_set_up_trains_in_two_cpu_processes(tmp_path):
    model = from_config(GPT2)
    model.save_pretrained(tmp_path / "model")
    options = {
        "seq": 8,
        "samples": 16,
        "global_batch": 4,
        "gpu": "l4",
        "gpus": 2,
        "parallel": "ddp",
        "precision": "fp32",
    }
    dryfit.plan(tmp_path / "model", emit=tmp_path / "run", **options)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [tmp_path / "run/launch.sh", "--use_cpu", "--learning_rate", "0.01"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    state = json.loads((tmp_path / "run/output/checkpoint-4/trainer_state.json").read_text())
    assert (state["global_step"], state["epoch"]) == (
        4,
        1,
    )  # 16 samples, which one process alone would take 8 steps over
    trained = load_file(tmp_path / "run/output/model.safetensors")["transformer.h.0.mlp.c_fc.weight"]
    assert 1e-3 < (trained - model.transformer.h[0].mlp.c_fc.weight).abs().mean() < 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mode": "infer"}, "training job"), ({"parallel": "pipeline=2"}, "pipeline_schedule"), ({}, "new or empty")],
)
def test_what_cannot_be_emitted_is_refused(tmp_path, options, message):
    (tmp_path / "mine").write_text("keep")
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.plan("gpt2", emit=tmp_path / "new" if options else tmp_path, **options)
