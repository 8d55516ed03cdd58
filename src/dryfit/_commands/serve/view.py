"""Builds the report of `serve`: in full, and as summaries that fit one screen."""

import shlex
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
_SUMMARY_SIZES = ((6, 3, 4), (5, 3, 3), (4, 3, 2), (3, 3, 2), (3, 2, 2), (2, 2, 2), (2, 0, 2), (0, 0, 2))


@view_of(Serving)
def serving_document(serving: Serving) -> Document:
    """Return the whole report. A terminal shows a summary of it, unless the result is verbose."""
    document = _whole(serving)
    if serving.verbose:
        return document
    return replace(document, summaries=[_summary(serving, document, *sizes) for sizes in _SUMMARY_SIZES])


def _whole(serving: Serving) -> Document:
    document, lead = document_for(serving, "serving"), serving.lead
    document.subtitle = _question(serving)
    document.headline = [("" if number else "No answer", line) for number, line in enumerate(serving.explanation)]
    deployments, alternatives = tables.labelled_deployments(serving), tables.labelled_alternatives(serving)
    if deployments:
        document.tables.append(tables.deployment_table("", deployments, _CAPTION))
    if alternatives:
        document.tables.append(tables.deployment_table(_QUANTIZED, alternatives))
    if lead is not None:
        document.headline += _answer(serving, lead)
        document.warnings = list(dict.fromkeys([*serving.warnings, *lead.warnings]))
        document.tables += [tables.memory_table(lead), tables.curve_table(serving)]
        document.closing = _next_steps(serving, lead)
    if serving.curve:
        document.chart = lambda axes: draw_serving(axes, serving)
    if deployments[1:] or alternatives:
        document.tables.append(tables.command_table(deployments + alternatives))
    if serving.ruled_out:
        document.tables.append(tables.ruled_out_table(serving))
    document.records = [deployment.model_dump() for deployment in serving.deployments or filter(None, [lead])]
    return document


def _summary(serving: Serving, whole: Document, rows: int, alternatives: int, warnings: int) -> Document:
    labelled = tables.labelled_deployments(serving)[:rows] + tables.labelled_alternatives(serving)[:alternatives]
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
        closing=[*whole.closing, ("More", f"--verbose or -o serve.html: {more}memory, the curve, each command")],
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
    yield "Nearest" if not serving.deployments else "Set-up" if serving.is_pinned else "Rent", _place(lead)
    if lead.usd_per_hour and lead.usd_per_month:
        million = _ranged(lead, "usd_per_million_tokens", units.dollars)
        hour, month = f"${lead.usd_per_hour:,.2f}", units.dollars(lead.usd_per_month)
        yield "Cost", f"{hour} an hour, {month} a month; a million tokens {million}"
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
    users = f" for {units.plural(lead.concurrency, 'user')}" if lead.concurrency and not serving.concurrency else ""
    most_users = f"; in limits up to {units.plural(serving.most_users, 'user')}" if serving.most_users else ""
    yield "Tokens/s", _ranged(lead, "output_tokens_per_second", units.digits) + (users or most_users)
    each = " a replica" if lead.replicas > 1 else ""
    held = f"{units.plural(lead.max_concurrency, 'request')}{each}"
    yield "Cache", f"holds {held}; the longest context is {lead.longest_context_tokens:,} tokens"


def _place(lead: Deployment) -> str:
    replicas = f"{lead.replicas:,} replicas of " if lead.replicas > 1 else ""
    formats = [lead.parallel, lead.quant and f"{lead.quant} weights", lead.kv_dtype == "fp8" and "fp8 cache"]
    place = f"{replicas}{lead.machine}" + (f" ({', '.join(filter(None, formats))})" if any(formats) else "")
    if lead.provider is None:
        return f"{place}, with no known price"
    machines = f" in {lead.instances:,} machines" if lead.instances > 1 else ""
    date = f"of {lead.price_date}" if lead.price_date and lead.price_date[0].isdigit() else "undated"
    return f"{place}{machines} at {lead.provider} ({'spot ' if lead.is_spot else ''}price {date})"


def _ranged(deployment: Deployment, key: str, spell: Callable[[float], str]) -> str:
    central, low, high = (getattr(deployment, key + suffix) for suffix in ("", "_low", "_high"))
    if low is None or low == high:
        return spell(central)
    return f"{spell(central)} ({spell(low)} to {'no end' if high is None else spell(high)})"


def _next_steps(serving: Serving, lead: Deployment) -> list[tuple[str, str]]:
    if emitted := serving.emitted:
        wrote = ("Wrote", f"{emitted.folder}: {shlex.join(emitted.files)}")
        return [("Start", lead.command), wrote, ("Launch", emitted.command)]
    return [("Start", lead.command)]
