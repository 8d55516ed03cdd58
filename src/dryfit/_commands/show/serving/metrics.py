"""The figures by which a deployment or a serving benchmark is compared with another. In each, less is better."""

from dryfit._commands.serve.result import Deployment, Serving
from dryfit._commands.show.metric import Metric, Pairs
from dryfit._commands.show.serving.checks import beside_saved
from dryfit._commands.show.serving.result import FIGURE_NAMES, Figure, ServeBench, ServedRun

_NAMES: dict[Figure, str] = {**FIGURE_NAMES, "output_tokens_per_second": "time for 1,000 output tokens"}


def serving_metrics(serving: Serving) -> dict[str, Metric]:
    lead = serving.lead
    if lead is None:
        return {}
    prices = {"an hour": lead.usd_per_hour, "a million output tokens": lead.usd_per_million_tokens}
    return _figures(lead, "") | {name: Metric("usd", usd) for name, usd in prices.items() if usd}


def bench_metrics(bench: ServeBench) -> dict[str, Metric]:
    """Runs are paired by their loads. Single runs are paired whatever those were."""
    return {name: metric for run in bench.runs for name, metric in _figures(run, _suffix(bench, run)).items()}


def predicted_and_measured(serving: Serving, bench: ServeBench) -> tuple[Pairs, list[str]]:
    """Return the pairs, with the warnings that setting them side by side gives."""
    checked = beside_saved(bench.model_copy(update={"warnings": []}), [("", serving)])
    pairs = {
        _NAMES[check.figure] + _suffix(bench, run): (
            _metric(check.figure, check.predicted, check.predicted_low, check.predicted_high),
            _metric(check.figure, check.measured)._replace(is_measured=True),
        )
        for run in checked.runs
        for check in run.checks
    }
    return pairs, checked.warnings


def load_differences(a: ServeBench, b: ServeBench) -> list[str]:
    if len(a.runs) > 1 or len(b.runs) > 1:
        return []
    first, second = (f"{run.load} with {run.seq:,.0f} + {run.new_tokens:,.0f} tokens" for run in (*a.runs, *b.runs))
    return [f"The loads differ: {first}; {second}"] if first != second else []


def _suffix(bench: ServeBench, run: ServedRun) -> str:
    if len(bench.runs) == 1:
        return ""
    repeats = sum(earlier.load == run.load for earlier in bench.runs[: run.run])
    return f" ({run.load}{f', run {repeats}' * (repeats > 1)})"


def _figures(source: Deployment | ServedRun, suffix: str) -> dict[str, Metric]:
    return {
        name + suffix: _metric(figure, value)._replace(is_measured=isinstance(source, ServedRun))
        for figure, name in _NAMES.items()
        if (value := getattr(source, figure))
    }


def _metric(figure: Figure, value: float, low: float | None = None, high: float | None = None) -> Metric:
    low, high = low or value, high or value
    if figure == "output_tokens_per_second":
        return Metric("seconds", 1000 / value, value / high, value / low)
    return Metric("seconds", value, low / value, high / value)
