"""Finds the line of the user's own code that is running."""

import sys
from types import FrameType

from dryfit._capture.askers import is_users_file
from dryfit._ir.script_record import NO_LINE, Line


class ScriptLines:
    """Numbers the distinct lines that are asked for. The main file is the user's, even in an installed package."""

    def __init__(self) -> None:
        self.numbers: dict[Line, int] = {}
        self._is_users: dict[str, bool] = {}

    def is_users(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if file not in self._is_users:
            is_main = frame.f_globals.get("__name__") == "__main__" and frame.f_globals.get("__file__") == file
            is_dryfits = str(frame.f_globals.get("__package__")).startswith("dryfit")
            self._is_users[file] = not (is_dryfits or file.startswith("<")) and (is_main or is_users_file(file))
        return self._is_users[file]

    def running(self) -> Line | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and not self.is_users(frame):
            frame = frame.f_back
        return frame and Line(frame.f_code.co_filename, frame.f_lineno or 0)

    def running_number(self) -> int:
        line = self.running()
        return NO_LINE if line is None else self.numbers.setdefault(line, len(self.numbers))
