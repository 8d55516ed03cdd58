"""Options are declared once, and each is honoured, refused or warned of."""

import inspect
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import get_args

import generated
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dryfit
from dryfit._base.errors import WorkloadError
from dryfit._workload.consumer import FIRST_RELEASE_OPTIONS
from dryfit._workload.mesh import dtypes_of
from dryfit._workload.precision import DTYPES, Precision
from dryfit._workload.workload import OPTIONS, Workload

ROOT = Path(__file__).parents[1]
TRACE = ROOT / "tests/stored/v1/trace.json"  # a training step of two linear layers, on 4 samples
COMMANDS = {
    "profile": {},
    "memory": {},
    "speed": {"gpu": "l4"},
    "split": {"parts": 2},
    "rank": {"gpu": "l4", "max_gpus": 1},
    "plan": {"gpu": "l4", "max_gpus": 1},
    "trace": {},
}


def run(command, model=None, **options):
    """On a small model of two blocks, unless another is given."""
    if model is None:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)))
        options = {"args": (torch.ones(4, 64),), "batch": 4} | options
    return getattr(dryfit, command)(model, **COMMANDS.get(command, {}) | options)


def ignored(result):
    return [warning for warning in result.warnings if " ignored: " in warning]


def without_warnings(result):
    return result.to_dict() | {"warnings": None}


def test_the_generated_files_are_current():
    assert [path.name for path, text in generated.files().items() if path.read_text() != text] == [], (
        "run tests/generated.py"
    )


def test_the_first_releases_options_are_those_that_it_stored():
    assert json.loads(TRACE.read_text())["workload"].keys() - {"model"} == FIRST_RELEASE_OPTIONS


NEW_OPTION = """    dropout: Annotated[
        float | None, Field(ge=0, lt=1), WorkloadOption("Odd rate.", group="optimizer", stage="capture")
    ] = None
    spill: Annotated[
        Literal["weights"] | None, WorkloadOption("Odd place.", group="optimizer", stage="rewrite")
    ] = None
"""
USES_NEW_OPTION = """
    import sys
    import generated
    from typer.testing import CliRunner
    import dryfit
    from dryfit._cli.app import app
    from dryfit._commands.plan.emit.launchable import check_launchable
    from dryfit._predict.traces import _key
    from dryfit._workload.workload import Workload

    def cli(*words):
        done = CliRunner().invoke(app, [words[0], sys.argv[1], *words[1:]], catch_exceptions=False)
        return done.exit_code, done.output

    status, printed = cli("memory", "--spill", "weights", "--json")
    assert status == 0 and '"spill": "weights"' in printed, printed
    assert dryfit.memory(sys.argv[1], spill="weights").workload.flags()[-2:] == ["--spill", "weights"]
    assert "Odd place" in cli("memory", "--help")[1] and "Odd place" in dryfit.memory.__doc__
    assert "--spill cannot be 'x'" in cli("memory", "--spill", "x")[1]
    assert "--dropout cannot be 1.5" in cli("memory", "--dropout", "1.5")[1]
    assert "--dropout would change the trace" in cli("memory", "--dropout", "0.5")[1]

    plain = Workload(model="")
    assert _key(plain.replace(dropout=0.5), False) != _key(plain, False)
    assert _key(plain.replace(spill="weights"), False) == _key(plain, False)
    assert all("spill" in generated.files()[path] for path in (generated.KEYWORDS, generated.MANUAL))

    for command in ("profile", "speed", "rank", "plan", "bench", "split --parts 2", "trace -o never"):
        status, printed = cli(*command.split(), "--spill", "weights")
        assert status == 2 and f"{command.split()[0]} cannot honour --spill" in printed, printed
        assert "Odd place" not in cli(*command.split(), "--help")[1]
    assert "A real run cannot honour --spill" in cli("memory", "--spill", "weights", "--measure")[1]
    try:
        check_launchable(plain.replace(spill="weights"))
    except dryfit.DryfitError as error:
        print(error)
"""


def test_a_new_option_needs_only_its_declaration_and_a_consumer_that_honours_it(tmp_path):
    """Two options are declared in a copy of the source, and `memory` alone says that it honours them."""
    package = shutil.copytree(ROOT / "src/dryfit", tmp_path / "dryfit")
    for name, old, new in (
        ("_workload/workload.py", "\n    def replace(", NEW_OPTION + "\n    def replace("),
        ("_commands/memory/api.py", "honours=", 'honours={"dropout", "spill"} | '),
    ):
        (package / name).write_text((package / name).read_text().replace(old, new))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(USES_NEW_OPTION), TRACE],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "tests"))), "COLUMNS": "200"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "--emit cannot honour --spill" in done.stdout


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [(["--help"], ("torch", "numpy", ".api")), (["plan", "--help"], ("torch", "rank.api", "bench.api"))],
)
def test_help_imports_no_other_work(words, unwanted):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); import dryfit.__main__"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert "Usage" in done.stdout
    loaded = [name for name in done.stderr.split() if name.startswith("dryfit") or "." not in name]
    assert [name for name in loaded if name.endswith(unwanted)] == []


