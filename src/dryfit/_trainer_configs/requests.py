"""Lays a trainer's defaults, its config and the flags over each other, and says what a search may change."""

from collections.abc import Mapping
from typing import Any

from dryfit._trainer_configs.config import TrainerConfig
from dryfit._workload.consumer import Consumer
from dryfit._workload.mesh import mesh_of
from dryfit._workload.request import Request, request_of
from dryfit._workload.workload import OPTIONS, Workload

# These change what the model learns, so a search keeps them as a main file has them, even at their defaults.
QUALITY_OPTIONS = frozenset(
    {"trainer", "objective", "seq", "data", "packing", "precision", "quant", "fp8", "optimizer"}
    | {"lora", "lora_targets", "lora_dropout"}
)


def configured(config: TrainerConfig, usual: Workload, given: Mapping[str, Any]) -> Workload:
    """Return the workload of the files alone. In another mode than training, only what applies there is kept."""
    workload = usual.replace(**config.options)
    mode = given.get("mode", "train")
    if mode == "train":
        return workload.replace(mode=mode)
    of_training = {name for name, declared in OPTIONS.items() if mode not in declared.option.modes}
    of_training |= {"gpus", "parallel", "microbatches", "schedule"}
    compute = workload.precision and workload.precision.removeprefix("mixed-")
    return workload.without(of_training).replace(precision=compute)


def configured_request(consumer: Consumer, config: TrainerConfig, base: Workload, given: Mapping[str, Any]) -> Request:
    """Apply the flags to the files' workload. The request's `given` then has what the files pin too."""
    applied = dict(given)
    if "gpus" in given and base.parallel:  # the files' degrees were fitted to that count, so it does not replace them
        applied.setdefault("parallel", base.parallel)
    workload, names, warnings = request_of(consumer, base, applied)
    names -= applied.keys() - given.keys()
    if config.main is None:  # a file that is given only to say how the work is shared is meant as flags are
        names |= {name for name, value in config.options.items() if value}
    else:
        names |= QUALITY_OPTIONS
    return Request(workload, names, warnings)


def global_batch_of(workload: Workload) -> int:
    """Return the samples in one of the workload's steps."""
    return workload.micro_batch * workload.micro_batches_per_step * mesh_of(workload).replicas
