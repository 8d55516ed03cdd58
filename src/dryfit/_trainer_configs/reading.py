"""Turns parsed config files into a workload's options. Nothing here touches a disk or the network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile, Kind
from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.accelerate import read_accelerate
from dryfit._trainer_configs.readers.axolotl import read_axolotl
from dryfit._trainer_configs.readers.deepspeed import read_deepspeed
from dryfit._trainer_configs.readers.fsdp import read_fsdp
from dryfit._trainer_configs.readers.llamafactory import read_llamafactory
from dryfit._trainer_configs.readers.torchtitan import read_torchtitan
from dryfit._trainer_configs.readers.transformers import read_transformers
from dryfit._trainer_configs.readers.trl import read_trl
from dryfit._trainer_configs.schemas import unread_warnings
from dryfit._trainer_configs.settling import settled_options
from dryfit._workload.option import in_words
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Trainer

Reader = Callable[[Keys, Draft], None]

_MAIN_READERS: dict[str, Reader] = {
    "axolotl": read_axolotl,
    "trl": read_trl,
    "transformers": read_transformers,
    "llamafactory": read_llamafactory,
    "torchtitan": read_torchtitan,
}
# In the order of reading, since "auto" takes what an earlier file set.
_COMPANION_READERS: dict[Kind, Reader] = {"accelerate": read_accelerate, "fsdp": read_fsdp, "deepspeed": read_deepspeed}


def understood(
    trainer: Trainer,
    files: Sequence[ConfigFile],
    given: Mapping[str, Any] | None = None,
    checkpoint_dtype: str | None = None,
) -> TrainerConfig:
    """Return what the files say, of which there is at most one of each kind.

    `given` holds validated flags. They are not applied here, but the count of GPUs and a few defaults follow them.
    """
    by_kind = {file.kind: file for file in files}
    _check_trainer(trainer, files)
    draft = Draft(trainer, given or {})
    readers: dict[Kind, Reader] = {"main": _MAIN_READERS[trainer]} if "main" in by_kind else {}
    for kind, reader in (readers | _COMPANION_READERS).items():
        if file := by_kind.get(kind):
            keys = Keys(file.label, file.keys)
            reader(keys, draft)
            draft.warnings += unread_warnings(keys, trainer if kind == "main" else kind)
            if file.repeated:
                draft.warnings.append(f"{file.label} sets {in_words(file.repeated[:8])} twice, and the last counts")
    options = settled_options(draft, checkpoint_dtype)
    return TrainerConfig(
        trainer,
        tuple(files),
        checkpoint_dtype,
        model=draft.model,
        model_key=draft.model_key,
        revision=draft.revision,
        tokenizer=draft.tokenizer,
        options=options,
        is_count_assumed=draft.is_count_assumed,
        has_global_batch=draft.global_batch is not None,
        data_sets=tuple(draft.data_sets),
        assumptions=tuple(dict.fromkeys(draft.assumptions)),
        warnings=tuple(dict.fromkeys(draft.warnings)),
    )


def _check_trainer(trainer: Trainer, files: Sequence[ConfigFile]) -> None:
    for file in files:
        if file.kind == "main" and trainer not in _MAIN_READERS:
            others = in_words(list(_MAIN_READERS), "or")
            raise WorkloadError(f"--trainer {trainer} has no config file, such as {file.label}. Use {others}.")
        if file.kind != "main" and trainer not in ("plain", *BUILT_ON_TRAINER):
            raise WorkloadError(f"{trainer} uses neither accelerate nor DeepSpeed. Drop --config {file.label}.")
