"""Writes what follows from the workload's declarations and cannot be computed at run time. Run it after a change."""

import re
from pathlib import Path
from typing import get_args, get_origin

from dryfit._workload.option import flag, in_words
from dryfit._workload.workload import NO_CACHE, OPTIONS, Mode, OptionGroup

ROOT = Path(__file__).parents[1]
KEYWORDS = ROOT / "src/dryfit/_workload/keywords.py"
MANUAL = ROOT / "docs/models.md"
TABLE = re.compile(r"^\| Group \| Flag \|.*\n(?:\|.*\n)+", re.MULTILINE)

KEYWORDS_HEAD = '''"""The workload's options as keywords, for type checkers. tests/generated.py writes this file."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict


class WorkloadOptions(TypedDict, total=False):
    """The workload's flags as keywords. None means the same as leaving one out."""

'''


def keyword_type(declared):
    if declared.choices:
        return "Literal[" + ", ".join(f'"{choice}"' for choice in declared.choices) + "]"
    if get_origin(declared.type) is tuple and declared.option.metavar == "FILE":
        return "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"
    if get_origin(declared.type) is tuple:
        return "str | Sequence[str]"
    if declared.option.metavar in ("FILE", "PATH_OR_ID"):
        return "str | os.PathLike[str]"
    return " | ".join(kind.__name__ for kind in declared.member_types)


def keyword_line(declared):
    line = f"    {declared.name}: {keyword_type(declared)} | None"
    return line + ("\n" if len(line) <= 120 else "  # fmt: skip  # noqa: E501\n")


def table_row(declared):
    option = declared.option
    meaning = option.help
    if declared.choices:
        meaning += f" One of {in_words([f'`{choice}`' for choice in declared.choices], 'or')}."
    if option.modes != get_args(Mode):
        objective = f" and `--objective {option.also_for}`" if option.also_for else ""
        meaning += f" Only for `--mode {' or '.join(option.modes)}`{objective}."
    meaning = re.sub(r"(?<!`)--[a-z-]+", r"`\g<0>`", meaning)
    default = re.sub(r"--[a-z-]+", r"`\g<0>`", declared.default_text)
    fixed = "yes" if option.stage == "capture" else ""
    return f"| {option.group.capitalize()} | `{flag(declared.name)}` | {meaning} | {default} | {fixed} |\n"


def table():
    by_group = sorted(OPTIONS.values(), key=lambda declared: get_args(OptionGroup).index(declared.option.group))
    head = "| Group | Flag | Meaning | Default | A saved trace fixes it |\n|---|---|---|---|---|\n"
    return head + "".join(map(table_row, by_group))


def files():
    """Each generated file, with the text that it should have."""
    manual, tables = TABLE.subn(lambda _: table(), MANUAL.read_text())
    assert tables == 1
    return {KEYWORDS: KEYWORDS_HEAD + "".join(map(keyword_line, [*OPTIONS.values(), NO_CACHE])), MANUAL: manual}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
