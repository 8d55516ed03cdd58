"""Bad flags, interrupted runs, closed pipes and hostile names."""

import csv
import json
import os
import signal
import stat
import subprocess
import sys
import unicodedata
from xml.etree import ElementTree

import pytest
from small_models import TINY_LLAMA, linear
from torch import nn
from user_files import BENCH_LOG, MEMORY_LOG, TEXTS

import dryfit
from dryfit._base.printable import printable

COMMAND = [sys.executable, "-m", "dryfit"]
NUMERIC_FLAGS = {
    "memory": "batch seq image new-tokens gpus gpus-per-node microbatches chunks accumulate lora steps",
    "plan": "tokens samples epochs global-batch budget deadline max-gpus",
    "rank": "batch max-gpus max-watts max-price",
    "split": "batch parts",
    "bench": "batch time-budget",
    "show": "samples-per-step",
}


@pytest.mark.parametrize("command", NUMERIC_FLAGS)
def test_numbers_outside_their_limits_are_refused_before_the_model_is_looked_for(cli, command):
    for name in NUMERIC_FLAGS[command].split():
        for value in ("0", "-1", "nan", "inf", "1" + "0" * 30):
            run = cli(command, "missing.json", f"--{name}={value}")
            assert (run.exit_code, run.stdout) == (2, "") and f"--{name}" in run.stderr, (name, value)


@pytest.mark.parametrize("arguments", [["memory", "gpt2", "--batch", "nan"], ["memory"], ["shw"], ["show", "--wrong"]])
def test_a_flag_that_cannot_be_parsed_gets_one_line_too(arguments):
    run = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("\n"), run.stderr[:7]) == (2, "", 1, "Error: ")


@pytest.mark.parametrize("setting", [{"num_hidden_layers": 10**9}, {"num_hidden_layers": -1}, {"num_labels": 10**9}])
def test_a_config_that_would_take_for_ever_to_build_is_refused(config_file, setting):
    with pytest.raises(dryfit.DryfitError, match="outside the limits"):
        dryfit.memory(config_file({"text_config": TINY_LLAMA | setting}))


def test_more_tokens_than_this_machine_should_hold_are_refused(config_file):
    with pytest.raises(dryfit.DryfitError, match="tokens is over the limit"):
        dryfit.memory(config_file(TINY_LLAMA), batch=2**24)


def test_an_output_never_replaces_an_input(cli, config_file, tmp_path):
    model, log, table = config_file(TINY_LLAMA), tmp_path / "log.csv", tmp_path / "table.csv"
    log.write_text(MEMORY_LOG)
    table.write_text(TEXTS["throughput"])
    (tmp_path / "link.csv").symlink_to(log)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments in (
        ("show", log, "-o", tmp_path / "link.csv"),
        ("compare", log, log, "-o", log),
        ("profile", model, "-o", model),
        ("trace", model, "-o", model),
        ("memory", model, "--mib-csv", model),
        ("rank", "--table", table, "--export-table", table),
        ("hardware", "--prices", table, "-o", table),
        ("weights", "plan", model, "--quant", "q0f16", "--manifest", model),
    ):
        assert "is an input" in cli(*arguments).stderr, arguments
    assert "two outputs" in cli("memory", model, "--mib-csv", log, "-o", log).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_write_keeps_links_modes_and_pipes_and_an_interrupted_one_keeps_the_old_file(tmp_path, monkeypatch):
    target, link, pipe = tmp_path / "private.json", tmp_path / "link.json", tmp_path / "pipe.json"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.replace", lambda *_: signal.raise_signal(signal.SIGINT))
        dryfit.models(output=link)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    written = dryfit.models(output=link).to_dict()
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode), json.loads(target.read_text())) == (
        True,
        0o600,
        written,
    )
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    dryfit.models(output=pipe)
    assert pipe.is_fifo() and json.loads(os.read(reader, 2**16)) == written
    os.close(reader)


