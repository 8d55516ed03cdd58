"""Decides what becomes of each program that the script starts, since only Python has the scratch layer.

Python and read-only queries run. Shell lines and the usual file commands are acted out by `shell.py`, in the layer.
Anything else is skipped, with status 0, and noted for the report.
"""

import errno
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from functools import wraps
from typing import Any

from dryfit._containment.file_functions import replace_everywhere
from dryfit._containment.imports import when_imported
from dryfit._containment.operations import Operations
from dryfit._containment.queries import is_query
from dryfit._containment.real import real

FILE_COMMANDS = ("cp", "ln", "mkdir", "mv", "rm", "rmdir", "touch")
_SHELLS = ("sh", "bash", "dash", "zsh")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_ACT_OUT = "import sys; from dryfit._containment.shell import main; main(*sys.argv[1:])"
_DO_NOTHING = ["/bin/sh", "-c", ":"]
_DISCARD_INPUT = ["/bin/sh", "-c", "exec /bin/cat >/dev/null 2>&1"]


def _loads_layer(arguments: list[str]) -> bool:
    """Say whether Python, with these arguments, runs the sitecustomize that is on PYTHONPATH."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word == "-":
            break
        for position, flag in enumerate("" if word.startswith("--") else word[1:], 2):
            if flag in "IEScm":
                return flag in "cm"
            if flag in "WX":
                if position == len(word):
                    next(words, None)
                break
    return True


def note_skipped(scratch: str, line: str) -> None:
    with real.open_file(f"{scratch}/skipped", "ab", buffering=0) as skipped:
        skipped.write(os.fsencode(line) + b"\0")


class Programs:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._view = operations, operations.view

    def python_path(self, value: Any) -> str:
        """Return a PYTHONPATH that still turns the layer on."""
        startup = f"{self._view.scratch}/startup"
        others = [entry for entry in os.fsdecode(value).split(os.pathsep) if entry != startup] if value else []
        return os.pathsep.join([startup, *others])

    def environment(self, given: Mapping[Any, Any] | None) -> dict[str, str]:
        pairs = (os.environ if given is None else given).items()
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
        variables["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` rewrites the index
        return variables | {"PYTHONPATH": self.python_path(variables.get("PYTHONPATH"))}

    def choose(self, program: Any, arguments: Sequence[Any], search: Mapping[str, str], folder: str = "") -> list[str]:
        """Return the command to run in place of this one."""
        program, words = os.fsdecode(program), [os.fsdecode(word) for word in arguments[1:]]
        places = [""] if "/" in program else os.get_exec_path(search)
        found = [os.path.join(folder, place, program) for place in places]
        path = next((path for path in found if os.path.isfile(path) and os.access(path, os.X_OK)), None)
        if path is None:  # scripts find out in this way that a program is not installed
            number = errno.EACCES if any(map(os.path.exists, found)) else errno.ENOENT
            raise OSError(number, os.strerror(number), program)
        name = os.path.basename(program)
        if name in _SHELLS and len(words) == 2 and words[0] in ("-c", "-lc"):
            return self._act_out(words[1])
        if name in FILE_COMMANDS:
            return self._act_out(_line([name, *words]))
        if path == sys.executable or name.rstrip("0123456789.") == "python":
            if _loads_layer(words):
                script = next((index for index, word in enumerate(words) if not word.startswith("-")), 0)
                if words and not {"-c", "-m"} & set(words[:script]):
                    words[script] = self._readable(words[script], folder)
                return [path, *words]
        elif name in _LAUNCHERS or name.endswith(".py"):
            return [self._readable(path, ""), *words]
        elif path.startswith(f"{self._view.scratch}/private/") or is_query(name, words):
            return [path, *(word if name in ("echo", "printf") else self._readable(word, folder) for word in words)]
        note_skipped(self._view.scratch, _line([program, *words]))
        return _DO_NOTHING

    def _act_out(self, line: str) -> list[str]:
        return [sys.executable, "-P", "-c", _ACT_OUT, self._view.scratch, line]

    def _readable(self, word: str, folder: str) -> str:
        """Return the layer's location of a file that the script has made or moved, and any other word as it is."""
        if not os.path.isfile(os.path.join(folder, word)):
            return word
        entry = self._view.find(os.path.join(folder, word))
        is_moved = entry.kind == stat.S_IFREG and self._view.content(entry) != entry.path
        return self._view.content(entry) if is_moved else word

    def guard_popen(self, subprocess: Any) -> None:
        original = subprocess.Popen._execute_child
        names = original.__code__.co_varnames[: original.__code__.co_argcount]

        @wraps(original)
        def execute_child(*arguments: Any) -> None:
            call = dict(zip(names, arguments, strict=True))
            words = [call["args"]] if isinstance(call["args"], str | bytes | os.PathLike) else list(call["args"])
            words = ["/bin/sh", "-c", *words[:1]] if call["shell"] else words
            environment = self.environment(call["env"])
            folder = "" if call["cwd"] is None else os.path.abspath(os.fsdecode(call["cwd"]))
            os.stat(folder or os.devnull)  # a missing folder is reported under the script's name for it
            command = self.choose(call["executable"] or words[0], words, environment, folder)
            if command == _DO_NOTHING and call["p2cwrite"] != -1:
                command = _DISCARD_INPUT  # as when frames are piped to a video encoder
            working = self._operations.working_folder(folder) if folder else None
            call.update(args=command, executable=None, shell=False, env=environment, cwd=working)
            original(*call.values())

        subprocess.Popen._execute_child = execute_child
        subprocess._USE_POSIX_SPAWN = False  # which would choose for a second time

    def _execve(self, path: Any, argv: Sequence[Any], env: Mapping[Any, Any] | None = None) -> None:
        command = self.choose(os.path.join(".", os.fsdecode(path)), argv, {})
        real.execve(command[0], command, self.environment(env))

    def _spawn(self, path: Any, argv: Sequence[Any], env: Mapping[Any, Any] | None, **options: Any) -> Any:
        command = self.choose(path, argv, os.environ)
        return real.posix_spawn(command[0], command, self.environment(env), **options)

    def _putenv(self, name: Any, value: Any) -> None:
        real.putenv(name, self.python_path(value) if os.fsdecode(name) == "PYTHONPATH" else value)

    def _unsetenv(self, name: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            self._putenv(name, "")
        else:
            real.unsetenv(name)

    def replacements(self) -> list[tuple[Any, Any]]:
        return [
            (real.system, lambda command: real.system(_line(self._act_out(os.fsdecode(command))))),
            *((function, self._execve) for function in (real.execv, real.execve)),
            *((function, self._spawn) for function in (real.posix_spawn, real.posix_spawnp)),
            (real.putenv, self._putenv),
            (real.unsetenv, self._unsetenv),
        ]


def _line(words: list[str]) -> str:
    import shlex

    return shlex.join(words)


def guard_programs(operations: Operations) -> None:
    programs = Programs(operations)
    replace_everywhere(programs.replacements())
    when_imported("subprocess", programs.guard_popen)
