"""Programs written against a release keep working, and what users stored with one keeps opening."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import typer
from public_surface import PROMISED, surface
from safetensors.numpy import load_file

import dryfit
from dryfit._cli.app import app
from dryfit._commands.show.result_kinds import KINDS
from dryfit._workload.keywords import WorkloadOptions

VERSIONS = sorted((Path(__file__).parent / "stored").glob("v*"))
RESULTS = [path for folder in VERSIONS for path in sorted((folder / "results").glob("*.json"))]


def test_the_public_surface_is_as_promised():
    promised, present = set(PROMISED.read_text().splitlines()), surface()
    assert sorted(promised - present) == [], "users rely on these"
    assert sorted(present - promised) == [], "if users need these for good, run tests/public_surface.py"


def test_each_command_is_a_function_and_each_flag_a_keyword():
    commands = typer.main.get_command(app).commands
    for module, group in ((dryfit, commands), (dryfit.weights, commands["weights"].commands)):
        for name in group.keys() - {"weights"}:
            keywords = set(inspect.signature(getattr(module, name)).parameters)
            keywords |= set(WorkloadOptions.__annotations__) if "workload" in keywords else set()
            assert {parameter.name for parameter in group[name].params} - keywords <= {"json", "debug"}, name


def holds(whole, part):
    """A later version may add keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items() if key != "format_version")
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


def test_each_kind_of_result_has_a_stored_file_of_its_present_version():
    stored = {
        (content["format"], content["format_version"]) for content in (json.loads(p.read_text()) for p in RESULTS)
    }
    assert stored >= {(name, kind.model_fields["format_version"].default) for name, kind in KINDS.items()}


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_stored_result_opens_whole_and_a_newer_one_says_to_upgrade(cli, shown, tmp_path, path):
    content = json.loads(path.read_text())
    assert holds(dryfit.show(path).to_dict(), content)
    assert cli("show", path, "-o", tmp_path / "page.html").exit_code == 0
    if content["format"] not in ("dryfit-comparison", "dryfit-models", "dryfit-files"):
        assert {row.ratio for row in dryfit.compare(path, path).rows} == {1}
    with pytest.raises(dryfit.DryfitError, match="Upgrade dryfit"):
        shown(json.dumps(content | {"format_version": 99, "workload": "of another shape"}))


def test_what_a_later_release_adds_is_named(shown):
    content = json.loads((VERSIONS[-1] / "results/speed.json").read_text())
    opened = shown(json.dumps(content | {"carbon": 1}))
    assert opened.step_seconds == content["step_seconds"] and "left out: carbon" in opened.warnings[-1]
    with pytest.raises(dryfit.DryfitError, match="Upgrade dryfit"):
        shown(json.dumps(content | {"format": "dryfit-carbon"}))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_trace_gives_its_models_figures(folder, tmp_path):
    """It is of a training step of Linear(64, 32), GELU, Linear(32, 8) on 4 samples."""
    profile = dryfit.profile(folder / "trace.json")
    assert (profile.params, profile.forward_flops) == (65 * 32 + 33 * 8, 2 * 4 * (64 * 32 + 32 * 8))
    assert profile.backward_flops == 2 * 4 * (64 * 32 + 2 * 32 * 8)
    assert dryfit.memory(folder / "trace.json", gpu="l4", gpus=2).fits
    assert dryfit.split(folder / "trace.json", parts=2).stages[0].params == 65 * 32
    (tmp_path / "newer").write_text(
        json.dumps(json.loads((folder / "trace.json").read_text()) | {"format_version": 99})
    )
    with pytest.raises(dryfit.DryfitError, match="Upgrade dryfit"):
        dryfit.show(tmp_path / "newer")


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_calibration_still_predicts(folder):
    path = folder / "results/calibration.json"
    speed = dryfit.speed(folder / "trace.json", hardware=path, gpu="local")
    assert 10 < speed.step_seconds / dryfit.show(path).host_op_seconds < 1000  # a step has dozens of tiny ops


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_weight_cache_verifies_and_unpacks(folder, tmp_path):
    """Its tokens' table has -7/8 to 7/8 in each row, in steps that 4 bits hold exactly."""
    assert dryfit.weights.verify(folder / "cache").ok
    dryfit.weights.unpack(folder / "cache", tmp_path / "model")
    table = load_file(tmp_path / "model/model.safetensors")["model.embed_tokens.weight"]
    assert table.tolist() == [[((row + column) % 15 - 7) / 8 for column in range(32)] for row in range(16)]
    origin = shutil.copytree(folder / "cache", tmp_path / "newer") / "dryfit-origin.json"
    origin.write_text(json.dumps(json.loads(origin.read_text()) | {"format_version": 99}))
    with pytest.raises(dryfit.DryfitError, match="Upgrade dryfit"):
        dryfit.weights.verify(tmp_path / "newer")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("trace.json", "aten.view", "aten.convolution"),
        ("trace.json", "aten.detach", "aten.mm"),
        ("trace.json", "dryfit.enter", "dryfit.gradient_ready"),
        ("results/calibration.json", "aten.clone", "aten.convolution"),
        ("results/profile.json", '"depth":1', '"depth":1000000000000'),
        ("results/memory.json", '"event":"peak"', '"event":"module"'),
        ("results/weights-eval.json", '"source_perplexity":null', '"source_perplexity":1'),
    ],
)
def test_a_stored_file_that_was_tampered_with_gets_one_line(cli, tmp_path, name, old, new):
    (tmp_path / "file").write_text((VERSIONS[0] / name).read_text().replace(old, new))
    run = (
        cli("hardware", "--hardware", tmp_path / "file")
        if "calibration" in name
        else cli("show", tmp_path / "file", "-o", tmp_path / "x.svg")
    )
    assert (run.exit_code, run.stderr.count("\n")) == (2, 1) and re.search("damaged|do not agree", run.stderr)
