"""Answers in a trainer's own keys: edits that read back, remedies, and the files that --emit writes."""

import difflib
import json
import os
import random
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from small_models import LLAMA, TINY_LLAMA
from transformers import HfArgumentParser, TrainingArguments

import dryfit
from dryfit._predict.session import ModelSession
from dryfit._trainer_configs.writing.edit import REMOVED, nested
from dryfit._trainer_configs.writing.rewriter import Rewriter
from dryfit._trainer_configs.writing.texts import edited_text
from dryfit._trainer_configs.writing.writer import settings_of
from dryfit._trainer_configs.writing.yaml_splicing import with_value
from dryfit._workload.mesh import resolved
from dryfit._workload.trainer_support import objections

CONFIGS = {
    "axolotl.yml": """\
# My run
base_model: 'model'
datasets: [{path: owner/chats, type: chat_template}]

sequence_len: 512
micro_batch_size: 16   # as large as fits
gradient_accumulation_steps: 2
learning_rate: 2e-4
wandb_project:
attn_implementation: sdpa
""",
    "old_axolotl.yml": """\
base_model: model
micro_batch_size: 2
batch_size: 8
flash_attention: true
fsdp:
- full_shard
- auto_wrap
fsdp_config:
    fsdp_offload_params: false
    fsdp_sharding_strategy: FULL_SHARD
""",
    "trl.yaml": """\
model_name_or_path: model
torch_dtype: bfloat16
attn_implementation: sdpa
max_length: 64
packing: false
use_peft: false
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
deepspeed: settings/zero.json
""",
    "llamafactory.yaml": """\
### model
model_name_or_path: model
flash_attn: sdpa
stage: sft
finetuning_type: lora
cutoff_len: 64
bf16: true
""",
    "trainer.json": '{\n\t"model_name_or_path": "model",\n\t"attn_implementation": "sdpa",\n\t"block_size": 64,\n'
    '\t"bf16": true,\n\t"learning_rate": 3e-4\n}\n',
    "torchtitan.toml": """\
[model]
name = "llama3"  # the family
flavor = "debugmodel"

[training]
local_batch_size = 2
seq_len = 64
""",
}
ZERO = '{\n  "train_batch_size": 16,\n  "bf16": {"enabled": "auto"},\n  "zero_optimization": {\n    "stage": 2,\n    "reduce_bucket_size": 5e8\n  }\n}\n'  # noqa: E501
CHOICES = [
    [{"batch": 1}, {"batch": 3, "accumulate": 5}],
    [{"seq": 48}],
    [{"checkpointing": True}, {"recompute": "selective"}, {"recompute": "every=3"}],
    [{"optimizer": name} for name in ("adamw", "adamw-8bit", "paged-adamw-8bit", "adafactor")],
    [{"loss_kernel": "fused-linear", "fused_kernels": True}, {"loss_kernel": "in-place"}, {"fused_kernels": True}],
    [{"lora": 4, "lora_targets": "all-linear"}, {"lora": 4, "lora_targets": "q_proj,v_proj", "quant": "nf4-double"}],
    [{"compile": True}],
    [
        *({"parallel": kind} for kind in ("ddp", "zero1", "zero3", "fsdp", "ddp=2,fsdp=2", "fsdp=2,tensor=2")),
        {"parallel": "zero2", "offload": "optimizer"},
        {"parallel": "fsdp", "keep_gathered": True},
        *({"parallel": kind, "offload": "optimizer,weights"} for kind in ("zero3", "fsdp")),
        {"checkpointing": True, "offload": "activations"},
    ],
]
OWN = {"gpu": "rtx-3090", "gpus": 2}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working directory with a model, and a config of each trainer."""
    monkeypatch.chdir(tmp_path)
    texts = {"model/config.json": json.dumps(TINY_LLAMA), "model/model.safetensors": "", "settings/zero.json": ZERO}
    for name, text in (CONFIGS | texts).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    return tmp_path


def opened(path, **options):
    return ModelSession(path, None, None, None, options)


def changed_lines(old, new):
    return [line for line in difflib.ndiff(old.splitlines(), new.splitlines()) if line[0] in "+-"]


@pytest.mark.parametrize("name", CONFIGS)
def test_whatever_a_trainer_supports_is_written_and_reads_back_from_disk(home, name):
    session, draw, written = opened(name, gpus=4), random.Random(name), 0
    rewriter = Rewriter(session.config, session.workload)
    assert rewriter.rewrite(session.workload).edits == []
    while written < 8:
        changes = {key: value for group in draw.sample(CHOICES, 3) for key, value in draw.choice(group).items()}
        wanted = resolved(session.workload.replace(**changes))
        if any(objections(wanted)) or (wanted.lora and wanted.trainer == "transformers"):
            continue
        rewritten, written = rewriter.rewrite(wanted, beside=()), written + 1
        for file in rewritten.config.files:
            (path := home / f"job{written}" / rewritten.places[file.kind]).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text := edited_text(file, rewritten.raw_edits))
            assert text.count("#") == file.text.count("#")
        places = {kind: home / f"job{written}" / place for kind, place in rewritten.places.items()}
        again = opened(places.pop("main"), gpus=4, config=list(places.values())).workload
        found, asked = settings_of(again), settings_of(wanted)
        assert {key: found[key] for key in changes} == {key: asked[key] for key in changes}
        assert (again.precision, again.habit) == (rewritten.workload.precision, rewritten.workload.habit)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("old_axolotl.yml", {"offload": "optimizer,weights"}, ["fsdp_config.fsdp_offload_params: true"]),
        ("old_axolotl.yml", {"batch": 1, "accumulate": 8}, ["micro_batch_size: 1"]),
        ("old_axolotl.yml", {"attention": "eager"}, ["eager_attention: true", "flash_attention: false"]),
        ("trl.yaml", {"batch": 1}, ["in zero.json, train_batch_size: 8", "per_device_train_batch_size: 1"]),
        ("torchtitan.toml", {"accumulate": 3}, ["training.global_batch_size = 24"]),
        (
            "axolotl.yml",
            {"loss_kernel": "fused-linear"},
            ["plugins: [axolotl.integrations.liger.LigerPlugin]", "liger_fused_linear_cross_entropy: true"],
        ),
    ],
)
def test_edits_keep_the_files_spelling_and_bring_what_they_need(home, name, changes, expected):
    session = opened(name, gpus=4)
    edits = Rewriter(session.config, session.workload).rewrite(session.workload.replace(**changes)).edits
    assert [edit.text for edit in edits] == expected


def test_what_a_trainer_has_no_keys_for_is_refused(home):
    session = opened("trainer.json")
    with pytest.raises(dryfit.DryfitError, match="No keys of Trainer give --lora 4"):
        Rewriter(session.config, session.workload).rewrite(session.workload.replace(lora=4))
    assert "int8" in next(objections(session.workload.replace(gpus=2, parallel="fsdp", lora=4, quant="int8")))


def test_splicing_equals_changing_the_loaded_content():
    texts = [
        "# top\na: 1  # one\nb:\n  c: 'x'\n  d:\n  - 1\n  - 2\n\n# next\ne: |\n  words\nf:\ng: {c: 1, d: [2]}",
        "---\nb: &shared\n    c: 2\nz: null\n...\n",
        '{\n  "a": 1,\n  "b": {"c": 2, "d": 3},\n  "g": {}\n}\n',
    ]
    draw = random.Random(0)
    for text in texts * 8:
        for _ in range(4):
            content, value = yaml.safe_load(text), draw.choice([5, "no", "a: #b", [1, 2, 3], {"c": {"k": 1}}, REMOVED])
            path = draw.choice([*map(tuple, "abefgn"), ("b", "c"), ("b", "n"), ("g", "d"), ("f", "c")])
            if value is REMOVED and (len(path) > 1 or path[0] not in content or len(content) == 1):
                continue
            text = with_value(text, path, value, content)
            assert yaml.safe_load(text) == nested(path, value, content)


def test_remedies_pasted_into_the_config_give_their_figures(home, cli):
    Path("model/config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 2}))
    Path("cards.toml").write_text('[small]\nlike = "a100"\nmemory_gib = 1\nusable_gib = 0.75\n')
    options = {"hardware": "cards.toml", "gpu": "small"}
    result = dryfit.memory("axolotl.yml", **options)
    first = result.remedies[0]
    assert result.fits is False and first.fits and not (first.changes_result or first.adds_gpus)
    assert any(remedy.change.startswith("micro_batch_size: ") for remedy in result.remedies)
    for remedy in result.remedies:
        keys = yaml.safe_load(CONFIGS["axolotl.yml"]) | yaml.safe_load(remedy.change.replace("; ", "\n"))
        Path("changed.yml").write_text(yaml.safe_dump(keys))
        again = dryfit.memory("changed.yml", remedies=False, **options)
        assert (again.peak_reserved_bytes, again.fits) == (remedy.peak_reserved_bytes, remedy.fits)
        assert keys["micro_batch_size"] * keys["gradient_accumulation_steps"] == 32


def launched(folder, *arguments):
    """Return the words that launch.sh runs."""
    (tools := folder / ".venv/bin").mkdir(parents=True)
    for name in ("axolotl", "torchrun", "accelerate"):
        (tools / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\n')
        (tools / name).chmod(0o755)
    environment = {"PATH": os.defpath, "TRAIN_SCRIPT": "my script.py"}
    done = subprocess.run(["sh", folder / "launch.sh", *arguments], env=environment, capture_output=True, check=True)
    return done.stdout.decode().splitlines()


def test_emit_writes_the_users_config_with_only_the_plans_changes(home, cli):
    original = CONFIGS["axolotl.yml"].replace("\n", "\r\n").encode()
    (mine := Path("my $(run).yml")).write_bytes(original)
    flags = ("--gpu", "rtx-3090", "--gpus", 2, "--batch", 4, "--parallel", "ddp", "--no-checkpointing")
    fixed = ("--loss-kernel", "plain", "--no-fused-kernels", "--global-batch", 64)
    run = cli("plan", mine, *flags, *fixed, "--emit", "job")
    assert "+micro_batch_size: 4   # as large as fits" in run.stdout and "cd job && sh launch.sh" in run.stdout
    expected = original.replace(b": 16 ", b": 4 ").replace(b"steps: 2", b"steps: 8")
    assert (Path("job/config.yaml").read_bytes(), mine.read_bytes()) == (expected, original)
    assert Path("job/model").resolve() == home / "model"
    assert yaml.safe_load(Path("job/sky.yaml").read_text())["file_mounts"] == {
        "~/sky_workdir/model": str(home / "model")
    }
    words = launched(home / "job", "--seed", "1")
    assert words[:7] == ["axolotl", "train", "config.yaml", "--launcher", "torchrun", "--seed", "1"]
    assert words[-2:] == ["--nproc-per-node", "2"]


def test_a_new_config_is_what_was_planned_and_its_parsers_accept_it(home):
    options = {
        "trainer": "transformers",
        "seq": 16,
        "batch": 2,
        "accumulate": 2,
        "checkpointing": True,
        "packing": True,
    }
    kernels = {"loss_kernel": "plain", "fused_kernels": False, "precision": "amp-bf16"}
    result = dryfit.plan("model", parallel="ddp=2,fsdp=2", gpu="l4", emit="job", **options, **kernels)
    again = dryfit.memory("job/config.json", config="job/accelerate.yaml", gpu="l4")
    assert again.peak_reserved_bytes == result.plans[0].peak_reserved_bytes
    keys = json.loads(Path("job/config.json").read_text())
    of_the_script = {"model_name_or_path", "dataset_name", "block_size", "dtype", "attn_implementation"}
    own = {key: value for key, value in keys.items() if key not in of_the_script}
    (parsed,) = HfArgumentParser(TrainingArguments).parse_dict(own | {"use_cpu": True, "bf16": False})
    assert (parsed.per_device_train_batch_size, parsed.gradient_accumulation_steps) == (2, 2)
    launch = load_config_from_file("job/accelerate.yaml")
    assert (launch.num_processes, launch.distributed_type, launch.fsdp_config["fsdp_version"]) == (4, "FSDP", 2)
    assert launched(home / "job")[-2:] == ["my script.py", "config.json"]


def test_a_toml_keeps_its_comments_and_gains_a_table(home):
    session = opened("torchtitan.toml", gpus=2)
    rewritten = Rewriter(session.config, session.workload).rewrite(session.workload.replace(seq=32, checkpointing=True))
    text = edited_text(rewritten.config.main, rewritten.raw_edits)
    added = ["+ ", "+ [activation_checkpoint]", '+ mode = "full"']
    assert changed_lines(CONFIGS["torchtitan.toml"], text) == ["- seq_len = 64", "+ seq_len = 32", *added]
    assert tomllib.loads(text)["activation_checkpoint"] == {"mode": "full"}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("model", {"trainer": "megatron"}, "Megatron has none"),
        ("model", {"trainer": "torchtitan"}, "no flavor with the shapes"),
        ("model", {"trainer": "trl", "fp8": "rowwise", "gpu": "h100-sxm"}, "TRL has no setting for --fp8"),
        ("model", {"trainer": "transformers", "lora": 4}, "no keys for LoRA"),
        ("model", {"offload": "activations"}, "cannot honour --offload.*with --trainer"),
        ("axolotl.yml", {"bucket": "s3://runs"}, "cannot honour --bucket"),
        ("axolotl.yml", {"emit": "."}, "new or empty folder"),
    ],
)
def test_emit_refuses_before_the_search(home, model, options, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.plan(model, **OWN | {"emit": "job"} | options)
    assert not Path("job").exists()
