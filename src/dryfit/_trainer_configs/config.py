"""What a trainer's config files were understood to say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit._trainer_configs.keys import shown
from dryfit._workload.workload import Trainer

if TYPE_CHECKING:  # it imports the parsers, which only a run with a config needs
    from dryfit._trainer_configs.config_file import ConfigFile, Kind


@dataclass(frozen=True)
class TrainerConfig:
    """A main file with its companions, or companions alone beside an ordinary MODEL.

    `options` are the workload's, validated, and apply over the trainer's defaults. Flags then apply over them.
    """

    trainer: Trainer
    files: tuple["ConfigFile", ...]
    checkpoint_dtype: str | None = None  # which some trainers load the weights in
    model: str | None = None  # as the main file names it
    model_key: str = ""
    revision: str | None = None
    tokenizer: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    data_sets: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()  # of the files, and of the data sets that are here
    is_count_assumed: bool = False  # the files share the work, and nothing says among how many GPUs
    has_global_batch: bool = False  # a key gives it, whatever the count
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def main(self) -> "ConfigFile | None":
        return self.file("main")

    def file(self, kind: "Kind") -> "ConfigFile | None":
        return next((file for file in self.files if file.kind == kind), None)


def with_full_rows(config: TrainerConfig) -> TrainerConfig:
    """Return the config without its data, and with a note that says so."""
    options = {name: value for name, value in config.options.items() if name not in ("data", "tokenizer")}
    unread = f" (not read: {shown(', '.join(config.data_sets))})" if config.data_sets else ""
    note = f"Every row is as long as the cap{unread}; --data or --mean-seq gives real times"
    return replace(config, options=options, assumptions=(*config.assumptions, note))
