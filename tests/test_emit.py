"""The files that run a plan, read by the tools that they are for."""

import csv
import itertools
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from launch_cases import replica_of, site_of
from small_models import LLAMA, LLAMA_PARAMS, TINY_LLAMA

import dryfit
from dryfit._commands.plan.emit import clouds
from dryfit._commands.plan.emit.data import DataSet, find_data
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.rental import rental_of
from dryfit._commands.plan.emit.request import EmitRequest
from dryfit._commands.plan.emit.scripts import setup_script
from dryfit._commands.plan.emit.sizes import checkpoint_bytes, download_bytes
from dryfit._commands.plan.emit.sky_task import sky_yaml
from dryfit._commands.serve.launch.sky_task import sky_yaml as serving_sky_yaml
from dryfit._hardware.prices import builtin_offers, provider_offer
from dryfit._hardware.providers import cloud_named
from dryfit._predict.session import ModelSession

SKYPILOT = Path(os.environ.get("DRYFIT_SKYPILOT", Path(__file__).parents[1] / ".venv/skypilot")) / "bin/python"
SET_UPS = {
    "one": {"gpus": 1, "lora": 4},
    "ddp": {"gpus": 16, "parallel": "ddp", "checkpointing": True},
    "zero2": {"gpus": 4, "parallel": "zero2"},
    "fsdp": {"gpus": 8, "parallel": "fsdp", "accumulate": 2},
    "hybrid": {"parallel": "ddp=2,fsdp=8"},
}
OWN = {"seq": 8, "gpu": "rtx-3070", "gpus": 1, "batch": 1, "accumulate": 1, "checkpointing": False}


