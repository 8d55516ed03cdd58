"""What a user has after `pip install`: the wheel's own files, and no extras."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from small_models import TINY_LLAMA

import dryfit

ROOT = Path(__file__).parents[1]
NOT_INSTALLED = ("torchvision", "timm", "peft", "gpuhunt", "accelerate", "scipy", "tvm", "gguf", "pytest", "hypothesis")


def test_the_wheel_has_every_file_and_plans_without_extras(config_file, tmp_path):
    with zipfile.ZipFile(next(iter(WheelBuilder(str(ROOT)).build(directory=str(tmp_path))))) as wheel:
        wheel.extractall(tmp_path / "site")
        sources = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= set(wheel.namelist())
    script = f"import sys; sys.modules.update(dict.fromkeys({NOT_INSTALLED}))"
    script += "; import dryfit._cli.main as m; print(m); m.main()"
    job = [
        "plan",
        config_file(TINY_LLAMA),
        "--tokens",
        "1e6",
        "--gpu",
        "l4",
        "--gpus",
        "1",
        "-o",
        "p.html",
        "--emit",
        "job",
    ]
    settings = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    run = subprocess.run(
        [sys.executable, "-c", script, *job, "--no-cache"], cwd=tmp_path, env=settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert str(tmp_path / "site") in run.stdout and "Memory of the plan" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("timm", "vision", lambda _: dryfit.profile("timm:resnet18", no_cache=True)),
        ("torchvision", "vision", lambda _: dryfit.profile("torchvision:resnet18", no_cache=True)),
        ("peft", "lora", lambda model: dryfit.memory(model, lora=4, no_cache=True)),
        ("gpuhunt", "prices", lambda _: dryfit.hardware(live_prices=True)),
    ],
)
def test_a_missing_extra_names_the_line_that_installs_it(config_file, monkeypatch, package, extra, use):
    dryfit.profile(model := config_file(TINY_LLAMA), no_cache=True)  # so that transformers loads with all in place
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(dryfit.DryfitError, match=rf"pip install 'dryfit\[{extra}\]'"):
        use(model)
