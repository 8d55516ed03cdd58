"""Predicts a step on samples of uneven length, as a mixture of steps on even rows."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from dryfit._estimate.speed import step_figures
from dryfit._lengths.batches import Batches
from dryfit._lengths.distribution import Distribution, Tokenizer, assumed_distribution, measured_distribution
from dryfit._models.model_spec import ModelSpec
from dryfit._results.base import Result
from dryfit._results.speed import Speed
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

ResultT = TypeVar("ResultT", bound=Result)


def is_uneven(workload: Workload) -> bool:
    return workload.data is not None or workload.mean_seq is not None


class SampleLengths:
    """The lengths of one model's samples. A data set is read once, whatever caps and batches are tried on it."""

    def __init__(self, spec: ModelSpec, *, uses_cache: bool) -> None:
        self._spec, self._uses_cache = spec, uses_cache
        self._measured: dict[object, Distribution] = {}
        self._batches: dict[object, Batches] = {}

    def batches(self, workload: Workload, cap_tokens: int) -> Batches:
        habits, source = BatchingHabits.of(workload), (workload.data, workload.tokenizer, workload.objective)
        key = (source, workload.mean_seq, cap_tokens, habits, workload.packing)
        if key not in self._batches:
            if workload.data is not None and source not in self._measured:
                self._measured[source] = measured_distribution(
                    workload.data,
                    tokenizer_of(self._spec, workload.tokenizer),
                    workload.objective,
                    uses_cache=self._uses_cache,
                )
            lengths = self._measured.get(source) or assumed_distribution(workload.mean_seq or cap_tokens, cap_tokens)
            self._batches[key] = Batches(lengths, cap_tokens, habits, packs=workload.packing)
        return self._batches[key]


def tokenizer_of(spec: ModelSpec, named: str | None) -> Tokenizer:
    """Return the tokenizer that --tokenizer names, or else the model's own."""
    if named is not None:
        return Tokenizer(os.path.expanduser(named), is_named=True)  # noqa: PTH111
    return Tokenizer(spec.folder or spec.checkpoint, spec.commit)


def mixed_speed(workload: Workload, batches: Batches, speed_of: Callable[[Workload], Speed]) -> Speed:
    """Return the mean step. `speed_of` predicts even rows. Rates count samples and their own tokens."""
    shares = batches.shares_on(mesh_of(workload), workload.micro_batch, workload.micro_batches_per_step).tolist()
    used = [(share, shape) for share, shape in zip(shares, batches.shapes, strict=True) if share > 0]
    steps = [(share, speed_of(batches.even(workload, shape))) for share, shape in used]

    def mean(figure: Callable[[Speed], float]) -> float:
        return sum(share * figure(speed) for share, speed in steps)

    longest, shape = steps[-1][1], used[-1][1]
    seconds, even_rows = mean(lambda s: s.step_seconds), longest.samples_per_second * longest.step_seconds
    samples = even_rows / shape.pieces * batches.samples_per_row
    tokens_per_row = (longest.tokens_per_second or 0) / longest.samples_per_second
    # GRPO's tokens are the generated ones, which do not depend on the prompt.
    tokens = tokens_per_row if workload.objective == "grpo" else tokens_per_row / shape.seq * batches.mean_tokens
    tables = {
        name: _mixed([(share, getattr(speed, name)) for share, speed in steps])
        for name in ("seconds_by_phase", "seconds_by_kind", "seconds_by_bound")
    }
    figures: dict[str, Any] = {
        **step_figures(seconds, mean(lambda s: s.step_seconds_high) / seconds, samples),
        **tables,
        "tokens_per_second": tokens * samples / seconds,
        "bound": next(iter(tables["seconds_by_bound"])),
        "mfu": mean(lambda s: s.mfu * s.step_seconds) / seconds,
        "joules_per_sample": mean(lambda s: s.joules_per_sample) * even_rows / samples,
        "bubble": longest.bubble and mean(lambda s: (s.bubble or 0) * s.step_seconds) / seconds,
        "warnings": list(dict.fromkeys(warning for _, speed in steps for warning in speed.warnings)),
        "workload": longest.workload.replace(batch=workload.micro_batch),
    }
    return longest.model_copy(update=figures)


def with_packing_saving(result: ResultT, workload: Workload, speed_of: Callable[[Workload], Speed]) -> ResultT:
    """Add the share of a token's time that packing would save. `speed_of` predicts uneven rows too."""
    if result.lengths is None or workload.packing or workload.objective != "sft":
        return result
    padded, packed = (speed_of(workload.replace(packing=packs)).tokens_per_second or 1 for packs in (False, True))
    lengths = result.lengths.model_copy(update={"packing_saves_share": 1 - padded / packed})
    return result.model_copy(update={"lengths": lengths})


def _mixed(tables: Sequence[tuple[float, Mapping[str, float]]]) -> dict[str, float]:
    """Return the weighted sum of the tables, the largest entry first."""
    total: Counter[str] = Counter()
    for share, table in tables:
        total.update({name: share * seconds for name, seconds in table.items()})
    return dict(total.most_common())
