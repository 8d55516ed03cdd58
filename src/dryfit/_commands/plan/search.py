"""Finds the best set-up by branch and bound.

Every set-up gets a lower bound from a sketch of the model. In the order of their bounds, set-ups are then traced and
estimated in full, until the next bound is no better than the best so far. For a deep model that proof can cost minutes,
so it has a budget. The winner is always estimated in full; what the budget leaves open is reported.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dryfit._commands.plan.candidates import SLACK, Candidate, Candidates
from dryfit._commands.plan.outcomes import Outcomes
from dryfit._commands.plan.result import Goal

TIE = 1e-9  # scores that differ by less, as a share, are equal but for rounding
_SMALL_MODEL_OPS = 6000
_PROOF_OPS = 150_000
_FIRST_GUESSES = 5


class Score(NamedTuple):
    """For one sample."""

    cost: float
    time: float
    energy: float

    def of(self, goal: Goal) -> float:
        figure: float = getattr(self, goal)
        return figure


class Best(NamedTuple):
    candidate: Candidate
    gap: float  # how much better, as a share, one that was not retraced might be


Allows = Callable[[Score, Candidate], bool]  # it must hold for a bound wherever it holds for the score


class Search:
    def __init__(self, candidates: Candidates, outcomes: Outcomes, *, exact: bool = False) -> None:
        self.job, self.candidates, self._outcomes = candidates.job, candidates, outcomes
        self._is_unlimited, self._is_on_extras, self._effort_ops, self._slack = exact, False, 0, SLACK

    def bound(self, candidate: Candidate) -> Score:
        return _score(candidate, candidate.pace.least_seconds * self._slack, candidate.pace.joules * self._slack)

    def score(self, candidate: Candidate) -> Score:
        """From its full estimate, or else from its sketch."""
        if outcome := candidate.outcome:
            return _score(candidate, outcome.step_seconds, outcome.joules_per_sample * candidate.way.samples)
        seconds = candidate.estimated_seconds
        return _score(candidate, seconds, candidate.pace.joules * seconds / (candidate.pace.least_seconds or 1))

    def figure(self, candidate: Candidate) -> float:
        """Its score by the job's own goal."""
        return self.score(candidate).of(self.job.by)

    def is_within_limits(self, score: Score, candidate: Candidate) -> bool:
        job, samples = self.job, self.job.samples or 0
        is_affordable = job.budget_usd is None or not candidate.machine.offer or score.cost * samples <= job.budget_usd
        return is_affordable and (job.deadline_hours is None or score.time * samples <= 3600 * job.deadline_hours)

    def best(
        self, candidates: Iterable[Candidate], by: Goal, allows: Allows = lambda *_: True, *, must_retrace: bool = False
    ) -> Best | None:
        return _Contest(self, by, allows, must_retrace).best(candidates)

    def can_afford(self, candidate: Candidate) -> bool:
        is_free = self._is_unlimited or (self.is_small(candidate) and not self._is_on_extras)
        return is_free or self._effort_ops + self._effort(candidate) <= _PROOF_OPS

    def is_small(self, candidate: Candidate) -> bool:
        return candidate.sketch.census.ops < _SMALL_MODEL_OPS

    def turn_to_extras(self) -> None:
        """What remains is only context. A small model's rows are still retraced, but their proofs are rationed."""
        self._is_on_extras = True
        if all(self.is_small(own[0]) for own in self.candidates.by_card.values() if own):
            self._effort_ops = _PROOF_OPS // 2

    def _effort(self, candidate: Candidate) -> int:
        """In ops. It does not depend on what is cached, so neither does the answer."""
        return candidate.sketch.census.ops * (3 + 2 * (candidate.way.mesh.pipeline > 1))

    def retrace(self, candidate: Candidate) -> None:
        self.candidates.time(candidate)
        self._effort_ops += self._effort(candidate)
        outcome = candidate.outcome = self._outcomes.of(
            lambda: self.candidates.workload(candidate.machine, candidate.way)
        )
        if outcome.fits:  # should a bound ever prove too high, all of them give way by as much
            self._slack = min(self._slack, outcome.step_seconds / (candidate.pace.least_seconds or 1))


