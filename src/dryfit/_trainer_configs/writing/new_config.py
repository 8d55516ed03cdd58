"""Starts a trainer's config for a model that has none. The trainer's writer then adds the workload's keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile, Format
from dryfit._trainer_configs.reading import understood
from dryfit._workload.workload import Workload

NO_DATA = "YOUR_DATA"
_DATA_NAME = "my_data"  # in LLaMA-Factory's list of data sets
_CHAT_COLUMNS = ("messages", "conversations")
_WARMUP_SHARE = 0.03


class Data(NamedTuple):
    """A data set's path or Hub id, with its format and its first row's columns if it is local."""

    source: str = NO_DATA
    builder: str | None = None  # as `datasets` calls the format
    columns: Sequence[str] = ()
    subset: str | None = None

    @property
    def chat_column(self) -> str | None:
        return next((name for name in _CHAT_COLUMNS if name in self.columns), None)


class Start(NamedTuple):
    """What a new config says beside the workload. For torchtitan, `model` is NAME/FLAVOR."""

    model: str
    data: Data
    learning_rate: float
    steps: int | None


def new_config(workload: Workload, start: Start, companions: Sequence[ConfigFile], dtype: str | None) -> TrainerConfig:
    """Return a config with a new main file. `dtype` is the checkpoint's."""
    keys = _without_nulls(_STARTS[workload.trainer](workload, start))
    # transformers' example scripts take their arguments from JSON only.
    format: Format = (
        "toml" if workload.trainer == "torchtitan" else "json" if workload.trainer == "transformers" else "yaml"
    )
    main = ConfigFile(Path(f"config.{format}"), format, "main", "", keys)
    return understood(workload.trainer, [main, *companions], {"objective": workload.objective}, dtype)


def data_set_list(workload: Workload, data: Data) -> dict[str, Any]:
    """Return the dataset_info.json through which LLaMA-Factory finds the data."""
    entry: dict[str, Any] = (
        {"file_name": data.source} if data.builder else {"hf_hub_url": data.source, "subset": data.subset}
    )
    if data.chat_column:
        entry |= {"formatting": "sharegpt", "columns": {"messages": data.chat_column}}
    elif "prompt" in data.columns or "text" in data.columns:
        answer = "completion" if "completion" in data.columns else None
        entry["columns"] = {"prompt": "prompt" if "prompt" in data.columns else "text", "response": answer}
    if data.chat_column == "messages":
        roles = {f"{role}_tag": role for role in ("role", "content", "user", "assistant", "system")}
        entry["tags"] = roles
    if workload.objective == "dpo":
        entry |= {"ranking": True, "columns": entry.get("columns", {}) | {"chosen": "chosen", "rejected": "rejected"}}
    return {_DATA_NAME: _without_nulls(entry)}


def _without_nulls(content: Any) -> Any:
    if isinstance(content, list):
        return list(map(_without_nulls, content))
    if isinstance(content, dict):
        return {key: _without_nulls(value) for key, value in content.items() if value is not None}
    return content


def _schedule(start: Start, epochs_key: str, scheduler_key: str, warmup_key: str) -> dict[str, Any]:
    length = {"max_steps": start.steps} if start.steps else {epochs_key: 1}
    return {"output_dir": "output", "learning_rate": start.learning_rate, scheduler_key: "cosine"} | {
        warmup_key: _WARMUP_SHARE,
        **length,
    }


def _of_trainer(workload: Workload, start: Start) -> dict[str, Any]:
    data = start.data
    source = {"train_file": data.source} if data.builder else {"dataset_name": data.source}
    named = {"model_name_or_path": start.model, "model_revision": workload.revision}
    schedule = _schedule(start, "num_train_epochs", "lr_scheduler_type", "warmup_steps")
    return named | source | {"dataset_config_name": data.subset, "do_train": True} | schedule


def _of_trl(workload: Workload, start: Start) -> dict[str, Any]:
    data = start.data
    source: dict[str, Any] = {"dataset_name": data.source, "dataset_config": data.subset}
    if data.builder and not Path(data.source).is_dir():
        source = {"datasets": [{"path": data.builder, "data_files": data.source}]}
    # The script tells TRL the objective. These keys are at their defaults, and tell it to whoever reads the file.
    telling: dict[str, dict[str, float]] = {"sft": {}, "dpo": {"beta": 0.1}, "grpo": {"num_generations": 8}}
    named = {"model_name_or_path": start.model, "model_revision": workload.revision}
    return (
        named
        | source
        | _schedule(start, "num_train_epochs", "lr_scheduler_type", "warmup_steps")
        | telling[workload.objective]
    )


def _of_axolotl(workload: Workload, start: Start) -> dict[str, Any]:
    data = start.data
    entry: dict[str, Any] = {"path": data.source, "name": data.subset, "type": "chat_template"}
    if workload.objective == "dpo":
        entry["type"] = "chat_template.default"
    elif data.chat_column == "conversations":
        entry |= {"field_messages": "conversations", "message_property_mappings": {"role": "from", "content": "value"}}
    elif "instruction" in data.columns or "text" in data.columns:
        entry["type"] = "alpaca" if "instruction" in data.columns else "completion"
    elif "completion" in data.columns:
        entry["type"] = {"field_instruction": "prompt", "field_output": "completion", "format": "{instruction}"}
    named = {"base_model": start.model, "revision_of_model": workload.revision, "datasets": [entry]}
    return named | _schedule(start, "num_epochs", "lr_scheduler", "warmup_ratio")


def _of_llamafactory(workload: Workload, start: Start) -> dict[str, Any]:
    is_plain_text = workload.objective == "sft" and "text" in start.data.columns and not start.data.chat_column
    named = {"model_name_or_path": start.model, "model_revision": workload.revision}
    own = {"stage": "pt" if is_plain_text else workload.objective, "do_train": True, "finetuning_type": "full"}
    data = {"dataset": _DATA_NAME, "dataset_dir": "."}
    return named | own | data | _schedule(start, "num_train_epochs", "lr_scheduler_type", "warmup_steps")


def _of_torchtitan(workload: Workload, start: Start) -> dict[str, Any]:
    name, _, flavor = start.model.partition("/")
    data_path = None if start.data.source == NO_DATA else start.data.source
    return {
        "job": {"dump_folder": "output"},
        "model": {"name": name, "flavor": flavor, "hf_assets_path": "tokenizer"},
        "optimizer": {"lr": start.learning_rate},
        "training": {"steps": start.steps, "dataset": "c4", "dataset_path": data_path},
        "checkpoint": {"enable": True},
    }


_STARTS = {
    "transformers": _of_trainer,
    "trl": _of_trl,
    "axolotl": _of_axolotl,
    "llamafactory": _of_llamafactory,
    "torchtitan": _of_torchtitan,
}
