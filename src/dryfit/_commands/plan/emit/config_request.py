"""Checks, before the search, that --emit can write a trainer's config, and finds what a new one must name."""

from pathlib import Path

from dryfit._base.errors import WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._commands.plan.emit.data import find_data
from dryfit._commands.plan.emit.weights import with_checkpoint
from dryfit._lengths.data_files import files_at, rows_in
from dryfit._models.architectures import torchtitan_name
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.session import ModelSession
from dryfit._trainer_configs.writing.new_config import Data
from dryfit._trainer_configs.writing.rewriter import WRITERS
from dryfit._workload.deepspeed import with_offloading_stage
from dryfit._workload.trainer_support import SUPPORT, objections
from dryfit._workload.workload import Workload

_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}


def checked_for_config(session: ModelSession, checkpoint: FilePath | None, bucket: str | None) -> ModelSpec:
    """Return the model with the weights that the job starts from."""
    workload, has_file = session.workload, bool(session.config and session.config.main)
    if workload.mode != "train":
        raise WorkloadError("--emit writes a training job. Drop it, or use --mode train.")
    name = SUPPORT[workload.trainer].name
    if workload.trainer not in WRITERS:
        raise WorkloadError(
            f"--emit writes a trainer's config file, and {name} has none. "
            "Drop --emit, and give it the plan's batch and degrees as arguments."
        )
    if bucket or (checkpoint and has_file):
        option, matter = ("--bucket", "where it saves") if bucket else ("--checkpoint", "which weights it starts from")
        raise WorkloadError(f"--emit cannot honour {option} under {name}, whose config says {matter}. Drop it.")
    known = set(objections(session.base)) if has_file else set()
    if objection := next((text for text in objections(with_offloading_stage(workload)) if text not in known), None):
        raise WorkloadError(f"{objection}, so --emit cannot write this. Change that flag, or the --trainer.")
    if has_file:
        return session.spec
    if workload.trainer == "transformers" and workload.lora:
        raise WorkloadError(
            "Trainer has no keys for LoRA. Use --trainer trl, or drop --trainer for a job with a script."
        )
    spec = with_checkpoint(session.spec, checkpoint)
    model_in_config(spec, workload)
    data_in_config(workload)
    return spec


def model_in_config(spec: ModelSpec, workload: Workload) -> str:
    """Return the name by which the trainer finds the model."""
    name = SUPPORT[workload.trainer].name
    if spec.kind != "config" or spec.adapter:
        raise WorkloadError(f"{name} takes a transformers model by its name, and {spec.name} is none. Drop --trainer.")
    if workload.trainer == "torchtitan":
        return torchtitan_name(spec.name, spec.content)
    if spec.checkpoint is None:
        raise WorkloadError(f"{name} starts from trained weights, and {spec.name} has none. Add --checkpoint.")
    return spec.checkpoint


def data_in_config(workload: Workload) -> Data:
    if workload.data is None:
        return Data()
    if not (path := Path(workload.data).expanduser()).exists():
        repository, _, subset = find_data(workload.data).source.partition(":")
        return Data(repository, subset=subset or None)
    files, suffix = files_at(path.resolve())
    if (builder := _BUILDERS.get(suffix.removesuffix(".gz"))) is None:
        raise WorkloadError(f"The trainers read no {suffix} files. Save {path} as CSV or JSON Lines.")
    columns = next((row.columns for row in rows_in(files, suffix) if isinstance(row.columns, dict)), {})
    return Data(str(path.resolve()), builder, tuple(columns))
