"""Matches the figures of two results, and computes their ratios."""

import math
from itertools import product

from dryfit._base.errors import DryfitError
from dryfit._commands.bench.log_result import BenchLog, LoggedRun
from dryfit._commands.bench.result import Bench, Run
from dryfit._commands.catalog.result import Hardware
from dryfit._commands.memory.recording_result import Recording
from dryfit._commands.memory.result import Memory
from dryfit._commands.profile.result import Profile
from dryfit._commands.serve.result import Serving
from dryfit._commands.show.comparison_result import Comparison, Ratio
from dryfit._commands.show.metric import Metric, Pairs
from dryfit._commands.show.metrics import highest_sample, metric_of_run, metrics_of, time_for_a_sample
from dryfit._commands.show.result import MemoryLog, Parts
from dryfit._commands.show.serving.metrics import load_differences, predicted_and_measured
from dryfit._commands.show.serving.result import ServeBench
from dryfit._commands.split.result import Split
from dryfit._commands.validate.result import Validation
from dryfit._commands.weights.result import ManifestSummary, Packed, Unpacked, Verified, WeightPlan
from dryfit._results.base import Answer
from dryfit._results.calibration import Calibration
from dryfit._results.speed import Speed
from dryfit._workload.option import flag
from dryfit._workload.workload import Workload

# The kinds of one group have figures in common.
_GROUPS = (
    (Bench, BenchLog, Speed),
    (Memory, Recording, MemoryLog),
    (Serving, ServeBench),
    (Split, Parts),
    (WeightPlan, Packed, Verified, ManifestSummary),
)
_UNKNOWN_NOISE_NOTE = "Single times have no spread, so a small difference in them may be noise"
_COUNTED = (Profile, WeightPlan, Packed, Verified, Unpacked, ManifestSummary, Hardware)
_WITHOUT_FLAGS = (BenchLog, MemoryLog, Parts, ManifestSummary, ServeBench)  # whose workloads only name a file


def comparison_of(a: Answer, b: Answer, names: tuple[str, str], fail_over: float | None) -> Comparison:
    pairs, warnings = _pairs(a, b)
    if not pairs:
        raise DryfitError(f"{names[0]} and {names[1]} have no figure in common. Give two results of similar runs.")
    rows = [
        _ratio(name, *pair, fail_over or 0.0)
        for name, pair in pairs.items()
        if pair[0].value != 0 or pair[1].value != 0
    ]
    is_measured = all(any(pair[side].is_measured for pair in pairs.values()) for side in (0, 1))
    workloads = [None if isinstance(result, _WITHOUT_FLAGS) else result.workload for result in (a, b)]
    differences = _workload_differences(workloads[0], workloads[1]) if workloads[0] and workloads[1] else []
    # A warning about how a file was read, or about its times, also applies to the comparison.
    file_warnings = [
        f"{side}: {warning}"
        for side, result in (("A", a), ("B", b))
        if isinstance(result, _WITHOUT_FLAGS)
        for warning in result.warnings
    ]
    is_noise_unknown = any(
        isinstance(result, BenchLog | Parts | Calibration | ServeBench | Validation) for result in (a, b)
    )
    return Comparison(
        workload=workloads[1] or Workload(model=names[1]),
        assumptions=[_UNKNOWN_NOISE_NOTE] if is_noise_unknown else [],
        warnings=_machine_warnings(a, b) + differences + warnings + file_warnings,
        basis={"ratio": "measured" if is_measured else "counted" if isinstance(a, _COUNTED) else "predicted"},
        a=names[0],
        b=names[1],
        fail_over=fail_over,
        failed=None if fail_over is None else any(row.is_regression for row in rows),
        rows=rows,
    )


def _pairs(a: Answer, b: Answer) -> tuple[Pairs, list[str]]:
    """Pair the two results' figures by name, and return the pairs with warnings."""
    if type(a) is not type(b) and not any(isinstance(a, group) and isinstance(b, group) for group in _GROUPS):
        kinds = " with ".join(result.format.removeprefix("dryfit-") for result in (a, b))
        raise DryfitError(f"Cannot compare {kinds}. Give two of one kind, or a prediction and its measurement.")
    if isinstance(a, Speed) and isinstance(b, Bench | BenchLog):
        return _predicted_and_measured(a, b), []
    if isinstance(a, Bench | BenchLog) and isinstance(b, Speed):
        return {name: (second, first) for name, (first, second) in _predicted_and_measured(b, a).items()}, []
    if isinstance(a, Serving) and isinstance(b, ServeBench):
        return predicted_and_measured(a, b)
    if isinstance(a, ServeBench) and isinstance(b, Serving):
        pairs, warnings = predicted_and_measured(b, a)
        return {name: (second, first) for name, (first, second) in pairs.items()}, warnings
    has_log = isinstance(a, MemoryLog) or isinstance(b, MemoryLog)
    first, second = (
        {"highest sample": highest_sample(result)}
        if has_log and isinstance(result, Memory | Recording)
        else metrics_of(result)
        for result in (a, b)
    )
    pairs = {name: (first[name], second[name]) for name in first if name in second}
    if isinstance(a, Bench | BenchLog) and isinstance(b, Bench | BenchLog) and not pairs:
        return _across_cases(a, b)
    alone = sorted(first.keys() ^ second.keys()) if type(a) is type(b) else []
    if not alone:
        return pairs, load_differences(a, b) if isinstance(a, ServeBench) and isinstance(b, ServeBench) else []
    return pairs, [f"Only one of the two has {'; '.join(alone[:3])}{' and more' if len(alone) > 3 else ''}"]


