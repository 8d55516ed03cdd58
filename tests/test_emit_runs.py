"""Emitted jobs, run by their own launch.sh in CPU processes."""

import importlib.util
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from small_models import TINY_LLAMA, from_config

import dryfit
from dryfit._commands.plan.emit.chunked_loss import supports_chunked_loss
from dryfit._commands.plan.emit.data import find_data

WORDS = [f"w{number}" for number in range(40)]
STEPS = 24
PROGRAMS = Path(sys.executable).parent
TELL_THE_CALL = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))"
JOB = {"seq": 8, "global_batch": 8, "batch": 2, "gpu": "rtx-3070", "gpus": 2, "precision": "fp32"}


@pytest.fixture(autouse=True)
def offline_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def template(name):
    spec = importlib.util.spec_from_file_location(name, files("dryfit._commands.plan.emit") / f"templates/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def word_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", unk_token="<unk>")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A checkpoint with its tokenizer, and records that count upward, under names that a shell would expand."""
    folder, seeded = tmp_path_factory.mktemp("inputs"), random.Random(0)
    model, data = folder / "a $(model)", folder / "my [data] `x`.jsonl"
    torch.manual_seed(0)
    from_config(TINY_LLAMA).save_pretrained(model)
    word_tokenizer().save_pretrained(model)
    starts = [seeded.randrange(30) for _ in range(100)]
    data.write_text("".join(json.dumps({"text": " ".join(WORDS[n : n + 5 + n % 6])}) + "\n" for n in starts))
    return SimpleNamespace(model=model, data=data)


def launch_of(folder, arguments, variables):
    environment = os.environ | {
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    return [folder / "launch.sh", "--use_cpu", "--learning_rate", "0.01", *arguments], environment | variables


def start(folder, *arguments, **variables):
    command, environment = launch_of(folder, arguments, variables)
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


def start_forked(forked, folder, *arguments, **variables):
    """launch.sh finds a stand-in for accelerate, which tells how it was called. The real one then runs in a fork."""
    command, environment = launch_of(folder, arguments, variables)
    stand_in = folder / ".venv/bin/accelerate"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text(f"#!/usr/bin/env python3\n{TELL_THE_CALL}")
    stand_in.chmod(0o755)
    words, cwd, environment = json.loads(subprocess.check_output(command, env=environment))
    return forked([PROGRAMS / "accelerate", *words], folder / "log", cwd=cwd, env=environment)


def kill(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
    process.wait()


def finish(folder, process):
    try:
        process.wait(timeout=200)
    finally:
        kill(process)
    log = (folder / "log").read_text()
    assert process.returncode == 0, log
    return log


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def start_nodes(forked, folders, *arguments):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start_forked(forked, folder, *arguments, NODE_RANK=str(n), **place) for n, folder in enumerate(folders)]


def loss_on_counting(model):
    row = torch.arange(5, 13)[None]
    return model(input_ids=row, labels=row).loss.item()


@pytest.fixture(scope="module")
def ddp_run(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp") / "job"
    dryfit.plan(
        inputs.model, **JOB, parallel="ddp", chunked_loss=False, tokens=64 * STEPS, data=inputs.data, emit=folder
    )
    return folder / "output", finish(folder, start(folder, "--save_steps", "5"))


def test_a_ddp_job_learns_its_data_and_saves_a_model_that_loads(inputs, ddp_run):
    output, log = ddp_run
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (inputs.model, output))
    assert loss_on_counting(after) < loss_on_counting(before) - 0.5
    assert after.config.use_cache and transformers.AutoTokenizer.from_pretrained(output).eos_token == "</s>"
    assert json.loads((output / "trainer_state.json").read_text())["global_step"] == STEPS
    assert sorted(path.name for path in output.glob("checkpoint-*")) == ["checkpoint-15", "checkpoint-20"]
    assert "the plan is for" not in log


def test_fsdp_on_two_lost_machines_ends_with_the_weights_of_an_unbroken_ddp_run(forked, inputs, ddp_run, tmp_path):
    """The machines share only the bucket. This job also has the chunked loss and checkpointing, and the other not."""
    options = JOB | {"parallel": "fsdp", "gpus_per_node": 1, "chunked_loss": True, "checkpointing": True}
    bucket, emitted = tmp_path / "bucket", tmp_path / "job"
    dryfit.plan(inputs.model, **options, tokens=64 * STEPS, data=inputs.data, bucket=str(bucket), emit=emitted)
    lost, new = ([shutil.copytree(emitted, tmp_path / f"{name}{rank}") for rank in (0, 1)] for name in ("lost", "new"))

    running, deadline = start_nodes(forked, lost, "--save_steps", "4"), time.monotonic() + 200
    try:
        while len(list(bucket.glob("*/checkpoint-4/complete-*"))) < 2:
            assert all(node.poll() is None for node in running), (lost[0] / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.005)
    finally:
        for node in running:
            kill(node)
    (kept,) = bucket.iterdir()
    assert not (kept / "finished").exists() and list((kept / "checkpoint-4").glob("pytorch_model_fsdp_0/__1_0.distcp"))
    half_written = shutil.copytree(kept / "checkpoint-4", kept / "checkpoint-23")
    (half_written / "complete-1").unlink()
    complete = max(int(f.name[11:]) for f in kept.glob("checkpoint-*") if len(list(f.glob("complete-*"))) == 2)

    running = start_nodes(forked, new, "--save_steps", "4")
    try:
        logs = [finish(folder, node) for folder, node in zip(new, running, strict=True)]
    finally:
        kill(running[1])
    assert f"Resuming from step {complete}." in logs[0] and not half_written.exists()
    trained = transformers.AutoModelForCausalLM.from_pretrained(kept).state_dict()
    for name, expected in load_file(ddp_run[0] / "model.safetensors").items():
        torch.testing.assert_close(trained[name], expected, atol=2e-4, rtol=0)


def test_a_lora_job_with_no_data_is_a_smoke_run_whose_adapters_load(inputs, tmp_path):
    options = JOB | {"parallel": "fsdp", "precision": "amp-bf16", "lora": 4, "chunked_loss": True}
    plan = dryfit.plan(inputs.model, **options, samples=8000, emit=tmp_path / "job").plans[0]
    log = finish(tmp_path / "job", start(tmp_path / "job", MASTER_PORT=free_port()))
    output = tmp_path / "job/output/smoke"
    assert json.loads((output / "trainer_state.json").read_text())["global_step"] == 20  # of 1,000
    figures = json.loads((output / "measured.json").read_text())
    assert figures["predicted"]["step_seconds"] == pytest.approx(8 / plan.samples_per_second)
    assert f"{figures['measured']['step_seconds']:.3g} s" in log and "1,000 steps" in log
    assert "the plan is for" not in log
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(output)
    assert all(weight.abs().sum() > 0 for name, weight in adapted.named_parameters() if "lora_B" in name)


SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64, "pad_token_id": 0}
GATED = {"intermediate_size": 32, "num_key_value_heads": 2}
EXPERTS = GATED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("model_type", "settings", "is_supported"),
    [
        ("llama", GATED, True),
        ("gpt2", {}, True),
        ("qwen3_moe", EXPERTS, True),
        ("gemma2", GATED | {"final_logit_softcapping": 0.1}, False),
        ("granite", GATED | {"logits_scaling": 4.0}, False),
    ],
)
def test_the_chunked_loss_is_offered_just_where_it_equals_the_plain_one(
    config_file, model_type, settings, is_supported
):
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **settings)
    assert supports_chunked_loss(dryfit.trace(config_file(config.to_dict()), seq=7)) == is_supported
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    rows = torch.randint(1, 64, (3, 7))
    labels = rows.masked_fill(torch.rand(3, 7) < 0.2, -100)

    def loss_and_gradients(**count):
        loss = model(input_ids=rows, labels=labels, **count).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    plain = [*loss_and_gradients(), *loss_and_gradients(num_items_in_batch=torch.tensor(50))]
    template("chunked_loss").use_chunked_loss(model, chunk_tokens=4)
    chunked = [*loss_and_gradients(), *loss_and_gradients(num_items_in_batch=torch.tensor(50))]
    assert all(torch.allclose(*pair, atol=1e-6) for pair in zip(plain, chunked, strict=True)) == is_supported
    assert model(input_ids=rows).logits.shape == (3, 7, 64)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".jsonl.gz", ".csv", ".parquet", ".txt"])
def test_each_format_is_packed_with_every_record_once_in_a_pass(tmp_path, suffix):
    texts, path = [" ".join(WORDS[n : n + 2]) for n in range(0, 36, 2)], tmp_path / f"data{suffix}"
    table = datasets.Dataset.from_dict({"text": texts}).to_pandas()
    {
        ".json": lambda: table.to_json(path, orient="records"),
        ".csv": lambda: table.to_csv(path),
        ".parquet": lambda: table.to_parquet(path),
        ".txt": lambda: path.write_text("\n\n".join(texts)),
    }.get(suffix, lambda: table.to_json(path, orient="records", lines=True))()
    data, seen = find_data(path), []
    for rank in (0, 1):
        arguments = SimpleNamespace(process_index=rank, world_size=2, seed=0, data_seed=None)
        rows = template("packing").PackedRows(data.source, data.suffix, word_tokenizer(), 64, 5, arguments)
        stream = iter(rows)
        packed = torch.stack([next(stream)["input_ids"] for _ in range(12)])
        assert packed.shape == (12, 5)
        seen += packed.flatten()[: rows.count_tokens()].view(-1, 3).tolist()
    assert sorted(seen) == [[3 + n, 4 + n, 2] for n in range(0, 36, 2)]


def test_chats_go_through_the_tokenizers_template(tmp_path):
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    arguments, own = SimpleNamespace(process_index=0, world_size=1, seed=0, data_seed=None), word_tokenizer()
    own.chat_template = "{% for message in messages %}w9 {{ message.content }} {% endfor %}"
    for tokenizer, expected in ((own, [12, 4, 12, 5, 12]), (word_tokenizer(), [0, 4, 0, 5, 2])):
        rows = template("packing").PackedRows(str(tmp_path / "chat.jsonl"), ".jsonl", tokenizer, 64, 5, arguments)
        assert next(iter(rows))["input_ids"].tolist() == expected


@pytest.mark.parametrize("file_count", [1, 8])
def test_a_stream_is_shared_among_processes_by_records_or_by_files(tmp_path, file_count):
    """`datasets` streams a folder as it does a repository."""
    (folder := tmp_path / "repository").mkdir()
    for number in range(file_count):
        lines = (json.dumps({"input_ids": [token]}) + "\n" for token in range(number, 32, file_count))
        (folder / f"train-{number}.jsonl").write_text("".join(lines))
    seen = []
    for rank in (0, 1):
        arguments = SimpleNamespace(process_index=rank, world_size=2, seed=0, data_seed=None)
        rows = template("packing").PackedRows(str(folder), None, None, 64, 16, arguments)
        seen += next(iter(rows))["input_ids"].tolist()
    assert sorted(seen) == list(range(32)) != seen
