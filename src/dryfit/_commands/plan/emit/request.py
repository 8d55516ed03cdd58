"""Checks what --emit is asked for, before the search."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._base.folders import check_new_folder
from dryfit._base.text_file import FilePath
from dryfit._commands.plan.emit.chunked_loss import supports_chunked_loss
from dryfit._commands.plan.emit.config_request import checked_for_config
from dryfit._commands.plan.emit.data import DataSet, find_data
from dryfit._commands.plan.emit.deepspeed import on_deepspeed
from dryfit._commands.plan.emit.launchable import EMIT, check_launchable
from dryfit._commands.plan.emit.traced_model import predicts_next_token
from dryfit._commands.plan.emit.weights import find_tokenizer, with_checkpoint
from dryfit._hardware.gpus import Gpu
from dryfit._ir.quantization_facts import STATED_IN
from dryfit._ir.trace import Trace
from dryfit._lengths.batches import SAMPLE_OPTIONS
from dryfit._lengths.hub_data import HubUnreadable
from dryfit._models.model_spec import ModelSpec
from dryfit._models.quantization_files import stated_quantization
from dryfit._predict.session import ModelSession
from dryfit._predict.uneven import is_uneven
from dryfit._workload.consumer import MEDIA_OPTIONS
from dryfit._workload.habits.group import habit_text
from dryfit._workload.option import flag
from dryfit._workload.workload import Workload

_BUCKET = re.compile(r"((s3|gs)://[a-z0-9][a-z0-9._-]{2,}|hf://buckets(/\w[\w.-]*){2})(/\w[\w.=-]*)*", re.ASCII)


class EmitRequest(NamedTuple):
    """The checked options of --emit. `spec.checkpoint` names the weights that the job starts from."""

    folder: Path
    spec: ModelSpec
    gpu_of: Callable[[Workload], Gpu]
    data: DataSet | None = None
    tokenizer: str | None = None
    bucket: str | None = None  # a URL, or a folder of the user's own machines
    session: ModelSession | None = None  # for a trainer's config


def emit_request(
    session: ModelSession,
    folder: FilePath | None,
    *,
    checkpoint: FilePath | None,
    bucket: str | None,
) -> EmitRequest | None:
    """Return the request, or None without --emit. Warnings of ignored options are added to the session's."""
    data, tokenizer = (session.workload.data, session.workload.tokenizer) if folder is not None else (None, None)
    options = {"data": data, "checkpoint": checkpoint, "tokenizer": tokenizer, "bucket": bucket}
    given = [name for name, value in options.items() if value is not None]
    if folder is None:
        if given:
            raise WorkloadError(f"{flag(given[0])} is for the job that --emit writes. Add --emit DIR, or drop it.")
        return None
    check_new_folder(folder, "--emit")
    if session.workload.trainer != "plain" or (session.config and session.config.main):
        return EmitRequest(Path(folder), checked_for_config(session, checkpoint, bucket), session.gpu, session=session)
    if session.is_adapter:
        raise WorkloadError(
            f"--emit writes no job that goes on from a saved adapter, and {session.spec.name} is one. "
            "Plan for its base model with --lora, or drop --emit."
        )
    check_launchable(session.workload)
    session.warnings += EMIT.warnings(session.workload)
    for name in given:
        if name != "bucket" and session.spec.kind != "config":
            raise WorkloadError(f"{flag(name)} needs a transformers model. Drop it, and edit the emitted train.py.")
    request = EmitRequest(
        Path(folder),
        with_checkpoint(session.spec, checkpoint),
        session.gpu,
        None if data is None else find_data(data),
        bucket=None if bucket is None else _checked_bucket(bucket),
    )
    if found := request.data:
        request = request._replace(
            tokenizer=find_tokenizer(tokenizer, request.spec.checkpoint, session.spec.checkpoint)
        )
        if request.tokenizer is None and not found.is_tokenized:
            raise WorkloadError(f"{session.spec.name} comes with no tokenizer for the data. Name one with --tokenizer.")
    samples = session.workload.model_dump(include=set(SAMPLE_OPTIONS))
    session.workload = session.workload.without(SAMPLE_OPTIONS)  # the checks need no lengths
    if session.spec.kind == "config":
        _check_weights(request, session.workload)
        _keep_to_text(session)
        _check_loss(request, session)
    if session.workload.uses_bitsandbytes and _may_use_fsdp(session):  # as the job's from_pretrained does
        session.workload = session.workload.replace(habit=habit_text("fsdp_loads_on_gpu", True))
    _plan_packed_rows(session, session.workload.replace(**samples))
    session.workload = on_deepspeed(session.workload)
    return request


