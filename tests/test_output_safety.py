"""No output destroys an input, and no killed run leaves its hidden files for good."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.numpy
from small_models import TINY_LLAMA
from weight_fixtures import cache, llama, saved_llama, small_pieces  # noqa: F401
from weight_reference import contents

import dryfit
from dryfit import DryfitError, weights
from dryfit._base.files import write_atomically
from dryfit._base.folders import staged_folder
from dryfit._hardware.hardware_file import calibration_path

FACTORY = "import torch\ndef build(): return torch.nn.Linear(2, 2), torch.ones(1, 2)\n"


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def hidden_in(folder):
    return sorted(path.name for path in folder.glob(".*"))


def test_no_command_writes_over_a_file_of_a_checkpoint_or_cache_that_it_reads(cli, llama, cache, monkeypatch):
    monkeypatch.chdir(llama.parent)
    monkeypatch.setenv("HOME", str(llama.parent))
    (llama / "README.md").write_text("The model card")
    (llama / "odd").mkdir()
    (llama / "odd/part.csv").write_text("weights under a strange name")
    (llama / "extra.index.json").write_text('{"weight_map": {"a": "odd/part.csv"}}')
    (llama.parent / "soft.json").symlink_to("llama/config.json")
    (llama.parent / "hard.json").hardlink_to(llama / "model.safetensors")
    (llama.parent / "alias").symlink_to("cache")
    (llama.parent / "net.py").write_text(FACTORY)
    (llama.parent / "net.pt").write_text("what the factory loads")
    before = everything_in(llama.parent)
    for command in (
        "memory llama -o llama/config.json",
        "memory ~/llama -o llama/../llama/README.md",
        "memory llama --mib-csv llama/odd/part.csv",
        "memory llama/config.json -o llama/generation_config.json",
        "memory llama -o llama/model.safetensors.index.json",  # a new file that would change what loads
        "trace llama -o llama/model.safetensors",
        "trace net.py:build -o net.py",
        "trace net.py:build -o net.pt",
        "profile llama -o soft.json",
        "speed llama --perfetto hard.json",
        "split llama --parts 2 --device-map llama/config.json",
        "plan llama -o llama/config.json",
        "rank llama --export-table llama/config.json",
        "bench llama --log llama/model.safetensors",
        "show cache/tensor-cache.json -o cache/mlc-chat-config.json",
        "weights plan llama --quant q0f16 --manifest llama/config.json",
        "weights pack llama new --quant q0f16 -o llama/config.json",
        "weights pack llama/model.safetensors new --quant q0f16 -o llama/config.json",
        "weights pack llama cache --quant q0f16 --force -o cache/tensor-cache.json",
        "weights verify cache -o alias/tensor-cache.json",
        "weights verify cache/tensor-cache.json -o cache/dryfit-origin.json",
        "weights verify cache --model llama -o llama/config.json",
        "weights unpack cache new -o cache/ndarray-cache.json",
        "weights eval llama cache -o cache/mlc-chat-config.json",
    ):
        run = cli(*command.split())
        assert run.exit_code == 2 and "an input" in run.stderr, (command, run.stderr)
    assert everything_in(llama.parent) == before


def test_files_that_are_read_without_being_named_are_kept(tmp_path, config_file, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    blob, snapshot = tmp_path / "models--a--b/blobs/12ab", tmp_path / "models--a--b/snapshots/1/config.json"
    for path in (blob, snapshot, calibration_path()):
        path.parent.mkdir(parents=True)
    for path in (blob, calibration_path(), tmp_path / "cards.json"):
        path.write_text("{}")
    snapshot.symlink_to(blob)
    saved = config_file({"workload": {"hardware": str(tmp_path / "cards.json")}}, "saved.trace")
    for model, output in (("gpt2", snapshot), ("gpt2", calibration_path()), (saved, tmp_path / "cards.json")):
        with pytest.raises(DryfitError, match="an input"):
            dryfit.memory(model, output=output)
        assert output.read_text() == "{}"


def test_what_a_trainers_config_names_is_kept(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    named = {"model/config.json": TINY_LLAMA, "zero.json": {"zero_optimization": {}}, "a.json": [], "b.json": []}
    for name, content in named.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "job.yml").write_text("base_model: model\ndeepspeed: zero.json\ndatasets: [a.json, b.json]\n")
    for command in (*(f"memory job.yml -o {name}" for name in named), "rank job.yml -o zero.json"):
        assert "an input" in cli(*command.split()).stderr, command
    for command in ("profile --mode train", "trace", "split --mode train --parts 2"):
        assert "an input" in cli(*command.split(), "gpt2", "--data", "a.json", "-o", "a.json").stderr, command


def test_reports_may_be_written_beside_a_model_again_and_again(tmp_path, config_file):
    config_file(TINY_LLAMA)
    for _ in range(2):
        dryfit.memory(tmp_path, seq=8, output=tmp_path / "report.md", mib_csv=tmp_path / "log.csv")
        dryfit.speed(tmp_path, seq=8, gpu="l4", output=tmp_path / "speed.json", perfetto=tmp_path / "ops.json")
        dryfit.trace(tmp_path, seq=8, output=tmp_path / "step.pt")
        weights.plan(tmp_path, quant="q0f16", manifest=tmp_path / "tensor-cache.json")
    assert len(list(tmp_path.iterdir())) == 7


def test_force_replaces_only_what_dryfit_wrote(tmp_path, llama, cache):
    converted = shutil.copytree(cache, tmp_path / "converted")
    (converted / "dryfit-origin.json").unlink()
    weights.pack(llama, tmp_path / "exact", quant="q0f32")
    weights.unpack(cache, tmp_path / "restored")
    before = everything_in(tmp_path)
    for attempt in (
        lambda: weights.unpack(cache, llama, force=True),
        lambda: weights.unpack(tmp_path / "exact", llama, force=True),
        lambda: weights.unpack(cache, tmp_path / "restored", model=tmp_path / "restored", force=True),
        lambda: weights.pack(llama, converted, quant="q0f16", force=True),
    ):
        with pytest.raises(DryfitError, match="would be lost"):
            attempt()
    assert everything_in(tmp_path) == before
    assert weights.unpack(tmp_path / "exact", tmp_path / "restored", force=True).dtype == "float32"


def test_an_unmarked_folder_from_the_first_release_is_known_by_its_values(tmp_path, cache):
    restored = tmp_path / "restored"
    weights.unpack(cache, restored)
    marked = contents(restored)

    def save_unmarked(change):
        for path in restored.glob("*.safetensors"):
            tensors = {name: values + change for name, values in safetensors.numpy.load_file(path).items()}
            path.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))

    save_unmarked(change=0)
    weights.unpack(cache, restored, force=True)
    assert contents(restored) == marked
    save_unmarked(change=1)  # as fine-tuning would
    with pytest.raises(DryfitError, match="nothing shows that dryfit wrote them"):
        weights.unpack(cache, restored, force=True)


WRITER = """
import pathlib, sys
from dryfit._base.files import write_atomically
from dryfit._base.folders import staged_folder
def wait(*_):
    print(flush=True)
    sys.stdin.readline()
