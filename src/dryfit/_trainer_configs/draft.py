"""Collects what the readers find, before the parts that depend on each other are settled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dryfit._trainer_configs.keys import Keys
from dryfit._workload.trainer_defaults import TRAINER_DEFAULTS
from dryfit._workload.workload import Trainer

Dtype = Literal["fp32", "fp16", "bf16"]


@dataclass
class Draft:
    """The settings so far. `given` holds the flags, which some of a trainer's defaults depend on."""

    trainer: Trainer
    given: Mapping[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    habits: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    model_key: str = ""
    revision: str | None = None
    tokenizer: str | None = None
    data_sets: list[str] = field(default_factory=list)

    loaded: Dtype | None = None  # the weights' dtype; None is the checkpoint's
    mixed: Dtype | None = None  # the dtype of autocast, or of DeepSpeed's or FSDP's mixed precision
    allows_tf32: bool = False
    upcasts_trained: bool = False  # the weights that train become fp32

    gpus: int | None = None
    sharding: str | None = None  # a kind of --parallel
    uses_deepspeed: bool = False
    spells_checkpointing_as_before: bool = False  # as `gradient_checkpointing`, which transformers 4 takes too
    degrees: dict[str, int] = field(default_factory=dict)  # by kind of --parallel; `shard` stands for `sharding`
    is_hybrid: bool = False  # FSDP shards within each machine
    global_batch: tuple[int, str] | None = None  # where it decides the accumulation, with the key that says so
    generation_batch: int | None = None  # the completions that GRPO generates at once, on all GPUs together
    is_count_assumed: bool = False  # the files share the work, and nothing says among how many GPUs

    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def set(self, **options: Any) -> None:
        """Set the options that have a value."""
        self.options |= {name: value for name, value in options.items() if value is not None}

    def set_habits(self, **habits: Any) -> None:
        self.habits |= {name: value for name, value in habits.items() if value is not None}

    def set_degrees(self, **degrees: int | None) -> None:
        self.degrees |= {kind: degree for kind, degree in degrees.items() if degree and degree > 0}

    def offload(self, *names: str) -> None:
        self.options["offload"] = (*self.options.get("offload", ()), *names)

    def name_model(self, keys: Keys, *names: str) -> None:
        self.model, self.model_key = keys.text(*names), keys.spelling(*names)

    def effective(self, name: str) -> Any:
        """Return an option as the flags, the files and the trainer's defaults leave it."""
        return {**TRAINER_DEFAULTS[self.trainer], **self.options, **self.given}.get(name)

    def not_modelled(self, keys: Keys, *names: str, instead: str) -> None:
        self.warnings.append(f"{keys.said(*names)} is not modelled: {instead}")
