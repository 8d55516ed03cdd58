"""Finds the saved deployment that a measured run is of, and says where the two differ."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dryfit._commands.serve.launch.metadata import set_up_of
from dryfit._commands.serve.result import Deployment, Serving
from dryfit._commands.show.serving.result import ServedRun, load_in_words

_TOLERANCE = 0.05  # a tokenizer adds and merges a few tokens, and a replica's share is rounded
_DRAWN_TOLERANCE = 0.2  # of the mean of lengths that are drawn from data


class Match(NamedTuple):
    origin: str
    deployment: Deployment
    share: float  # of the deployment's throughput that the run measured: all of it, or one replica's
    differences: list[str]


def best_match(run: ServedRun, saved: Sequence[tuple[str, Serving]]) -> Match | None:
    """Return the deployment that differs least, first in its set-up. Of equals, the first is taken."""
    ranked = [
        (len(set_up), len(load), Match(name, deployment, share, _warnings(set_up, load, serving, run)))
        for name, serving in saved
        for deployment in _deployments(serving)
        for set_up in [list(_set_up_differences(run, deployment))]
        for share, load in _shares(run, serving, deployment)
    ]
    return min(ranked, key=lambda each: each[:2])[2] if ranked else None


def _deployments(serving: Serving) -> list[Deployment]:
    others = (serving.nearest, serving.safe, serving.remedy)
    return [*serving.deployments, *filter(None, others), *(each.deployment for each in serving.alternatives)]


def _set_up_differences(run: ServedRun, deployment: Deployment) -> Iterator[str]:
    """Without metadata a run does not say what it ran on, so only the model's name can differ."""
    predicted = set_up_of(deployment.bench_command)
    if not run.set_up and run.model and run.model not in deployment.bench_command:
        yield f"the model {predicted.get('model', 'of the prediction')} against {run.model}"
    for key in predicted | run.set_up if run.set_up else ():
        if predicted.get(key) != run.set_up.get(key):
            yield f"{key} {predicted.get(key, 'unset')} against {run.set_up.get(key, 'unset')}"


def _shares(run: ServedRun, serving: Serving, deployment: Deployment) -> Iterator[tuple[float, list[str]]]:
    """Yield what the run may have measured, one replica or all of them, with how its load then differs."""
    for parts in dict.fromkeys((deployment.replicas, 1)):
        all_users = deployment.concurrency
        users, rate = all_users and math.ceil(all_users / parts), serving.rate and serving.rate / parts
        differences = []
        if _differ(users, run.concurrency) or _differ(rate, run.rate):
            differences.append(f"{load_in_words(users, rate)} against {run.load}")
        for name, tokens, measured in (
            ("prompts", serving.workload.seq, run.seq),
            ("answers", serving.workload.new_tokens, run.new_tokens),
        ):
            if _differ(tokens, measured, _DRAWN_TOLERANCE if serving.data else _TOLERANCE, least=2):
                differences.append(f"{name} of {tokens:,} tokens against {measured:,.0f}")
        if serving.requests and _differ(requests := math.ceil(serving.requests / parts), run.requests):
            differences.append(f"{requests:,} requests against {run.requests:,}")
        yield users / all_users if users and all_users and not rate else 1 / parts, differences


def _differ(predicted: float | None, measured: float | None, tolerance: float = _TOLERANCE, least: int = 0) -> bool:
    if predicted is None or measured is None:
        return predicted != measured
    return not math.isclose(predicted, measured, rel_tol=tolerance, abs_tol=least)


def _warnings(set_up: list[str], load: list[str], serving: Serving, run: ServedRun) -> list[str]:
    warnings = [f"The set-ups differ, as predicted and as measured: {'; '.join(set_up)}"] if set_up else []
    warnings += [f"The loads differ, as predicted and as measured: {'; '.join(load)}"] if load else []
    if serving.requests is None:
        warnings.append(
            "The prediction is of a load with no end, and a benchmark's start and end weigh on its figures. "
            f"Predict with --requests {run.requests} to match it"
        )
    return warnings
