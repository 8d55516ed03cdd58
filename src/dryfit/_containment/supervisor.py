"""The program between dryfit and the script, which ends all of the script's processes, even if dryfit is killed.

It reads its orders as one line of JSON, and takes the end of its input as the order to stop. It prints how the script
ended.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # from linux/prctl.h


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _ends_within(script: "subprocess.Popen[bytes]", seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while script.poll() is None:
        if time.monotonic() > deadline:
            return False
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            raise SystemExit
    return True


def _end_all(script: "subprocess.Popen[bytes]") -> None:
    """Kill until nothing is left, since a process may start another at the last moment."""
    family = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(script.pid, signal.SIGKILL)
    script.wait()
    while family:
        killed = []
        for process in family:
            with suppress(psutil.Error):
                process.kill()
                killed.append(process)
        if not killed and all(process.is_running() for process in family):
            return  # they belong to another user
        psutil.wait_procs(killed, timeout=_POLL_SECONDS)
        family = psutil.Process().children(recursive=True)


def _supervise(command: list[str], environment: dict[str, str], limit_seconds: float, grace_seconds: float) -> object:
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, whatever their session
    try:
        script = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=lambda: _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(error, file=sys.stderr)
        return {"status": 127, "timed_out": False}  # as a shell does
    try:
        timed_out = not _ends_within(script, limit_seconds)
        if timed_out:
            script.send_signal(signal.SIGUSR1)
            _ends_within(script, grace_seconds)
    finally:
        _end_all(script)
    return {"status": script.returncode, "timed_out": timed_out}


if __name__ == "__main__":
    # A signal ends our input, which is the order to stop. An exception could interrupt the killing.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), 0))
    print(json.dumps(_supervise(**json.loads(sys.stdin.readline()))))