def _across_cases(a: Bench | BenchLog, b: Bench | BenchLog) -> tuple[Pairs, list[str]]:
    """Pair benchmark runs whose names differ. Single cases are always paired, and a log's runs by order."""
    first, second = _by_case(a), _by_case(b)
    if len(first) == len(second) == 1:
        matches, warnings = [("", first[x], second[y]) for x, y in product(first, second)], []
    elif isinstance(a, Bench) and isinstance(b, Bench):
        return {}, []
    else:
        is_one_to_many = 1 in (len(first), len(second))
        names = product(first, second) if is_one_to_many else zip(first, second, strict=False)
        matches = [(f" ({x}; {y})", first[x], second[y]) for x, y in names]
        warnings = [] if is_one_to_many else ["The runs have different names, and are paired in their order"]
    pairs = {f"{phase}{name}, a sample": (x[phase], y[phase]) for name, x, y in matches for phase in x if phase in y}
    return pairs, warnings


def _by_case(bench: Bench | BenchLog) -> dict[str, dict[str, Metric]]:
    figures: dict[str, dict[str, Metric]] = {}
    for run in bench.runs:
        phases = figures.setdefault(run.label, {})
        if run.seconds:
            phases[run.phase] = metric_of_run(run)
    return figures


def _predicted_and_measured(speed: Speed, bench: Bench | BenchLog) -> Pairs:
    """Pair a predicted step with the benchmark phase that does the same work."""
    asked = speed.workload
    same = "forward" if asked.mode != "train" else "forward+backward" if asked.optimizer == "none" else "step"

    def matches(run: Run | LoggedRun) -> bool:
        wanted = asked.micro_batch, asked.precision, asked.mode
        is_same_work = isinstance(run, LoggedRun) or (run.batch, run.precision, bench.workload.mode) == wanted
        return is_same_work and run.phase in (same, "step") and bool(run.seconds)

    runs = [run for run in bench.runs if matches(run)]
    if not runs:
        flags = f"--mode {asked.mode} --batch {asked.micro_batch} --precision {asked.precision} --phase {same}"
        raise DryfitError(f"The benchmark did not time the step that was predicted. Run it with {flags}.")
    predicted = time_for_a_sample(speed)
    return {f"{run.phase} ({run.label}), a sample": (predicted, metric_of_run(run)) for run in runs}


def _ratio(name: str, a: Metric, b: Metric, percent: float) -> Ratio:
    """Return B over A with its range. It is a regression if it exceeds both the threshold and the noise."""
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


def _machine_warnings(a: Answer, b: Answer) -> list[str]:
    machines = [result.machine for result in (a, b) if isinstance(result, Bench | Recording | Calibration | Validation)]
    if len(machines) == 2:
        first, second = (machine.model_dump(exclude={"versions"}) | machine.versions for machine in machines)
        changes = [
            f"{key} {first[key]} and {second[key]}" for key in first if second.get(key, first[key]) != first[key]
        ]
        return [f"The machines differ: {'; '.join(changes)}"] if changes else []
    predictions = [result for result in (a, b) if isinstance(result, Speed | Memory)]
    if not (machines and predictions):
        return []
    gpu = predictions[0].workload.gpu
    words = (gpu or "?").replace("-", " ").split()[:2]
    if gpu == "local" or all(word in machines[0].name.lower() for word in words):
        return []
    return [f"The machines differ: the prediction is for {gpu or 'a GPU'}, and the run was on {machines[0].name}"]


def _workload_differences(a: Workload, b: Workload) -> list[str]:
    """Warn of options that differ. A sweep has no single batch or precision, and a measurement no GPU."""
    first, second = (workload.model_dump(exclude={"at", "hardware"}) for workload in (a, b))
    changes = [
        f"{name if name == 'model' else flag(name)} {first[name] or 'none'} and {second[name] or 'none'}"
        for name in first
        if first[name] != second[name] and (name not in ("batch", "precision", "gpu") or (first[name] and second[name]))
    ]
    return [f"The workloads differ: {'; '.join(changes)}"] if changes else []
