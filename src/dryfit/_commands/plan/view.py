"""Builds the report of a plan: in full, and as summaries that fit one screen."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from dryfit._commands.plan.chart import draw_plan
from dryfit._commands.plan.reasons import BUDGET_ENDED, IT_OFFLOADS, superlative
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._report import units
from dryfit._report.document import Document, Table, document_for
from dryfit._report.lengths import lengths_lines
from dryfit._report.views import view_of
from dryfit._results.corrections import IS_CORRECTED

_FIXED_BATCH = "the model's own generate on a fixed batch, and not as a serving engine would"
_LAYER_ROWS = 60
_MUCH_FASTER = 1.5
_TEXT_COLUMNS = ("", "GPU", "At", "Set-up")
# How many rows, reasons, warnings and assumptions each summary shows, from the longest to the shortest.
_SUMMARY_SIZES = ((6, 2, 4, 2), (4, 2, 4, 0), (3, 2, 3, 0), (0, 2, 4, 0), (0, 2, 3, 0), (0, 2, 2, 0), (0, 1, 1, 0))
_SIZES_WITH_A_DIFF = 4


@view_of(Plan)
def plan_document(plan: Plan) -> Document:
    """Return the whole report. A terminal shows a summary of it, unless the plan is verbose."""
    document = _whole(plan)
    if plan.verbose:
        return document
    # A diff may fill the screen by itself, so no warning gives way to it.
    tried = _SUMMARY_SIZES[:_SIZES_WITH_A_DIFF] if plan.emitted and plan.emitted.diff else _SUMMARY_SIZES
    return replace(document, summaries=[_summary(plan, document, *sizes) for sizes in tried])


def _whole(plan: Plan) -> Document:
    document = document_for(plan, "plan")
    document.subtitle = _job(plan)
    document.headline = [*_answer(plan), *_labelled("Why" if plan.plans else "No plan", plan.explanation)]
    document.closing = _next_steps(plan)
    document.assumptions = [*plan.assumptions, f"Not included: {', '.join(plan.not_included)}"]
    document.warnings = list(dict.fromkeys(_warnings(plan)))
    if plan.plans:
        caption = "Batch is micro-batch × micro-batches in a step. The range holds 4 in 5 real runs."
        document.tables.append(_table("", plan, _alternatives(plan, others=0), caption))
    if len(plan.plans) > 1:
        document.tables.append(_table("Each card's best", plan, [("", set_up) for set_up in plan.plans]))
    if len(plan.front) > 1 or (plan.front and not plan.plans):
        document.tables.append(_table("From the fastest to the cheapest", plan, [("", s) for s in plan.front]))
    document.tables += _changes(plan) + _ruled_out(plan)
    document.records = [set_up.model_dump() for set_up in plan.plans]
    if any(set_up.usd_per_hour for set_up in plan.front):
        document.chart = lambda axes: draw_plan(axes, plan)
    return document


def with_details(document: Document, memory: Document, layers: Document) -> Document:
    """Add the plan's memory and the model's layers, for the page that goes to a colleague."""
    table = layers.tables[0]
    table = replace(table, title="", rows=table.rows[:_LAYER_ROWS])
    sections = [
        Document("Memory of the plan", headline=memory.headline, tables=memory.tables[:1], chart=memory.chart),
        Document("Layers, for one micro-batch", tables=[table]),
    ]
    return replace(document, sections=sections)


def _summary(plan: Plan, whole: Document, rows: int, reasons: int, warnings: int, assumptions: int) -> Document:
    if plan.plans:
        alternatives = _alternatives(plan, others=rows)[:rows]
        tables = [_table("", plan, alternatives, is_brief=True)] if len(alternatives) > 1 else []
    else:
        ends = [("fastest", plan.fastest), ("cheapest", None if plan.cheapest == plan.fastest else plan.cheapest)]
        nearest = [(label, set_up) for label, set_up in ends if set_up]
        tables = [_table("", plan, nearest, is_brief=True)] if nearest else _changes(plan)
        tables += [replace(table, rows=table.rows[:rows]) for table in _ruled_out(plan) if rows]
    unshown = len(whole.warnings[warnings:])
    more = f"{units.plural(unshown, 'more warning')}, " if unshown else ""
    return Document(
        whole.title,
        whole.subtitle,
        headline=[
            *_answer(plan),
            *_labelled("Why" if plan.plans else "No plan", plan.explanation[: max(reasons, not plan.plans)]),
        ],
        tables=tables,
        warnings=whole.warnings[:warnings],
        assumptions=[
            note for place, note in enumerate(whole.assumptions) if place < assumptions or IS_CORRECTED in note
        ],
        closing=[*whole.closing, ("More", f"--verbose or -o plan.html: {more}every card, and all assumptions")],
    )


def _warnings(plan: Plan) -> Iterator[str]:
    """Yield the warnings, the weightiest first, since a summary may show only some."""
    of_set_up = plan.plans[0].warnings if plan.plans else []
    yield from (warning for warning in of_set_up if warning.startswith(IT_OFFLOADS))
    yield from (warning for warning in plan.warnings if not warning.startswith(BUDGET_ENDED))
    yield from of_set_up
    yield from plan.warnings


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if number else label, line) for number, line in enumerate(lines)]


def _job(plan: Plan) -> str:
    workload, job = plan.workload, []
    if not plan.is_sized_by_budget and plan.samples:
        job.append(f"{units.count(plan.tokens)} tokens" if plan.tokens else f"{units.count(plan.samples)} samples")
    job += [f"length {workload.seq}"] if workload.seq else []
    job += [f"global batch {plan.global_batch}"] if plan.global_batch else []
    job += [units.plural(plan.plans[0].steps, "step")] if plan.plans and plan.plans[0].steps else []
    job += [workload.optimizer] if plan.global_batch else []
    job += [f"at most {units.dollars(plan.budget_usd)}"] if plan.budget_usd else []
    job += [f"within {units.duration(3600 * plan.deadline_hours)}"] if plan.deadline_hours else []
    return f"{workload.mode}: {', '.join(job)}" if job else workload.mode


def _answer(plan: Plan) -> list[tuple[str, str]]:
    """Return the headline: what to run, what it takes, and its flags."""
    if not plan.plans:
        return []
    lead = plan.plans[0]
    flags = [*_settings(plan), *lengths_lines(plan)]
    flags += [("Runs as", _FIXED_BATCH)] if plan.workload.mode == "generate" else []
    if plan.is_sized_by_budget and lead.samples:
        work, noun = (lead.tokens, "tokens") if lead.tokens else (lead.samples, "samples")
        ends = (units.count(work * rate / lead.samples_per_second) for rate in _rates(lead))
        return [
            ("Buys", f"{units.count(work)} {noun} ({' to '.join(ends)})"),
            ("On", _outcome(lead, with_ranges=False)),
            *flags,
        ]
    if not plan.is_on_own_machine:
        return [("Plan", _outcome(lead)), *flags]
    room = f" of {units.size(lead.capacity_bytes)}" if lead.capacity_bytes else ""
    lines = [
        ("Time", _time(lead, less_hours=plan.skipped_hours(lead))),
        ("Fits", f"{units.size(lead.peak_reserved_bytes)}{room} on {lead.machine}"),
    ]
    return [*lines, *([("To rent", _outcome(lead))] if lead.usd_per_hour else []), *flags]


def _settings(plan: Plan) -> list[tuple[str, str]]:
    """Return the plan's flags, or the changes to the config if there is one. After --emit, the diff shows those."""
    if plan.edits is None:
        return [("Flags", shlex.join(plan.plans[0].flags))]
    if plan.emitted and plan.emitted.diff:
        return []
    return _labelled("Change", [edit.text for edit in plan.edits] or ["nothing: the config runs this as it is"])


