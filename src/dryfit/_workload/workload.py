"""The workload: what is run, and how. Each of its options is declared here and nowhere else.

Flags, keywords, cache keys and the manual's table follow from the declarations. docs/extending.md says how to add one.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dryfit._base.errors import WorkloadError, suggest
from dryfit._workload import synonyms
from dryfit._workload.option import Declaration, Option, flag, option_in
from dryfit._workload.precision import DTYPES, Dtypes, Precision
from dryfit._workload.quantities import Length
from dryfit._workload.trainer_defaults import TRAINER_DEFAULTS, dependent_defaults

Mode = Literal["train", "infer", "generate"]
Trainer = Literal["plain", "transformers", "trl", "axolotl", "llamafactory", "torchtitan", "megatron"]
Objective = Literal["sft", "dpo", "grpo"]
Optimizer = Literal[
    "adamw", "adamw-fused", "adamw-8bit", "paged-adamw-8bit", "adam", "adafactor", "muon", "sgd", "sgd-momentum", "none"
]
Offloaded = Literal["optimizer", "weights", "activations"]
Fp8Recipe = Literal["tensorwise", "rowwise", "mxfp8"]
LossKernel = Literal["plain", "chunked", "fused-linear", "in-place", "compiled"]
Attention = Literal["eager", "sdpa"]
ScheduleName = Literal["gpipe", "1f1b", "interleaved"]
Quant = Literal[
    "nf4", "nf4-double", "int8", "fp8", "gptq", "awq",
    "q0f16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f32_1",
]  # fmt: skip

OptionGroup = Literal["inputs", "trainer", "precision", "recomputation", "optimizer", "parallelism", "cluster"]
# The first stage that reads an option. One that capture reads is part of a trace's key, and a saved trace fixes it.
Stage = Literal["capture", "rewrite", "estimate"]

MAX_BATCH = 2**24
MAX_SEQ = 2**24
MAX_GPUS = 2**16
MAX_MICROBATCHES = 4096


@dataclass(frozen=True)
class WorkloadOption(Option):
    """An option of the workload, with the stage that reads it and the modes in which it applies."""

    _: KW_ONLY
    group: OptionGroup
    stage: Stage
    modes: tuple[Mode, ...] = get_args(Mode)  # any other mode refuses it
    also_for: Objective | None = None  # an objective that accepts it too
    warns_in_other_modes: bool = False  # instead of refusing, because a release accepted it there
    needs: str | None = None  # the option without which this one means nothing


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    return (value,) if isinstance(value, str) else value


def _comma_separated(value: object) -> object:
    return tuple(part.strip() for part in value.split(",") if part.strip()) if isinstance(value, str) else value


def _paths_as_text(value: object) -> object:
    paths = (value,) if isinstance(value, str | os.PathLike) else value
    return tuple(map(_path_as_text, paths)) if isinstance(paths, list | tuple) else paths


def _settings(value: Any) -> object:
    """Return NAME=VALUE texts in the order of their names. Of two with one name, the later counts."""
    texts = _one_or_many(value)
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return texts
    parts = (text.partition("=") for text in texts)
    by_name = {name.strip().replace("-", "_"): setting.strip() for name, _, setting in parts}
    return tuple(f"{name}={by_name[name]}" for name in sorted(by_name))


def _offloaded(value: object) -> object:
    names = () if value == NONE else _comma_separated(value)
    return tuple(sorted(set(map(str, names)))) if isinstance(names, list | tuple) else names


NONE = "none"  # as an option's value, it takes back what a trainer or its config file sets
Clearable = BeforeValidator(lambda value: None if value == NONE else value)


class Workload(BaseModel):
    """A model's name and its options. In a result, what the model decides (length, precision) has been filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    model: str
    revision: Annotated[
        str | None,
        Field(pattern=r"^\w[\w./-]*$"),
        WorkloadOption(
            "The branch, tag or commit of a Hugging Face id.", default="main", group="inputs", stage="capture"
        ),
    ] = None
    mode: Annotated[
        Mode, WorkloadOption("What a step does.", synonyms=synonyms.MODES, group="inputs", stage="capture")
    ] = "train"
    batch: Annotated[
        int | None,
        Field(ge=1, le=MAX_BATCH),
        WorkloadOption(
            "The micro-batch of one data-parallel replica.",
            default="1, or that of the given inputs",
            group="inputs",
            stage="capture",
        ),
    ] = None
    seq: Annotated[
        int | None,
        Field(ge=1, le=MAX_SEQ),
        Length,
        WorkloadOption(
            "Tokens in a sample, or their cap with --data; when generating, in the prompt. 8k is 8192.",
            default="the model's context, 2048 at most",
            group="inputs",
            stage="capture",
        ),
    ] = None
    image: Annotated[
        int | None,
        Field(ge=1, le=2**16),
        WorkloadOption("An image's side in pixels.", default="the model's own", group="inputs", stage="capture"),
    ] = None
    images: Annotated[
        int | None,
        Field(ge=0, le=1024),
        WorkloadOption(
            "Images in each sample of a vision-language model; 0 is text alone.",
            default="1, if --seq has room",
            group="inputs",
            stage="capture",
        ),
    ] = None
    audio: Annotated[
        float | None,
        Field(ge=0, le=3600),
        WorkloadOption(
            "Seconds of audio in each sample; 0 is none.",
            default="10, if --seq has room",
            metavar="SECONDS",
            group="inputs",
            stage="capture",
        ),
    ] = None
    input: Annotated[
        tuple[str, ...],
        BeforeValidator(_one_or_many),
        WorkloadOption(
            "One sample's SHAPE or SHAPE:DTYPE, such as 3x32x32 or 77:int64. Repeat it for each argument.",
            metavar="SHAPE",
            repeats=True,
            group="inputs",
            stage="capture",
        ),
    ] = ()
    new_tokens: Annotated[
        int | None,
        Field(ge=1, le=2**20),
        Length,
        WorkloadOption(
            "Tokens to generate; in GRPO, for each completion.",
            default="the model's max_new_tokens, or 128; in GRPO, 512",
            group="inputs",
            stage="capture",
            modes=("generate",),
            also_for="grpo",
        ),
    ] = None
    precision: Annotated[
        Precision | None,
        WorkloadOption(
            "The dtypes of weights and arithmetic.",
            default="the model's own",
            synonyms=synonyms.PRECISIONS,
            group="precision",
            stage="capture",
        ),
    ] = None
    optimizer: Annotated[
        Optimizer,
        WorkloadOption(
            "What updates the weights.",
            synonyms=synonyms.OPTIMIZERS,
            group="optimizer",
            stage="rewrite",
            modes=("train",),
            warns_in_other_modes=True,
        ),
    ] = "adamw"
    gpu: Annotated[
        str | None,
        WorkloadOption(
            "An id from `dryfit hardware`, or a name such as 'RTX 4090'.", group="cluster", stage="estimate"
        ),
    ] = None
    hardware: Annotated[
        str | None,
        BeforeValidator(_path_as_text),
        WorkloadOption(
            "A CSV, JSON or TOML file with GPUs of your own.", metavar="FILE", group="cluster", stage="estimate"
        ),
    ] = None
    gpus: Annotated[
        int,
        Field(ge=1, le=MAX_GPUS),
        WorkloadOption(
            "How many GPUs.", default="1, or what the degrees of --parallel make", group="cluster", stage="rewrite"
        ),
    ] = 1
    gpus_per_node: Annotated[
        int, Field(ge=1, le=MAX_GPUS), WorkloadOption("GPUs in one machine.", group="cluster", stage="estimate")
    ] = 8
    network: Annotated[
        float | None,
        Field(gt=0, le=1e6),
        WorkloadOption(
            "Gigabits a second from each machine to the others.",
            default="what such a cluster usually has",
            metavar="GBITS",
            group="cluster",
            stage="estimate",
        ),
    ] = None
    parallel: Annotated[
        str | None,
        WorkloadOption(
            "dataparallel, ddp, zero1, zero2, zero3, fsdp, tensor, context, pipeline, expert, "
            "or a product such as fsdp=8,tensor=4.",
            default="ddp",
            metavar="KINDS",
            synonyms=synonyms.PARALLEL_KINDS,
            group="parallelism",
            stage="rewrite",
        ),
    ] = None
    microbatches: Annotated[
        int | None,
        Field(ge=1, le=MAX_MICROBATCHES),
        WorkloadOption(
            "Micro-batches, each of --batch, that go through a pipeline in a step.",
            default="1",
            group="parallelism",
            stage="rewrite",
        ),
    ] = None
    schedule: Annotated[
        ScheduleName | None,
        WorkloadOption(
            "A pipeline's order of work.",
            default="1f1b",
            synonyms=synonyms.SCHEDULES,
            group="parallelism",
            stage="rewrite",
        ),
    ] = None
    chunks: Annotated[
        int | None,
        Field(ge=2, le=64),
        WorkloadOption(
            "Chunks of the model on each GPU, for --schedule interleaved.",
            default="2",
            group="parallelism",
            stage="rewrite",
        ),
    ] = None
    at: Annotated[
        tuple[str, ...],
        BeforeValidator(_comma_separated),
        WorkloadOption(
            "Cut a pipeline before these modules, named with commas.",
            default="the best cut",
            metavar="NAMES",
            group="parallelism",
            stage="rewrite",
        ),
    ] = ()
    attention: Annotated[
        Attention | None,
        WorkloadOption(
            "Attention's kernels; eager also turns off fused scans.",
            default="the model's own",
            synonyms=synonyms.ATTENTIONS,
            group="recomputation",
            stage="capture",
        ),
    ] = None
    checkpointing: Annotated[
        bool,
        WorkloadOption(
            "Recompute each repeated block in backward.", group="recomputation", stage="capture", modes=("train",)
        ),
    ] = False
    accumulate: Annotated[
        int,
        Field(ge=1, le=2**24),
        WorkloadOption("Micro-batches for each optimizer step.", group="optimizer", stage="rewrite", modes=("train",)),
    ] = 1
    channels_last: Annotated[
        bool, WorkloadOption("Keep images and convolution weights in NHWC.", group="inputs", stage="capture")
    ] = False
    compile: Annotated[bool, WorkloadOption("Run under torch.compile.", group="recomputation", stage="rewrite")] = False
    lora: Annotated[
        int | None,
        Field(ge=1, le=2**16),
        Clearable,
        WorkloadOption(
            "Train only LoRA adapters of this rank, through peft.", metavar="RANK", group="optimizer", stage="capture"
        ),
    ] = None
    lora_targets: Annotated[
        tuple[str, ...],
        BeforeValidator(_comma_separated),
        WorkloadOption(
            "The modules that get adapters, named with commas; all-linear; or a regular expression.",
            default="peft's",
            metavar="NAMES",
            synonyms=synonyms.LORA_TARGETS,
            group="optimizer",
            stage="capture",
            needs="lora",
        ),
    ] = ()
    quant: Annotated[
        Quant | None,
        Clearable,
        WorkloadOption(
            "How weights are quantized; the names with a q are MLC's.",
            default="as the checkpoint is",
            synonyms=synonyms.QUANTS,
            group="precision",
            stage="rewrite",
        ),
    ] = None
    chunked_loss: Annotated[
        bool,
        WorkloadOption(
            "Compute a language model's head and loss 1024 tokens at a time, and again in backward.",
            group="recomputation",
            stage="capture",
            modes=("train",),
        ),
    ] = False
    keep_grads: Annotated[
        bool,
        WorkloadOption(
            "Zero the gradients between steps instead of freeing them.",
            group="optimizer",
            stage="rewrite",
            modes=("train",),
        ),
    ] = False
    trainer: Annotated[
        Trainer,
        WorkloadOption(
            "The program that trains, with its defaults and habits. Other options override those.",
            synonyms=synonyms.TRAINERS,
            group="trainer",
            stage="capture",
            modes=("train",),
        ),
    ] = "plain"
    config: Annotated[
        tuple[str, ...],
        BeforeValidator(_paths_as_text),
        WorkloadOption(
            "An accelerate, DeepSpeed or trainer's file that goes with MODEL. Repeat it for each file.",
            metavar="FILE",
            repeats=True,
            group="trainer",
            stage="estimate",
            modes=("train",),
        ),
    ] = ()
    objective: Annotated[
        Objective,
        WorkloadOption(
            "What is minimized; sft is the model's own loss. --batch counts pairs in dpo, and completions in grpo.",
            group="trainer",
            stage="capture",
            modes=("train",),
        ),
    ] = "sft"
    habit: Annotated[
        tuple[str, ...],
        BeforeValidator(_settings),
        WorkloadOption(
            "Change one of the trainer's finer settings, such as a buffer's size. Repeat it for each.",
            metavar="NAME=VALUE",
            repeats=True,
            group="trainer",
            stage="capture",
            modes=("train",),
        ),
    ] = ()
    data: Annotated[
        str | None,
        BeforeValidator(_path_as_text),
        Clearable,
        WorkloadOption(
            "The samples, for their lengths: a file, a folder or a Hub id. --seq is then the cap.",
            metavar="PATH_OR_ID",
            group="inputs",
            stage="estimate",
            modes=("train",),
        ),
    ] = None
    tokenizer: Annotated[
        str | None,
        BeforeValidator(_path_as_text),
        WorkloadOption(
            "The tokenizer of --data: a folder or a Hub id.",
            default="the model's own",
            metavar="PATH_OR_ID",
            group="inputs",
            stage="estimate",
            modes=("train",),
            needs="data",
        ),
    ] = None
    mean_seq: Annotated[
        int | None,
        Field(ge=1, le=MAX_SEQ),
        Length,
        WorkloadOption(
            "The mean tokens in a sample, for want of --data. --seq is then the cap.",
            group="inputs",
            stage="estimate",
            modes=("train",),
        ),
    ] = None
    packing: Annotated[
        bool,
        WorkloadOption(
            "Fill each row of --seq tokens with several samples.", group="inputs", stage="estimate", modes=("train",)
        ),
    ] = False
    keep_gathered: Annotated[
        bool,
        WorkloadOption(
            "FSDP keeps each unit's weights gathered from forward to backward.",
            group="parallelism",
            stage="rewrite",
            modes=("train",),
        ),
    ] = False
    sequence_parallel: Annotated[
        bool,
        WorkloadOption(
            "Under tensor parallelism, shard norms and dropout along the sequence.",
            group="parallelism",
            stage="rewrite",
            modes=("train",),
        ),
    ] = False
    recompute: Annotated[
        str | None,
        Field(pattern=r"^(selective|every=[1-9]\d{0,3})$"),
        Clearable,
        WorkloadOption(
            "Recompute less than --checkpointing does: selective, as the trainer means it, or every=N blocks.",
            metavar="KIND",
            group="recomputation",
            stage="capture",
            modes=("train",),
        ),
    ] = None
    offload: Annotated[
        tuple[Offloaded, ...],
        BeforeValidator(_offloaded),
        WorkloadOption(
            "What waits in host memory: optimizer, weights or activations, named with commas.",
            metavar="NAMES",
            synonyms=synonyms.OFFLOADS,
            group="optimizer",
            stage="rewrite",
            modes=("train",),
        ),
    ] = ()
    fp8: Annotated[
        Fp8Recipe | None,
        Clearable,
        WorkloadOption(
            "Run the blocks' matrix products in fp8, scaled in this way.",
            group="precision",
            stage="rewrite",
            modes=("train",),
        ),
    ] = None
    loss_kernel: Annotated[
        LossKernel | None,
        WorkloadOption(
            "How a language model's head and loss run.",
            default="plain",
            group="recomputation",
            stage="capture",
            modes=("train",),
        ),
    ] = None
    fused_kernels: Annotated[
        bool,
        WorkloadOption(
            "Fuse norms, rotary embeddings and gated activations, as Liger and Transformer Engine do.",
            group="recomputation",
            stage="capture",
            modes=("train",),
        ),
    ] = False
    lora_dropout: Annotated[
        float | None,
        Field(ge=0, lt=1),
        WorkloadOption(
            "The dropout before each adapter.",
            default="0",
            metavar="SHARE",
            group="optimizer",
            stage="capture",
            needs="lora",
        ),
    ] = None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these options changed. Only the changes are validated, since searches call it often.

        In training, a pipeline's micro-batches are what accumulates, so the two counts move together.
        """
        current = vars(self)
        changes = {
            name: value if name in current and value is current[name] else validated(name, value)
            for name, value in changes.items()
        }
        changed = self.model_copy(update=self._implied_by(changes) | changes)
        if changed.mode != "train" or changed.microbatches in (None, changed.accumulate):
            return changed
        count = changes.get("microbatches") or changes.get("accumulate") or changed.microbatches
        return changed.model_copy(update={"microbatches": count, "accumulate": count})

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes that keep two options on the same matter in step."""
        implied: dict[str, Any] = {}
        if changes.get("checkpointing"):
            implied["recompute"] = None
        if changes.get("recompute"):
            implied["checkpointing"] = False
        if "loss_kernel" in changes:
            implied["chunked_loss"] = changes["loss_kernel"] == "chunked"
        elif self.loss_kernel and changes.get("chunked_loss", self.chunked_loss) != self.chunked_loss:
            implied["loss_kernel"] = "chunked" if changes["chunked_loss"] else "plain"
        return implied

    def without(self, names: Collection[str]) -> Self:
        """Return a copy with these options at their defaults."""
        return self.replace(**{name: OPTIONS[name].default for name in names})

    def options_set(self) -> dict[str, Any]:
        """Return the options that are not at their defaults."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) != OPTIONS[name].default}

    def flags(self, always: Collection[str] = (), over: "Workload | None" = None) -> list[str]:
        """Return the flags that reproduce this workload. Those in `always` appear even at their default.

        They apply over the trainer's defaults, or `over` a config file's workload.
        """
        implied = dependent_defaults(self.trainer, {"lora": self.lora})
        usual = over or defaults_of(self.model, "train", self.trainer).replace(trainer="plain", **implied)
        names = {name for name in OPTIONS if getattr(self, name) != getattr(usual, name)} | set(always)
        if self.trainer != "plain" and self.precision == "bf16" and "fsdp" in (self.parallel or "") and not self.lora:
            names.add("precision")  # without which the trainer would upcast the weights
        if self.loss_kernel:
            names.discard("chunked_loss")  # which says the same
        if self.checkpointing:
            names.discard("recompute")  # which it takes back
        if self.microbatches:
            names.discard("accumulate")  # which says the same
        values = {name: getattr(self, name) for name in OPTIONS if name in names}
        if "habit" in values:
            values["habit"] = tuple(habit for habit in self.habit if habit not in usual.habit)
        return [word for name, value in values.items() for word in flag_words(name, value, getattr(usual, name))]

    @property
    def micro_batch(self) -> int:
        return self.batch or 1

    @property
    def micro_batches_per_step(self) -> int:
        return self.microbatches or self.accumulate

    @property
    def dtypes(self) -> Dtypes:
        """The dtypes of the precision, before any sharding. They are fp32's until the model has decided it."""
        return DTYPES[self.precision or "fp32"]

    @property
    def running_loss_kernel(self) -> LossKernel:
        """The loss kernel that runs, whichever of the two options names it."""
        return "chunked" if self.chunked_loss else self.loss_kernel or "plain"

    @property
    def habit_names(self) -> list[str]:
        """The habits that --habit or a config file changes."""
        return [text.partition("=")[0] for text in self.habit]

    @property
    def uses_bitsandbytes(self) -> bool:
        return self.quant in ("nf4", "nf4-double", "int8")

    @property
    def compute_dtype(self) -> str:
        """The dtype that matrix products run in."""
        return self.dtypes.compute


