"""Lines up two results."""

import math

from dryfit._record.bench_result import Bench, Run
from dryfit._record.comparison_result import Comparison, Ratio
from dryfit._record.errors import DryfitError
from dryfit._record.memory_result import Memory
from dryfit._record.recording_result import Recording
from dryfit._record.results import Result, basis_of
from dryfit._record.speed_result import Speed
from dryfit._record.workload import Workload, flag
from dryfit._search.figures import Figure, figure_of_run, figures_of, time_for_a_sample

Pairs = dict[str, tuple[Figure, Figure]]


def comparison_of(a: Result, b: Result, names: tuple[str, str], fail_over: float | None) -> Comparison:
    pairs, warnings = _pairs(a, b)
    if not pairs:
        raise DryfitError(f"{names[0]} and {names[1]} have no figure in common. Make both with the same flags.")
    rows = [
        _ratio(name, *pair, fail_over or 0.0)
        for name, pair in pairs.items()
        if pair[0].value != 0 or pair[1].value != 0
    ]
    is_measured = all(figure.is_measured or figure.value is None for pair in pairs.values() for figure in pair)
    workloads = [result.workload or Workload(model=name) for result, name in zip((a, b), names, strict=True)]
    return Comparison(
        workload=workloads[1],
        assumptions=[],
        warnings=_machine_warnings(a, b) + _workload_differences(*workloads) + warnings,
        basis=basis_of(
            **{"measured" if is_measured else "counted" if a.format == "dryfit-profile" else "predicted": ["ratio"]}
        ),
        a=names[0],
        b=names[1],
        fail_over=fail_over,
        failed=None if fail_over is None else any(row.is_regression for row in rows),
        rows=rows,
    )


def _pairs(a: Result, b: Result) -> tuple[Pairs, list[str]]:
    if isinstance(a, Speed) and isinstance(b, Bench):
        return _predicted_and_measured(a, b), []
    if isinstance(a, Bench) and isinstance(b, Speed):
        return {name: (second, first) for name, (first, second) in _predicted_and_measured(b, a).items()}, []
    if type(a) is not type(b) and not all(isinstance(result, Memory | Recording) for result in (a, b)):
        kinds = " with ".join(result.format.removeprefix("dryfit-") for result in (a, b))
        raise DryfitError(f"Cannot compare {kinds}. Give two of one kind, speed and bench, or memory and a recording.")
    first, second = figures_of(a), figures_of(b)
    pairs = {name: (first[name], second[name]) for name in first if name in second}
    if isinstance(a, Bench) and isinstance(b, Bench) and not pairs:
        return _across_set_ups(a, b), []
    alone = sorted(first.keys() ^ second.keys())
    return pairs, [f"Only one of the two has {'; '.join(alone[:3])}{' and more' * (len(alone) > 3)}"] * bool(alone)


def _across_set_ups(a: Bench, b: Bench) -> Pairs:
    """Two benchmarks of one set-up each are compared whatever changed between them."""
    if any(len({run.set_up for run in bench.runs}) != 1 for bench in (a, b)):
        return {}
    matching = ((x, y) for x in a.runs for y in b.runs if x.phase == y.phase and x.seconds and y.seconds)
    return {f"{x.phase}, a sample": (figure_of_run(x), figure_of_run(y)) for x, y in matching}


def _predicted_and_measured(speed: Speed, bench: Bench) -> Pairs:
    """A step is the forward phase in inference, and in training with no optimizer it is forward and backward."""
    asked = speed.workload
    same = "forward" if asked.mode != "train" else "forward+backward" if asked.optimizer == "none" else "step"

    def matches(run: Run) -> bool:
        is_same_work = (run.batch, run.precision, bench.workload.mode) == (
            asked.micro_batch,
            asked.precision,
            asked.mode,
        )
        return is_same_work and run.phase in (same, "step") and bool(run.seconds)

    if not any(map(matches, bench.runs)):
        flags = f"--mode {asked.mode} --batch {asked.micro_batch} --precision {asked.precision} --phase {same}"
        raise DryfitError(f"The benchmark did not time the step that was predicted. Run it with {flags}.")
    predicted = time_for_a_sample(speed)
    return {
        f"{run.phase} ({run.set_up}), a sample": (predicted, figure_of_run(run)) for run in filter(matches, bench.runs)
    }


def _ratio(name: str, a: Figure, b: Figure, percent: float) -> Ratio:
    """A regression is over the threshold, and further from no change than the noise can explain."""
    ratio = low = high = None
    is_regression = a.value is not None and (b.value is None or b.value > a.value == 0)
    if a.value and b.value is not None:
        ratio = low = high = b.value / a.value
        if a.is_measured or b.is_measured:
            low = ratio / math.exp(math.hypot(math.log(b.low), math.log(a.high)))
            high = ratio * math.exp(math.hypot(math.log(b.high), math.log(a.low)))
        is_regression = ratio > (1 + percent / 100) * (1 + 1e-12) and low > 1
    figures = {"ratio": ratio, "ratio_low": low, "ratio_high": high}
    return Ratio(name=name, unit=a.unit, a=a.value, b=b.value, is_regression=is_regression, **figures)


def _machine_warnings(a: Result, b: Result) -> list[str]:
    machines = [result.machine for result in (a, b) if isinstance(result, Bench | Recording)]
    if len(machines) == 2:
        first, second = (machine.model_dump(exclude={"versions"}) | machine.versions for machine in machines)
        changes = [
            f"{key} {first[key]} and {second[key]}" for key in first if second.get(key, first[key]) != first[key]
        ]
        return [f"The machines differ: {'; '.join(changes)}"] * bool(changes)
    if not machines:
        return []
    card = (b if isinstance(a, Bench | Recording) else a).workload.gpu
    words = (card or "?").replace("-", " ").split()[:2]
    if card == "local" or all(word in machines[0].name.lower() for word in words):
        return []
    return [f"The machines differ: the prediction is for {card or 'a GPU'}, and the run was on {machines[0].name}"]


def _workload_differences(a: Workload, b: Workload) -> list[str]:
    """A sweep has no one batch or precision, and a measurement no card."""
    first, second = (workload.model_dump(exclude={"at", "hardware"}) for workload in (a, b))
    changes = [
        f"{name if name == 'model' else flag(name)} {first[name] or 'none'} and {second[name] or 'none'}"
        for name in first
        if first[name] != second[name] and (name not in ("batch", "precision", "gpu") or (first[name] and second[name]))
    ]
    return [f"The workloads differ: {'; '.join(changes)}"] * bool(changes)
