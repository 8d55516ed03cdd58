"""Runs the script's process to its end, and leaves none of its descendants behind."""

import codecs
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from select import select
from typing import IO

from dryfit._containment.termination import unwinding_on_termination

GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class Ending:
    """How a process ended. A negative status is the signal that killed it."""

    status: int
    timed_out: bool


def _relay(output: IO[bytes], report: IO[bytes]) -> None:
    """Copy the output to `sys.stderr` until it ends, or pauses once the supervisor has reported."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while output in select([output, report], [], [])[0] and (block := os.read(output.fileno(), 2**16)):
        sys.stderr.write(decoder.decode(block))
        sys.stderr.flush()


def run_to_end(
    command: Sequence[str | os.PathLike[str]],
    environment: Mapping[str, str],
    limit_seconds: float,
    grace_seconds: float = GRACE_SECONDS,
) -> Ending:
    """Run a command with no input and all of its output on our standard error.

    At the limit the command's own process gets SIGUSR1, and `grace_seconds` in which to end by itself.
    """
    orders = {
        "command": [os.fspath(word) for word in command],
        "environment": dict(environment),
        "limit_seconds": limit_seconds,
        "grace_seconds": grace_seconds,
    }
    with (
        unwinding_on_termination(),
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("supervisor.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
            start_new_session=True,
        ) as supervisor,
    ):
        assert supervisor.stdin and supervisor.stdout
        try:
            supervisor.stdin.write(json.dumps(orders).encode() + b"\n")
            supervisor.stdin.flush()
            if supervisor.stderr:
                _relay(supervisor.stderr, supervisor.stdout)
            report = supervisor.stdout.read()
        finally:
            with suppress(BrokenPipeError):
                supervisor.stdin.close()  # the order to end everything
            supervisor.wait()
    return Ending(**json.loads(report)) if report else Ending(-signal.SIGKILL, timed_out=False)
