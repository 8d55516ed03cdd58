"""The searches behind one answer: the deployments, and those that are worth a look beside the first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from dryfit._commands.serve.question import Candidate, Card, Limits, Question
from dryfit._commands.serve.search import cheapest_by_card, rentals_of
from dryfit._commands.serve.servers import Servers
from dryfit._commands.serve.splits import Splitting
from dryfit._serving.formats import checkpoint_quant
from dryfit._serving.replica import Quant

MOST_CARDS = 6
_NEAREST_TRIED = 6  # set-ups that are simulated at the lightest load, of those with the best bounds
_AS_NEAR = 1.05  # the nearest is the cheapest that misses by at most this much more than the least


class Findings:
    """`deployments` is empty if nothing meets the limits, unless the set-up is pinned."""

    def __init__(self, question: Question) -> None:
        self.question, self.servers = question, Servers(question)
        if question.names_card and not question.is_pinned and not self.has_starting_set_up():
            # No machine on offer is large enough, but whoever names a card may have more of them.
            self.question = _on_own_machines(question)
        if question.is_pinned:
            self.deployments = self._pinned(self.question)
        else:
            self.deployments = list(islice(cheapest_by_card(self.question, self.servers), MOST_CARDS))

    def has_starting_set_up(self) -> bool:
        return any(map(self.servers.start, self.question.set_ups()))

    def safe(self) -> Candidate | None:
        """Return the cheapest that meets the limits at the slow end of its range, if the first just meets them."""
        limits = self.question.limits
        with_margin = limits._replace(with_margin=True)
        for first in self.deployments[:1]:
            if limits.are_met_by(first.prediction) and not with_margin.are_met_by(first.prediction):
                return self._cheapest(replace(self.question, limits=with_margin))
        return None

    def remedy(self) -> Candidate | None:
        """Return what meets the limits on a pinned set-up's card, if that set-up misses them or does not start."""
        question = self.question
        if not question.is_pinned or (self.deployments and question.limits.are_met_by(self.deployments[0].prediction)):
            return None
        of_any_size = replace(question, splitting=Splitting(None, {}))
        return next(filter(None, map(self._cheapest, (question, of_any_size, _on_own_machines(of_any_size)))), None)

    def nearest(self) -> Candidate | None:
        """Return the deployment that misses the limits by least, if none meets them."""
        if self.deployments:
            return None
        question, limits = self.question, self.question.limits
        lightest = min(self._lightest(), key=lambda candidate: limits.usage(candidate.prediction), default=None)
        if lightest is None or not lightest.prediction.outcome.is_sustained:
            return lightest
        outcome = lightest.prediction.outcome
        reached = Limits(
            limits.ttft_seconds and max(limits.ttft_seconds, _AS_NEAR * outcome.ttft_seconds),
            limits.tpot_seconds and max(limits.tpot_seconds, _AS_NEAR * outcome.tpot_seconds),
            without_queue=limits.without_queue,
        )
        return self._cheapest(replace(question, limits=reached)) or lightest

    def alternatives(self) -> Iterator[tuple[list[str], Candidate]]:
        """Yield the flags of each quantization with its best deployment, where that is cheaper than the first."""
        question = self.question
        lead = self.deployments[0] if self.deployments else None
        for flags, quantized in _quantized(question, lead):
            if question.is_pinned:
                best = next(iter(self._pinned(quantized, like=lead)), None)
            else:
                best = self._cheapest(quantized, question.cost(lead) * (1 - 1e-9) if lead else math.inf)
            if best:
                yield flags, best

    def _cheapest(self, question: Question, most_cost: float = math.inf) -> Candidate | None:
        return next(cheapest_by_card(question, self.servers, most_cost), None)

    def _pinned(self, question: Question, like: Candidate | None = None) -> list[Candidate]:
        """Return one replica of each split, or of that of `like`, under the engine's own settings: the best first."""
        candidates = []
        for set_up in question.set_ups():
            is_wanted = like is None or (set_up.tensor, set_up.expert) == (like.replica.tensor, like.replica.expert)
            if is_wanted and (server := self.servers.start(set_up)):
                candidates.append(Candidate(server.under(question.load), 1, rentals_of(question, set_up).cheapest(1)))

        def order(candidate: Candidate) -> tuple[float, ...]:
            outcome = candidate.prediction.outcome
            pace = outcome.latency_seconds if question.load.rate else 0
            return max(question.limits.usage(candidate.prediction), 1), pace, -outcome.output_tokens_per_second

        return sorted(candidates, key=order)

    def _lightest(self) -> Iterator[Candidate]:
        """Yield the set-ups that are quickest for a lone request, with as many replicas as the load can use."""
        question, limits = self.question, self.question.limits
        bounded = [
            (limits.usage_by(bounds.ttft_seconds, bounds.tpot_seconds) or -bounds.tokens_per_second(limits), set_up)
            for set_up in question.set_ups()
            if (bounds := self.servers.bounds_of_set_up(set_up))
        ]
        replicas = question.most_replicas if question.has_load else 1
        load = question.load.on_one_of(replicas) if question.has_load else replace(question.load, concurrency=1)
        for _, set_up in sorted(bounded, key=lambda pair: pair[0])[:_NEAREST_TRIED]:
            if server := self.servers.start(set_up):
                yield Candidate(server.under(load), replicas, rentals_of(question, set_up).cheapest(replicas))


def _on_own_machines(question: Question) -> Question:
    return replace(question, cards={name: Card(card.gpu, ()) for name, card in question.cards.items()})


def _quantized(question: Question, lead: Candidate | None) -> Iterator[tuple[list[str], Question]]:
    """Yield the usual ways to quantize what the user has left whole."""
    if question.dtype == "float32":
        return
    is_cache_whole = question.has_fp8_cache is None and not (lead and lead.replica.has_fp8_cache)
    has_cache = any(layer.attention for layer in question.model.layers)
    if is_cache_whole and has_cache:
        yield ["--kv-dtype", "fp8"], replace(question, has_fp8_cache=True)
    if question.quant is None and checkpoint_quant(question.model) is None:
        quants: tuple[Quant, ...] = ("fp8", "int4")
        yield from ((["--quant", quant], replace(question, quant=quant)) for quant in quants)
