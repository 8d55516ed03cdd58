"""Sends requests as a benchmark's client does: each when it is due and a user is free."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from heapq import heappush

from dryfit._serving.scheduling.load import Lengths
from dryfit._serving.scheduling.request import Request


class Clients:
    """`awaited` requests, the first that are sent, must finish. Any later ones only keep the server under load.

    The first answers end early, after the shares of their lengths that `first_shares` gives.
    """

    def __init__(
        self,
        due: Iterator[tuple[float, Lengths]],
        users: int | None,
        awaited: int,
        admission_seconds: Callable[[int], float],
        first_shares: Sequence[float] = (),
    ) -> None:
        self.sent: list[Request] = []
        self.arrivals: list[tuple[float, int, Request]] = [(math.inf, 0, Request(0, 0, 0))]  # a heap, never empty
        self.unfinished = self._awaited = awaited
        self._due = due
        self._users = users
        self._first_shares = iter(first_shares)
        self._admission_seconds = cache(admission_seconds)
        self._unawaited: set[Request] = set()
        for _ in range(users or 1):
            self._send(0.0)

    def on_arrival(self) -> None:
        if self._users is None:
            self._send(0.0)

    def on_answer(self, request: Request, now: float) -> None:
        request.finished_seconds = now
        self.unfinished -= request not in self._unawaited
        if self._users is not None:
            self._send(now)

    def _send(self, now: float) -> None:
        if (due := next(self._due, None)) is None:
            return
        due_seconds, (prompt_tokens, answer_tokens) = due
        written_tokens = math.ceil(answer_tokens * next(self._first_shares, 1))
        request = Request(prompt_tokens, written_tokens, answer_tokens, max(due_seconds, now))
        self.sent.append(request)
        if len(self.sent) > self._awaited:
            self._unawaited.add(request)
        arrival_seconds = request.sent_seconds + self._admission_seconds(prompt_tokens)
        heappush(self.arrivals, (arrival_seconds, len(self.sent), request))