def test_ctrl_c_ends_with_130_and_no_traceback(tmp_path):
    os.mkfifo(tmp_path / "log")
    process = subprocess.Popen(
        [*COMMAND, "show", tmp_path / "log", "-o", tmp_path / "out.json"], stderr=subprocess.PIPE
    )
    with (tmp_path / "log").open("w"):  # which returns once the command is reading
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_a_closed_pipe_is_quiet_and_keeps_the_checks_status(tmp_path):
    (tmp_path / "a").write_text("1.5\n")
    (tmp_path / "b").write_text("2.5\n")
    reader, writer = os.pipe()
    os.close(reader)
    for arguments, status in ((["hardware"], 0), (["compare", "a", "b", "--fail-over", "1", "--json"], 1)):
        run = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
        assert (run.returncode, run.stderr) == (status, b"")
    os.close(writer)


def test_it_works_where_nothing_can_be_written_at_home(config_file, tmp_path):
    """Root may write anywhere but under a file."""
    model = config_file(TINY_LLAMA)
    settings = {key: value for key, value in os.environ.items() if not key.startswith(("XDG_", "DRYFIT_", "MPL"))}
    arguments = [*COMMAND, "memory", model, "-o", tmp_path / "memory.svg"]
    run = subprocess.run(arguments, env=settings | {"HOME": f"{model}/home"}, capture_output=True, text=True)
    assert (run.returncode, run.stderr, "Peak allocated" in run.stdout) == (0, "", True)


NAME = "=<img src=x>[bold]$\\frac$\x1b[31m\u202e\ud800"


def test_names_from_files_and_models_stay_text(cli, tmp_path):
    model = nn.Sequential()
    model.add_module(NAME[:-1], linear(4, 4))
    texts = {
        "log": BENCH_LOG.replace("With skipping", NAME[:-1]),
        "manifest": TEXTS["manifest"].replace('"params_shard_0.bin"', json.dumps(NAME)),
        "table": TEXTS["throughput-json"].replace('"alpha"', json.dumps(NAME)).replace('"Card"', json.dumps(NAME)),
        "memory": dryfit.memory(model, input="4").to_json(),
    }
    for kind, text in texts.items():
        path = tmp_path / os.fsdecode(f"<img src={kind}>".encode() + b"\xff")
        path.write_text(text)
        for suffix in ("html", "svg", "md", "csv"):
            printed = cli("show", path, "-o", tmp_path / f"out.{suffix}").stdout
        assert "[bold]" in printed and not set(printed) & set("\x1b\u202e"), kind
        assert "<img" not in (tmp_path / "out.html").read_text() + (tmp_path / "out.md").read_text().replace("\\<", "")
        assert not [node for node in ElementTree.parse(tmp_path / "out.svg").iter() if node.tag.endswith("img")]
        cells = [cell for row in csv.reader((tmp_path / "out.csv").open()) for cell in row]
        assert f"'{NAME[:9]}" in "".join(cells) and not any(cell.startswith("=") for cell in cells)


CONTROLS = "\r\n\t\x07\x1b\x7f\x85\x9b\u061c\u200f\u2028\u202e\u2066"


def test_printable_leaves_no_control_or_direction_character_and_keeps_all_scripts():
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for character in printable("".join(map(chr, range(0x10000)))):
        assert unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp")
        assert unicodedata.bidirectional(character) not in overrides
    assert printable("層 שכבה \u200c a\\b") == "層 שכבה \u200c a\\b"


@pytest.mark.parametrize("command", ["profile", "memory", "split"])
def test_control_characters_in_names_are_spelled_out_in_every_medium(cli, tmp_path, command):
    model = type(f"Net{CONTROLS}", (nn.Sequential,), {})()
    for name in ("a\r=1+1", f"b{CONTROLS}"):
        model.add_module(name, linear(4, 4))
    options = {"parts": 2} if command == "split" else {}
    result = getattr(dryfit, command)(model, input="4", output=tmp_path / "result.json", **options)
    shown = {}
    for suffix in ("html", "svg", "md", "csv"):
        shown["terminal"] = cli("show", tmp_path / "result.json", "-o", tmp_path / f"out.{suffix}").stdout
        shown[suffix] = (tmp_path / f"out.{suffix}").read_bytes().decode()
    shown["notebook"] = result._repr_html_()
    for medium, text in shown.items():
        assert not set(text) & set(CONTROLS) - {"\n"}, medium
    assert all(r"Net\r\n\t" in shown[medium] for medium in ("html", "svg", "terminal", "notebook"))
    rows = list(csv.reader(shown["csv"].splitlines()))
    assert {len(row) for row in rows} == {len(rows[0])}
    assert r"a\r=1+1" in shown["csv"]
