"""The tables in the report of `serve`."""

import shlex
from collections import defaultdict
from typing import NamedTuple

from dryfit._commands.serve.result import Deployment, Serving
from dryfit._report import units
from dryfit._report.document import Table

_TEXT_COLUMNS = ("#", "", "GPU", "Split", "At")
_DETAILS = ("Split", "At", "$/M range", "Limits")


class Row(NamedTuple):
    number: int  # by which its command is listed
    label: str
    deployment: Deployment


def deployment_rows(serving: Serving) -> list[Row]:
    """Return the first deployment, those that are worth a look beside it, and then the rest."""
    first, others = next(iter(serving.deployments), None), serving.deployments[1:]
    beside = [
        ("pinned" if serving.is_pinned else "cheapest", first),
        ("nearest", serving.nearest),
        ("in limits", serving.remedy),
        ("safe", serving.safe),
    ]
    rows = [(label, deployment) for label, deployment in beside if deployment]
    rows += [("", other) for other in others if all(other != shown for _, shown in rows)]
    return [Row(number, *row) for number, row in enumerate(rows, 1)]


def alternative_rows(serving: Serving, first_number: int) -> list[Row]:
    numbered = enumerate(serving.alternatives, first_number)
    return [Row(number, shlex.join(each.flags), each.deployment) for number, each in numbered]


def deployment_table(title: str, rows: list[Row], caption: str = "", *, is_brief: bool = False) -> Table:
    cells = [{"#": str(row.number), **_cells(row.label, row.deployment, is_brief)} for row in rows]
    for row, of_row in zip(rows, cells, strict=True):
        if is_brief and not row.label and any(_differ_by_split(row.deployment, other.deployment) for other in rows):
            of_row[""] = row.deployment.parallel or ""
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    text_columns = [number for number, column in enumerate(columns) if column in _TEXT_COLUMNS]
    return Table(title, columns, [[row[column] for column in columns] for row in cells], text_columns, caption)


def _differ_by_split(one: Deployment, other: Deployment) -> bool:
    return one.title == other.title and one.parallel != other.parallel


def narrowed(table: Table) -> list[Table]:
    """Return a table of deployments as two that each fit a terminal: the figures, and then the rest."""

    def part(title: str, caption: str, *, has_details: bool) -> Table:
        kept = [n for n, column in enumerate(table.columns) if column == "#" or (column in _DETAILS) == has_details]
        text_columns = [place for place, number in enumerate(kept) if number in table.text_columns]
        rows = [[row[number] for number in kept] for row in table.rows]
        return Table(title, [table.columns[number] for number in kept], rows, text_columns, caption)

    if not set(_DETAILS) & set(table.columns):
        return [table]
    return [part(table.title, "", has_details=False), part("", table.caption, has_details=True)]


def _cells(label: str, of: Deployment, is_brief: bool) -> dict[str, str]:
    cells = {
        "": label,
        "GPU": of.title,
        "Split": "" if is_brief else of.parallel or "",
        "At": "" if is_brief else of.provider or "",
        "TTFT": _latency(of.ttft_seconds),
        "TPOT": _latency(of.tpot_seconds),
        "Tokens/s": units.digits(of.output_tokens_per_second),
        "$/h": f"{of.usd_per_hour:,.2f}" if of.usd_per_hour else "",
        "$/M": units.digits(of.usd_per_million_tokens) if of.usd_per_million_tokens else "",
    }
    if not is_brief:
        low, high = of.usd_per_million_tokens_low, of.usd_per_million_tokens_high
        cells["$/M range"] = f"{units.digits(low, 2)}–{units.digits(high, 2)}" if low and high and low < high else ""
        cells["Limits"] = "" if of.meets_limits_safely else "barely" if of.meets_limits else "missed"
    return cells


def _latency(seconds: float | None) -> str:
    return "overload" if seconds is None else units.duration(seconds) if seconds else ""


def memory_table(lead: Deployment) -> Table:
    parts = {
        "Weights": lead.weight_bytes,
        "Activations and the sampler": lead.peak_bytes,
        "CUDA graphs": lead.graph_bytes,
        "Other": lead.other_bytes,
        f"Cache, in {lead.kv_dtype}": lead.kv_cache_bytes,
    }
    settings = (
        f"It runs with --max-model-len {lead.max_model_len}, --max-batched-tokens {lead.max_batched_tokens}, "
        f"--max-seqs {lead.max_seqs} and --memory-fraction {lead.memory_fraction:.3g}."
    )
    rows = [[name, units.size(nbytes)] for name, nbytes in parts.items()]
    return Table(f"Memory of one {lead.gpu}", ["Part", "Size"], rows, caption=settings)


def curve_table(serving: Serving) -> Table:
    def is_over(ttft_seconds: float, tpot_seconds: float) -> bool:
        pairs = ((ttft_seconds, serving.ttft_limit_seconds), (tpot_seconds, serving.tpot_limit_seconds))
        return any(limit and seconds > limit for seconds, limit in pairs)

    rows = [
        [
            f"{point.concurrency:,}",
            _latency(point.ttft_seconds),
            _latency(point.tpot_seconds),
            units.digits(point.output_tokens_per_second),
            "missed" if is_over(point.ttft_seconds, point.tpot_seconds) else "met",
        ]
        for point in serving.curve
    ]
    columns = ["Users", "TTFT", "TPOT", "Tokens/s", "Limits"]
    shown = len(columns) if serving.ttft_limit_seconds or serving.tpot_limit_seconds else -1
    return Table("As users grow", columns[:shown], [row[:shown] for row in rows], ())


def command_table(rows: list[Row]) -> Table:
    cells = [[str(row.number), row.deployment.command] for row in rows]
    return Table("What starts one replica", ["#", "Command"], cells, (0, 1))


def ruled_out_table(serving: Serving) -> Table:
    by_reason = defaultdict(list)
    for card in serving.ruled_out:
        by_reason[card.reason].append(card.gpu)
    return Table("Ruled out", ["GPU", "Why"], [[", ".join(cards), why] for why, cards in by_reason.items()], (0, 1))
