"""Declares which workload options each consumer honours, ignores with a warning, or refuses."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._workload.option import flag, in_words
from dryfit._workload.workload import Mode, Workload, flag_words

PIPELINE_OPTIONS = ("microbatches", "schedule", "chunks", "at")

# This set never grows. Each consumer adds a later option to its own `honours`, once its code does honour it.
FIRST_RELEASE_OPTIONS = frozenset(
    {"mode", "batch", "seq", "image", "input", "new_tokens", "channels_last", "precision", "quant"}
    | {"attention", "checkpointing", "chunked_loss", "compile"}
    | {"optimizer", "accumulate", "keep_grads", "lora", "lora_targets"}
    | {"parallel", *PIPELINE_OPTIONS, "gpu", "hardware", "gpus", "gpus_per_node"}
)

MEDIA_OPTIONS = frozenset({"images", "audio"})
LENGTH_OPTIONS = frozenset({"data", "tokenizer", "mean_seq", "packing"})
TRAINER_OPTIONS = LENGTH_OPTIONS | frozenset(
    {"trainer", "config", "objective", "habit", "keep_gathered", "sequence_parallel", "recompute", "offload"}
    | {"fp8", "loss_kernel", "fused_kernels", "lora_dropout"}
)
PREDICTED_OPTIONS = (
    FIRST_RELEASE_OPTIONS | MEDIA_OPTIONS | TRAINER_OPTIONS | {"network"}
)  # all that the estimator reads

# These say which model is meant, and are applied as it is found, so every consumer honours them.
_MODEL_OPTIONS = frozenset({"revision", "config"})


class Ignored(NamedTuple):
    """Options that have no effect, and that stay accepted only because a release accepted them."""

    names: Collection[str]
    reason: str
    when: Callable[[Workload], bool] | None = None  # None means always

    def names_in(self, workload: Workload) -> list[str]:
        """Return the ignored options that this workload sets."""
        if self.when is not None and not self.when(workload):
            return []
        return [name for name in workload.options_set() if name in self.names]


def ignored_warning(workload: Workload, names: Iterable[str], reason: str) -> str:
    flags = [shlex.join(flag_words(name, getattr(workload, name))) for name in names]
    return f"{in_words(flags)} {'was' if len(flags) == 1 else 'were'} ignored: {reason}"


@dataclass(frozen=True)
class Consumer:
    """A command, a real run or an exporter. It refuses any option that it neither honours nor ignores."""

    name: str  # as the user knows it, such as "profile" or "--emit"
    _: KW_ONLY
    honours: frozenset[str]
    only_values: Mapping[str, Collection[str]] = field(default_factory=dict)  # of options that it honours in part
    why_not: str | None = None  # its reason to refuse the rest
    ignores: tuple[Ignored, ...] = ()
    default_mode: Mode = "train"
    chooses_gpus: bool = False  # whether it decides the count of GPUs when --gpus is not given

    def check(self, workload: Workload) -> None:
        """Raise WorkloadError if the workload asks for anything that this consumer refuses."""
        ignored = {name for rule in self.ignores for name in rule.names_in(workload)}
        reason = f": {self.why_not}" if self.why_not else ""
        for name, value in workload.options_set().items():
            if name in ignored or name in _MODEL_OPTIONS:
                continue
            if name not in self.honours:
                raise WorkloadError(f"{self.name} cannot honour {flag(name)}{reason}. Drop it.")
            if name in self.only_values and value not in self.only_values[name]:
                instead = in_words(list(self.only_values[name]), "or")
                raise WorkloadError(f"{self.name} cannot honour {flag(name)} {value}{reason}. Use {instead}.")

    def offers(self, name: str) -> bool:
        """Return whether --help lists the option."""
        is_idle = any(name in rule.names for rule in self.ignores)
        is_fixed = name == "mode" and tuple(self.only_values.get(name, ())) == (self.default_mode,)
        return name in self.honours | _MODEL_OPTIONS and not (is_idle or is_fixed)

    def warnings(self, workload: Workload) -> list[str]:
        """Return a warning for each group of options that this consumer ignores in the workload."""
        found = [(rule.names_in(workload), rule.reason) for rule in self.ignores]
        return [ignored_warning(workload, names, reason) for names, reason in found if names]