if sys.argv[1] == "file":
    replace = pathlib.Path.replace
    pathlib.Path.replace = lambda *paths: (wait(), replace(*paths))
    write_atomically("file", "theirs")
else:
    with staged_folder("folder") as folder:
        (folder / "part").write_text("theirs")
        wait()
"""


@pytest.fixture(params=["file", "folder"])
def writer(request, tmp_path):
    """Another process, stopped halfway through writing in `tmp_path`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, request.param], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        assert any(name.endswith(".partial") for name in hidden_in(tmp_path))
        yield process
        process.kill()


def write_file(path):
    write_atomically(path, "ours")


def write_folder(path):
    with staged_folder(path):
        pass


def test_sigterm_removes_the_partial_at_once_and_still_ends_the_process(writer, tmp_path):
    writer.terminate()
    assert (writer.wait(60), writer.stderr.read(), list(tmp_path.iterdir())) == (-signal.SIGTERM, b"", [])


@pytest.mark.parametrize("write", [write_file, write_folder])
def test_a_later_run_removes_a_killed_runs_partial(writer, tmp_path, write):
    writer.kill()
    writer.wait(60)
    write(tmp_path / "other")
    assert list(tmp_path.iterdir()) == [tmp_path / "other"]


def test_a_live_runs_partial_is_left_alone_however_old(writer, tmp_path):
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    write_file(tmp_path / "file")
    write_folder(tmp_path / "other")
    writer.communicate(b"\n", timeout=60)
    assert (writer.returncode, hidden_in(tmp_path)) == (0, [])
    assert b"theirs" in everything_in(tmp_path).values()


def test_other_machines_partials_go_after_a_day_and_other_programs_never(tmp_path):
    kept = [".a.dryfit-00000000-7-1.partial", ".download.partial", f".out.json.{os.getpid()}-1.partial"]
    old = [".b.dryfit-00000000-7-1.partial", ".out.json.999999999-1.partial"]
    for name in kept + old:
        (tmp_path / name).touch()
    for name in kept[1:] + old:
        os.utime(tmp_path / name, (0, time.time() - 25 * 3600))
    dryfit.models(output=tmp_path / "out.json")
    assert hidden_in(tmp_path) == kept
    assert json.loads((tmp_path / "out.json").read_text())["models"]
