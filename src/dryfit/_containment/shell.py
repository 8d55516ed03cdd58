"""Acts out a simple shell line in Python, so that its redirections, patterns and `cd` see the scratch layer.

It knows words, quotes, variables, `;`, `&&`, `||`, `|` and redirections. A line with anything more is skipped whole.
"""

import glob
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

from dryfit._containment.file_commands import act_out
from dryfit._containment.programs import FILE_COMMANDS, note_skipped

_VARIABLE = r"\$(?:[A-Za-z_]\w*|\{[A-Za-z_]\w*\})"
_PART = rf"""'[^']*'|"(?:[^"\\$`]|{_VARIABLE}|\\[^$`"\\])*"|\\.|{_VARIABLE}|[^\s'"\\$`;&|<>(){{}}]"""
_TOKEN = re.compile(
    rf"[ \t]*(?:(?P<joiner>&&|\|\||[;|\n])|(?P<redirection>[12]?>&[12]|[12&]?>>?|<)|(?P<word>(?!#)(?:{_PART})+))"
)
_SHELL_WORDS = "! . alias case eval exec for function if read set source trap ulimit umask unset until while"


class _Command(NamedTuple):
    joiner: str  # what stands before it
    words: list[str]
    redirections: list[list[str]]


def _parse(line: str) -> list[_Command] | None:
    commands, position = [_Command(";", [], [])], 0
    while position < len(line):
        token = _TOKEN.match(line, position)
        if token is None:
            return None
        position, current = token.end(), commands[-1]
        lacks_file = bool(current.redirections) and len(current.redirections[-1]) == 1
        if token["word"]:
            (current.redirections[-1] if lacks_file else current.words).append(token["word"])
        elif lacks_file:
            return None
        elif token["joiner"]:
            if current.words or current.redirections:
                commands.append(_Command(token["joiner"], [], []))
        else:
            current.redirections.append([token["redirection"], *([""] if ">&" in token["redirection"] else [])])
    if any(command.words[:1] and command.words[0] in _SHELL_WORDS.split() for command in commands):
        return None
    return [command for command in commands if command.words or command.redirections]


def _expand(word: str) -> list[str]:
    text = pattern = ""
    for part in re.findall(_PART, os.path.expanduser(word)):
        value = part[1:-1] if part[0] in "'\"" else part.removeprefix("\\") or part
        if part[0] in '"$':
            value = re.sub(_VARIABLE, lambda found: os.environ.get(found[0].strip("${}"), ""), value)
        text += value
        pattern += value if len(part) == 1 else glob.escape(value)
    matches = sorted(glob.glob(pattern)) if pattern != glob.escape(text) else []
    return matches or ([text] if text or word[0] in "'\"" else [])


def _run_here(scratch: str, words: list[str], streams: dict[int, int]) -> int:
    """Run a command that needs no process."""
    if words[0] == "cd":
        os.chdir(words[1] if words[1:] else os.path.expanduser("~"))
    elif words[0] == "export":
        os.environ.update(word.partition("=")[::2] for word in words[1:] if "=" in word)
    elif words[0] == "exit":
        sys.exit(int(words[1]) if words[1:] else 0)
    else:
        with open(os.dup(2), "wb") as our_errors:
            os.dup2(streams[2], 2)
            status = act_out(words[0], words[1:])
            os.dup2(our_errors.fileno(), 2)
        if status is not None:
            return status
        note_skipped(scratch, shlex.join(words))
    return 0


def _start(scratch: str, command: _Command, source: int, sink: int) -> "subprocess.Popen[bytes] | int":
    """Return the command's process, or its status if it has ended already."""
    words = [expanded for word in command.words for expanded in _expand(word)]
    variables = {}
    while words and re.match(r"[A-Za-z_]\w*=", words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    streams = {0: source, 1: sink, 2: 2}
    with ExitStack() as files:
        try:
            for sign, *target in command.redirections:
                numbers = {"<": [0], "2": [2], "&": [1, 2]}.get(sign[0], [1])
                if ">&" in sign:
                    descriptor = streams[int(sign[-1])]
                else:
                    mode = "rb" if sign == "<" else "ab" if ">>" in sign else "wb"
                    path = "".join(_expand(target[0])[:1]) if target else ""
                    descriptor = files.enter_context(open(path, mode)).fileno()
                streams.update(dict.fromkeys(numbers, descriptor))
            if words in ([], [":"]):
                os.environ.update(variables)
                return 0
            if words[0] in ("cd", "export", "exit", *FILE_COMMANDS):
                return _run_here(scratch, words, streams)
            environment = {**os.environ, **variables}
            return subprocess.Popen(words, stdin=streams[0], stdout=streams[1], stderr=streams[2], env=environment)
        except OSError as error:
            os.write(streams[2], os.fsencode(f"sh: {error.filename}: {error.strerror}\n"))
            return 127 if words[:1] == [error.filename] else 1


def _run_pipeline(scratch: str, commands: list[_Command]) -> int:
    started, source = [], 0
    for command in commands:
        next_source, sink = (0, 1) if command is commands[-1] else os.pipe()
        started.append(_start(scratch, command, source, sink))
        for descriptor in {source, sink} - {0, 1}:
            os.close(descriptor)
        source = next_source
    statuses = [process if isinstance(process, int) else process.wait() for process in started]
    return statuses[-1] if statuses[-1] >= 0 else 128 - statuses[-1]


def main(scratch: str, line: str) -> None:
    commands = _parse(line.strip())
    if commands is None:
        note_skipped(scratch, line)
    pipelines: list[list[_Command]] = []
    for command in commands or []:
        if command.joiner != "|":
            pipelines.append([])
        pipelines[-1].append(command)
    status = 0
    for pipeline in pipelines:
        if pipeline[0].joiner != ("&&" if status else "||"):
            status = _run_pipeline(scratch, pipeline)
    sys.exit(status)