def test_help_shows_each_commands_own_options_and_defaults(cli):
    def text(command):
        return " ".join(cli(command, "--help").stdout.replace("│", " ").split())

    assert "Default: infer" in text("profile") and "Default: train" in text("memory")
    assert "--parallel" in text("memory") and "--parallel" not in text("profile")
    assert "max_gpus: The most GPUs to use. Default: 1024." in dryfit.plan.__doc__
    assert str(inspect.signature(dryfit.memory).parameters["steps"]) == "steps: int | None = None"


@pytest.mark.parametrize("command", COMMANDS)
def test_an_optimizer_outside_training_warns_and_is_not_recorded(command):
    result = run(command, mode="infer", optimizer="sgd")
    assert len(ignored(result)) == 1 and ignored(result)[0].startswith("--optimizer sgd was ignored")
    assert result.workload.optimizer == "adamw"


@pytest.mark.parametrize(
    ("command", "kept", "in_vain", "named"),
    [
        ("profile", {}, {"parallel": "tensor"}, "--parallel tensor was"),
        ("profile", {}, {"parallel": "tensor", "gpus": 4}, "--gpus 4 and --parallel tensor were"),
        ("profile", {"gpu": "l4"}, {"compile": True}, "--compile was"),
        ("profile", {"mode": "train"}, {"accumulate": 8, "keep_grads": True}, "--accumulate 8 and --keep-grads"),
        ("profile", {"mode": "train"}, {"parallel": "pipeline=2", "microbatches": 4}, "--microbatches 4"),
        ("memory", {}, {"parallel": "fsdp"}, "--parallel fsdp was"),
        ("memory", {"mode": "infer"}, {"parallel": "pipeline", "microbatches": 4}, "--microbatches 4"),
        ("rank", {"gpus": 1}, {"parallel": "fsdp"}, "--parallel fsdp was"),
        ("speed", {"gpus": 2, "parallel": "ddp"}, {"parallel": "ddp=2,tensor"}, "tensor in --parallel"),
        ("split", {}, {"parallel": "tensor"}, "tensor in --parallel"),
        ("speed", {}, {"channels_last": True}, "--channels-last was"),
        ("speed", {}, {"attention": "sdpa"}, "--attention sdpa was"),
    ],
)
def test_an_ignored_option_warns_and_changes_nothing_else(command, kept, in_vain, named):
    plain, warned = run(command, **kept), run(command, **kept | in_vain)
    assert not ignored(plain) and named in " ".join(ignored(warned))
    assert without_warnings(warned) == without_warnings(plain)


def test_options_that_a_model_does_use_do_not_warn():
    class Attends(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    for attention in ("eager", "sdpa"):
        result = run("profile", Attends(), args=(torch.ones(1, 2, 8, 16),), attention=attention)
        assert not ignored(result) and result.workload.attention == attention
    result = run("profile", nn.Conv2d(3, 8, 3), input="3x16x16", image=16, channels_last=True)
    assert not ignored(result) and result.workload.channels_last


def test_a_model_that_makes_its_own_inputs_warns_of_others():
    result = run("profile", "uniskip", seq=4, image=32, input="3x8x8")
    assert [warning.split()[0] for warning in ignored(result)] == ["--image", "--input"]
    assert (result.workload.image, result.workload.input) == (None, ())


def test_profile_keeps_the_parallelism_that_changes_its_ops():
    sharded = run("profile", precision="amp-bf16", parallel="fsdp=2")
    assert sharded.bytes_moved < run("profile", precision="amp-bf16").bytes_moved  # no weight is cast
    assert "made the weights 16-bit" in sharded.warnings[0]


def test_bench_warns_of_what_its_phases_do_not_run():
    options = {"optimizer": "sgd", "accumulate": 2, "device": "cpu", "time_budget": 0.01}
    passes, step = run("bench", **options), run("bench", **options, phase="step")
    assert len(ignored(passes)) == 2 and (passes.workload.optimizer, passes.workload.accumulate) == ("adamw", 1)
    assert not ignored(step) and (step.workload.optimizer, step.workload.accumulate) == ("sgd", 2)


def test_emit_warns_of_what_trainer_lacks(tmp_path):
    plan = run("plan", keep_grads=True, emit=tmp_path / "job")
    assert "--emit" in ignored(plan)[0] and "--keep-grads" in plan.plans[0].flags


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_the_flags_of_a_plan_or_a_trace_do_not_warn(cli, tmp_path, mode):
    path = tmp_path / "saved"
    asked = {"mode": mode, "optimizer": "sgd", "channels_last": True}
    traced = run("trace", **asked, parallel="pipeline=2", microbatches=2, output=path)
    rows = dryfit.plan(path, gpu="l4", max_gpus=2).plans
    for flags in (traced.workload.flags(), *(row.flags for row in rows)):
        for command in ("memory", "speed"):
            assert "ignored" not in cli(command, path, "--gpu", "l4", *flags, "--json").stdout, flags
            assert cli(command, path, "--gpu", "l4", *flags).exit_code == 0
    profile = dryfit.profile(path)
    assert rows and not ignored(profile) and profile.workload.gpus == 1
    assert ignored(dryfit.memory(path, channels_last=True))  # the flags that made it are still accepted


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        *((f"{c} --gpus 1 --parallel fsdp=8", "multiplies to 8") for c in ("memory", "profile", "plan", "rank")),
        ("speed --gpu l4 --gpus 1 --parallel ddp=2,tensor", "multiplies to 2"),
        ("split --parts 2 --gpus 1", "2 stages need 2 GPUs"),
        ("memory --parallel pipeline=2 --microbatches 4 --accumulate 1", "Drop --accumulate"),
        ("plan --parallel fsdp=8 --max-gpus 4", "--max-gpus is 4"),
        ("plan --gpus 2 --accumulate 2 --global-batch 64", "make 16"),
        ("rank --gpus 8 --max-gpus 4", "--max-gpus is 4"),
        ("rank --parallel ddp=8 --max-gpus 4", "--max-gpus is 4"),
    ],
)
def test_a_contradiction_exits_2(cli, flags, said):
    command, *rest = flags.split()
    done = cli(command, TRACE, *rest)
    assert done.exit_code == 2 and said in done.stderr


