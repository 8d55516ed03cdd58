import json
import subprocess
import sys
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import LLAMA, Net, linear
from torch import nn

import dryfit


@pytest.fixture
def saved(config_file, tmp_path):
    dryfit.trace(config_file(LLAMA), seq=16, precision="bf16", gpu="a100", output=tmp_path / "llama.trace")
    return tmp_path / "llama.trace"


@pytest.mark.parametrize(
    "captured", [{"precision": "amp-bf16", "checkpointing": True}, {"mode": "generate", "new_tokens": 9}, {"lora": 4}]
)
def test_a_saved_trace_gives_the_models_own_results(config_file, tmp_path, captured):
    model, path = config_file(LLAMA), tmp_path / "saved.json"
    captured = {"mode": "train", "seq": 16} | captured
    dryfit.trace(model, output=path, **captured)
    later = {"gpu": "rtx-4090", "gpus": 2, "parallel": "tensor", "optimizer": "sgd"}
    for command in (dryfit.profile, dryfit.memory, dryfit.speed):
        assert command(path, **later) == command(model, **captured, **later)


@pytest.mark.parametrize(
    "options",
    [{"seq": 32}, {"batch": 2}, {"precision": "fp32"}, {"mode": "infer"}, {"checkpointing": True}, {"lora": 2}],
)
def test_flags_that_would_change_the_trace_are_refused(saved, options):
    with pytest.raises(dryfit.DryfitError, match=f"--{next(iter(options))} would change the trace"):
        dryfit.memory(saved, **options)


def test_a_card_with_other_kernels_is_refused_or_warned_of(saved, config_file, tmp_path):
    assert not dryfit.memory(saved, gpu="rtx-3090", seq=16).warnings
    assert "another card" in dryfit.memory(saved, gpu="h100").warnings[0]
    dryfit.trace(config_file(LLAMA | {"head_dim": 20}), seq=8, precision="fp16", output=tmp_path / "odd.trace")
    with pytest.raises(dryfit.DryfitError, match="other kernels"):  # where this head size has no fused kernel
        dryfit.memory(tmp_path / "odd.trace", gpu="t4")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.update(format_version=99), "Upgrade dryfit"),
        (lambda stored: stored.pop("ops"), "damaged"),
        (lambda stored: stored["storages"].pop(), "damaged"),
        (lambda stored: stored["kernels"].pop(), "damaged"),
        (lambda stored: stored["ops"].extend(stored["ops"]), "allocates twice"),
    ],
)
def test_a_damaged_or_newer_file_is_named(saved, damage, message):
    stored = json.loads(saved.read_text())
    damage(stored)
    saved.write_text(json.dumps(stored))
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(saved)


@pytest.mark.parametrize("arguments", [["--help"], ["hardware"], ["plan", "{}", "--gpu", "a100"]])
def test_these_commands_import_no_torch(saved, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "dryfit", *(part.format(saved) for part in arguments)]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "dryfit._cli.main" in names
    assert not names & {"torch", "transformers", "matplotlib"}


@settings(max_examples=12)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.text(min_size=1), st.sampled_from(["train", "infer"]))
def test_any_trace_and_its_results_survive_saving(shown, tmp_path_factory, widths, name, mode):
    layers = [nn.Sequential(nn.Linear(inward, outward), nn.GELU()) for inward, outward in pairwise(widths)]
    model, path = (
        nn.Sequential(OrderedDict({f"_{name}".replace(".", ""): nn.Sequential(*layers)})),
        tmp_path_factory.mktemp("trace") / "saved",
    )
    trace = dryfit.trace(model, input=str(widths[0]), mode=mode, output=path)
    for command in (dryfit.profile, dryfit.memory, dryfit.speed):
        result = command(trace, gpu="l4")
        assert command(path, gpu="l4") == result == shown(result.to_json())


def test_a_module_that_is_cast_in_forward_keeps_its_gradients(tmp_path):
    """Switch Transformers casts its router so, which gives the router's weight a new storage."""
    model = Net(lambda m, x: m.router.to(torch.float64)(x.double()), router=linear(8, 4))
    dryfit.trace(model, args=(torch.ones(2, 8),), output=tmp_path / "trace")
    assert dryfit.memory(tmp_path / "trace", gpus=2).timeline[-1].contents.optimizer_state > 0
