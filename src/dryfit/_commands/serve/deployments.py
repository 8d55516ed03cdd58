"""Writes a candidate down as a deployment: its figures for all replicas, its prices, and its commands."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dryfit._commands.serve.launch.benchmark import bench_command
from dryfit._commands.serve.launch.commands import command_warnings, start_command
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.options import DTYPES
from dryfit._commands.serve.question import Candidate, Question
from dryfit._commands.serve.result import Deployment
from dryfit._commands.serve.splits import NODE_GPUS, Split
from dryfit._hardware.prices import age_warning
from dryfit._report import units
from dryfit._serving.formats import checkpoint_quant, with_default_cache
from dryfit._serving.predict import Prediction

HOURS_IN_A_MONTH = 730
_PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
_CAPACITY_KEYS = (
    *("weight_bytes", "peak_bytes", "graph_bytes", "other_bytes"),
    *("kv_cache_bytes", "kv_cache_tokens", "longest_context_tokens"),
)


def deployment_of(question: Question, source: Source, candidate: Candidate) -> Deployment:
    prediction, replica, model = candidate.prediction, candidate.replica, question.model
    server, outcome, busy = prediction.server, prediction.outcome, question.busy_replicas(candidate)
    throughput = busy * outcome.output_tokens_per_second
    low, high = (busy * end for end in prediction.throughput_range)
    users = prediction.load.concurrency
    return Deployment(
        gpu=replica.gpu.id,
        gpus=replica.gpus,
        parallel=Split(replica.tensor, replica.pipeline, replica.expert).spelled,
        replicas=candidate.replicas,
        precision=_PRECISIONS[replica.dtype],
        quant=replica.quant or checkpoint_quant(model),
        kv_dtype="fp8" if replica.has_fp8_cache else _PRECISIONS[replica.dtype],
        **server.running.settings._asdict(),
        **{key: getattr(server.capacity, key) for key in _CAPACITY_KEYS},
        max_concurrency=server.held_requests,
        concurrency=question.load.concurrency or (users and users * candidate.replicas),
        is_sustained=outcome.is_sustained,
        **_latencies(prediction),
        output_tokens_per_second=throughput,
        output_tokens_per_second_low=low,
        output_tokens_per_second_high=high,
        requests_per_second=busy * outcome.requests_per_second,
        greatest_rate=outcome.greatest_rate and busy * outcome.greatest_rate,
        running_requests=busy * outcome.mean_running,
        preemptions_per_request=outcome.preemptions,
        meets_limits=question.limits.are_met_by(prediction),
        meets_limits_safely=question.limits._replace(with_margin=True).are_met_by(prediction),
        **_prices(candidate, throughput, low, high),
        command=start_command(source, model, replica, _nodes(candidate), prediction.load.longest_prompt_tokens),
        bench_command=bench_command(source, model, replica, prediction.load),
        warnings=list(dict.fromkeys(_warnings(question, source, candidate))),
    )


def _nodes(candidate: Candidate) -> int:
    """Return the machines that one replica spans."""
    offer = candidate.rental.offer
    return math.ceil(candidate.replica.gpus / (offer.gpus if offer else NODE_GPUS))


def _latencies(prediction: Prediction) -> dict[str, Any]:
    outcome = prediction.outcome
    seconds = {"latency_seconds": outcome.latency_seconds}
    for name, ends in (("ttft_seconds", prediction.ttft_range), ("tpot_seconds", prediction.tpot_range)):
        seconds |= {name: getattr(outcome, name), f"{name}_p99": getattr(outcome, f"{name}_p99")}
        seconds |= {f"{name}_low": ends.low, f"{name}_high": ends.high}
    has_end = math.isfinite(outcome.ttft_seconds)
    return {name: value if has_end and math.isfinite(value) else None for name, value in seconds.items()}


def _prices(candidate: Candidate, throughput: float, low: float, high: float) -> dict[str, Any]:
    rental, offer, usd = candidate.rental, candidate.rental.offer, candidate.rental.usd_per_hour
    by_suffix = {"": throughput, "_low": high, "_high": low}
    return {
        "usd_per_hour": usd,
        "usd_per_month": usd and usd * HOURS_IN_A_MONTH,
        **{f"usd_per_million_tokens{suffix}": usd and 1e6 * usd / 3600 / rate for suffix, rate in by_suffix.items()},
        "provider": offer and offer.provider,
        "instance": offer and offer.instance,
        "instances": rental.instances,
        "idle_gpus": rental.gpus - candidate.replicas * candidate.replica.gpus,
        "price_source": offer and offer.source,
        "price_date": offer and offer.dated,
        "is_spot": offer is not None and offer.is_spot,
    }


def _warnings(question: Question, source: Source, candidate: Candidate) -> Iterator[str]:
    server, rental, replica = candidate.prediction.server, candidate.rental, candidate.replica
    if question.has_fp8_cache is None:
        for why in with_default_cache(server.model, replace(replica, has_fp8_cache=False))[1]:
            yield f"{why}. That changes the answers, and --kv-dtype {_PRECISIONS[replica.dtype]} turns it off"
    yield from command_warnings(source, server.model, replica, _nodes(candidate))
    yield from server.capacity.warnings
    if idle := rental.gpus - candidate.replicas * replica.gpus:
        yield f"The price is for whole machines, in which {units.plural(idle, 'GPU')} would stay idle"
    if rental.offer and rental.offer.is_spot:
        yield "A spot machine may be taken away at any time, and the figures allow for no outage and no spare"
    yield from server.spreads.warnings
    if replica.gpu.caveat:
        yield replica.gpu.caveat
    if rental.offer and (warning := age_warning(rental.offer)):
        yield warning