def test_a_count_that_is_left_out_is_no_contradiction():
    assert (
        run("memory", parallel="fsdp=8").workload.gpus == run("memory", parallel="fsdp=8", gpus=None).workload.gpus == 8
    )
    with pytest.raises(WorkloadError, match="multiplies to 8"):
        run("memory", parallel="fsdp=8", gpus=1)
    with pytest.raises(WorkloadError, match="no side of 32"):
        run("profile", nn.Conv2d(3, 8, 3), input="3x16x16", image=32)


def test_new_parallelism_replaces_a_saved_traces():
    saved = run("trace", parallel="pipeline=2,ddp=2", microbatches=4, schedule="gpipe")
    for options, expected in [
        ({"gpus": 1}, (1, None, None, 4)),
        ({"parallel": "FSDP = 2"}, (2, "fsdp", None, 4)),
        ({"parallel": "fsdp"}, (4, "fsdp", None, 4)),
        ({"parallel": "Pipeline=2"}, (2, "pipeline", "gpipe", 4)),
    ]:
        result = dryfit.memory(saved, **options)
        found = result.workload
        assert (found.gpus, found.parallel, found.schedule, found.accumulate) == expected and not ignored(result)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"batch": -3}, "--batch cannot be -3"),
        ({"precision": "nope"}, "--precision cannot be 'nope'"),
        ({"gpus": None}, "--gpus cannot be None"),
        ({"bacth": 2}, "Did you mean batch"),
    ],
)
def test_replace_refuses_bad_values_and_names(change, said):
    with pytest.raises(WorkloadError, match=said):
        Workload(model="").replace(**change)


VALUES = st.one_of(st.none(), st.booleans(), st.integers(-1, 70), st.sampled_from(["2", "sgd", "a, b", ("a",), 2**25]))


@given(st.lists(st.tuples(st.sampled_from(sorted(OPTIONS.keys() - {"microbatches"})), VALUES), min_size=5, max_size=9))
def test_replace_validates_as_the_constructor_does(changes):
    for name, value in changes:
        try:
            built = Workload(model="", **{name: value})
        except ValueError:
            with pytest.raises(WorkloadError):
                Workload(model="").replace(**{name: value})
        else:
            replaced = Workload(model="").replace(**{name: value})
            assert replaced == built and hash(replaced) == hash(built)


def test_what_exceeds_a_flags_limit_without_being_given_still_works():
    many = run("profile", nn.Linear(2, 2), args=(torch.empty(2**25, 2, device="meta"),))
    assert many.forward_flops == 2 * 2**25 * 2 * 2
    wide = nn.Linear(2**17, 2**17, device="meta")  # one remedy would double the GPUs
    assert run("memory", wide, input=str(2**17), gpu="t4", gpus=2**16, parallel="fsdp").fits is False


def test_each_precision_has_its_dtypes():
    assert set(DTYPES) == set(get_args(Precision))
    amp = Workload(model="", precision="amp-fp16")
    assert dtypes_of(amp)[:4] == ("float32", "float16", "float32", "float32")
    assert dtypes_of(amp.replace(parallel="fsdp=2"))[:4] == ("float16", "float16", "float16", "float32")
    assert [precision for precision, dtypes in DTYPES.items() if dtypes.scales_loss] == ["amp-fp16", "mixed-fp16"]
