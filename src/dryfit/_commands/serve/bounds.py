"""Bounds on what one replica can serve, whatever its scheduler does. They prune a search, and are never shown.

With b requests decoding on average, a token takes at least a step of b. And a replica has one second each second, for
the prompts of those requests and for reading their cache. Little's law turns both into a most of users, or of arrivals.
"""

import math
from bisect import bisect_right

from dryfit._commands.serve.question import Limits
from dryfit._serving.predict import Server
from dryfit._serving.scheduling.load import Load
from dryfit._serving.step import Chunk

_SLACK = 0.9  # for means that stand in for uneven lengths and batches
_EFFICIENT_STEP_TOKENS = 16384
_MOST_PROMPTS_IN_A_STEP = 64
_MOST_DECODES = 4096


class Bounds:
    """`roomiest` is the same set-up as `server`, with the most cache that a search would give it."""

    def __init__(self, server: Server, roomiest: Server, load: Load) -> None:
        self._times, self._stages, self._load = server.times, server.replica.pipeline, load
        prompt_tokens, self._answer_tokens = load.mean_prompt_tokens, load.mean_answer_tokens
        own_tokens = max(int(prompt_tokens) - load.shared_prefix_tokens, 1)
        self._context_tokens = own_tokens + self._answer_tokens / 2
        prompt = Chunk(own_tokens, 0)
        together = min(max(_EFFICIENT_STEP_TOKENS // own_tokens, 1), _MOST_PROMPTS_IN_A_STEP)
        self._prompt_seconds = self._times.step_seconds(0, 0, [prompt] * together) / together
        self.ttft_seconds = _SLACK * self._times.step_seconds(0, 0, [prompt])
        self.tpot_seconds = _SLACK * self._decode_seconds(1) if self._answer_tokens > 1 else 0.0
        whole_requests = max(roomiest.capacity.max_concurrency, server.capacity.max_concurrency) + 1
        held = whole_requests * (prompt_tokens + self._answer_tokens) / own_tokens
        self._most_decodes = max(int(min(held, server.replica.settings.max_seqs or held, _MOST_DECODES)), 1)

    def rule_out(self, limits: Limits) -> bool:
        """Return whether even a lone request misses the limits."""
        return limits.usage_by(self.ttft_seconds, self.tpot_seconds) > 1

    def tokens_per_second(self, limits: Limits) -> float:
        decodes = self._decodes_within(limits)
        return decodes / self._token_seconds(decodes)

    def users(self, limits: Limits) -> float:
        if limits.without_queue:
            return self._most_decodes
        if not limits.ttft_seconds:
            return math.inf
        waiting = limits.ttft_seconds * self.tokens_per_second(limits) / self._answer_tokens
        return self._decodes_within(limits) + waiting

    def fewest_replicas(self, limits: Limits) -> int:
        load = self._load
        if load.requests or (load.rate and load.concurrency):  # then the load may never reach its full weight
            return 1
        if load.rate:
            return max(math.ceil(load.rate * self._answer_tokens / self.tokens_per_second(limits)), 1)
        return max(math.ceil((load.concurrency or 1) / self.users(limits)), 1)

    def _decodes_within(self, limits: Limits) -> int:
        if not limits.tpot_seconds or self._answer_tokens < 2 or self._load.requests:
            return self._most_decodes
        counts = range(1, self._most_decodes)
        # The next count bounds every mean that is below it.
        return bisect_right(counts, limits.tpot_seconds, key=self._token_seconds) + 1

    def _token_seconds(self, decodes: int) -> float:
        step_seconds = self._decode_seconds(decodes)
        cache_seconds = step_seconds - self._decode_seconds(decodes, context_tokens=1)
        decoded_share = 1 - 1 / self._answer_tokens  # the first token comes with the prompt
        busy_seconds = decodes * self._prompt_seconds / self._answer_tokens + cache_seconds * decoded_share
        return _SLACK * max(step_seconds * decoded_share, busy_seconds)

    def _decode_seconds(self, decodes: int, context_tokens: float | None = None) -> float:
        in_a_step = max(decodes // self._stages, 1)
        return self._stages * self._times.step_seconds(in_a_step, context_tokens or self._context_tokens)