class _Contest:
    """One search among some candidates, for one goal."""

    def __init__(self, search: Search, goal: Goal, allows: Allows, must_retrace: bool) -> None:
        self._search, self._goal, self._allows, self._must_retrace = search, goal, allows, must_retrace

    def best(self, candidates: Iterable[Candidate]) -> Best | None:
        ordered = sorted(candidates, key=self._bound)
        guess = self._first_guess(ordered)
        return self._proved(sorted(ordered, key=self._bound), guess)  # guessing has tightened some bounds

    def _first_guess(self, ordered: list[Candidate]) -> Candidate | None:
        """The best by the sketches, since a good start spares most of the others their turn."""
        for _ in range(_FIRST_GUESSES):
            guess = None
            for candidate in ordered:
                if self._is_open(candidate, guess) and self._beats(candidate, guess):
                    guess = candidate
            if guess and guess.outcome is None and (self._needs_retrace(guess) or self._search.can_afford(guess)):
                self._search.retrace(guess)
            if guess is None or self._beats(guess, None):
                return guess
        return None

    def _proved(self, ordered: list[Candidate], best: Candidate | None) -> Best | None:
        """Tries every other whose bound leaves it a chance."""
        unproved = math.inf
        for candidate in ordered:
            if not self._is_open(candidate, best):
                continue
            is_owed = self._needs_retrace(candidate) and (
                best is None or (self._must_retrace and self._beats(candidate, best))
            )
            if candidate.outcome is None and (is_owed or self._search.can_afford(candidate)):
                self._search.retrace(candidate)
            if candidate.outcome is None:
                unproved = min(unproved, self._bound(candidate))
            if not self._needs_retrace(candidate) and self._beats(candidate, best):
                best = candidate
        return Best(best, max(1 - unproved / self._search.score(best).of(self._goal), 0.0)) if best else None

    def _bound(self, candidate: Candidate) -> float:
        return self._search.bound(candidate).of(self._goal)

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        """Equal ones, such as replicas that only multiply, go by cost and then by the fewest GPUs."""
        score = self._search.score(candidate)
        figures = (float(f"{figure:.9g}") for figure in (score.of(self._goal), score.cost))
        return *figures, candidate.machine.gpus, candidate.way.checkpointing

    def _could_beat(self, candidate: Candidate, best: Candidate | None) -> bool:
        ceiling = math.inf if best is None else self._search.score(best).of(self._goal) * (1 + TIE)
        bound = self._search.bound(candidate)
        return bound.of(self._goal) < ceiling and self._allows(bound, candidate)

    def _is_open(self, candidate: Candidate, best: Candidate | None) -> bool:
        """Whether it could still beat `best` once its bound is tightened."""
        if not self._could_beat(candidate, best):
            return False
        self._search.candidates.time(candidate)
        return self._could_beat(candidate, best)

    def _needs_retrace(self, candidate: Candidate) -> bool:
        return candidate.outcome is None and (self._must_retrace or self._search.is_small(candidate))

    def _beats(self, candidate: Candidate, best: Candidate | None) -> bool:
        """One that will be retraced need only be likely to fit."""
        fits = candidate.is_likely_to_fit if self._needs_retrace(candidate) else candidate.fits
        is_eligible = fits and self._allows(self._search.score(candidate), candidate)
        return is_eligible and (best is None or self._rank(candidate) < self._rank(best))


def _score(candidate: Candidate, step_seconds: float, joules: float) -> Score:
    """One's own machine has no price, so its cost goes by its GPUs' time."""
    machine, samples = candidate.machine, candidate.way.samples
    per_hour = machine.usd_per_hour or machine.gpus
    return Score(per_hour * step_seconds / 3600 / samples, step_seconds / samples, joules / samples)
