"""The manual's examples run, print what it says they do, and its links lead somewhere."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from dryfit._cli.app import app
from dryfit._ir.flops import USER_RULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]+) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNS_SLOW = os.environ.get("DRYFIT_SLOW_EXAMPLES") == "1"


def commands_in(language, text):
    """Each line's words, with the lines that it is shown to print."""
    parts = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if language == "console" else text.splitlines()
    for line, *printed in map(str.splitlines, parts):
        words = [word for word in shlex.split(line, comments=True) if word != "./run"]
        yield words, [shown for shown in printed if shown.strip(". ─")]


def parse_only(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("dryfit", arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem)
def test_the_examples_run(cli, page, tmp_path, monkeypatch, request):
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    request.addfinalizer(USER_RULES.clear)
    for mark, language, text in BLOCK.findall(page.read_text()):
        runs = not mark or (mark == "slow" and RUNS_SLOW)
        if mark.startswith("file: "):
            (path := Path(mark.removeprefix("file: "))).parent.mkdir(exist_ok=True)
            path.write_text(text)
        elif language == "python":
            code = compile(text, page.name, "exec")
            if runs:
                exec(code, {"__name__": "example"})
        for words, printed in commands_in(language, text) if language in ("sh", "console") else ():
            assert all((ROOT / word).exists() for word in words if word.startswith("benchmarks/"))
            if words[0] == "dryfit" and runs:
                run = cli(*words[1:])
                assert run.exit_code == 0, (words, run.stderr)
                output = " ".join(run.stdout.split())
                assert [line for line in printed if " ".join(line.split()) not in output] == []
            elif words[0] == "dryfit":
                parse_only(words[1:])


def test_links_lead_somewhere_and_each_command_and_page_is_listed():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (target.suffix != ".md" or anchor in anchors(target)), (page.name, path, anchor)
    assert {page.stem for page in PAGES} >= set(typer.main.get_command(app).commands)
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_files_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    for name in re.findall(r"`(_\w+/[\w/]+\.py)`", text):
        assert (ROOT / "src/dryfit" / name).exists(), name
    for name in re.findall(r"\b((?:tests|benchmarks|src)/[\w/]+\.(?:py|csv|txt|toml))", text):
        assert (ROOT / name).exists(), name
