"""Draws a plan's set-ups by their hours and dollars."""

from typing import TYPE_CHECKING

import numpy as np

from dryfit._commands.plan.result import Plan, SetUp
from dryfit._report.charts import INK, PALETTE
from dryfit._report.scatter import finish_scatter

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _place(plan: Plan, set_up: SetUp) -> tuple[float, float]:
    """Return the hours and dollars of the job, or of a million samples if its size is not given."""
    if set_up.hours and not plan.is_sized_by_budget:
        return set_up.hours, set_up.usd or 0
    return 1e6 / set_up.samples_per_second / 3600, set_up.usd_per_million_samples or 0


def draw_plan(axes: "Axes", plan: Plan) -> None:
    """Draw each card's best with its range, the front, and the job's limits."""
    axes.plot(
        *zip(*(_place(plan, set_up) for set_up in plan.front), strict=True),
        ".-",
        color=PALETTE[2],
        linewidth=1,
        label="trade-off",
    )
    for index, set_up in reversed(list(enumerate(plan.plans))):
        (hours, usd), color = _place(plan, set_up), PALETTE[-1] if index == 0 else PALETTE[0]
        spread = set_up.samples_per_second_high / set_up.samples_per_second
        ends = (set_up.usd_low, set_up.usd_high) if usd == set_up.usd else (usd / spread, usd * spread)
        axes.plot([hours] * 2, np.array(ends, float), color=color, alpha=0.35, linewidth=1)
        axes.plot(hours, usd, "o", color=color, markersize=5, label=("plan", "other cards", None)[min(index, 2)])
    for limit, draw in ((plan.budget_usd, axes.axhline), (plan.deadline_hours, axes.axvline)):
        if limit and not plan.is_sized_by_budget:
            draw(limit, color=INK, linestyle="--", linewidth=0.8)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    labelled = dict.fromkeys(
        (set_up.machine, *_place(plan, set_up)) for set_up in plan.plans[:1] + plan.front + plan.plans[1:]
    )
    unit = "" if plan.samples and not plan.is_sized_by_budget else " for a million samples"
    finish_scatter(axes, list(labelled), f"Hours{unit}", f"US dollars{unit}")
