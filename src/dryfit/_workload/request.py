"""Turns the options that a caller gave into the workload that a command runs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._workload.consumer import Consumer, Ignored, ignored_warning
from dryfit._workload.habits.known import check_habits
from dryfit._workload.idle_habits import idle_habit_warnings
from dryfit._workload.mesh import EXPERT, check_pipeline_options, mesh_of, parse_degrees, shards_on_one_gpu
from dryfit._workload.objectives import check_objective, lacks_loss_kernel
from dryfit._workload.option import flag, in_words
from dryfit._workload.sharding_policy import SHARDING_POLICIES
from dryfit._workload.workload import OPTIONS, Mode, Workload, validated

_ACTIVITIES: dict[Mode, str] = {"train": "training", "infer": "inference", "generate": "generation"}

_SAME_MATTER = ({"checkpointing", "recompute"}, {"chunked_loss", "loss_kernel"})  # giving one settles both


class Request(NamedTuple):
    """A command's validated workload. Options that have no effect have been reset to their defaults."""

    workload: Workload
    given: frozenset[str]  # the options that the caller gave, even at their defaults
    warnings: list[str]  # about given options that have no effect


def given_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the keywords, and drop those that are None."""
    return {name: validated(name, value) for name, value in keywords.items() if value is not None}


def request_of(consumer: Consumer, base: Workload, given: Mapping[str, Any]) -> Request:
    """Apply the given options to `base`, which holds the defaults or a saved trace's options.

    Options that contradict each other, or that the consumer refuses, raise WorkloadError.
    """
    workload = _overridden(base, given)
    _check_requirements(workload)
    _check_counts_agree(workload, given)
    _check_choices_agree(given)
    check_habits(workload)
    check_objective(workload)
    consumer.check(workload)
    names, warnings = set(given), list[str]()
    is_count_fixed = "gpus" in given or not consumer.chooses_gpus
    for rule in (*consumer.ignores, *_ignored_by_all(is_count_fixed)):
        ignored = rule.names_in(workload)
        if given_but_ignored := [name for name in ignored if name in given]:
            warnings.append(ignored_warning(workload, given_but_ignored, rule.reason))
        workload = workload.without(ignored)
        names -= set(ignored)
    if is_count_fixed and "parallel" in names and (idle := _idle_kind(workload)):
        warnings.append(f"{idle} in --parallel was ignored: the rest takes all {mesh_of(workload).gpus} GPUs")
    habits = workload.replace(habit=given.get("habit", ())).habit_names  # a config file's may lie idle
    warnings += idle_habit_warnings(workload, habits, is_searched=consumer.chooses_gpus)
    if "microbatches" in given:
        names.add("accumulate")
    for pair in _SAME_MATTER:
        names |= pair if names & pair else set()
    return Request(workload, frozenset(names), warnings)


def names_gpu_count(parallel: str | None) -> bool:
    """Return whether a value of --parallel has degrees, and so fixes the number of GPUs."""
    return any(parse_degrees(parallel).values()) if parallel else False


def _overridden(saved: Workload, given: Mapping[str, Any]) -> Workload:
    """Apply the given options. New parallelism options replace the saved ones that depended on the old."""
    stale: set[str] = set()
    if "gpus" in given and names_gpu_count(saved.parallel):
        stale.add("parallel")
    if names_gpu_count(given.get("parallel")):
        stale.add("gpus")
    if given.keys() & {"gpus", "parallel", "schedule"}:
        stale |= {"at", "chunks"}
    if "mean_seq" in given:
        stale |= {"data", "tokenizer"}
    if "checkpointing" in given:
        stale.add("recompute")
    if "lora" in given and given["lora"] is None:
        stale |= {"lora_targets", "lora_dropout"}
    if "habit" in given:
        given = {**given, "habit": saved.habit + given["habit"]}
    if saved.microbatches and mesh_of(saved.without(stale).replace(**given)).pipeline == 1:
        stale |= {"microbatches", "schedule"}
    return saved.without(stale).replace(**given)


def _check_requirements(workload: Workload) -> None:
    """Refuse an option whose mode, or the option that it needs, is missing."""
    options_set = workload.options_set()
    for name in sorted(options_set, key=lambda name: name != "trainer"):  # which sets others that nobody gave
        option = OPTIONS[name].option
        applies = workload.mode in option.modes or workload.objective == option.also_for
        if not applies and not option.warns_in_other_modes:
            raise WorkloadError(
                f"{flag(name)} applies to {_activities(name)} only. Drop it, or use --mode {option.modes[0]}."
            )
        if option.needs and option.needs not in options_set:
            raise WorkloadError(f"{flag(name)} needs {flag(option.needs)}. Add that, or drop it.")
    check_pipeline_options(workload)


def _check_counts_agree(workload: Workload, given: Mapping[str, Any]) -> None:
    """Refuse --gpus or --accumulate if another option implies a different count.

    A Workload reads 1 as "not given", so only the given options can show the contradiction.
    """
    gpus = mesh_of(workload).gpus
    if given.get("gpus", gpus) != gpus:
        raise WorkloadError(
            f"--parallel {workload.parallel} multiplies to {gpus}, and --gpus is {given['gpus']}. Make them agree."
        )
    if "microbatches" in given and given.get("accumulate", given["microbatches"]) != given["microbatches"]:
        raise WorkloadError("In a pipeline, the --microbatches are what accumulates. Drop --accumulate.")


def _check_choices_agree(given: Mapping[str, Any]) -> None:
    if {"data", "mean_seq"} <= given.keys():
        raise WorkloadError("--data and --mean-seq both give the samples' lengths. Keep one.")
    if given.get("checkpointing") and given.get("recompute"):
        raise WorkloadError("--checkpointing recomputes every block, and --recompute only a part. Keep one.")
    if (
        "chunked_loss" in given
        and given.get("loss_kernel")
        and given["chunked_loss"] != (given["loss_kernel"] == "chunked")
    ):
        raise WorkloadError("--chunked-loss and --loss-kernel name different losses. Keep one.")


def _idle_kind(workload: Workload) -> str | None:
    """Return the kind of parallelism that was to take the GPUs that are left, if none are."""
    degrees = parse_degrees(workload.parallel) if workload.parallel else {}
    degrees.pop(EXPERT, None)
    if math.prod(filter(None, degrees.values())) < mesh_of(workload).gpus:
        return None
    return next(
        (kind for kind, degree in degrees.items() if degree is None and kind != mesh_of(workload).sharding), None
    )


def _ignored_by_all(is_count_fixed: bool) -> Iterator[Ignored]:
    for name, declared in OPTIONS.items():
        if declared.option.warns_in_other_modes:
            yield _ignored_in_other_modes(name)
    yield Ignored(("packing",), "pairs and prompts are not packed", when=lambda asked: asked.objective != "sft")
    yield Ignored(("loss_kernel",), "DPO and GRPO need each token's log-probability", when=lacks_loss_kernel)
    if is_count_fixed:
        # In training the micro-batches still accumulate, and so are not ignored. `resolved` drops the option.
        reason = "there is only one GPU (--gpus sets the count)"
        yield Ignored(("parallel", "schedule", "chunks", "at"), reason, when=_has_one_gpu)
        yield Ignored(("microbatches",), reason, when=lambda asked: _has_one_gpu(asked) and asked.mode != "train")
        reason = "it is part of tensor parallelism (--parallel tensor)"
        yield Ignored(("sequence_parallel",), reason, when=lambda workload: mesh_of(workload).tensor == 1)


def _has_one_gpu(workload: Workload) -> bool:
    kinds = parse_degrees(workload.parallel) if workload.parallel else {}
    is_sharded_anyway = shards_on_one_gpu(workload) and not SHARDING_POLICIES.keys().isdisjoint(kinds)
    return workload.gpus == 1 and not any(kinds.values()) and not is_sharded_anyway


def _ignored_in_other_modes(name: str) -> Ignored:
    modes = OPTIONS[name].option.modes
    return Ignored((name,), f"it applies to {_activities(name)} only", when=lambda workload: workload.mode not in modes)


def _activities(name: str) -> str:
    return in_words([_ACTIVITIES[mode] for mode in OPTIONS[name].option.modes])
