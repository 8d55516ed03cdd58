"""Builds the report of `serve`: in full, and as summaries that fit one screen."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from dryfit._commands.serve import tables
from dryfit._commands.serve.chart import draw_serving
from dryfit._commands.serve.result import Deployment, Serving
from dryfit._report import units
from dryfit._report.document import Document, document_for
from dryfit._report.views import view_of
from dryfit._serving.replica import TITLES

_CAPTION = (
    "GPU is one replica × the replicas. TTFT is the mean time to the first token, and TPOT that for each later one. "
    "$/M is for a million tokens of answers."
)
_QUANTIZED = "Quantized, which changes the answers"
# How many deployments, alternatives and warnings each summary shows, from the longest to the shortest.
_SUMMARY_SIZES = ((4, 3, 4), (4, 2, 3), (3, 2, 3), (3, 1, 3), (3, 1, 2), (2, 1, 2), (2, 0, 2), (1, 0, 2))


@view_of(Serving)
def serving_document(serving: Serving) -> Document:
    """Return the whole report. A terminal shows a summary of it, or all of it in narrower tables."""
    deployments = tables.deployment_rows(serving)
    alternatives = tables.alternative_rows(serving, len(deployments) + 1)
    rows, lead = deployments + alternatives, serving.lead
    wide = [
        tables.deployment_table(title, some, caption)
        for title, some, caption in (("", deployments, _CAPTION), (_QUANTIZED, alternatives, ""))
        if some
    ]
    details = [tables.memory_table(lead), tables.curve_table(serving)] if lead else []
    details += [tables.ruled_out_table(serving)] if serving.ruled_out else []
    whole = replace(
        _headed(serving),
        tables=[*wide, *([tables.command_table(rows)] if rows[len(deployments[:1]) :] else []), *details],
        closing=_next_steps(serving, deployments[:1]),
        records=[deployment.model_dump() for deployment in serving.deployments or filter(None, [lead])],
        chart=(lambda axes: draw_serving(axes, serving)) if serving.curve else None,
    )
    if not serving.verbose:
        return replace(whole, summaries=[_summary(serving, whole, *sizes) for sizes in _SUMMARY_SIZES])
    narrow = [part for table in wide for part in tables.narrowed(table)]
    return replace(whole, summaries=[replace(whole, tables=narrow + details, closing=_next_steps(serving, rows))])


def _headed(serving: Serving) -> Document:
    document = document_for(serving, "serving")
    document.subtitle = _question(serving)
    document.headline = [("" if number else "No answer", line) for number, line in enumerate(serving.explanation)]
    if lead := serving.lead:
        document.headline += _answer(serving, lead)
        document.warnings = list(dict.fromkeys([*serving.warnings, *lead.warnings]))
    return document


def _summary(serving: Serving, whole: Document, rows: int, alternatives: int, warnings: int) -> Document:
    labelled = tables.deployment_rows(serving)[:rows]
    labelled += tables.alternative_rows(serving, len(labelled) + 1)[:alternatives]
    caption = "Quantizing changes the answers, and so is left to you." if alternatives and serving.alternatives else ""
    is_worth_a_table = len(labelled) > (serving.lead is not None)
    unshown = len(whole.warnings[warnings:])
    more = f"{units.plural(unshown, 'more warning')}, " if unshown else ""
    return Document(
        whole.title,
        whole.subtitle,
        headline=whole.headline,
        tables=[tables.deployment_table("", labelled, caption, is_brief=True)] if is_worth_a_table else [],
        warnings=whole.warnings[:warnings],
        closing=[
            *_next_steps(serving, labelled),
            ("More", f"--verbose or -o serve.html: {more}every table, the curve"),
        ],
    )


def _question(serving: Serving) -> str:
    load = [units.plural(serving.concurrency, "user")] if serving.concurrency else []
    load += [f"{serving.rate:g} requests a second"] if serving.rate else []
    load = load or ["kept full"]
    load += [units.plural(serving.requests, "request")] if serving.requests else []
    shared = f" ({serving.shared_prefix:,} shared)" if serving.shared_prefix else ""
    lengths = f"{serving.workload.seq or 0:,} tokens in{shared} and {serving.workload.new_tokens or 0:,} out"
    engine = {str(name): title for name, title in TITLES.items()}.get(serving.engine, serving.engine)
    return f"{engine} {serving.engine_version}: {', '.join(load)}, {lengths}{' on average' if serving.data else ''}"


def _answer(serving: Serving, lead: Deployment) -> Iterator[tuple[str, str]]:
    verb = "Rent" if lead.provider and not serving.is_pinned else "Set-up"
    yield verb if serving.deployments else "Nearest", _place(lead)
    if lead.usd_per_hour and lead.usd_per_month:
        yield "Cost", f"${lead.usd_per_hour:,.2f} an hour, {units.dollars(lead.usd_per_month)} a month"
    if not lead.is_sustained:
        most = units.digits(lead.greatest_rate or 0)
        yield "Overload", f"it serves at most {most} requests a second, so the queue keeps growing"
    for label, key, limit in (
        ("First token", "ttft_seconds", serving.ttft_limit_seconds),
        ("Each token", "tpot_seconds", serving.tpot_limit_seconds),
    ):
        if getattr(lead, key):
            p99 = units.duration(getattr(lead, f"{key}_p99") or 0)
            within = f"; limit {units.duration(limit)}" if limit else ""
            yield label, f"mean {_ranged(lead, key, units.duration)}{within}; p99 {p99}"
    tokens = _ranged(lead, "output_tokens_per_second", units.digits, " a second")
    price = f"; {_ranged(lead, 'usd_per_million_tokens', units.dollars, ' a million')}" if lead.usd_per_hour else ""
    yield "Tokens", tokens + price
    if lead.concurrency and not serving.concurrency:
        yield "Users", f"{lead.concurrency:,} at once, which these figures are for"
    elif serving.most_users and not serving.rate:
        yield "Users", f"up to {serving.most_users:,} at once within the limits"
    held = units.plural(lead.max_concurrency, "request") + (" a replica" if lead.replicas > 1 else "")
    yield "Cache", f"holds {held}; contexts of up to {lead.longest_context_tokens:,} tokens"


def _place(lead: Deployment) -> str:
    replicas = f"{lead.replicas:,} replicas of " if lead.replicas > 1 else ""
    formats = [lead.parallel, lead.quant and f"{lead.quant} weights", "fp8 cache" if lead.kv_dtype == "fp8" else None]
    place = f"{replicas}{lead.machine}" + (f" ({', '.join(filter(None, formats))})" if any(formats) else "")
    if lead.provider is None:
        return f"{place}, with no known price"
    machines = f" in {lead.instances:,} machines" if lead.instances > 1 else ""
    date = f"of {lead.price_date}" if lead.price_date and lead.price_date[0].isdigit() else "undated"
    return f"{place}{machines} at {lead.provider} ({'spot ' if lead.is_spot else ''}price {date})"


def _ranged(deployment: Deployment, key: str, spell: Callable[[float], str], unit: str = "") -> str:
    central, low, high = (getattr(deployment, key + suffix) for suffix in ("", "_low", "_high"))
    if low is None or low == high:
        return spell(central) + unit
    return f"{spell(central)}{unit} ({spell(low)} to {'no end' if high is None else spell(high)})"


def _next_steps(serving: Serving, rows: list[tables.Row]) -> list[tuple[str, str]]:
    """Return the command that starts one replica of each row, and what --emit wrote."""
    steps = [(f"Start {row.number}" if rows[1:] else "Start", row.deployment.command) for row in rows]
    if emitted := serving.emitted:
        steps += [("Wrote", f"{emitted.folder}: {', '.join(emitted.files)}"), ("Launch", emitted.command)]
    return steps
