"""Finds the edits that make a trainer's files read as another workload, and checks them by reading the files back."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._base.errors import DryfitError, WorkloadError
from dryfit._results.config_edit import ConfigEdit
from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile, Kind
from dryfit._trainer_configs.reading import understood
from dryfit._trainer_configs.writing.axolotl import AxolotlWriter
from dryfit._trainer_configs.writing.edit import REMOVED, Edit, EditedKeys
from dryfit._trainer_configs.writing.llamafactory import LlamaFactoryWriter
from dryfit._trainer_configs.writing.placing import place_files
from dryfit._trainer_configs.writing.sharding import NEW_FILES
from dryfit._trainer_configs.writing.torchtitan import TorchtitanWriter
from dryfit._trainer_configs.writing.trainer import TrainerWriter, TrlWriter
from dryfit._trainer_configs.writing.writer import Writer, settings_of
from dryfit._trainer_configs.writing.yaml_splicing import inline
from dryfit._workload.habits.known import HABITS
from dryfit._workload.mesh import mesh_of, resolved
from dryfit._workload.option import flag, in_words
from dryfit._workload.trainer_support import SUPPORT
from dryfit._workload.workload import Workload, defaults_of

WRITERS: Mapping[str, type[Writer]] = {
    "transformers": TrainerWriter,
    "trl": TrlWriter,
    "axolotl": AxolotlWriter,
    "llamafactory": LlamaFactoryWriter,
    "torchtitan": TorchtitanWriter,
}

# These tell of the model, the data or the machine, and not of what the trainer is set to do.
_NOT_IN_FILES = frozenset(
    {"model", "revision", "config", "data", "mean_seq", "tokenizer", "image", "images", "audio", "input"}
    | {"gpu", "hardware", "gpus_per_node", "network", "at"}
)
_MODEL_DECIDES = ("seq", "attention", "precision")
# A trainer derives these from other keys. Unless a change of them is asked for, they are taken as they come.
_DERIVED = ("precision", "sequence_parallel", "keep_gathered", "lora_targets", "lora_dropout", "packing")


class Rewritten(NamedTuple):
    """Edited files, and the workload that they run. The files in `config` have new keys, and still their old text."""

    config: TrainerConfig
    workload: Workload
    raw_edits: Sequence[Edit]
    edits: list[ConfigEdit]
    places: Mapping[Kind, str]  # of the files, in a folder of their own


class Rewriter:
    """Edits one config. `base` is the workload that it stands for, with what the model decides filled in."""

    def __init__(self, config: TrainerConfig, base: Workload, *, is_new: bool = False) -> None:
        self.config, self._base, self._is_new = config, base, is_new
        self._found: dict[Workload, Rewritten | None] = {}

    def rewritten(self, wanted: Workload) -> Rewritten | None:
        """Return the files for this workload, or None if the trainer has no keys for it."""
        if wanted not in self._found:
            try:
                self._found[wanted] = self.rewrite(wanted)
            except DryfitError:
                self._found[wanted] = None
        return self._found[wanted]

    def rewrite(self, wanted: Workload, beside: Collection[str] | None = None) -> Rewritten:
        """Return the files for this workload. WorkloadError names what the trainer has no keys for.

        With `beside`, the files are to go into one folder, in which these paths are taken.
        """
        wanted = resolved(wanted)
        if "weights" in wanted.offload and mesh_of(wanted).sharding == "fsdp":  # its one key moves both
            wanted = wanted.replace(offload=(*wanted.offload, "optimizer"))
        try:
            old = self._read(self.config.files, wanted)[1]
        except WorkloadError:  # its degrees are for another count of GPUs
            old = self._read(self.config.files, wanted, on_its_gpus=False)[1]
        if wanted.precision == self._base.precision or self._is_new:
            old = old.replace(precision=wanted.precision)
        keys = EditedKeys({file.kind: dict(file.keys) for file in self.config.files})
        WRITERS[self.config.trainer](keys, old, wanted, states_all=self._is_new).write()
        places = {} if beside is None else place_files(keys, list(self._files_with(keys.contents)), beside)
        config, got = self._read(list(self._files_with(keys.contents)), wanted)
        if unmet := list(_unmet(old, wanted, got)):
            raise WorkloadError(
                f"No keys of {SUPPORT[config.trainer].name} give {in_words(unmet)} in this set-up. "
                f"Drop or change {'it' if len(unmet) == 1 else 'them'}."
            )
        workload = wanted.replace(**got.model_dump(include={*_DERIVED, "habit"}))
        edits = keys.edits()
        shown = [self._described(edit, config) for edit in edits if _is_shown(edit)]
        return Rewritten(config, workload, edits, shown, places)

    def _read(
        self, files: Sequence[ConfigFile], wanted: Workload, *, on_its_gpus: bool = True
    ) -> tuple[TrainerConfig, Workload]:
        """The launcher gives the count of GPUs, and under TRL its script gives the objective."""
        trainer = self.config.trainer
        given: dict[str, Any] = {"gpus": wanted.gpus, "gpus_per_node": wanted.gpus_per_node} if on_its_gpus else {}
        given |= {"gpu": wanted.gpu} if wanted.gpu else {}  # which decides what `auto` comes to
        given |= {"objective": wanted.objective} if trainer == "trl" else {}
        if trainer == "trl" and wanted.objective == "grpo" and not any("max_prompt_length" in f.keys for f in files):
            given["seq"] = wanted.seq  # which the data decides
        config = understood(trainer, files, given, self.config.checkpoint_dtype)
        workload = defaults_of(wanted.model, "train", trainer).replace(**{**config.options, **given})
        undecided = {name: getattr(self._base, name) for name in _MODEL_DECIDES if getattr(workload, name) is None}
        return config, resolved(workload.replace(**undecided))

    def _files_with(self, contents: Mapping[Kind, dict[str, Any]]) -> Iterator[ConfigFile]:
        for kind, keys in contents.items():
            if file := self.config.file(kind):
                yield replace(file, keys=keys)
            else:
                path = Path(NEW_FILES[kind])
                yield ConfigFile(path, "json" if path.suffix == ".json" else "yaml", kind, "", keys)

    def _described(self, edit: Edit, config: TrainerConfig) -> ConfigEdit:
        file = config.file(edit.kind)
        assert file is not None
        key, is_removed = ".".join(edit.path), edit.value is REMOVED
        if is_removed:
            text = f"remove {key}"
        elif not key:
            text = json.dumps(edit.value) if file.format == "json" else inline(edit.value)
        elif file.format == "toml":
            text = "; ".join(f"{name} = {json.dumps(value)}" for name, value in _leaves(key, edit.value))
        else:
            text = f"{key}: {json.dumps(edit.value) if file.format == 'json' else inline(edit.value)}"
        place = "" if edit.kind == "main" else f"in {'' if key else 'a new '}{file.path.name}, "
        value = None if is_removed else json.loads(json.dumps(edit.value, default=str))
        return ConfigEdit(file=str(file.path), key=key, value=value, is_removed=is_removed, text=place + text)


def rewriter_for(config: TrainerConfig | None, base: Workload, asked: Workload) -> Rewriter | None:
    """Return the rewriter of a main file as the flags change it. There is none if they ask what it cannot say."""
    if config is None or config.main is None or asked.mode != "train":
        return None
    as_asked = Rewriter(config, filled_in(base, asked)).rewritten(asked)
    return as_asked and Rewriter(as_asked.config, asked)


def filled_in(base: Workload, traced: Workload) -> Workload:
    """Return the files' workload with what they leave to the model as it was traced."""
    return base.replace(**{name: getattr(traced, name) for name in _MODEL_DECIDES if getattr(base, name) is None})


def _unmet(old: Workload, wanted: Workload, got: Workload) -> Iterator[str]:
    before, asked, found = map(settings_of, (old, wanted, got))
    if wanted.precision and got.compute_dtype != wanted.compute_dtype:
        before["precision"] = None
    for name, value in asked.items():
        may_differ = (name in _DERIVED or name in HABITS) and value == before[name]
        is_moot = name in _NOT_IN_FILES or name == "offloaded_state"
        if found[name] != value and not (may_differ or is_moot):
            spelled = ",".join(value) if isinstance(value, tuple) else str(value).lower()
            yield f"--habit {name}={spelled}" if name in HABITS else f"{flag(name)} {spelled or 'none'}"


def _is_shown(edit: Edit) -> bool:
    """A file that is no longer named need not be deleted."""
    return bool(edit.path) or edit.value is not REMOVED


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from (leaf for name, own in value.items() for leaf in _leaves(f"{key}.{name}", own))
    else:
        yield key, value
