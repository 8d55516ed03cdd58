"""Nothing is lost: bad weights, killed runs, full disks, and folders that hold something."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import filelock
import pytest
import torch
from weight_fixtures import cache, llama, saved_llama, small_pieces  # noqa: F401
from weight_reference import contents, edit_json, edit_tensors, save_model

from dryfit import DryfitError, weights

MATRIX, VECTOR = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def pack_apart(prelude, *arguments):
    code = f"{prelude}\nfrom dryfit._commands.weights.cli import app\napp()"
    command = [sys.executable, "-c", code, "pack", *arguments, "--quant", "q0f16", "--force"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", [MATRIX, VECTOR])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_nan_and_infinity_are_refused_by_name(tmp_path, llama, name, dtype, value):
    def spoil(tensors):
        tensors[name] = tensors[name].to(dtype)
        tensors[name].view(-1)[-1] = value

    edit_tensors(llama, spoil)
    for options in ({"quant": "q4f16_1"}, {"quant": "q4f32_1", "legacy": True}, {"quant": "q4f32_1", "method": "mlc"}):
        with pytest.raises(DryfitError, match=f"{name} holds NaN or infinite"):
            weights.pack(llama, tmp_path / "cache", **options)
    assert names_in(tmp_path) == ["llama"]


@pytest.mark.parametrize("name", [MATRIX, VECTOR])
def test_values_past_float16_need_a_float32_scheme(tmp_path, llama, name):
    edit_tensors(llama, lambda tensors: tensors[name].view(-1)[3:4].fill_(-65520))
    with pytest.raises(DryfitError, match=f"{name} reaches 65,520, past float16"):
        weights.pack(llama, tmp_path / "cache", quant="q4f16_1")
    weights.pack(llama, tmp_path / "cache", quant="q4f32_1")
    assert weights.verify(tmp_path / "cache").ok


@pytest.mark.parametrize("name", ["transformer.ln_f.weight", "transformer.ln_f.bias", "lm_head.weight"])
@pytest.mark.parametrize("value", [float("nan"), 1e5])
def test_rewriting_the_head_hides_no_bad_value(tmp_path, name, value):
    save_model(tmp_path / "model", "gpt2", tied=False)
    edit_tensors(tmp_path / "model", lambda tensors: tensors[name].view(-1)[3:4].fill_(value))
    with pytest.raises(DryfitError, match=name):
        weights.pack(tmp_path / "model", tmp_path / "cache", quant="q4f16_1")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-1], "does not hold what its header says"),
        (lambda content: (2**60).to_bytes(8, "little") + content[8:], "does not hold what its header says"),
        (lambda content: content.replace(b"[101,36]", b"[999,99]"), "does not hold what its header says"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_checkpoint_that_cannot_hold_its_sizes(tmp_path, llama, spoil, message):
    (llama / "model.safetensors").write_bytes(spoil((llama / "model.safetensors").read_bytes()))
    with pytest.raises(DryfitError, match=message):
        weights.pack(llama, tmp_path / "cache", quant="q4f16_1")


def test_pickles_and_an_index_that_leaves_the_folder(tmp_path, llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(DryfitError, match="loads no pickle"):
        weights.pack(llama, tmp_path / "cache", quant="q4f16_1")
    (llama / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(DryfitError, match="leaves the folder"):
        weights.pack(llama, tmp_path / "cache", quant="q4f16_1")


@pytest.mark.parametrize("replaces", [False, True])
def test_a_killed_pack_leaves_nothing_that_looks_whole(tmp_path, llama, cache, replaces):
    before, target = contents(cache), cache if replaces else tmp_path / "new"
    dying = "import os, dryfit._commands.weights.shards as shards\nshards.md5_of = lambda path: os.kill(os.getpid(), 9)"
    assert pack_apart(dying, llama, target).returncode == -signal.SIGKILL
    assert contents(cache) == before
    assert target.exists() == replaces
    assert [path.parent for path in tmp_path.rglob("tensor-cache.json")] == [cache]
    weights.pack(llama, target, quant="q3f16_1", force=True)  # which clears up
    assert names_in(tmp_path) == sorted({"cache", "llama", target.name})


def test_a_write_that_the_system_refuses_midway(tmp_path, llama, cache):
    before = contents(cache)
    limited = "import resource as r, sys; sys.dont_write_bytecode = True; r.setrlimit(r.RLIMIT_FSIZE, (20000, 20000))"
    run = pack_apart(limited, llama, cache)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "nothing was changed" in run.stderr
    assert (contents(cache), names_in(tmp_path)) == (before, ["cache", "llama"])


@pytest.mark.parametrize(
    "where", ["dryfit._commands.weights.shards._write_block", "os.fsync", "pathlib.Path.write_text"]
)
def test_a_disk_that_fills_up(tmp_path, llama, cache, monkeypatch, where):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(cache)
    monkeypatch.setattr(where, full)
    for target in (cache, tmp_path / "new"):
        with pytest.raises(DryfitError, match=r"No space left on device\. Make room"):
            weights.pack(llama, target, quant="q0f16", force=True)
    assert (contents(cache), names_in(tmp_path)) == (before, ["cache", "llama"])


def test_a_disk_that_is_too_small_is_refused_at_once(tmp_path, llama, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(DryfitError, match="its disk has 100 B free"):
        weights.pack(llama, tmp_path / "cache", quant="q0f16")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_force_replaces_a_cache_and_no_old_shard_stays(tmp_path, llama, cache, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("dryfit._base.folders._exchanged", lambda *folders: False)
    with pytest.raises(DryfitError, match="--force"):
        weights.pack(llama, cache, quant="q3f16_1")
    monkeypatch.setattr("dryfit._commands.weights.layout.SHARD_CAP_BYTES", 2**20)
    result = weights.pack(llama, cache, quant="q3f16_1", force=True)
    assert (names_in(cache), len(result.shards)) == (result.files, 1)
    assert names_in(tmp_path) == ["cache", "llama"]


def test_force_removes_no_other_file(llama, cache):
    (cache / "README.md").write_text("mine")
    before = contents(cache), contents(llama)
    for target in (cache, llama):
        with pytest.raises(DryfitError, match="would be lost"):
            weights.pack(llama, target, quant="q0f16", force=True)
    with pytest.raises(DryfitError, match="would be lost"):
        weights.unpack(cache, cache, force=True)
    assert (contents(cache), contents(llama)) == before


def test_two_runs_do_not_share_a_folder(tmp_path, llama):
    with filelock.FileLock(tmp_path / ".new.lock"), pytest.raises(DryfitError, match="Another run"):
        weights.pack(llama, tmp_path / "new", quant="q0f16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"dataPath": "../llama/model.safetensors"}, "leaves the folder"), ({"nbytes": 2**50}, "truncated")],
)
def test_unpack_and_eval_refuse_a_faulty_cache(tmp_path, llama, cache, changes, message):
    edit_json(cache / "tensor-cache.json", lambda manifest: manifest["records"][0].update(changes))
    with pytest.raises(DryfitError, match=message):
        weights.unpack(cache, tmp_path / "restored")
    with pytest.raises(DryfitError, match=message):
        weights.eval(llama, cache)
    assert names_in(tmp_path) == ["cache", "llama"]