def _rates(set_up: SetUp) -> tuple[float, float]:
    return set_up.samples_per_second_low, set_up.samples_per_second_high


def _time(set_up: SetUp, less_hours: float = 0, *, with_range: bool = True) -> str:
    if set_up.hours and set_up.hours_low and set_up.hours_high:
        central, *ends = (
            units.duration(3600 * (h - less_hours)) for h in (set_up.hours, set_up.hours_low, set_up.hours_high)
        )
    else:
        central, *ends = (f"{units.digits(set_up.samples_per_second)} samples/s", *map(units.digits, _rates(set_up)))
    return f"{central} ({' to '.join(ends)})" if with_range else central


def _outcome(set_up: SetUp, *, with_ranges: bool = True) -> str:
    """Return where a set-up runs, and what it takes."""
    place = set_up.machine + (f" in {set_up.instances} machines" if set_up.instances > 1 else "")
    if set_up.provider:
        place += f" at {set_up.provider} ({'spot ' if set_up.is_spot else ''}price {_date_phrase(set_up.price_date)})"
    time = _time(set_up, with_range=with_ranges)
    if set_up.usd and set_up.usd_low and set_up.usd_high:
        ends = f" ({units.dollars(set_up.usd_low)} to {units.dollars(set_up.usd_high)})" if with_ranges else ""
        return f"{place}: {units.dollars(set_up.usd)}{ends} in {time}"
    if usd := set_up.usd_per_million_tokens or set_up.usd_per_million_samples:
        time += f", {units.dollars(usd)} a million {'tokens' if set_up.usd_per_million_tokens else 'samples'}"
    return f"{place}: {time}"


