"""Starts the process that runs the script, and reads back what it recorded."""

import sys
from typing import NamedTuple

from dryfit._base.errors import DryfitError, ModelError
from dryfit._commands.run.result import FileChange
from dryfit._commands.run.source_lines import shown_path
from dryfit._containment.layer import scratch_layer
from dryfit._containment.process import run_to_end
from dryfit._ir.script_record import JOB_FILE, RECORD_FILE, TRACE_FILE, ScriptJob, ScriptRecord
from dryfit._ir.trace import Trace
from dryfit._ir.trace_file import load_trace


class ScriptError(ModelError):
    """The script itself raised or exited with an error, as it would on a real GPU."""


class Recorded(NamedTuple):
    job: ScriptJob
    trace: Trace
    record: ScriptRecord
    would_write: list[FileChange]
    skipped_commands: list[str]


def record_script(job: ScriptJob, limit_seconds: float) -> Recorded:
    """Dry-run the script, or raise an error that says why there is nothing to report."""
    with scratch_layer() as layer:
        folder = layer.private_folder
        (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        # -P keeps the working folder from shadowing the libraries that dryfit imports.
        command = [sys.executable, "-P", "-u", "-m", "dryfit._dry_run", str(folder)]
        ending = run_to_end(command, layer.environment, limit_seconds)
        if not (folder / RECORD_FILE).exists():
            raise _vanished(job, ending.status, limit_seconds if ending.timed_out else None)
        record = ScriptRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
        _check_ending(job, record, limit_seconds)
        trace = load_trace(f"of {job.script}", (folder / TRACE_FILE).read_text(encoding="utf-8"))
        changes = [FileChange(path=shown_path(str(change.path)), action=change.action) for change in layer.changes()]
        skipped = layer.skipped_commands()
    for index in record.communicating_ops:
        trace.ops[index].stream = "communication"
    _check_use_of_gpu(job, record, trace)
    return Recorded(job, trace, record, changes, skipped)


def _place(record: ScriptRecord) -> str:
    return f" at {shown_path(record.stopped_at.file)}:{record.stopped_at.number}" if record.stopped_at else ""


def _vanished(job: ScriptJob, status: int, limit_seconds: float | None) -> DryfitError:
    if limit_seconds:
        return ModelError(f"{job.script} did not reach a step in the limit of {limit_seconds:g} s. Raise --timeout.")
    how = f"was killed by signal {-status}" if status < 0 else f"ended its process with status {status}"
    return ModelError(
        f"{job.script} {how} before anything was recorded. It may have run out of host memory, or called a compiled "
        "extension that needs a real GPU. See its output above."
    )


def _check_ending(job: ScriptJob, record: ScriptRecord, limit_seconds: float) -> None:
    if record.ending == "error":
        raise ScriptError(f"{job.script} {record.cause}{_place(record)}. This is the script's own error; see above.")
    if record.ending == "limit":
        raise ModelError(
            f"dryfit cannot follow {job.script}{_place(record)} ({record.cause}). This is a limit of dryfit's, and the "
            "script may well run on a real GPU. Switch that feature off for the dry run; --debug shows the traceback."
        )
    if record.ending == "timeout" and not record.step_ends:
        raise ModelError(
            f"{job.script} did not {record.cause} in the time limit of {limit_seconds:g} s, and was stopped"
            f"{_place(record)}. Raise --timeout, or give it less data."
        )


def _check_use_of_gpu(job: ScriptJob, record: ScriptRecord, trace: Trace) -> None:
    if not trace.storages:
        how = "trains on the CPU, and has put" if record.ending == "steps" else "ended, and put"
        raise ModelError(
            f"{job.script} {how} nothing on the GPU. Check that it moves its model to cuda, and give its own arguments "
            "after --."
        )
