"""Follows one deployment as its users grow."""

import math
from dataclasses import replace

from dryfit._commands.serve.question import Candidate, Limits
from dryfit._commands.serve.result import LoadPoint
from dryfit._serving.predict import Prediction
from dryfit._serving.scheduling.load import MAX_REQUESTS

_POINTS = 7
_POINTS_BEYOND_THE_LIMITS = 2
_BEYOND_FULL = 1.25  # the curve goes on until users wait, to show that throughput stops growing
_MOST_USERS = 4096  # on one replica
_RESOLUTION = 1.04  # to which the crossing of the limits is found


def curve_of(candidate: Candidate, limits: Limits) -> tuple[list[LoadPoint], int | None]:
    """Return the points, and the most users before a limit is first crossed, if one is."""
    limits = limits._replace(without_queue=False)
    own_users = candidate.prediction.load.concurrency if not candidate.prediction.load.rate else None
    last = math.ceil(min(_BEYOND_FULL * candidate.prediction.server.most_running, _MOST_USERS))
    counts = {round(max(last, 2) ** (index / (_POINTS - 1))) for index in range(_POINTS)} | {own_users or 1}
    predictions: dict[int, Prediction] = {}
    missed: list[int] = []
    for users in sorted(counts):
        if len(missed) < _POINTS_BEYOND_THE_LIMITS or users <= (own_users or 0):
            predictions[users] = _with_users(candidate.prediction, users)
            missed += [] if limits.are_met_by(predictions[users]) else [users]
    most_users = None
    if missed:
        is_own_met = own_users and own_users not in missed
        crossed = min((users for users in missed if not is_own_met or users > (own_users or 0)), default=0)
        most_users = _before(crossed, candidate.prediction, predictions, limits) if crossed else None
    points = [_point(predictions[users], users, candidate.replicas) for users in sorted(predictions)]
    return points, most_users and most_users * candidate.replicas


def _before(crossed: int, own: Prediction, predictions: dict[int, Prediction], limits: Limits) -> int:
    """Bisect for the most users below `crossed` that meet the limits. That point joins `predictions`."""
    met = max((users for users in predictions if users < crossed), default=0)
    while crossed > max(met + 1, met * _RESOLUTION):
        middle = (met + crossed) // 2
        met, crossed = (middle, crossed) if limits.are_met_by(_with_users(own, middle)) else (met, middle)
    if met:
        predictions[met] = _with_users(own, met)
    return met


def _with_users(prediction: Prediction, users: int) -> Prediction:
    """Each user sends as many requests as one of the load's does, so that the load itself lies on the curve."""
    load, requests = prediction.load, None
    if load.requests and load.concurrency and not load.rate:
        requests = max(min(round(load.requests * users / load.concurrency), MAX_REQUESTS), 1)
    return prediction.server.under(replace(load, concurrency=users, rate=None, requests=requests))


def _point(prediction: Prediction, users: int, replicas: int) -> LoadPoint:
    outcome = prediction.outcome
    return LoadPoint(
        concurrency=users * replicas,
        ttft_seconds=outcome.ttft_seconds,
        tpot_seconds=outcome.tpot_seconds,
        output_tokens_per_second=outcome.output_tokens_per_second * replicas,
    )