def _date_phrase(date: str | None) -> str:
    return f"of {date}" if date and date[0].isdigit() else "undated"


def _next_steps(plan: Plan) -> list[tuple[str, str]]:
    if emitted := plan.emitted:
        wrote = ("Wrote", f"{emitted.folder}: {', '.join(emitted.files)}")
        changed = [line for line in emitted.diff.splitlines() if not line.startswith(("@@", "--- "))]
        return [*_labelled("Diff", changed), wrote, ("Launch", emitted.command)]
    commands = (("Next", plan.next_command), ("To serve", plan.serve_command))
    return [(label, command) for label, command in commands if command]


def _alternatives(plan: Plan, others: int) -> list[tuple[str, SetUp]]:
    """Return the plan and the set-ups worth a look beside it, each with the reason, and then so many other cards."""
    lead = plan.plans[0]
    affordable = (set_up for set_up in reversed(plan.front) if (set_up.usd or 0) <= (plan.budget_usd or math.inf))
    faster = next((s for s in affordable if _pace(plan, s) >= _MUCH_FASTER * _pace(plan, lead)), None)
    labelled = [
        ("plan", lead),
        (superlative(plan), plan.best),
        ("measured", None if lead.is_measured else plan.best_measured),
        ("faster", faster),
        *(("", set_up) for set_up in plan.plans[1 : 1 + others]),
    ]
    first_labels: dict[tuple[str | None, ...], tuple[str, SetUp]] = {}
    for label, set_up in labelled:
        if set_up is not None:
            first_labels.setdefault((set_up.provider, *set_up.flags), (label, set_up))
    return list(first_labels.values())


def _pace(plan: Plan, set_up: SetUp) -> float:
    return 1 / set_up.hours if set_up.hours and not plan.is_sized_by_budget else set_up.samples_per_second


def _cells(plan: Plan, label: str, set_up: SetUp, is_brief: bool) -> dict[str, str]:
    count = set_up.microbatches or set_up.accumulate
    cells = {
        "": label,
        "GPU": set_up.machine if set_up.retraced else f"{set_up.machine} ≈",
        "At": (set_up.provider or "") + (f" ×{set_up.instances}" if set_up.instances > 1 else ""),
        "Set-up": set_up.method,
        "Batch": f"{set_up.batch}×{count}" if count > 1 else str(set_up.batch),
        "Memory": units.size(set_up.peak_reserved_bytes),
    }
    cells |= (
        {"Hours": units.digits(set_up.hours)}
        if set_up.hours
        else {"Samples/s": units.digits(set_up.samples_per_second)}
    )
    if plan.is_sized_by_budget:
        cells["Tokens" if set_up.tokens else "Samples"] = units.count(set_up.tokens or set_up.samples or 0)
    elif set_up.usd and set_up.usd_low and set_up.usd_high:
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
    if not is_brief:
        cells["$/h"] = f"{set_up.usd_per_hour:,.2f}" if set_up.usd_per_hour else ""
        cells["Priced"] = (set_up.price_date or "undated") if set_up.usd_per_hour else ""
    return cells


def _table(
    title: str, plan: Plan, labelled: list[tuple[str, SetUp]], caption: str = "", *, is_brief: bool = False
) -> Table:
    cells = [_cells(plan, label, set_up, is_brief) for label, set_up in labelled]
    columns = list(dict.fromkeys(column for row in cells for column, text in row.items() if text))
    columns.sort(key=lambda column: _TEXT_COLUMNS.index(column) if column in _TEXT_COLUMNS else len(_TEXT_COLUMNS))
    text_columns = [number for number, column in enumerate(columns) if column in _TEXT_COLUMNS]
    return Table(title, columns, [[row.get(column, "") for column in columns] for row in cells], text_columns, caption)


def _changes(plan: Plan) -> list[Table]:
    rows = [
        [
            "; ".join(edit.text for edit in change.edits) if change.edits else shlex.join(change.flags),
            _outcome(change.plan, with_ranges=False),
            f"{change.plan.method}, batch {change.plan.batch}",
        ]
        for change in plan.changes
    ]
    return [Table("What would make it fit", ["Change", "A plan", "Set-up"], rows, (0, 1, 2))] if rows else []


def _ruled_out(plan: Plan) -> list[Table]:
    by_reason = defaultdict(list)
    for card in plan.ruled_out:
        by_reason[card.reason].append(card.gpu)
    rows = [[", ".join(cards), reason] for reason, cards in by_reason.items()]
    return [Table("Ruled out", ["GPU", "Why"], rows, (0, 1))] if rows else []
