"""Checks what --emit is asked for, before the search."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._base.folders import check_new_folder
from dryfit._base.text_file import FilePath
from dryfit._commands.plan.emit.launchable import EMIT, check_launchable
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.session import ModelSession
from dryfit._workload.option import flag


class EmitRequest(NamedTuple):
    """The checked options of --emit. `spec.checkpoint` names the weights that the job starts from."""

    folder: Path
    spec: ModelSpec


def emit_request(
    session: ModelSession,
    folder: FilePath | None,
    *,
    data: FilePath | None,
    checkpoint: FilePath | None,
    tokenizer: FilePath | None,
    bucket: str | None,
) -> EmitRequest | None:
    """Return the request, or None without --emit. Warnings of ignored options are added to the session's."""
    if folder is None:
        given = {"data": data, "checkpoint": checkpoint, "tokenizer": tokenizer, "bucket": bucket}
        if name := next((name for name, value in given.items() if value is not None), None):
            raise WorkloadError(f"{flag(name)} is for the job that --emit writes. Add --emit DIR, or drop it.")
        return None
    check_new_folder(folder, "--emit")
    check_launchable(session.workload)
    session.warnings += EMIT.warnings(session.workload)
    spec = session.spec
    if checkpoint is not None:
        spec = replace(spec, checkpoint=None if checkpoint == "none" else os.fspath(checkpoint))
    return EmitRequest(Path(folder), spec)
