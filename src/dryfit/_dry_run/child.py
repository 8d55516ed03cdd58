"""Runs the script as Python would, and ends the process with a record of what it did."""

import os
import random
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from dryfit._base.errors import summarize
from dryfit._capture.askers import is_users_file
from dryfit._dry_run import torch_internals
from dryfit._dry_run.failures import is_limit, print_traceback
from dryfit._dry_run.real_gpus import hide_real_gpus
from dryfit._dry_run.script_session import ScriptSession
from dryfit._ir.script_record import JOB_FILE, RECORD_FILE, TRACE_FILE, Ending, Line, ScriptJob, ScriptRecord
from dryfit._ir.trace_file import trace_text


def run_job(folder: Path) -> NoReturn:
    hide_real_gpus()
    job = ScriptJob.model_validate_json((folder / JOB_FILE).read_bytes())
    job.mailbox = job.mailbox or str(folder / "ranks")
    own_process, stopping = os.getpid(), threading.Lock()

    def leave(record: ScriptRecord) -> NoReturn:
        """End at once. An exception would run the script's `except` and `finally` blocks, which may go on training."""
        if os.getpid() == own_process:
            (folder / RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        os._exit(0)

    def stop(ending: Ending) -> NoReturn:
        stopping.acquire()  # for good, so that no other thread or signal stops it twice
        try:
            torch_internals.leave_modes()
            if ending == "timeout" and not session.steps.step_ends():  # its trace may be long, and is of no use
                missed = "finish a step" if session.log.storage_bytes else "reach the GPU"
                leave(ScriptRecord(ending=ending, cause=missed, stopped_at=session.log.lines.running()))
            trace, record = session.finish(ending)
            (folder / TRACE_FILE).write_text(trace_text(trace), encoding="utf-8")
        except Exception as error:
            print_traceback(error, with_dryfits_frames=True)
            record = ScriptRecord(ending="limit", cause=summarize(error))
        leave(record)

    session = ScriptSession(job, stop)
    signal.signal(signal.SIGUSR1, lambda *_: stopping.locked() or stop("timeout"))
    try:
        session.start()
        _run_script(job)
    except SystemExit as error:
        if error.code not in (None, 0):
            said = f"status {error.code}" if isinstance(error.code, int) else f"the message {str(error.code)!r}"
            leave(ScriptRecord(ending="error", cause=f"exited with {said}", stopped_at=_users_line(error)))
    except BaseException as error:
        ending: Ending = "limit" if is_limit(error) or session.rank.missed_a_message else "error"
        if ending == "error" or job.debug:
            print_traceback(error, with_dryfits_frames=job.debug)
        cause = summarize(error) if ending == "limit" else f"raised {summarize(error)}"
        leave(ScriptRecord(ending=ending, cause=cause, stopped_at=_users_line(error)))
    session.steps.note_update_by_hand()
    stop("finished")


def _run_script(job: ScriptJob) -> None:
    """Run it in a `__main__` that outlives it, so that its models can still be counted and its classes pickled."""
    os.environ["MPLBACKEND"] = "Agg"  # a plot's window would wait to be closed
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)  # so that a result repeats
    sys.argv[:] = [job.script, *job.argv]
    sys.path.insert(0, str(Path.cwd() if job.is_module else Path(job.script).resolve().parent))
    if job.is_module:
        _KEPT.append(runpy.run_module(job.script, run_name="__main__", alter_sys=True))
    else:
        _KEPT.append(runpy.run_path(str(Path(job.script).absolute()), run_name="__main__"))


_KEPT: list[object] = []


def _users_line(error: BaseException) -> Line | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    return Line(frames[-1].filename, frames[-1].lineno or 0) if frames else None