def checkpoint_folder(folder, config):
    """Planning reads no weights, so empty files stand for them."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    (folder / "tokenizer.json").touch()
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (data := folder / "x: `data`\n.jsonl").write_text(json.dumps({"text": "Some words" * 6}))  # about a row
    return SimpleNamespace(model=checkpoint_folder(folder / "a $(model)", LLAMA), data=data)


@pytest.fixture(scope="module", params=SET_UPS)
def emitted(request, inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emit") / "run"
    options = {"seq": 16, "samples": 3200, "global_batch": 32, "gpu": "h100-sxm"} | SET_UPS[request.param]
    result = dryfit.plan(inputs.model, emit=folder, data=inputs.data, chunked_loss=False, **options)
    assert sorted(result.emitted.files) == sorted(path.name for path in folder.iterdir())
    return result.plans[0], folder


@pytest.fixture(scope="module")
def job(inputs, tmp_path_factory):
    """One job, which the tests move to other machines without a search for each."""
    session = ModelSession(inputs.model, None, None, None, OWN | {"precision": "amp-bf16"})
    request = EmitRequest(tmp_path_factory.mktemp("job"), session.spec, session.gpu, find_data(inputs.data))
    trace = session.reference_trace(folded=True)
    return EmittedJob("dryfit-0123", request, dryfit.plan(inputs.model, **OWN), trace.workload, trace, None)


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
        assert deepspeed.get_value("torch_autocast") == {"enabled": True, "dtype": "bfloat16"}


def test_trainer_reads_its_arguments_as_the_plan(emitted):
    plan, folder = emitted
    written = json.loads((folder / "trainer_args.json").read_text())
    assert written.pop("deepspeed", None) == ("deepspeed.json" if plan.parallel == "zero2" else None)
    (arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_dict(written | {"use_cpu": True})
    assert arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * plan.gpus == 32
    assert (arguments.max_steps, arguments.activation_checkpointing) == (100, plan.checkpointing)
    assert arguments.bf16 == (plan.precision == "amp-bf16" and plan.parallel != "zero2")
    assert arguments.save_total_limit == 2
    assert 1800 <= arguments.save_steps * 32 / plan.samples_per_second < 1810


def test_the_task_uploads_the_inputs_and_no_users_text_reaches_a_shell(emitted, inputs):
    plan, folder = emitted
    task = yaml.safe_load((folder / "sky.yaml").read_text())
    assert task["num_nodes"] == plan.instances and "secrets" not in task
    for name, source in (("CHECKPOINT", inputs.model), ("TOKENIZER", inputs.model), ("DATA", inputs.data)):
        assert task["file_mounts"][task["envs"][f"JOB_{name}"]] == str(source)
    for script in ("launch.sh", "setup.sh"):
        commands = (folder / script).read_text() + task["run"] + task["setup"]
        assert "model)" not in commands and "`data`" not in commands
        subprocess.run(["sh", "-n", folder / script], check=True)
    assert ("torchrun" in (folder / "launch.sh").read_text()) == (plan.parallel in ("ddp", "zero2"))
    pins = dict(line.split("==") for line in (folder / "requirements.txt").read_text().splitlines())
    assert pins["transformers"] == transformers.__version__ and ("deepspeed" in pins) == (plan.parallel == "zero2")


def moved(job, offer, nodes=1, bucket=None, has_data=True):
    gpu, per_node = (offer.gpu, offer.gpus) if offer else (job.workload.gpu, 8)
    request = job.request._replace(bucket=bucket, data=job.request.data if has_data else None)
    workload = job.workload.replace(gpu=gpu, gpus=nodes * per_node, gpus_per_node=per_node)
    return job._replace(request=request, workload=workload, offer=offer)


def serving_tasks(offer):
    """Return the tasks of `serve` for one replica, for several, and for one on two machines, with secrets set."""
    gpu, gpus = (offer.gpu, offer.gpus) if offer else ("l4", 8)
    for pipeline, replicas in ((1, 1), (1, 3), (2, 1)):
        site = site_of(replica_of(gpu=gpu, tensor=gpus, pipeline=pipeline), replicas=replicas, offer=offer)
        yield serving_sky_yaml(site).replace(": null", ": secret")


def write_catalogs(home, offers):
    for cloud in {offer.skypilot_cloud for offer in offers} - {None}:
        (folder := home / ".sky/catalogs/v8" / cloud).mkdir(parents=True)
        with (folder / "vms.csv").open("w") as file:
            rows = csv.writer(file)
            rows.writerow(
                [
                    "InstanceType",
                    "AcceleratorName",
                    "AcceleratorCount",
                    "vCPUs",
                    "MemoryGiB",
                    "Price",
                    "SpotPrice",
                    "Region",
                    "AvailabilityZone",
                    "GpuInfo",
                ]
            )
            for offer in (offer for offer in offers if offer.skypilot_cloud == cloud):
                rows.writerow([offer.instance, offer.skypilot_accelerator, offer.gpus, 64, 512, 1, 1, "r", "z", ""])


@pytest.mark.skipif(not SKYPILOT.exists(), reason="needs SkyPilot, which .ci/run installs apart")
def test_skypilots_parser_and_each_clouds_rules_accept_every_task(job, tmp_path):
    others = (
        "gcp",
        "azure",
        "oci",
        "vast",
        "cudo",
        "do",
        "fluidstack",
        "hyperbolic",
        "paperspace",
        "primeintellect",
        "scp",
        "seeweb",
        "shadeform",
        "verda",
        "yotta",
        "mine",
    )
    listed = [provider_offer(name, "any", "h100-sxm", 8, usd_per_hour=1, source="") for name in others]
    offers, tasks = [*builtin_offers(), *listed], {}
    has_spot = ("aws", "gcp", "azure", "oci", "nebius", "runpod", "vast")
    spot = [offer.model_copy(update={"is_spot": True}) for offer in offers if offer.skypilot_cloud in has_spot]
    kinds_seen = set()
    for offer in [None, *offers, *spot]:
        # Every offer gets the plainest task. The other choices depend on no more than its kind.
        kind = offer and (offer.provider, offer.is_spot, offer.joins, offer.needs_best_network_tier)
        buckets = [None] if kind in kinds_seen else [None, "s3://mine/runs", "gs://mine", "hf://buckets/me/runs"]
        node_counts = (1, 2) if kind not in kinds_seen or offer.joins else (1,)
        for nodes, bucket, has_data in itertools.product(node_counts, buckets, (True, False)[: len(buckets)]):
            placed = moved(job, offer, nodes, bucket, has_data)
            try:
                rental = rental_of(placed)
            except dryfit.DryfitError:
                assert offer.is_spot and offer.skypilot_cloud in ("runpod", "vast") and bucket is None
                continue
            text = sky_yaml(placed, rental)
            task = yaml.safe_load(text)
            resources = task["resources"]
            if resources.get("use_spot") or resources.get("autostop", {}).get("down"):  # the disk is then lost
                assert bucket or "/bucket" in task["file_mounts"] or task["run"].endswith("--smoke")
            if offer and offer.skypilot_cloud and offer.skypilot_accelerator and (nodes == 1 or offer.joins):
                assert (resources["infra"], resources.get("use_spot", False)) == (offer.skypilot_cloud, offer.is_spot)
                assert ("network_tier" in resources) == (nodes > 1 and offer.needs_best_network_tier)
            tasks[text] = tmp_path / f"{len(tasks)}.yaml" if text not in tasks else tasks[text]
        for text in serving_tasks(offer) if kind not in kinds_seen else ():
            tasks.setdefault(text, tmp_path / f"{len(tasks)}.yaml")
        kinds_seen.add(kind)
    broken = "resources: {infra: runpod, accelerators: L4:1}\nnum_nodes: 2\n"  # the schema alone accepts it
    tasks[broken] = tmp_path / "broken.yaml"
    for text, path in tasks.items():
        path.write_text(text)
    write_catalogs(tmp_path, offers)
    done = subprocess.run(
        [SKYPILOT, Path(__file__).with_name("skypilot_check.py")],
        input=json.dumps([[str(job.request.folder), str(path)] for path in tasks.values()]),
        env={"HOME": str(tmp_path), "PATH": os.defpath, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout.splitlines()[-1])
    assert "multi-node" in answer["refusals"].pop(str(tasks[broken])).lower()
    assert not answer["refusals"]
    tables = {
        "STOP": clouds.CANNOT_STOP,
        "AUTODOWN": clouds.CANNOT_REMOVE_ITSELF,
        "STORAGE_MOUNTING": clouds.CANNOT_MOUNT,
        "OPEN_PORTS": clouds.CANNOT_OPEN_PORTS - {"ibm"},  # which says so only when it is asked
    }
    for feature, ours in tables.items():
        assert ours == {name for name, lacks in answer["unsupported"].items() if feature in lacks and cloud_named(name)}


@pytest.mark.parametrize(
    ("provider", "bucket", "autostop"),
    [("lambda", None, None), ("aws", None, False), ("runpod", "s3://mine", True), ("lambda", "gs://mine", True)],
)
def test_a_machine_is_removed_only_once_the_results_are_elsewhere(job, provider, bucket, autostop):
    placed = moved(job, next(offer for offer in builtin_offers() if offer.provider == provider), bucket=bucket)
    text = sky_yaml(placed, rental_of(placed))
    assert yaml.safe_load(text)["resources"].get("autostop", {}).get("down") == autostop
    assert ("BILLED UNTIL" in text) == (autostop is None)


@pytest.mark.parametrize(
    ("gpu", "driver", "build"),
    [
        ("v100-sxm2-16gb", 580, "cu126"),
        ("gh200", 570, "cu126"),
        ("h100-sxm", 590, "cu130"),
        ("b200", 580, "cu130"),
        ("mi300x", 0, "rocm7.2"),
    ],
)
def test_setup_installs_the_build_of_torch_that_runs_on_the_card(job, tmp_path, gpu, driver, build):
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, line in (("uv", 'echo "$@"'), ("python", ":"), ("nvidia-smi", f"echo {driver}.65.06")):
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    (tmp_path / "setup.sh").write_text(setup_script(job._replace(workload=job.workload.replace(gpu=gpu))))
    environment = {"PATH": f"{tools}:{os.defpath}", "HOME": str(tmp_path)}
    done = subprocess.run(["sh", tmp_path / "setup.sh"], env=environment, capture_output=True, text=True, check=True)
    assert f"https://download.pytorch.org/whl/{build}\n" in done.stdout


def test_sizes_are_those_of_the_whole_model(job):
    assert download_bytes(job.trace, job.request.spec) == 4 * LLAMA_PARAMS
    assert checkpoint_bytes(job.trace, job.workload) == 12 * LLAMA_PARAMS
    session = ModelSession("llama-3.2-1b", None, None, None, {"seq": 8})
    assert download_bytes(session.reference_trace(folded=True), session.spec) == 2 * 1_235_814_400


def test_deepspeeds_file_is_what_was_planned(config_file, tmp_path):
    model, options = config_file(TINY_LLAMA), OWN | {"gpus": 2, "chunked_loss": False, "precision": "bf16"}
    plan = dryfit.plan(model, **options, parallel="zero2", emit=tmp_path / "job").plans[0]
    read_back = dryfit.memory(model, **options, config=tmp_path / "job/deepspeed.json")
    assert (read_back.workload.precision, read_back.peak_reserved_bytes) == ("mixed-bf16", plan.peak_reserved_bytes)
    assert json.loads((tmp_path / "job/job.json").read_text())["precision"] == "bf16"


def test_a_lone_config_means_random_weights_until_a_checkpoint_is_named(config_file, inputs, tmp_path):
    lone = dryfit.plan(config_file(LLAMA), **OWN, emit=tmp_path / "lone").emitted
    assert "RANDOM WEIGHTS" in lone.warnings[0] and "smoke run" in lone.warnings[-1]
    assert lone.command == f"cd {tmp_path / 'lone'} && sh setup.sh && sh launch.sh"
    named = dryfit.plan(config_file(LLAMA), **OWN, checkpoint=inputs.model, emit=tmp_path / "named").emitted
    assert "RANDOM" not in str(named.warnings)
    assert json.loads((tmp_path / "named/job.json").read_text())["checkpoint"] == str(inputs.model)


def test_a_job_whose_data_the_user_must_write_is_no_smoke_run_and_keeps_its_machine(config_file, tmp_path):
    classifier = TINY_LLAMA | {"architectures": ["LlamaForSequenceClassification"]}
    emitted = dryfit.plan(config_file(classifier), **OWN, emit=tmp_path / "job").emitted
    assert "write dataset()" in emitted.warnings[0] and "smoke" not in str(emitted.warnings)
    task = yaml.safe_load((tmp_path / "job/sky.yaml").read_text())
    assert task["run"] == "sh launch.sh" and "autostop" not in task["resources"]


@pytest.mark.parametrize(("task", "warns"), [("ForSequenceClassification", True), ("ForCausalLM", False)])
def test_fsdp_warns_for_a_model_that_is_no_language_model(config_file, tmp_path, task, warns):
    model = config_file(TINY_LLAMA | {"architectures": [f"Llama{task}"]})
    plan = dryfit.plan(model, **OWN | {"gpus": 2, "parallel": "fsdp"}, emit=tmp_path / "job")
    assert any("--parallel ddp is the safe way" in warning for warning in plan.warnings) == warns


def test_a_model_on_the_hub_gets_the_token_as_a_secret_and_its_traced_lora_targets(tmp_path):
    dryfit.plan("gpt2", **OWN, lora=4, emit=tmp_path / "job")
    assert yaml.safe_load((tmp_path / "job/sky.yaml").read_text())["secrets"] == {"HF_TOKEN": None}
    assert json.loads((tmp_path / "job/job.json").read_text())["lora_targets"] == ["c_attn"]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA, {"mode": "infer"}, "training job"),
        (LLAMA, {"parallel": "pipeline=2"}, "pipeline_schedule"),
        (LLAMA, {"emit": "."}, "new or empty"),
        (LLAMA, {"emit": None, "bucket": "s3://mine"}, "Add --emit"),
        (LLAMA, {"bucket": "s3://a b; c"}, "--bucket cannot be"),
        (LLAMA, {"quant": "nf4", "lora": 4}, "Add --checkpoint"),
        (LLAMA, {"quant": "int8", "lora": 4, "parallel": "fsdp=2"}, "cannot shard"),
        (LLAMA, {"data": "data.txt"}, "--tokenizer"),
        (LLAMA, {"data": "missing.jsonl"}, "finds no"),
        (TINY_LLAMA, {"checkpoint": "model"}, "hidden_size=256"),
        (
            TINY_LLAMA | {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
            {"data": "data.txt", "tokenizer": "model"},
            "next token",
        ),
        (TINY_LLAMA | {"model_type": "gemma2", "architectures": []}, {"chunked_loss": True}, "capped or scaled"),
    ],
)
def test_what_cannot_be_emitted_is_refused(tmp_path, monkeypatch, config_file, config, options, message):
    monkeypatch.chdir(tmp_path)
    checkpoint_folder(tmp_path / "model", LLAMA)
    (tmp_path / "data.txt").write_text("Some words")
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.plan(config_file(config), seq=8, **{"emit": "new"} | options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"\n', "Line 2"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "Line 2 .* a string"),
        ("a.jsonl", b'{"messages": ["a"]}', "role"),
        ("a.jsonl", b'{"input_ids": [1, "a"]}', "token ids"),
        ("a.json", b'["a"]', "no JSON object"),
        ("a.csv", b"question,answer\na,b\n", "'question' and 'answer'"),
        ("a.txt", b"\n\n", "nothing to train on"),
        ("a.txt", b"\xff\xfe", "cannot read"),
        ("a.jsonl.gz", b"plain", "cannot read"),
        ("a.parquet", b"PAR1", "cannot read"),
        ("a.xlsx", b"", "files that end in"),
    ],
)
def test_bad_data_is_refused_before_the_search(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dryfit.DryfitError, match=message):
        find_data(tmp_path / name)


def test_a_data_set_on_the_hub_is_checked_by_its_card(monkeypatch):
    columns = {"small": "text", "pictures": "image"}
    card = {
        "configs": [{"config_name": name} for name in columns],
        "dataset_info": [{"config_name": name, "features": [{"name": column}]} for name, column in columns.items()],
    }
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(card_data=card))
    assert find_data("me/mine:small") == DataSet("me/mine:small", is_tokenized=False)
    for name, message in (("me/mine", "as in me/mine:small"), ("me/mine:pictures", "'image'")):
        with pytest.raises(dryfit.DryfitError, match=message):
            find_data(name)
