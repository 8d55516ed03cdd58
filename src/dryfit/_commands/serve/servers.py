"""Starts each replica once for all the searches of one answer, and tries the engine's limits on it."""

import math
from collections.abc import Iterator

from dryfit._base.errors import DryfitError
from dryfit._commands.serve.question import Limits, Question
from dryfit._serving.predict import Prediction, Server
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

# A small budget of tokens stalls decoding less and leaves more cache. A large one reads prompts sooner.
BATCHED_TOKENS = (512, 2048, 8192)
_FEWEST_SEQS, _MOST_SEQS = 16, 2048


class Servers:
    def __init__(self, question: Question) -> None:
        self._model, self._load = question.model, question.load
        self._started: dict[Replica, Server | DryfitError] = {}

    def attempt(self, replica: Replica) -> Server | DryfitError:
        """Return the started replica, or why it does not start."""
        if (found := self._started.get(replica)) is None:
            try:
                found = Server(self._model, replica, self._load)
            except DryfitError as error:
                found = error
            self._started[replica] = found
        return found

    def start(self, replica: Replica) -> Server | None:
        return found if isinstance(found := self.attempt(replica), Server) else None

    def roomiest(self, set_up: Replica) -> Server | None:
        """Return the set-up with the settings that leave the most cache."""
        tuned = (self.start(_with_limits(set_up, _FEWEST_SEQS, tokens)) for tokens in (*BATCHED_TOKENS, None))
        return next(filter(None, tuned), None)

    def predictions(self, set_up: Replica, load: Load) -> Iterator[Prediction]:
        """Yield the set-up under the engine's own settings, and then under the others that are worth a try."""
        if (own := self.start(set_up)) is None:
            return
        yield (first := own.under(load))
        # Slots that are never used cost cache, since the engine sets aside their logits and graphs.
        wanted = min(load.concurrency or 2 * first.outcome.mean_running, 2 * own.capacity.max_concurrency)
        seqs = min(2 ** math.ceil(math.log2(max(wanted, _FEWEST_SEQS))), _MOST_SEQS)
        tried = {own.running.settings}
        for tokens in (None, *BATCHED_TOKENS):
            server = self.start(_with_limits(set_up, seqs, tokens))
            if server and server.running.settings not in tried:
                tried.add(server.running.settings)
                yield server.under(load)

    def within(self, limits: Limits, set_up: Replica, load: Load) -> Prediction | None:
        """Return the first of `predictions` that meets the limits."""
        return next(filter(limits.are_met_by, self.predictions(set_up, load)), None)


def _with_limits(set_up: Replica, seqs: int, tokens: int | None) -> Replica:
    """Return the set-up with these limits, but for any that is pinned. A step has a token for each request."""
    pinned = set_up.settings
    seqs = pinned.max_seqs or min(seqs, pinned.max_batched_tokens or seqs)
    tokens = pinned.max_batched_tokens or (tokens and max(tokens, seqs))
    return set_up.with_settings(pinned._replace(max_seqs=seqs, max_batched_tokens=tokens))
