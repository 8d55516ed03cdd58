"""Keeps a script on its usual path where a guessed value steers it, and lists those places."""

import sys
from collections import Counter
from typing import Any

from dryfit._capture.askers import package_of
from dryfit._dry_run.script_lines import ScriptLines
from dryfit._dry_run.source_code import condition_at
from dryfit._ir.script_record import Branch, Line

MAX_ROUNDS = 100  # of a loop that only a guessed value ends, without an optimizer's step in between


class Branches:
    def __init__(self, lines: ScriptLines) -> None:
        self.taken: dict[Line, Branch] = {}
        self._lines = lines
        self._rounds: Counter[Line] = Counter()

    def step_ended(self) -> None:
        self._rounds.clear()

    def steered(self, value: Any, *, is_arbitrary: bool) -> Any:
        """Return the value to hand to the line that reads it. Only an arbitrary truth value may be changed."""
        frame = sys._getframe(1)
        while frame.f_back and (package_of(frame) == "dryfit" or frame.f_globals.get("__name__") == "torch._tensor"):
            frame = frame.f_back
        is_users, is_open = self._lines.is_users(frame), is_arbitrary and isinstance(value, bool)
        condition = condition_at(Line(frame.f_code.co_filename, frame.f_lineno)) if is_users or is_open else None
        if condition is None:
            return value
        if is_open and condition.to_avoid_failing is not None:
            value = condition.to_avoid_failing
        elif is_open:
            self._rounds[condition.line] += 1
            value = value if condition.to_avoid_leaving is None else condition.to_avoid_leaving
            if self._rounds[condition.line] > MAX_ROUNDS and condition.ends_a_loop:
                value = not value
                del self._rounds[condition.line]
        if is_users:
            shown = f"{value:.3g}" if isinstance(value, float) else str(value) if isinstance(value, int) else "an array"
            self.taken.setdefault(condition.line, Branch(condition.line, shown))
        return value
