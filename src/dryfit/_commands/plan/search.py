"""Finds the best candidate by branch and bound.

A candidate is looked at in three steps, each costlier than the one before: its pass is traced, which tightens its
bounds; its time is predicted; its memory is predicted. A step is taken only while the candidate could still be best.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.billing import COST, SCORE_OF_GOAL, TIME
from dryfit._commands.plan.candidates import Candidates
from dryfit._commands.plan.machines import lacks_host_memory
from dryfit._estimate.memory import Footprint
from dryfit._predict.pass_table import Floats, Mask
from dryfit._predict.predictor import SPARE_MEMORY, Predictor
from dryfit._report import units
from dryfit._results.speed import Speed
from dryfit._workload.workload import Workload

Rows = NDArray[np.intp]
# How far a query goes: it stops when no row looks better than its best by this share. A proof goes by the bounds.
FIRST_FIT, VERY_ROUGH, ROUGH, CLOSE, LIKELY, PROOF = 1.0, 0.4, 0.12, 0.05, 0.002, 0.0

TIE = 1e-9  # scores that differ by less, as a share, are equal but for rounding
_HOPEFUL_FULLNESS = 1.15  # a row that looks fuller is tried only for a proof
_OVERFLOW_PENALTY = 2.5  # on the score of a row, for each share by which it looks too large
_ROOMY_FULLNESS = 0.85
# While the search is rough, it pays to avoid what may not fit and what is slow to predict. Both are shares of a score.
_CROWDING_PENALTY, _PIPELINE_PENALTY = 0.4, 0.15


class Query(NamedTuple):
    """The lowest score of one kind among some rows, within limits on the dollars and seconds for a sample."""

    score: int
    rows: Rows
    most_usd: float = math.inf
    most_seconds: float = math.inf
    most_score: float = math.inf


class Search:
    """`speeds` and `footprints` hold the predictions so far, by row. Only those are ever shown."""

    def __init__(self, candidates: Candidates, predictor: Predictor) -> None:
        self.job, self.candidates, self.effort = candidates.job, candidates, predictor.effort
        self.speeds: dict[int, Speed] = {}
        self.footprints: dict[int, Footprint] = {}
        self.host_bytes: dict[int, int] = {}
        self._predictor, self.session = predictor, predictor.session
        self._failures: dict[int, str] = {}
        count = len(candidates.strategies)
        self.scores = np.full((3, count), np.nan)
        self.fits, self._is_settled = np.zeros(count, bool), np.zeros(count, bool)
        # Of equal ones, such as replicas that only multiply, the search takes the fewest GPUs first.
        self._tie_break = 1 + TIE * np.log2(candidates.gpus) / 20

    @property
    def is_budget_too_small(self) -> bool:
        """Whether the job is sized by a budget that buys no step on any machine, even by the bounds."""
        return len(self.fits) > 0 and not np.isfinite(self.least(np.arange(len(self.fits)))[COST]).any()

    def within_limits(self, rows: Rows | None = None) -> Query:
        """Return the job's own query: its goal, within its budget and deadline."""
        job, everything = self.job, np.arange(len(self.fits))
        most_usd = job.budget_usd / job.samples if job.budget_usd and job.samples else math.inf
        most_seconds = 3600 * job.deadline_hours / job.samples if job.deadline_hours and job.samples else math.inf
        if job.is_on_own_machine and job.samples:  # only the price of renting it instead has a start-up
            most_seconds += self.candidates.billing.startup_seconds.max(initial=0) / job.samples
        return Query(SCORE_OF_GOAL[job.by], everything if rows is None else rows, most_usd, most_seconds)

    def best(self, query: Query) -> int | None:
        """Return the best of the rows that are known to fit. Equal ones go by cost, and then by the fewest GPUs."""
        rows = query.rows[self.fits[query.rows]]
        rows = rows[self._allows(query, rows, self.scores[:, rows])]

        def rank(row: int) -> tuple[float, ...]:
            strategy = self.candidates.strategies[row]
            figures = (float(f"{self.scores[score, row]:.9g}") for score in (query.score, COST))
            offloads = len(strategy.settings.offload) if strategy.settings else 0
            return *figures, self.candidates.gpus[row], offloads, strategy.checkpointing, strategy.chunked_loss

        if not len(rows):
            return None
        scores = self.scores[query.score, rows]
        return min(rows[scores <= scores.min() * (1 + 10 * TIE)].tolist(), key=rank)  # type: ignore[no-any-return]

    def pursue(self, query: Query, tolerance: float, until_seconds: float) -> int | None:
        """Search until the query is answered within the tolerance, or the effort so far reaches `until_seconds`."""
        while self.effort.seconds < until_seconds and (row := self._next_row(query, tolerance)) is not None:
            self._look_closer(row)
        return self.best(query)

    def looks_promising(self, query: Query) -> bool:
        """Return whether a query with no answer yet still has rows that look as if they would give one."""
        return self._next_row(query, FIRST_FIT) is not None

    def open_rows(self, query: Query) -> Rows:
        """Return the rows that were not fully predicted, and whose bounds leave them a chance to be the best."""
        rows, best = self.possible_rows(query.rows), self.best(query)
        rows = rows[~self._is_settled[rows]]
        least = self.least(rows)
        ceiling = math.inf if best is None else self.scores[query.score, best] * (1 + TIE)
        still_open: Rows = rows[self._allows(query, rows, least) & (least[query.score] < ceiling)]
        return still_open

    def possible_rows(self, rows: Rows) -> Rows:
        """Return those that fit, or may."""
        may_fit = self.candidates.can_run[rows] & (self.candidates.least_fullness[rows] <= 1)
        possible: Rows = rows[np.where(self._is_settled[rows], self.fits[rows], may_fit)]
        return possible

    def least(self, rows: Rows) -> Floats:
        """Return the rows' scores where they were predicted, and else their lower bounds."""
        scores = self.scores[:, rows]
        return np.where(np.isnan(scores), self.candidates.least[:, rows], scores)

    def gap(self, query: Query) -> float:
        """Return how much better than the best so far, as a share, some other row might be."""
        best, bounds = self.best(query), self.least(self.open_rows(query))[query.score]
        assert best is not None
        gap = 1 - float(bounds.min(initial=math.inf) / self.scores[query.score, best])
        return gap if gap > TIE else 0.0

    def score_range(self, row: int, score: int) -> tuple[float, float]:
        """Return a predicted row's score at the fast and at the slow end of its time's range."""
        speed, billing = self.speeds[row], self.candidates.billing
        watts = speed.joules_per_sample * billing.step_samples[row] / speed.step_seconds
        ends = (speed.step_seconds_low, speed.step_seconds_high)
        low, high = (float(billing.scores(row, seconds, watts * seconds)[score]) for seconds in ends)
        return low, high

    def is_measured(self, row: int) -> bool:
        """Return whether the time model has measured runs of this kind on a predicted row's GPU."""
        gpu = self.candidates.machines[row].gpu
        return gpu.id in self.speeds[row].measured_on or gpu.calibration is not None

    def failure(self, row: int) -> str | None:
        """Return why a row cannot run, if that is known."""
        return self._failures.get(row) or self.candidates.failure(row)

    def _allows(self, query: Query, rows: Rows, scores: Floats) -> Mask:
        is_affordable = np.isfinite(scores[COST]) & (
            (scores[COST] <= query.most_usd) | ~self.candidates.has_price[rows]
        )
        allowed: Mask = is_affordable & (scores[TIME] <= query.most_seconds) & (scores[query.score] <= query.most_score)
        return allowed

    def _next_row(self, query: Query, tolerance: float) -> int | None:
        best, candidates = self.best(query), self.candidates
        if (tolerance == FIRST_FIT and best is not None) or not len(rows := self.open_rows(query)):
            return None
        is_timed, fullness = ~np.isnan(self.scores[0, rows]), candidates.guessed_fullness[rows]
        guessed, least = np.where(is_timed, self.scores[:, rows], candidates.guessed[:, rows]), self.least(rows)
        order = guessed[query.score] * (1 + _OVERFLOW_PENALTY * np.maximum(fullness - 1, 0))
        # Without a pipeline, the bounds of a traced pass are tight enough to go by, for the last percent.
        trusts_bound = candidates.is_traced[rows] & ~candidates.is_pipeline[rows] & (tolerance <= LIKELY)
        trusts_bound &= self.job.workload.objective != "grpo"  # whose bounds leave out most of its generation
        is_wanted = self._allows(query, rows, np.where(trusts_bound, least, guessed)) & (fullness <= _HOPEFUL_FULLNESS)
        if best is not None:
            hoped = np.where(trusts_bound, least[query.score], order)
            is_wanted &= hoped < self.scores[query.score, best] * (1 - tolerance)
        if is_wanted.any():
            if tolerance >= CLOSE:
                order *= 1 + _CROWDING_PENALTY * np.maximum(fullness - _ROOMY_FULLNESS, 0)
                order *= np.where(candidates.is_pipeline[rows], 1 + _PIPELINE_PENALTY, 1)
                order *= np.where(candidates.is_traced[rows], 1 - CLOSE, 1)
            # A row that lacks only its memory has a head start, since the others' guesses are likely to grow too.
            order *= np.where(is_timed, 1 - np.clip(tolerance, CLOSE, VERY_ROUGH), 1) * self._tie_break[rows]
            return int(rows[is_wanted][order[is_wanted].argmin()])
        return int(rows[(least[query.score] * self._tie_break[rows]).argmin()]) if tolerance == PROOF else None

    def _look_closer(self, row: int) -> None:
        if not self._has_host_memory(row, self.job.host_bytes_of(self.candidates.workload(row))):
            return
        if not self.candidates.is_traced[row]:
            self.candidates.tighten(row)
            return
        rows, workload = self.candidates.predicted_together(row)
        try:
            # A pipeline's time needs its cuts, and choosing those replays its memory.
            if row in self.speeds or self.candidates.is_pipeline[row]:
                self._predict_memory(rows, workload)
            if row not in self.speeds and (self.fits[row] or not self._is_settled[row]):
                self._predict_time(rows, workload)
        except DryfitError as error:  # a model may have fewer places to cut than there are stages
            self._rule_out(rows, str(error))

    def _has_host_memory(self, row: int, host_bytes: int) -> bool:
        """Rule the row out if its offer has too little. Nothing is known of one's own machine."""
        self.host_bytes[row], offer = max(host_bytes, self.host_bytes.get(row, 0)), self.candidates.machines[row].offer
        if offer is None or self.job.is_on_own_machine or not lacks_host_memory(offer, host_bytes):
            return True
        need = f"The job needs {units.size(host_bytes)} of host memory"
        self._rule_out([row], f"{need}, and {offer.provider}'s {offer.instance} has {offer.host_gib:g} GiB")
        return False

    def _rule_out(self, rows: list[int], reason: str) -> None:
        self._failures |= dict.fromkeys(rows, reason)
        self._is_settled[rows], self.fits[rows] = True, False

    def _predict_time(self, rows: list[int], workload: Workload) -> None:
        speed = self._predictor.speed(workload)
        for row in rows:
            self.speeds[row] = speed
            step_joules = speed.joules_per_sample * self.candidates.billing.step_samples[row]
            self.scores[:, row] = self.candidates.billing.scores(row, speed.step_seconds, step_joules)
        if workload.objective == "grpo":
            self.candidates.learn_rollout(rows[0], speed.step_seconds)

    def _predict_memory(self, rows: list[int], workload: Workload) -> None:
        footprint = self._predictor.footprint(workload, SPARE_MEMORY)
        self._is_settled[rows], self.fits[rows] = True, footprint is not None and footprint.fits
        if footprint is not None:
            self.footprints |= dict.fromkeys(rows, footprint)
        if not self.fits[rows[0]]:
            self.candidates.learn_from_misfit(rows[0], footprint)
        elif workload.offload:
            self._has_host_memory(rows[0], self._predictor.host_bytes(workload))
