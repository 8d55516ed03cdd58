"""What is run, and how: the options that every command shares."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from dryfit._base.errors import WorkloadError, suggest

Mode = Literal["train", "infer", "generate"]
Precision = Literal["fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16"]
Optimizer = Literal["adamw", "adamw-fused", "adamw-8bit", "adam", "sgd", "sgd-momentum", "none"]
Attention = Literal["eager", "sdpa"]
ScheduleName = Literal["gpipe", "1f1b", "interleaved"]
Quant = Literal["nf4", "int8", "fp8", "q0f16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f32_1"]

MAX_BATCH = 2**24
MAX_SEQ = 2**24
MAX_GPUS = 2**16
MAX_MICROBATCHES = 4096

WEIGHT_DTYPES: dict[str, str] = {"fp16": "float16", "bf16": "bfloat16"}
AUTOCAST_DTYPES: dict[str, str] = {"amp-fp16": "float16", "amp-bf16": "bfloat16"}

# These decide which ops run, so changing one needs the model itself and not only its trace.
CAPTURE_FIELDS = (
    "mode",
    "batch",
    "seq",
    "image",
    "input",
    "new_tokens",
    "precision",
    "attention",
    "channels_last",
    "checkpointing",
    "lora",
    "lora_targets",
    "chunked_loss",
)


class WorkloadOptions(TypedDict, total=False):
    """The workload's flags as keywords. None means the same as leaving one out."""

    mode: Mode | None
    batch: int | None
    seq: int | None
    image: int | None
    input: str | Sequence[str] | None
    new_tokens: int | None
    precision: Precision | None
    optimizer: Optimizer | None
    gpu: str | None
    hardware: str | os.PathLike[str] | None
    gpus: int | None
    gpus_per_node: int | None
    parallel: str | None
    microbatches: int | None
    schedule: ScheduleName | None
    chunks: int | None
    at: str | Sequence[str] | None
    attention: Attention | None
    checkpointing: bool | None
    accumulate: int | None
    channels_last: bool | None
    compile: bool | None
    lora: int | None
    lora_targets: str | Sequence[str] | None
    quant: Quant | None
    chunked_loss: bool | None
    keep_grads: bool | None
    no_cache: bool | None


class Workload(BaseModel):
    """In a result, what the model decides (length, precision) has been filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    mode: Mode = "train"
    batch: Annotated[int, Field(ge=1, le=MAX_BATCH)] | None = None
    seq: Annotated[int, Field(ge=1, le=MAX_SEQ)] | None = None
    image: Annotated[int, Field(ge=1, le=2**16)] | None = None
    input: tuple[str, ...] = ()
    new_tokens: Annotated[int, Field(ge=1, le=2**20)] | None = None
    precision: Precision | None = None
    optimizer: Optimizer = "adamw"
    gpu: str | None = None
    hardware: str | None = None
    gpus: int = Field(default=1, ge=1, le=MAX_GPUS)
    gpus_per_node: int = Field(default=8, ge=1, le=MAX_GPUS)
    parallel: str | None = None
    microbatches: Annotated[int, Field(ge=1, le=MAX_MICROBATCHES)] | None = None
    schedule: ScheduleName | None = None
    chunks: Annotated[int, Field(ge=2, le=64)] | None = None
    at: tuple[str, ...] = ()
    attention: Attention | None = None
    checkpointing: bool = False
    accumulate: int = Field(default=1, ge=1, le=2**24)
    channels_last: bool = False
    compile: bool = False
    lora: Annotated[int, Field(ge=1, le=2**16)] | None = None
    lora_targets: tuple[str, ...] = ()
    quant: Quant | None = None
    chunked_loss: bool = False
    keep_grads: bool = False

    @field_validator("hardware", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("input", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("lora_targets", "at", mode="before")
    @classmethod
    def _comma_separated(cls, value: object) -> object:
        return tuple(part.strip() for part in value.split(",") if part.strip()) if isinstance(value, str) else value

    def replace(self, **changes: Any) -> Self:
        """In training, a pipeline's micro-batches are what accumulates, so the two counts move together."""
        changed = self.model_copy(update=changes)
        if changed.mode != "train" or changed.microbatches in (None, changed.accumulate):
            return changed
        count = changes.get("microbatches") or changes.get("accumulate") or changed.microbatches
        return changed.model_copy(update={"microbatches": count, "accumulate": count})

    @property
    def micro_batch(self) -> int:
        return self.batch or 1

    @property
    def micro_batches_per_step(self) -> int:
        return self.microbatches or self.accumulate

    @property
    def compute_dtype(self) -> str:
        """The dtype that matrix products run in."""
        return (WEIGHT_DTYPES | AUTOCAST_DTYPES).get(self.precision or "", "float32")

    def flags(self, always: Collection[str] = ()) -> list[str]:
        """The command-line flags that reproduce this workload. Those in `always` appear even at their default."""
        flags: list[str] = []
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if name == "model" or (value == field.default and name not in always):
                continue
            if name == "accumulate" and self.microbatches:  # which says the same
                continue
            if value is True:
                flags.append(flag(name))
            elif name == "input":
                flags.extend(part for shape in value for part in (flag(name), shape))
            else:
                flags.extend((flag(name), ",".join(value) if isinstance(value, tuple) else str(value)))
        return flags

    def check_mode(self) -> None:
        """Refuses options that mean nothing together."""
        if self.mode != "train":
            for name in ("checkpointing", "chunked_loss", "keep_grads", "accumulate"):
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise WorkloadError(f"{flag(name)} applies to training only. Drop it, or use --mode train.")
        if self.new_tokens is not None and self.mode != "generate":
            raise WorkloadError("--new-tokens applies to generation only. Drop it, or use --mode generate.")
        if self.lora_targets and not self.lora:
            raise WorkloadError("--lora-targets needs a rank. Add --lora RANK.")


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


Options = TypeVar("Options", bound=BaseModel)


def parse_options(kind: type[Options], values: Mapping[str, Any]) -> Options:
    """Validates keywords or flags, and words the first fault for the user."""
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise WorkloadError(f"There is no option {name!r}.{suggest(name, kind.model_fields)}") from None
        reason = problem["msg"].replace("Input should", "it should", 1)
        raise WorkloadError(f"{flag(name)} cannot be {problem['input']!r}: {reason}.") from None
