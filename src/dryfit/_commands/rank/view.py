"""Lays out a ranking as a table and a chart."""

from collections import defaultdict
from typing import TYPE_CHECKING

from dryfit._commands.rank.result import ByModel, Ranking, System, overall
from dryfit._hardware.prices import BOUND_NOTE, dated
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table
from dryfit._report.scatter import finish_scatter
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MODEL_COLUMNS = 3


def _overall_text(values: ByModel) -> str:
    value = overall(values)
    return "" if not value else units.count(value) if value >= 1e5 else units.digits(value)


def _cells(ranking: Ranking, system: System) -> dict[str, str]:
    """Return a system's row of the table, keyed by column heading."""
    is_measured = ranking.workload is None
    cells = {"System": f"{system.name} *" if system.pareto else system.name}
    if len(ranking.models) in range(2, _MODEL_COLUMNS + 1):
        cells |= {
            f"{m} ": _overall_text({m: system.throughput[m]}) or system.notes.get(m, "")[:12] for m in ranking.models
        }
    cells["Samples/s"] = _overall_text(system.throughput)
    speed, high = overall(system.throughput), overall(system.throughput_high)
    if not is_measured:
        cells["±"] = f"{high / speed - 1:.0%}" if speed else ""
    price, scaling = system.purchase_usd if is_measured else system.usd_per_hour, overall(system.scaling_efficiency)
    cells |= {
        "Relative": _overall_text(system.relative_speed),
        "Scaling": f"{scaling:.0%}" if scaling and system.gpus > 1 else "",
        "Price" if is_measured else "$/h": "" if not price else f"${price:,.0f}" if is_measured else f"{price:.2f}",
        "Per $": _overall_text(system.per_dollar),
        "Per watt": _overall_text(system.per_watt),
    }
    if not is_measured:
        cells["Priced"] = dated(system.price_date, system.price_no_later_than) if price else ""
    return cells


@view_of(Ranking)
def rank_document(ranking: Ranking) -> Document:
    is_measured = ranking.workload is None
    document = Document(
        title=f"{', '.join(ranking.models)}: systems by {ranking.by.replace('per_', 'throughput per ')}",
        subtitle="measured" if ranking.workload is None else f"predicted, {ranking.workload.mode}",
        warnings=ranking.warnings,
        assumptions=ranking.assumptions,
        records=[system.model_dump() for system in ranking.systems],
        chart=lambda axes: _draw(axes, ranking),
    )
    running = [system for system in ranking.systems if any(system.throughput.values()) or not system.notes]
    if cells := [_cells(ranking, system) for system in running]:
        caption = f"* No system is both faster and cheaper. Relative is to {ranking.baseline}. "
        caption += "Per $ is samples/s for a dollar spent." if is_measured else "Per $ is samples for a rented dollar."
        if len(ranking.models) > 1:
            caption += " Figures over several models are geometric means."
        if any(system.price_no_later_than for system in running):
            caption += f" {BOUND_NOTE}"
        document.tables.append(Table("", list(cells[0]), [list(row.values()) for row in cells], caption=caption))
    else:
        document.headline = [("No system", "runs this within the limits given")]
    failures = defaultdict(list)
    for system in ranking.systems:
        for model, note in system.notes.items():
            failures[model, note].append(system.name)
    if failures:
        rows = [[model, note, ", ".join(names)] for (model, note), names in failures.items()]
        document.tables.append(Table("Cannot run", ["Model", "Why", "Systems"], rows, (0, 1, 2)))
    return document


def _draw(axes: "Axes", ranking: Ranking) -> None:
    """Plot throughput against price, or against watts if no price is known, and join the Pareto front."""
    is_measured = ranking.workload is None
    prices = [system.purchase_usd if is_measured else system.usd_per_hour for system in ranking.systems]
    x_title = "Purchase price (US dollars)" if is_measured else "US dollars an hour"
    if not any(prices):
        prices, x_title = [system.watts for system in ranking.systems], "Watts"
    points = [(s, x, y) for s, x in zip(ranking.systems, prices, strict=True) if x and (y := overall(s.throughput))]
    front = sorted((x, y) for system, x, y in points if system.pareto)
    axes.plot([x for _, x, _ in points], [y for _, _, y in points], "o", color=PALETTE[3], markersize=4)
    if front:
        axes.step(*zip(*front, strict=True), "o-", where="post", color=PALETTE[-1], markersize=5, label="Pareto front")
        axes.legend(loc="lower right")
    labelled = [(system.name, x, y) for system, x, y in points if system.pareto or len(points) <= 20]
    on_front = {system.name for system in ranking.systems if system.pareto}
    finish_scatter(axes, sorted(labelled, key=lambda point: point[0] not in on_front), x_title, "Samples a second")
