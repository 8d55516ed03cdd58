"""Bounds on what one replica can serve, whatever its scheduler does. They prune a search, and are never shown.

Requests are served best as an even flow: b of them decode in every step, and the prompts that replace them are read in
steps of whichever size costs least. Little's law turns the largest b within the limits into users, or into arrivals.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cache

from dryfit._commands.serve.question import BRIEF_WAIT_SECONDS, Limits
from dryfit._serving.predict import Server
from dryfit._serving.replica import Settings
from dryfit._serving.scheduling.closed import REQUESTS_PER_USER
from dryfit._serving.scheduling.load import Load
from dryfit._serving.step import Chunk

_SLACK = 0.97  # for steps whose time is not convex in their size
_UNEVEN_SLACK = 0.85  # for means that stand in for drawn lengths
_RAMP_SLACK = 0.6  # a run of few requests has prompts that stall nobody, and a tail that is lighter
_PROMPT_STEP_TOKENS = (512, 2048, 16384)
_MOST_PROMPTS_IN_A_STEP = 16
_MOST_DECODES = 4096


class Bounds:
    """Bounds for a server as it is, or else for any settings beside the `pinned`. `roomiest` has the most cache."""

    def __init__(
        self,
        server: Server,
        load: Load,
        roomiest: Callable[[], Server | None] | None = None,
        pinned: Settings | None = None,
    ) -> None:
        self._server, self._load, self._roomiest = server, load, roomiest
        self._step_seconds, self._stages = server.times.step_seconds, server.replica.pipeline
        self._answer_tokens = load.mean_answer_tokens
        self._prompt_tokens = max(int(load.mean_prompt_tokens) - load.shared_prefix_tokens, 1)
        self._context_tokens = self._prompt_tokens + self._answer_tokens / 2
        limits = server.running.settings if pinned is None else pinned
        self._most_seqs, self._most_tokens = limits.max_seqs or _MOST_DECODES, limits.max_batched_tokens or math.inf
        self._slack = _SLACK if len(load.lengths) == 1 else _UNEVEN_SLACK
        self._token_seconds = cache(self._even_flow_seconds)
        self._decodes_within = cache(self._most_decodes_within)
        self._prompt_seconds = self._slack * min(map(self._prompt_seconds_in, _PROMPT_STEP_TOKENS))
        first_step_seconds = self._step_seconds(0, 0, [Chunk(self._prompt_tokens, 0)])
        self.ttft_seconds = self._slack * (first_step_seconds + server.times.admission_seconds(self._prompt_tokens))
        lone_seconds = self._stages * self._step_seconds(1, self._context_tokens)
        self.tpot_seconds = self._slack * lone_seconds if self._answer_tokens > 1 else 0.0

    def rule_out(self, limits: Limits) -> bool:
        """Return whether even a lone request misses the limits."""
        return self._sharpened(limits).usage_by(self.ttft_seconds, self.tpot_seconds) > 1

    def allow(self, limits: Limits, share: Load) -> bool:
        """Return whether one replica might bear this share of the load."""
        return not self.rule_out(limits) and self.replicas_for(limits, share) == 1

    def replicas_for(self, limits: Limits, load: Load) -> int:
        if load.rate:
            is_steady = not (load.requests or load.concurrency)
            rate = self.tokens_per_second(limits if is_steady else Limits()) / self._answer_tokens
            margin = self._server.spreads.throughput if limits.with_margin else 1
            return math.ceil(load.rate * margin / rate)
        if not (limits.ttft_seconds or limits.without_queue):  # then any number of users may wait
            return 1
        users = min(load.concurrency or 1, load.requests or math.inf)
        return max(math.ceil(users / max(self.users(limits), 1)), 1)

    def may_run_full(self, limits: Limits) -> bool:
        running = min(self._server.most_running, self._decodes_under_a_queue())
        return 2 * self._decodes_within(self._sharpened(limits).tpot_seconds) >= running

    def tokens_per_second(self, limits: Limits) -> float:
        decodes = self._decodes_within(self._sharpened(limits).tpot_seconds)
        return decodes / self._token_seconds(decodes)

    def users(self, limits: Limits) -> float:
        """Return the most users. Where the limits say nothing of their wait, it is the most that need not wait."""
        if ttft_seconds := self._sharpened(limits).ttft_seconds:
            return self._users_who_wait(ttft_seconds, limits)
        decodes, at_once = self._decodes_within(self._sharpened(limits).tpot_seconds), self._decodes_within(None)
        if 2 * decodes < self._decodes_under_a_queue():  # then few users can be at their prompts
            at_once = min(at_once, 2 * decodes + self._stages)
        return max(at_once, self._users_who_wait(BRIEF_WAIT_SECONDS, limits)) if limits.without_queue else at_once

    def _users_who_wait(self, ttft_seconds: float, limits: Limits) -> float:
        load, decodes = self._load, self._decodes_within(self._sharpened(limits).tpot_seconds)
        waiting = ttft_seconds * self.tokens_per_second(limits) / self._answer_tokens
        rounds = max(load.requests / (load.concurrency or 1), 1) if load.requests else REQUESTS_PER_USER
        # All users start together, and then wait for half of the others' prompts.
        return min(decodes + waiting, 2 * rounds * ttft_seconds / self._prompt_seconds)

    def _sharpened(self, limits: Limits) -> Limits:
        return limits.for_means_on(self._server)

    def _most_decodes_within(self, tpot_seconds: float | None) -> int:
        most = self._decodes_among(self._held_by(self._server), tpot_seconds)
        if most == self._held_by(self._server) and self._roomiest and (roomiest := self._roomiest()):
            return max(most, self._decodes_among(self._held_by(roomiest), tpot_seconds))
        return most

    def _decodes_among(self, held: int, tpot_seconds: float | None) -> int:
        """Return the first count that is too slow, which bounds every mean below it."""
        if not tpot_seconds or self._answer_tokens < 2:
            return held
        allowed_seconds = tpot_seconds / (_RAMP_SLACK if self._load.requests else 1)
        return bisect_right(range(1, held), allowed_seconds, key=self._token_seconds) + 1

    def _held_by(self, server: Server) -> int:
        """Return how many half-answered requests run at once."""
        whole_tokens = self._load.mean_prompt_tokens + self._answer_tokens
        held = (server.capacity.max_concurrency + 1) * whole_tokens / self._context_tokens * _SLACK / self._slack
        return min(math.ceil(held), self._most_seqs, _MOST_DECODES)

    def _decodes_under_a_queue(self) -> float:
        """Return how many requests decode at once, at the least, where every step is full of prompts."""
        step_tokens = _PROMPT_STEP_TOKENS[0] if math.isinf(self._most_tokens) else self._most_tokens
        return step_tokens * self._answer_tokens / (self._prompt_tokens + self._answer_tokens)

    def _even_flow_seconds(self, decodes: int) -> float:
        """Return the time for each token of an answer, with its share of the prompt."""
        in_a_step = max(decodes // self._stages, 1)
        plain_seconds = self._step_seconds(in_a_step, self._context_tokens)
        due_tokens = decodes / self._stages * self._prompt_tokens / self._answer_tokens  # of prompts, for each step
        least_tokens = max(math.ceil(due_tokens), min(self._prompt_tokens, _PROMPT_STEP_TOKENS[0] // 2))
        sizes = {least_tokens} | {int(max(min(size, self._most_tokens), least_tokens)) for size in _PROMPT_STEP_TOKENS}
        added_seconds = min(
            (self._step_seconds(in_a_step, self._context_tokens, self._chunks(tokens)) - plain_seconds) / tokens
            for tokens in sizes
        )
        decoded_share = 1 - 1 / self._answer_tokens  # the first token comes with the prompt
        seconds = self._stages * (plain_seconds * decoded_share + added_seconds * due_tokens)
        return self._slack * max(seconds, decodes * self._prompt_seconds / self._answer_tokens * (1 - decoded_share))

    def _prompt_seconds_in(self, step_tokens: int) -> float:
        return self._step_seconds(0, 0, self._chunks(step_tokens)) * self._prompt_tokens / step_tokens

    def _chunks(self, tokens: int) -> list[Chunk]:
        """Return chunks with so many tokens in all, and with no more attention than as many tokens of prompts have."""
        if tokens < self._prompt_tokens:
            return [Chunk(tokens, (self._prompt_tokens - tokens) // 2)]
        count = math.ceil(tokens / self._prompt_tokens)
        count = min(count, max(_MOST_PROMPTS_IN_A_STEP, tokens // _PROMPT_STEP_TOKENS[0]))
        return [Chunk(math.ceil(tokens / count), 0)] * count
