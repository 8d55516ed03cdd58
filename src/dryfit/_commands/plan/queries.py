"""What a plan asks of its search, and how the search's budget is shared among those questions."""

import math
from collections.abc import Callable, Collection
from functools import cached_property, partial

import numpy as np

from dryfit._commands.plan.billing import COST, TIME
from dryfit._commands.plan.machines import Machine
from dryfit._commands.plan.search import CLOSE, FIRST_FIT, LIKELY, PROOF, ROUGH, TIE, VERY_ROUGH, Query, Rows, Search
from dryfit._ir.folding import whole_op_count
from dryfit._ir.trace import Trace
from dryfit._predict.effort import seconds_for
from dryfit._predict.pass_table import Mask
from dryfit._predict.strategy import Settings, Strategy
from dryfit._predict.uneven import is_uneven
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

Answer = Callable[[Query], int | None]

_FRONT_STEP = 0.75  # each point of the front takes at most this share of the next one's time
_SECONDS_TO_RULE_OUT_A_PASS = 0.02  # at the least
_NEAR_RIVAL = 1.5  # times the best score
_MOST_FOR_SIMPLICITY = 1.15  # times the best score; a wider range is mostly an error that rival set-ups share
_LONGEST_BUDGET_SECONDS = 45
_SHARE_FOR_LONG_PROOFS = 0.4  # of the budget; a trainer's many passes and GRPO's loose bounds seldom let one end
_OVERDRAFT = 1.6  # times the budget, while nothing at all was found to fit


def budget_seconds(trace: Trace) -> float:
    """Return the effort that a search may spend on a model, which grows with what a trace and a prediction take."""
    seconds = 2 + 35 * seconds_for("trace", len(trace.ops)) + 0.08 * math.sqrt(whole_op_count(trace))
    # A trainer has more settings to try, and uneven samples take several predictions for each step.
    breadth = 1 + (trace.workload.trainer != "plain") + is_uneven(trace.workload)
    return min(seconds * breadth, _LONGEST_BUDGET_SECONDS)


