"""Starts each replica once for all the searches of one answer, and tries the engine's limits on it."""

import math
from collections.abc import Iterator
from functools import partial

from dryfit._base.errors import DryfitError
from dryfit._commands.serve.bounds import Bounds
from dryfit._commands.serve.question import Limits, Question
from dryfit._commands.serve.trials import failed_trial, is_beyond_tuning
from dryfit._serving.predict import Prediction, Server
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

# A small budget of tokens stalls decoding less and leaves more cache. A large one reads prompts sooner.
_BATCHED_TOKENS = (512, 2048, 8192)
_LONG_PROMPT_TOKENS = 8192
_FEWEST_SEQS, _MOST_SEQS = 16, 2048


class Servers:
    """A set-up is a replica with only the pinned settings."""

    def __init__(self, question: Question) -> None:
        self._model, self._load = question.model, question.load
        # Cutting a long prompt very fine is slow to simulate, and gains little but the pace of others' answers.
        is_long = not question.limits.tpot_seconds and self._load.mean_prompt_tokens > _LONG_PROMPT_TOKENS
        self._batched_tokens = _BATCHED_TOKENS[1:] if is_long else _BATCHED_TOKENS
        self._started: dict[Replica, Server | DryfitError] = {}
        self._bounds: dict[tuple[Server, bool], Bounds] = {}

    def attempt(self, replica: Replica) -> Server | DryfitError:
        """Return the started replica, or why it does not start."""
        if (found := self._started.get(replica)) is None:
            try:
                found = Server(self._model, replica, self._load)
            except DryfitError as error:
                found = error.with_traceback(None)
            self._started[replica] = found
        return found

    def start(self, replica: Replica) -> Server | None:
        return found if isinstance(found := self.attempt(replica), Server) else None

    def bounds_of_set_up(self, set_up: Replica) -> Bounds | None:
        """Return bounds that hold under all of its tunings, or None if it does not start."""
        if (server := self.start(set_up)) and (server, True) not in self._bounds:
            roomiest = partial(self.start, _with_limits(set_up, _FEWEST_SEQS, _BATCHED_TOKENS[0]))
            self._bounds[server, True] = Bounds(server, self._load, roomiest, set_up.settings)
        return self._bounds[server, True] if server else None

    def bounds(self, server: Server) -> Bounds:
        if (server, False) not in self._bounds:
            self._bounds[server, False] = Bounds(server, self._load)
        return self._bounds[server, False]

    def tunings(self, set_up: Replica, load: Load) -> Iterator[Server]:
        """Yield the set-up under the engine's own settings, and then under the others that are worth a try."""
        if (own := self.start(set_up)) is None:
            return
        yield own
        # Slots that are never used cost cache, since the engine sets aside their logits and graphs.
        wanted = min(load.concurrency or math.inf, 1.5 * own.held_requests)
        seqs = min(2 ** math.ceil(math.log2(max(wanted, _FEWEST_SEQS))), _MOST_SEQS)
        own_seqs, own_tokens = own.running.settings.max_seqs or 1, own.running.settings.max_batched_tokens
        is_limited = own.most_running < min(load.concurrency or math.inf, _MOST_SEQS)
        for tokens in (None, *self._batched_tokens):
            if tokens == own_tokens or (tokens is None and (seqs == own_seqs or not is_limited)):
                continue
            server = self.start(_with_limits(set_up, min(seqs, (tokens or 2 * seqs) // 2), tokens))
            if server and server.running.settings != own.running.settings:
                yield server

    def within(self, limits: Limits, set_up: Replica, load: Load) -> Prediction | None:
        """Return the prediction of the first tuning that meets the limits."""
        for server in self.tunings(set_up, load):
            if not self.bounds(server).allow(limits, load):
                continue
            missed = failed_trial(server, limits, load)
            if missed is None and limits.are_met_by(server.under(load)):
                return server.under(load)
            if is_beyond_tuning(missed or server.under(load), limits):
                break
        return None


def _with_limits(set_up: Replica, seqs: int, tokens: int | None) -> Replica:
    """Return the set-up with these limits, but for any that is pinned. A step has a token for each request."""
    pinned = set_up.settings
    seqs = pinned.max_seqs or min(seqs, pinned.max_batched_tokens or seqs)
    tokens = pinned.max_batched_tokens or (tokens and max(tokens, seqs))
    return set_up.with_settings(pinned._replace(max_seqs=seqs, max_batched_tokens=tokens))
