import csv
import json
from xml.etree import ElementTree

import pytest
from small_models import LLAMA, linear
from torch import nn

import dryfit
from dryfit._report import units

COMMANDS = {
    "profile": "params forward_flops backward_flops layers uncounted_ops",
    "memory": "peak_allocated_bytes peak_reserved_bytes fits headroom_bytes max_batch breakdown timeline",
    "speed": "step_seconds step_seconds_low step_seconds_high samples_per_second",
    "plan": "plans",
    "rank": "systems",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_and_writes_every_format(cli, config_file, tmp_path, command):
    trace = tmp_path / "llama.trace"
    assert cli("trace", config_file(LLAMA), "--seq", 32, "-o", trace).exit_code == 0
    arguments = (command, trace, "--gpu", "l4")
    printed = json.loads(cli(*arguments, "--json").stdout)
    assert printed.keys() >= {
        *COMMANDS[command].split(),
        "format_version",
        "workload",
        "assumptions",
        "warnings",
        "basis",
    }
    assert printed == getattr(dryfit, command)(trace, gpu="l4").to_dict()
    files = {suffix: tmp_path / f"out.{suffix}" for suffix in ("json", "csv", "md", "html", "svg", "png")}
    for path in files.values():
        assert cli(*arguments, "-o", path).exit_code == 0
    assert json.loads(files["json"].read_text()) == printed
    assert len({len(row) for row in csv.reader(files["csv"].read_text().splitlines())}) == 1
    assert "| :-- |" in files["md"].read_text()
    assert ElementTree.parse(files["svg"]).getroot().tag.endswith("svg")
    assert files["png"].read_bytes().startswith(b"\x89PNG")
    page = files["html"].read_text()
    assert ("<svg" in page, page.count("<script"), "src=" in page) == (True, 1, False)  # the one that sorts tables


def test_the_tree_folds_repeated_blocks_and_prints_the_convention(cli):
    lines = cli("profile", "gpt2", "--depth", 3).stdout.splitlines()
    rows = [line.split()[0] for line in lines if "GPT2" in line]
    assert rows == ["(model)", "transformer", "0–11"]
    assert any("291,648,307,200" in line for line in lines)
    assert any("2 x the multiply-adds" in line for line in lines)
    assert "aten.addmm" in cli("profile", "gpt2", "--by", "operator").stdout


def test_blocks_that_differ_are_not_folded(tmp_path):
    model = nn.Sequential(linear(4, 4), linear(4, 4), linear(4, 5), linear(5, 4))
    dryfit.profile(model, input="4", output=tmp_path / "p.md")
    cells = [
        line.split("|")[1].replace("&nbsp;", "").strip()
        for line in (tmp_path / "p.md").read_text().splitlines()
        if "Linear" in line
    ]
    assert cells == ["0–1 ×2", "2", "3"]


def test_names_stay_text_everywhere(cli, config_file, tmp_path):
    name = "=<img src=x>|[bold]$\\frac$\x1b[31m"
    table = config_file([{"name_gpu": name, "watt": 1, "price": 1, "net": 1}])
    assert "[bold]" in (printed := cli("rank", "--table", table).stdout)
    assert "\x1b" not in printed
    for suffix in ("csv", "md", "html", "svg"):
        dryfit.rank(table=table, output=tmp_path / f"out.{suffix}")
    assert list(csv.reader((tmp_path / "out.csv").open()))[1][0] == "'" + name.replace("\x1b", r"\x1b")
    assert "\\<img src=x\\>\\|" in (tmp_path / "out.md").read_text()
    assert "<img" not in (tmp_path / "out.html").read_text()
    assert any("$\\frac$" in text for text in ElementTree.parse(tmp_path / "out.svg").getroot().itertext())


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken.json").mkdir()
    with pytest.raises(dryfit.DryfitError, match="Cannot write"):
        dryfit.models(output=tmp_path / "taken.json")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.json"]


@pytest.mark.parametrize(
    ("formatted", "expected"),
    [
        (units.size(1536), "1.50 KiB"),
        (units.count(999_600), "1.00 M"),
        (units.duration(0.09996), "100 ms"),
        (units.dollars(12_345), "$12,300"),
        (units.dollars(0.004567), "$0.00457"),
    ],
)
def test_figures_keep_three_digits(formatted, expected):
    assert formatted == expected
