"""Simulates one replica under a load."""

from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.engines import traits_of
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.closed import REQUESTS_PER_USER, counted_run, full_run, open_ended_run
from dryfit._serving.scheduling.load import Load
from dryfit._serving.scheduling.outcome import Outcome, Steps
from dryfit._serving.scheduling.poisson import counted_arrivals, poisson_run
from dryfit._serving.scheduling.policy import Policy, policy_of
from dryfit._serving.scheduling.server import Server
from dryfit._serving.step import StepTimes


def simulate(
    load: Load, replica: Replica, pool: CachePool, times: StepTimes, record: list[Steps] | None = None
) -> Outcome:
    """Return what `vllm bench serve` would measure. The steps that were simulated are added to `record`."""
    policy = policy_of(replica, pool, load)
    server = Server(load, policy, pool, times, record)
    if load.rate:
        outcome = poisson_run(server, load.rate)
    elif load.requests:
        outcome = counted_run(server, load.concurrency or load.requests, load.requests)
    elif load.concurrency:
        outcome = open_ended_run(server, load.concurrency)
    else:
        outcome = full_run(server)
    return outcome._replace(assumptions=tuple(_assumptions(load, replica, policy)))


def simulate_trial(load: Load, replica: Replica, pool: CachePool, times: StepTimes, requests: int) -> Outcome:
    """Run only the first arrivals of a load with a rate. This does not find out whether that can be sustained."""
    return counted_arrivals(Server(load, policy_of(replica, pool, load), pool, times), load.rate or 0, requests)


def _assumptions(load: Load, replica: Replica, policy: Policy) -> list[str]:
    said, title = [], replica.engine.title
    if load.concurrency and not (load.rate or load.requests):
        said.append(
            f"Users start together, drift apart, and send {REQUESTS_PER_USER} requests each, so the opening burst "
            "counts in the time to first token; --requests gives a benchmark's exact run"
        )
    elif not (load.rate or load.requests):
        said.append("The engine is kept full, and the time to first token leaves out the wait in its queue")
    if load.shared_prefix_tokens and not policy.caches_prefixes:
        said.append(f"{title} caches no prefixes for this model by default, so every prompt is computed whole")
    if policy.chunks_prompts and not traits_of(replica.engine).chunks_prompts:
        said.append(
            f"{title} turns away prompts of over {policy.step_tokens:,} tokens unless chunked prefill is on, "
            "so it is taken to be"
        )
    return said