def _may_use_fsdp(session: ModelSession) -> bool:
    if "parallel" in session.pinned:
        return "fsdp" in (session.workload.parallel or "")
    return "gpus" not in session.pinned or session.workload.gpus > 1


def _plan_packed_rows(session: ModelSession, uneven: Workload) -> None:
    """The job packs its rows, so the samples' lengths only tell how many there are to a row, and may stay unknown."""
    if is_uneven(uneven):
        with suppress(HubUnreadable):
            session.batches(packed := uneven.replace(packing=True))
            session.workload = packed


def _checked_bucket(bucket: str) -> str:
    if _BUCKET.fullmatch(bucket.rstrip("/")):
        return bucket.rstrip("/")
    if bucket.startswith(("/", "~", ".")) and "::" not in bucket:  # fsspec reads :: as a chain of URLs
        return os.path.abspath(os.path.expanduser(bucket))  # noqa: PTH100, PTH111  (it need not exist here)
    raise WorkloadError(
        f"--bucket cannot be {bucket!r}. Use s3://NAME, gs://NAME, hf://buckets/OWNER/NAME, or a path like /mnt/runs."
    )


def _check_weights(request: EmitRequest, workload: Workload) -> None:
    spec = request.spec
    if spec.checkpoint is None and workload.quant:
        raise WorkloadError(f"--quant needs weights to quantize, and {spec.name} has none. Add --checkpoint.")
    if spec.checkpoint is None and workload.lora and request.data:
        raise WorkloadError(f"--lora adapts trained weights, and {spec.name} has none. Add --checkpoint.")
    stated = stated_quantization(spec.content)
    if isinstance(stated, dict) and (
        STATED_IN in stated or re.match("modelopt|fbgemm", str(stated.get("quant_method")))
    ):
        raise WorkloadError(
            f"transformers cannot train {spec.name}, whose {stated.get(STATED_IN, 'config')} says that it is "
            f"quantized with {stated.get('quant_method')}. Plan for the unquantized model."
        )
    if stated and (workload.quant or not workload.lora):
        raise WorkloadError(
            f"{spec.name} is quantized already, so Trainer runs it only with --lora and without --quant. "
            "Use those, or plan for the unquantized model."
        )


def _keep_to_text(session: ModelSession) -> None:
    """Plan a model with towers on text alone, since that is what the emitted job feeds it."""
    asked, traced = session.workload, session.reference_trace(folded=True).workload
    if (traced.images and asked.image) or asked.images or asked.audio:
        raise WorkloadError("--emit writes a job that trains on text alone. Drop --image, --images and --audio.")
    session.workload = asked.replace(**{name: 0 for name in MEDIA_OPTIONS if traced.seq and getattr(traced, name)})


def _check_loss(request: EmitRequest, session: ModelSession) -> None:
    if not (request.data or session.workload.chunked_loss):
        return
    trace, name = _plain_trace(session), session.spec.name
    if request.data and not predicts_next_token(trace):
        raise WorkloadError(
            f"--data is packed for predicting the next token, which {name} does not do. "
            "Drop it, and put your data in the emitted train.py."
        )
    if session.workload.chunked_loss and not supports_chunked_loss(trace):
        raise WorkloadError(
            f"--emit cannot honour --chunked-loss: the loss of {name} is more than next-token cross-entropy on its "
            "head's output, as when logits are capped or scaled. Drop the flag."
        )


def _plain_trace(session: ModelSession) -> Trace:
    trace = session.reference_trace(folded=True)
    if not trace.workload.chunked_loss:
        return trace
    return session.trace(trace.workload.replace(chunked_loss=False, gpu=None, gpus=1, parallel=None), folded=True)