OPTIONS: Mapping[str, Declaration[WorkloadOption]] = {
    name: Declaration(name, annotation, Workload.model_fields[name].default, option_in(annotation))
    for name, annotation in Workload.__annotations__.items()
    if name != "model"
}

# These decide which ops run, so changing one needs the model itself and not only its trace.
CAPTURE_FIELDS = tuple(name for name, declared in OPTIONS.items() if declared.option.stage == "capture")

# It goes wherever a workload's options do, but changes no figure, and so is no part of a workload.
_NoCache = Annotated[bool, Option("Neither read nor write the trace cache.")]
NO_CACHE: Declaration[Option] = Declaration("no_cache", _NoCache, False, option_in(_NoCache))


def defaults_of(model: str, mode: Mode, trainer: Trainer = "plain") -> Workload:
    """Return the workload that a trainer runs when it is told nothing. Every trainer but the plain loop only trains."""
    return Workload(model=model, mode=mode if trainer == "plain" else "train").replace(
        trainer=trainer, **TRAINER_DEFAULTS[trainer]
    )


def validated(name: str, value: Any) -> Any:
    """Return an option's value as its declared type. A bad value or an unknown name raises WorkloadError."""
    if name in OPTIONS:
        return OPTIONS[name].validated(value)
    if name == "model" and isinstance(value, str):
        return value
    raise WorkloadError(f"There is no option {name!r}.{suggest(name, OPTIONS)}")


def flag_words(name: str, value: Any, usual: Any = None) -> list[str]:
    """Return the words of a command line that give an option this value, where it would otherwise be `usual`."""
    declared = OPTIONS[name]
    if declared.is_switch:
        return [flag(name)] if value else [flag(f"no_{name}")] if usual else []
    if value in (None, ()) and usual and not declared.option.repeats:
        return [flag(name), "ddp" if name == "parallel" else NONE]
    if declared.option.repeats:
        return [word for item in value for word in (flag(name), item)]
    if isinstance(value, float):
        return [flag(name), str(value).removesuffix(".0")]
    return [flag(name), ",".join(value) if isinstance(value, tuple) else str(value)]
