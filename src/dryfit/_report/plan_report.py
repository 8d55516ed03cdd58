"""The layout of a plan."""

import shlex
from collections import defaultdict
from typing import TYPE_CHECKING

from dryfit._record.plan_result import Plan, SetUp
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table, document_for
from dryfit._report.scatter import finish_scatter

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _machine(plan: SetUp) -> str:
    return plan.gpu if plan.gpus == 1 else f"{plan.gpus}x {plan.gpu}"


def _cells(plan: SetUp) -> dict[str, str]:
    cells = {
        "GPU": _machine(plan),
        "Set-up": " ".join(filter(None, (plan.precision, plan.parallel, "ckpt" * plan.checkpointing))),
        "Batch": f"{plan.batch}×{plan.accumulate}" if plan.accumulate > 1 else str(plan.batch),
        "Memory": units.size(plan.peak_reserved_bytes),
        "$/h": f"{plan.usd_per_hour:.2f}",
    }
    if plan.hours and plan.usd and plan.usd_low and plan.usd_high:
        spread = f"{units.digits(plan.usd_low, 2)}–{units.digits(plan.usd_high, 2)}"
        return cells | {"Hours": units.digits(plan.hours), "Cost": units.dollars(plan.usd), "Range": spread}
    return cells | {
        "Samples/s": units.digits(plan.samples_per_second),
        "Per million": units.dollars(plan.usd_per_million_samples),
    }


def plan_document(plan: Plan) -> Document:
    document = document_for(plan, "plan")
    job = [f"{units.count(plan.samples)} samples"] if plan.samples else []
    job += [f"{plan.workload.seq} tokens a sample"] if plan.workload.seq else []
    job += [f"global batch {plan.global_batch}, {plan.workload.optimizer}"] if plan.global_batch else []
    document.subtitle = f"{plan.workload.mode}: {', '.join(job)}" if job else plan.workload.mode
    if plan.plans:
        best = plan.plans[0]
        cost = f"{units.dollars(best.usd_per_million_samples)} a million samples (--tokens or --samples gives a total)"
        if best.usd and best.hours:
            cost = f"about {units.dollars(best.usd)} in {units.duration(best.hours * 3600)}"
        document.headline = [
            ("Cheapest", f"{_machine(best)} at {best.provider}: {cost}"),
            ("Flags", shlex.join(best.flags)),
        ]
        cells = list(map(_cells, plan.plans))
        caption = "Batch is micro-batch × accumulation." * bool(plan.global_batch)
        caption += " The range holds 4 in 5 real runs." * bool(plan.samples)
        rows = [list(row.values()) for row in cells]
        document.tables.append(Table("", list(cells[0]), rows, (0, 1), caption.strip()))
        document.warnings = list(dict.fromkeys(plan.warnings + best.warnings))
        document.chart = lambda axes: _draw(axes, plan)
    else:
        advice = "Try --lora, --quant, a shorter --seq or --optimizer adamw-8bit; `dryfit memory` ranks such changes"
        document.headline = [("Nothing fits", advice)]
    by_reason = defaultdict(list)
    for card in plan.ruled_out:
        by_reason[card.reason].append(card.gpu)
    if by_reason:
        rows = [[", ".join(cards), reason] for reason, cards in by_reason.items()]
        document.tables.append(Table("Ruled out", ["GPU", "Why"], rows, (0, 1)))
    document.records = [set_up.model_dump() for set_up in plan.plans]
    return document


def _draw(axes: "Axes", plan: Plan) -> None:
    points = []
    for index, set_up in enumerate(plan.plans):
        hours = set_up.hours or 1e6 / set_up.samples_per_second / 3600
        usd, color = set_up.usd or set_up.usd_per_million_samples, PALETTE[-1] if index == 0 else PALETTE[0]
        if set_up.usd_low and set_up.usd_high:
            axes.plot([hours] * 2, [set_up.usd_low, set_up.usd_high], color=color, alpha=0.35, linewidth=1)
        axes.plot(hours, usd, "o", color=color, markersize=5)
        points.append((_machine(set_up), hours, usd))
    unit = "" if plan.samples else " for a million samples"
    finish_scatter(axes, points, f"Hours{unit}", f"US dollars{unit}")
