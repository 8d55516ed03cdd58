"""The layout of a plan."""

import shlex
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from dryfit._commands.plan.result import Plan, SetUp
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_for
from dryfit._report.scatter import finish_scatter
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BEST = {"cost": "Cheapest", "time": "Fastest", "energy": "Least energy"}
_LAYER_ROWS = 60


def _cells(plan: Plan, set_up: SetUp) -> dict[str, str]:
    cells = {
        "GPU": set_up.machine if set_up.retraced else f"{set_up.machine} ≈",
        "Set-up": set_up.method,
        "Batch": f"{set_up.batch}×{set_up.accumulate}" if set_up.accumulate > 1 else str(set_up.batch),
        "Memory": units.size(set_up.peak_reserved_bytes),
    }
    if set_up.usd_per_hour:
        cells["$/h"] = f"{set_up.usd_per_hour:,.2f}"
    cells |= (
        {"Hours": units.digits(set_up.hours)}
        if set_up.hours
        else {"Samples/s": units.digits(set_up.samples_per_second)}
    )
    if set_up.usd and set_up.usd_low and set_up.usd_high:
        cells["Cost"] = units.dollars(set_up.usd)
        cells["Range"] = f"{units.digits(set_up.usd_low, 2)}–{units.digits(set_up.usd_high, 2)}"
    if set_up.usd_per_million_tokens and (plan.workload.mode != "train" or not set_up.usd):
        cells["$/M tokens"] = units.digits(set_up.usd_per_million_tokens)
    elif set_up.usd_per_million_samples and not set_up.usd:
        cells["$/M samples"] = units.digits(set_up.usd_per_million_samples)
    if plan.by == "energy":
        cells |= (
            {"kWh": units.digits(set_up.kwh)} if set_up.kwh else {"J/sample": units.digits(set_up.joules_per_sample)}
        )
    return cells


def _table(title: str, plan: Plan, set_ups: list[SetUp], caption: str = "") -> Table:
    cells = [_cells(plan, set_up) for set_up in set_ups]
    return Table(title, list(cells[0]), [list(row.values()) for row in cells], (0, 1), caption)


def _summary(set_up: SetUp) -> str:
    place = set_up.machine + (f" at {set_up.provider}" if set_up.provider else "")
    if set_up.hours:
        cost = f"{units.dollars(set_up.usd)} in " if set_up.usd else ""
        return f"{place}: about {cost}{units.duration(set_up.hours * 3600)}"
    rate = f"{place}: {units.digits(set_up.samples_per_second)} samples/s"
    usd, unit = (
        set_up.usd_per_million_tokens or set_up.usd_per_million_samples,
        "tokens" if set_up.usd_per_million_tokens else "samples",
    )
    return f"{rate}, {units.dollars(usd)} a million {unit}" if usd else rate


@view_of(Plan)
def plan_document(plan: Plan) -> Document:
    document = document_for(plan, "plan")
    job = [f"{units.count(plan.samples)} samples"] if plan.samples else []
    job += [f"{plan.workload.seq} tokens a sample"] if plan.workload.seq else []
    job += [f"global batch {plan.global_batch}, {plan.workload.optimizer}"] if plan.global_batch else []
    job += [f"at most {units.dollars(plan.budget_usd)}"] if plan.budget_usd else []
    job += [f"within {units.duration(3600 * plan.deadline_hours)}"] if plan.deadline_hours else []
    document.subtitle = f"{plan.workload.mode}: {', '.join(job)}" if job else plan.workload.mode
    document.assumptions = [*plan.assumptions, f"Not included: {', '.join(plan.not_included)}"]
    if plan.plans:
        best = plan.plans[0]
        label = _BEST[plan.by] if best.usd_per_hour or plan.by != "cost" else _BEST["time"]
        document.headline = [(label, _summary(best)), ("Flags", shlex.join(best.flags))]
        caption = "Batch is micro-batch × accumulation. " * bool(plan.global_batch)
        caption += "The range holds 4 in 5 real runs." * bool(best.usd)
        document.tables.append(_table("Each card's best" * (len(plan.plans) > 1), plan, plan.plans, caption.strip()))
        document.warnings = list(dict.fromkeys(plan.warnings + best.warnings))
    document.headline += [
        ("" if n else "Why" if plan.plans else "No plan", line) for n, line in enumerate(plan.explanation)
    ]
    if plan.simplest and plan.simplest.flags != plan.plans[0].flags:
        document.headline.append(("Simplest", shlex.join(plan.simplest.flags)))
    if len(plan.front) > 1 or (plan.front and not plan.plans):
        document.tables.append(_table("From the fastest to the cheapest", plan, plan.front))
    if plan.changes:
        rows = [[shlex.join(c.flags), _summary(c.plan), f"{c.plan.method}, batch {c.plan.batch}"] for c in plan.changes]
        document.tables.append(Table("What would make it fit", ["Change", "Best plan", "Set-up"], rows, (0, 1, 2)))
    by_reason = defaultdict(list)
    for card in plan.ruled_out:
        by_reason[card.reason].append(card.gpu)
    if by_reason:
        rows = [[", ".join(cards), reason] for reason, cards in by_reason.items()]
        document.tables.append(Table("Ruled out", ["GPU", "Why"], rows, (0, 1)))
    document.records = [set_up.model_dump() for set_up in plan.plans]
    if any(set_up.usd_per_hour for set_up in plan.front):
        document.chart = lambda axes: _draw(axes, plan)
    return document


def with_details(document: Document, memory: Document, layers: Document) -> Document:
    """The page for a colleague also shows the best plan's memory, and the model's layers."""
    table = layers.tables[0]
    table = replace(table, title="", rows=table.rows[:_LAYER_ROWS])
    sections = [
        Document("Memory of the best plan", headline=memory.headline, tables=memory.tables[:1], chart=memory.chart),
        Document("Layers, for one micro-batch", tables=[table]),
    ]
    return replace(document, sections=sections)


def _place(set_up: SetUp) -> tuple[float, float]:
    return set_up.hours or 1e6 / set_up.samples_per_second / 3600, set_up.usd or set_up.usd_per_million_samples or 0


def _draw(axes: "Axes", plan: Plan) -> None:
    axes.plot(*zip(*map(_place, plan.front), strict=True), ".-", color=PALETTE[2], linewidth=1, label="the front")
    for index, set_up in reversed(list(enumerate(plan.plans))):
        (hours, usd), color = _place(set_up), PALETTE[-1] if index == 0 else PALETTE[0]
        spread = set_up.samples_per_second_high / set_up.samples_per_second
        axes.plot([hours] * 2, [usd / spread, usd * spread], color=color, alpha=0.35, linewidth=1)
        axes.plot(
            hours, usd, "o", color=color, markersize=5, label=("recommended", "each card's best", None)[min(index, 2)]
        )
    for limit, draw in ((plan.budget_usd, axes.axhline), (plan.deadline_hours, axes.axvline)):
        if limit:
            draw(limit, color=INK, linestyle="--", linewidth=0.8)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    labelled = dict.fromkeys(
        (set_up.machine, *_place(set_up)) for set_up in plan.plans[:1] + plan.front + plan.plans[1:]
    )
    unit = "" if plan.samples else " for a million samples"
    finish_scatter(axes, list(labelled), f"Hours{unit}", f"US dollars{unit}")
