"""Draws a deployment's latencies against its throughput, as its users grow."""

from typing import TYPE_CHECKING

from dryfit._commands.serve.result import LoadPoint, Serving
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.scatter import finish_scatter

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_serving(axes: "Axes", serving: Serving) -> None:
    """Draw each latency with its limit, the load that was asked about, and where a limit is first crossed."""
    lead, curve = serving.lead, serving.curve
    assert lead is not None
    rates = [point.output_tokens_per_second for point in curve]
    for name, key, limit, color in (
        ("first token", "ttft_seconds", serving.ttft_limit_seconds, PALETTE[0]),
        ("each token", "tpot_seconds", serving.tpot_limit_seconds, PALETTE[1]),
    ):
        if all(seconds := [getattr(point, key) for point in curve]):  # an answer of one token has no later ones
            axes.plot(rates, [1e3 * each for each in seconds], ".-", color=color, linewidth=1.2, label=name)
        if limit:
            axes.axhline(1e3 * limit, color=color, linestyle="--", linewidth=0.9, label=f"{name}'s limit")
        if central := getattr(lead, key):
            top = max(central, limit or 0, *seconds)  # for a range with no end
            low, high = 1e3 * getattr(lead, f"{key}_low"), 1e3 * (getattr(lead, f"{key}_high") or top)
            axes.vlines(lead.output_tokens_per_second, low, high, color=PALETTE[-1], alpha=0.5, linewidth=2)
            label = "this load, with its range" if key == "ttft_seconds" else None
            axes.plot(lead.output_tokens_per_second, 1e3 * central, "o", color=PALETTE[-1], markersize=5, label=label)
    last = [point for point in curve if point.concurrency == serving.most_users]
    for point in last:
        label = f"{units.plural(point.concurrency, 'user')}, the most within the limits"
        axes.axvline(point.output_tokens_per_second, color=INK, linestyle=":", linewidth=0.9, label=label)
    own = [point for point in curve if point.concurrency == lead.concurrency]
    apart: list[LoadPoint] = []
    for point in [*own, curve[-1], *curve]:
        if all(max(point.concurrency, p.concurrency) > 1.4 * min(point.concurrency, p.concurrency) for p in apart):
            apart.append(point)
    finish_scatter(axes, list(map(_labelled, apart)), "Output tokens a second", "Mean latency in milliseconds")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)


def _labelled(point: LoadPoint) -> tuple[str, float, float]:
    return units.plural(point.concurrency, "user"), point.output_tokens_per_second, 1e3 * point.ttft_seconds