class Queries:
    """The best row of all, each card's best, the simplest near the best, and the front of cost against time."""

    def __init__(self, search: Search) -> None:
        self._search, self.winner = search, search.within_limits()
        rows_of_card = search.candidates.rows_of_card
        self.cards = {
            card: search.within_limits(np.arange(rows.start, rows.stop)) for card, rows in rows_of_card.items()
        }
        self._cheapest, self._fastest = Query(COST, self.winner.rows), Query(TIME, self.winner.rows)

    def pursue(self, budget: float) -> None:
        """Search for the most useful answers first. Each kind of answer may use the budget up to a share of it."""
        search = self._search

        def answer(tolerance: float, share: float) -> Answer:
            return partial(search.pursue, tolerance=tolerance, until_seconds=share * budget)

        if answer(FIRST_FIT, _OVERDRAFT)(self.winner) is None:  # the limits may be out of reach
            answer(ROUGH, 1)(self._cheapest)
            answer(ROUGH, 1)(self._fastest)
        answer(CLOSE, 0.6)(self.winner)
        answer(LIKELY, 0.5)(self.winner)
        self.simplest(answer(CLOSE, 0.7))
        self.best_measured(answer(CLOSE, 0.75))
        self._each_card(answer(ROUGH, 0.8), within=_NEAR_RIVAL)
        answer(VERY_ROUGH, 0.85)(self._fastest)
        self._each_card(answer(ROUGH, 0.9))
        answer(LIKELY, 0.95)(self.winner)
        self.front(answer(VERY_ROUGH, 1))
        for tolerance in (CLOSE, LIKELY):
            self.simplest(answer(tolerance, 1))
            self._each_card(answer(tolerance, 1))
            self.front(answer(tolerance, 1))

        asked = search.job.workload
        usual_share = 1 if asked.trainer == "plain" and asked.objective != "grpo" else _SHARE_FOR_LONG_PROOFS

        def prove(query: Query, share: float = usual_share) -> int | None:
            seconds_needed = _SECONDS_TO_RULE_OUT_A_PASS * search.candidates.count_passes(search.open_rows(query))
            is_within_reach = search.effort.seconds + seconds_needed < share * budget
            return search.pursue(query, PROOF, share * budget) if is_within_reach else search.best(query)

        prove(self.winner, usual_share if asked.objective == "grpo" else 1)
        self._each_card(prove)
        self.front(prove)
        self.simplest(prove)

    def _each_card(self, answer: Answer, within: float = math.inf) -> None:
        """Answer the query of each card that looks to be within so many times of the best, the nearest first."""
        candidates = self._search.candidates

        def best_guess(query: Query) -> float:
            rows = self._search.possible_rows(query.rows)
            scores = candidates.guessed[query.score, rows[candidates.guessed_fullness[rows] <= 1]]
            return float(scores.min(initial=math.inf))

        guesses = {card: best_guess(query) for card, query in self.cards.items()}
        for card in sorted(guesses, key=guesses.__getitem__):
            if guesses[card] <= within * min(guesses.values()):
                answer(self.cards[card])

    def is_within_error(self, row: int, other: int) -> bool:
        """Return whether each of two rows lies in the other's range."""
        score, scores = self.winner.score, self._search.scores[self.winner.score]
        (low, high), (other_low, other_high) = (self._search.score_range(each, score) for each in (row, other))
        return bool(low <= scores[other] <= high and other_low <= scores[row] <= other_high)

    @cached_property
    def _complexities(self) -> Rows:
        candidates = self._search.candidates
        complexities: Rows = np.array(list(map(_complexity, candidates.machines, candidates.strategies)))
        if self._search.session.config is None:
            return complexities
        asked = self._search.job.as_given  # of two that are as simple, the one that leaves the file alone is simpler
        is_changed = [not _is_as_asked(strategy, asked) for strategy in candidates.strategies]
        kept = (None, mesh_of(asked).sharding)
        is_resharded = np.array([strategy.mesh.sharding not in kept for strategy in candidates.strategies])
        return np.array(4 * complexities + 2 * is_resharded + is_changed)

    def _on_cards(self, cards: Collection[str]) -> Mask:
        is_listed = np.zeros(len(self.winner.rows), bool)
        for card in self.cards.keys() & cards:
            is_listed[self.cards[card].rows] = True
        return is_listed

    def simplest(self, answer: Answer) -> int | None:
        """Return the simplest row within the best one's error. A measured card never gives way to one that is not."""
        search, best = self._search, self._search.best(self.winner)
        if best is None:
            return None
        measured_cards = [*search.speeds[best].measured_on, search.candidates.machines[best].gpu.id]
        is_trusted = self._on_cards(measured_cards if search.is_measured(best) else self.cards)
        _, slow_score = search.score_range(best, self.winner.score)
        most_score = min(slow_score, _MOST_FOR_SIMPLICITY * search.scores[self.winner.score, best])
        query = self.winner._replace(most_score=most_score)
        # Where the best stays within a limit even at the slow end of its range, a simpler one must too.
        slow_usd, slow_seconds = (search.score_range(best, score)[1] for score in (COST, TIME))
        if slow_usd <= query.most_usd:
            query = query._replace(most_usd=query.most_usd * search.scores[COST, best] / slow_usd)
        if slow_seconds <= query.most_seconds:
            query = query._replace(most_seconds=query.most_seconds * search.scores[TIME, best] / slow_seconds)
        for complexity in np.unique(self._complexities[self._complexities < self._complexities[best]]):
            found = answer(query._replace(rows=np.flatnonzero((self._complexities == complexity) & is_trusted)))
            if found is not None and self.is_within_error(found, best):
                return found
        return best

    def best_measured(self, answer: Answer) -> int | None:
        """Return the best row on a card with measured runs of this kind."""
        best = self._search.best(self.winner)
        if best is None or self._search.is_measured(best):
            return best
        rows = np.flatnonzero(self._on_cards(self._search.speeds[best].measured_on))
        return answer(self.winner._replace(rows=rows))

    def front(self, answer: Answer) -> list[int]:
        """Return the cheapest rows within ever shorter times, whatever the job's limits, from the fastest on."""
        scores, cheapest = self._search.scores, answer(self._cheapest)
        if cheapest is None:
            return []
        points = [cheapest, answer(self._fastest), self._search.best(self.winner)]
        latest: int | None = cheapest
        while latest is not None:
            latest = answer(self._cheapest._replace(most_seconds=_FRONT_STEP * scores[TIME, latest]))
            points.append(latest)
        front: list[int] = []
        for row in sorted(
            {row for row in points if row is not None}, key=lambda row: (*scores[[TIME, COST], row], row)
        ):
            if not front or scores[COST, row] < scores[COST, front[-1]] * (1 - TIE) or row == cheapest:
                front.append(row)
        return front


def _complexity(machine: Machine, strategy: Strategy) -> int:
    """Rank one GPU, replicas, shards and ever more offloading; then several machines; and last a model that is cut."""
    mesh = strategy.mesh
    cuts = sum(degree > 1 for degree in (mesh.tensor, mesh.pipeline, mesh.context, mesh.expert))
    offloads = len(strategy.settings.offload) if strategy.settings else 0
    data_parallelism = 2 + offloads if offloads else 2 if mesh.shard > 1 else min(mesh.replicate - 1, 1)
    return 12 * cuts + (6 if machine.instances > 1 else 0) + data_parallelism


def _is_as_asked(strategy: Strategy, asked: Workload) -> bool:
    chosen = (strategy.batch, strategy.checkpointing, strategy.settings)
    return chosen == (asked.micro_batch, asked.checkpointing, Settings.of(asked))
