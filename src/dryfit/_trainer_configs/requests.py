"""Lays a trainer's defaults, its config and the flags over each other, and says what a search may change."""

import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from dryfit._trainer_configs.config import TrainerConfig
from dryfit._workload.consumer import Consumer
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import flag, in_words
from dryfit._workload.request import names_gpu_count, request_of
from dryfit._workload.sharded_precision import precision_when_sharded
from dryfit._workload.trainer_defaults import dependent_defaults
from dryfit._workload.trainer_support import lacks_liger
from dryfit._workload.workload import OPTIONS, Workload, defaults_of, flag_words

# These change what the model learns, so a search keeps them as a main file has them, even at their defaults.
QUALITY_OPTIONS = frozenset(
    {"trainer", "objective", "seq", "new_tokens", "data", "packing", "precision", "quant", "fp8", "optimizer"}
    | {"lora", "lora_targets", "lora_dropout"}
)
_SPREADING_OPTIONS = frozenset({"gpus", "gpus_per_node", "parallel", "microbatches", "schedule"})

_LIGER_LOSSES = ("fused-linear", "in-place")


class Layers(NamedTuple):
    """A workload before the flags and after them. `pinned` names the options that a search must keep."""

    base: Workload
    workload: Workload
    pinned: frozenset[str]
    warnings: list[str]


def layered(
    consumer: Consumer, model: str, saved: Workload | None, config: TrainerConfig | None, given: Mapping[str, Any]
) -> Layers:
    """Apply the files and then the flags, over a saved trace's workload or else the trainer's defaults."""
    trainer = config.trainer if config else given.get("trainer", "plain")
    base = saved or defaults_of(model, consumer.default_mode, trainer).replace(**dependent_defaults(trainer, given))
    if config is None:
        workload, pinned, warnings = request_of(consumer, base, given)
        if saved is None and "precision" not in given:
            workload = workload.replace(precision=precision_when_sharded(workload))
        return Layers(base, workload, pinned, warnings)

    base, left_out = _honoured(consumer, _in_mode(base.replace(**config.options), given.get("mode", "train")), given)
    applied = dict(given)
    if "gpus" in given and base.parallel:  # the files' degrees were fitted to that count, so it does not replace them
        applied.setdefault("parallel", base.parallel)
    workload, pinned, warnings = request_of(consumer, base, applied)
    if "parallel" not in given:
        pinned, warnings = pinned - {"parallel"}, [text for text in warnings if not text.startswith("--parallel")]
    if "optimizer" not in given:  # where it has no effect, the result still shows the file's
        workload = workload.replace(optimizer=base.optimizer)
    # A file that is given only to say how the work is shared is meant as flags are.
    pinned |= QUALITY_OPTIONS if config.main else {name for name, value in config.options.items() if value}
    return Layers(base, workload, pinned, [*config.warnings, *left_out, *warnings])


def without_absent_liger(layers: Layers, model_type: object, given: Mapping[str, Any]) -> Layers:
    """Drop the Liger kernels that a file asks for, where its trainer would log a line and go on without them."""
    base, workload, pinned, warnings = layers
    is_cut = workload.loss_kernel == "fused-linear" and PassHabits.of(workload).cut_cross_entropy
    asked = {
        "fused_kernels": workload.fused_kernels,
        "loss_kernel": workload.loss_kernel in _LIGER_LOSSES and not is_cut,
    }
    if not (any(asked.values()) and lacks_liger(workload.trainer, model_type)):
        return layers
    absent = [name for name, is_asked in asked.items() if is_asked and name not in given]
    warning = f"Liger has no kernels for {model_type} under {workload.trainer}, so the run goes without them"
    if flags := [flag(name) for name, is_asked in asked.items() if is_asked and name in given]:
        warning += f". These figures count {in_words(flags)} all the same, and so are too low"
    return Layers(base.without(absent), workload.without(absent), pinned, [*warnings, warning])


def assumptions_in(config: TrainerConfig | None, consumer: Consumer, workload: Workload) -> list[str]:
    """Return what was assumed in reading the files."""
    if config is None:
        return []
    uses_count = config.is_count_assumed and workload.parallel and not consumer.chooses_gpus
    of_count = [f"No file gives the count of GPUs, so it is {workload.gpus}; --gpus sets it"] if uses_count else []
    return [*of_count, *config.assumptions]


def kept_in_ranking(config: TrainerConfig | None, workload: Workload) -> set[str]:
    """Return the options that stay as a main file has them when it is run on every system."""
    if config is None or config.main is None:
        return set()
    has_kind_alone = workload.parallel and not names_gpu_count(workload.parallel)
    return {"batch", "accumulate", *(["parallel"] if has_kind_alone else [])}


def global_batch_of(workload: Workload) -> int:
    """Return the samples in one of the workload's steps."""
    return workload.micro_batch * workload.micro_batches_per_step * mesh_of(workload).replicas


def _in_mode(workload: Workload, mode: str) -> Workload:
    """Return the workload in this mode. Outside training, only the options that apply there are kept."""
    if mode == "train":
        return workload.replace(mode=mode)
    of_training = {name for name, declared in OPTIONS.items() if mode not in declared.option.modes}
    return workload.without(of_training | _SPREADING_OPTIONS).replace(precision=_without_master(workload))


def _honoured(consumer: Consumer, workload: Workload, given: Mapping[str, Any]) -> tuple[Workload, list[str]]:
    """Return the files' workload less what a real run cannot do, with a warning that lists that."""
    if "trainer" in consumer.honours:
        return workload, []
    unable = [
        name
        for name, value in workload.options_set().items()
        if name not in consumer.honours - _SPREADING_OPTIONS | {"revision"}
        or value not in consumer.only_values.get(name, (value,))
    ]
    kept = workload.without(unable).replace(precision=_without_master(workload))
    listed = [name for name in unable if name not in given and name != "habit"]
    words = [word for name in listed for word in flag_words(name, getattr(workload, name))]
    return kept, [f"{consumer.name} runs dryfit's own loop, without the config's {shlex.join(words)}"] if words else []


def _without_master(workload: Workload) -> str | None:
    return workload.precision and workload.precision.removeprefix("mixed-")
