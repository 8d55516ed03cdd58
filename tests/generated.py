"""Writes what follows from the workload's declarations and cannot be computed at run time. Run it after a change."""

import re
from pathlib import Path
from typing import get_args, get_origin

from dryfit._workload.habits.group import habit_text
from dryfit._workload.habits.known import GROUPS
from dryfit._workload.option import flag, in_words
from dryfit._workload.workload import NO_CACHE, OPTIONS, Mode, OptionGroup

ROOT = Path(__file__).parents[1]
KEYWORDS = ROOT / "src/dryfit/_workload/keywords.py"
MANUAL = ROOT / "docs/models.md"
HABITS_PAGE = ROOT / "docs/habits.md"
HABIT_TABLES = re.compile(r"^## .*", re.MULTILINE | re.DOTALL)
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


def meaning_of(declared):
    meaning = declared.option.help
    if declared.choices:
        lead = "One of" if len(declared.member_types) == 1 else "A number, or"
        meaning += f" {lead} {in_words([f'`{choice}`' for choice in declared.choices], 'or')}."
    return re.sub(r"(?<!`)--[a-z0-9-]+", r"`\g<0>`", meaning)


def table_row(declared):
    option, meaning = declared.option, meaning_of(declared)
    if option.modes != get_args(Mode):
        objective = f" and `--objective {option.also_for}`" if option.also_for else ""
        meaning += f" Only for `--mode {' or '.join(option.modes)}`{objective}."
    default = re.sub(r"--[a-z-]+", r"`\g<0>`", declared.default_text)
    fixed = "yes" if option.stage == "capture" else ""
    return f"| {option.group.capitalize()} | `{flag(declared.name)}` | {meaning} | {default} | {fixed} |\n"


def table():
    by_group = sorted(OPTIONS.values(), key=lambda declared: get_args(OptionGroup).index(declared.option.group))
    head = "| Group | Flag | Meaning | Default | A saved trace fixes it |\n|---|---|---|---|---|\n"
    return head + "".join(map(table_row, by_group))


def habit_row(group, declared):
    def spelled(value):
        return f"`{habit_text('', ','.join(value) if isinstance(value, tuple) else value)[1:] or 'none'}`"

    by_value = {}
    for trainer, habits in group.by_trainer.items():
        if habits.get(declared.name, declared.default) != declared.default:
            by_value.setdefault(spelled(habits[declared.name]), []).append(trainer)
    others = [f"{value} under {in_words(trainers)}" for value, trainers in by_value.items()]
    defaults = "; ".join([declared.option.default or spelled(declared.default), *others])
    return f"| `{declared.name}` | {meaning_of(declared)} | {defaults} |\n"


def habit_tables():
    def section(group):
        rows = "".join(habit_row(group, declared) for declared in group.declarations().values())
        return f"## {group.title}\n\n| Habit | Meaning | Default |\n|---|---|---|\n{rows}"

    return "\n".join(map(section, GROUPS))


def files():
    """Each generated file, with the text that it should have."""
    manual, tables = TABLE.subn(lambda _: table(), MANUAL.read_text())
    assert tables == 1
    keywords = KEYWORDS_HEAD + "".join(map(keyword_line, [*OPTIONS.values(), NO_CACHE]))
    habits = HABIT_TABLES.sub(lambda _: habit_tables(), HABITS_PAGE.read_text())
    return {KEYWORDS: keywords, MANUAL: manual, HABITS_PAGE: habits}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
