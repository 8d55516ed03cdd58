"""Finds the best set-up by branch and bound.

Every set-up gets a lower bound from a sketch of the model. In the order of their bounds, set-ups are then traced and
estimated in full, until the next bound is no better than the best so far. For a deep model that proof can cost minutes,
so it has a budget. The winner is always estimated in full; what the budget leaves open is reported.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dryfit._estimate.scratch import context_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._record.errors import DryfitError
from dryfit._record.plan_result import Goal
from dryfit._record.workload import AUTOCAST_DTYPES, Workload
from dryfit._search.evaluator import SPARE_MEMORY, suited_precision
from dryfit._search.planning.bounds import Card, Need, Pace, need_of, pace_of
from dryfit._search.planning.outcomes import Outcome, Outcomes
from dryfit._search.planning.sketches import PassTimes, Sketch, Sketches
from dryfit._search.planning.space import Job, Machine, Way, machines_of, ways_of, workload_of

_SLACK = 0.99  # on each bound, for what a sketch cannot see: batch 1 makes fewer copies than its neighbours do
_TIE = 1e-9
_SMALL_MODEL_OPS = 6000
_PROOF_OPS = 150_000
# From a bound to an estimate: the usual ratios in benchmarks/planning.py, and a margin within which memory fits.
_USUAL_TIME, _USUAL_PIPELINE_TIME, _USUAL_MEMORY, _SAFE_MEMORY = 1.03, 1.18, 1.1, 1.25


@dataclass(slots=True, eq=False)
class Candidate:
    machine: Machine
    way: Way
    sketch: Sketch
    need: Need
    limit_bytes: float
    pace: Pace
    is_timed: bool = False  # until then, `pace` counts no kernels
    outcome: Outcome | None = None

    @property
    def is_safe(self) -> bool:
        """Whether it surely fits, without a replay."""
        return _SAFE_MEMORY * self.need.even_bytes <= self.limit_bytes

    @property
    def estimated_bytes(self) -> float:
        return _USUAL_MEMORY * self.need.even_bytes


class Score(NamedTuple):
    """For one sample."""

    cost: float
    time: float
    energy: float


class Best(NamedTuple):
    candidate: Candidate
    gap: float


class Search:
    def __init__(self, job: Job, sketches: Sketches, outcomes: Outcomes, *, exact: bool = False) -> None:
        self.job, self._sketches, self._outcomes = job, sketches, outcomes
        self.candidates: dict[str, list[Candidate]] = {}
        self.reasons: dict[str, str] = {}  # why a card has no candidate
        self.nearest: tuple[float, Machine, Way] | None = None  # of those too large: its need, over the limit
        self.searched = 0
        self._is_unlimited, self._effort_ops, self._slack = exact, 0, _SLACK
        self._is_on_extras = False
        self._bases: dict[str, Workload] = {}
        self._cards: dict[tuple[str, int], Card] = {}
        self._ways: dict[tuple[int, int], list[Way]] = {}
        self._needs: dict[tuple[int, Way, bool], Need] = {}
        self._times: dict[tuple[int, str], PassTimes] = {}

    def add_cards(self, gpus: Mapping[str, Gpu], offers: Mapping[str, Sequence[Offer]]) -> None:
        for name, own in offers.items():
            asked, gpu = self.job.workload, gpus[name]
            precision = asked.precision if "precision" in self.job.pinned else suited_precision(asked, gpu)
            self._bases[name] = asked.replace(gpu=name, precision=precision)
            try:
                gpu.check_supports(self._bases[name])
                self.candidates[name] = self._fitting(gpu, machines_of(self.job, gpu, own))
            except DryfitError as error:
                self.reasons[name] = str(error)

    def _fitting(self, gpu: Gpu, machines: list[Machine]) -> list[Candidate]:
        """Those that the memory bound does not rule out."""
        base, found, failures, least = self._bases[gpu.id], [], [], math.inf
        families: dict[tuple[bool, int, bool], Callable[[int], Sketch] | None] = {}
        for machine in machines:
            size, too_large = (machine.gpus, machine.gpus_per_node), set()
            card = self._cards.setdefault((gpu.id, machine.gpus_per_node), Card(gpu, machine.gpus_per_node))
            ways = self._ways[size] = self._ways.get(size) or list(ways_of(self.job, *size))
            self.searched += len(ways)
            for way in ways:
                mesh, has_master = way.mesh, self._has_master(gpu.id, way)
                if (mesh, way.checkpointing) in too_large:  # at a smaller batch already
                    continue
                try:
                    if (kind := (way.checkpointing, mesh.tensor, has_master)) not in families:
                        families[kind] = None
                        families[kind] = self._sketches.family(_simplest_like(base, way, has_master))
                    if (family := families[kind]) is None:
                        continue
                    sketch = family(way.batch)
                except DryfitError as error:  # this way cannot exist; another may
                    failures.append(error)
                    continue
                if mesh.pipeline > 1 and mesh.pipeline > sum(unit.copies for unit in sketch.census.units):
                    continue
                need = self._needs.get((id(sketch), way, has_master)) or need_of(base, way, sketch, has_master)
                self._needs[id(sketch), way, has_master] = need
                limit = (1 - SPARE_MEMORY) * gpu.usable_bytes - context_bytes(gpu, mesh, base.mode == "train")
                if (fullness := need.least_bytes * _SLACK / max(limit, 1)) <= 1:
                    shares = need.shares_that_fit(limit / _SLACK)
                    pace = pace_of(base, way, sketch, _flops_only(sketch, base, card), card, has_master, shares)
                    found.append(Candidate(machine, way, sketch, need, limit, pace))
                    continue
                least = min(least, fullness)
                if mesh.pipeline == 1 and way.microbatches != 2:  # the next has one micro-batch, and may hold less
                    too_large.add((mesh, way.checkpointing))
                if self.nearest is None or fullness < self.nearest[0]:
                    self.nearest = (fullness, machine, way)
        if not found:
            self.reasons[gpu.id] = self._why_none(machines, least, failures)
        return found

    def _why_none(self, machines: list[Machine], fullness: float, failures: list[DryfitError]) -> str:
        if not machines:
            return "No instance with that many of them has a price"
        if fullness < math.inf:
            return f"It does not fit on {machines[-1].gpus}, the most that were tried"
        return str(failures[0]) if failures else f"A global batch of {self.job.global_batch} cannot be shared that way"

    def _has_master(self, card: str, way: Way) -> bool:
        return way.mesh.sharding == "fsdp" and self._bases[card].precision in AUTOCAST_DTYPES

    def workload(self, machine: Machine, way: Way) -> Workload:
        return workload_of(self._bases[machine.gpu.id], machine, way)

    def _time(self, candidate: Candidate) -> None:
        machine, way, sketch = candidate.machine, candidate.way, candidate.sketch
        name, base = machine.gpu.id, self._bases[machine.gpu.id]
        if (id(sketch), name) not in self._times:
            self._times[id(sketch), name] = self._sketches.times(sketch, base, machine.gpu)
        card, shares = (
            self._cards[name, machine.gpus_per_node],
            candidate.need.shares_that_fit(candidate.limit_bytes / _SLACK),
        )
        candidate.pace = pace_of(
            base, way, sketch, self._times[id(sketch), name], card, self._has_master(name, way), shares
        )
        candidate.is_timed = True

    def bound(self, candidate: Candidate) -> Score:
        return _score(candidate, candidate.pace.least_seconds * self._slack, candidate.pace.joules * self._slack)

    def score(self, candidate: Candidate) -> Score:
        """From its full estimate, or else from its sketch."""
        if outcome := candidate.outcome:
            return _score(candidate, outcome.step_seconds, outcome.joules_per_sample * candidate.way.samples)
        seconds = candidate.pace.seconds * (_USUAL_TIME if candidate.way.mesh.pipeline == 1 else _USUAL_PIPELINE_TIME)
        return _score(candidate, seconds, candidate.pace.joules * seconds / (candidate.pace.least_seconds or 1))

    def is_within_limits(self, score: Score, candidate: Candidate) -> bool:
        job, samples = self.job, self.job.samples or 0
        is_affordable = job.budget_usd is None or not candidate.machine.offer or score.cost * samples <= job.budget_usd
        return is_affordable and (job.deadline_hours is None or score.time * samples <= 3600 * job.deadline_hours)

    def best(
        self,
        candidates: Iterable[Candidate],
        by: Goal,
        allows: Callable[[Score, Candidate], bool] = lambda *_: True,
        *,
        must_retrace: bool = False,
    ) -> Best | None:
        """`allows` must hold for a bound wherever it holds for the score."""
        goal = Score._fields.index(by)

        def rank(candidate: Candidate) -> tuple[float, ...]:
            """Equal ones, such as replicas that only multiply, go by cost and then by the fewest GPUs."""
            score = self.score(candidate)
            return (
                float(f"{score[goal]:.9g}"),
                float(f"{score.cost:.9g}"),
                candidate.machine.gpus,
                candidate.way.checkpointing,
            )

        def is_open(candidate: Candidate, best: Candidate | None) -> bool:
            bound = self.bound(candidate)
            return allows(bound, candidate) and (best is None or bound[goal] < self.score(best)[goal] * (1 + _TIE))

        def better(best: Candidate | None, other: Candidate) -> Candidate | None:
            fits = other.outcome.fits if other.outcome else other.is_safe
            return (
                other
                if fits and allows(self.score(other), other) and (best is None or rank(other) < rank(best))
                else best
            )

        timed, guess = [], None
        for candidate in sorted(candidates, key=lambda candidate: self.bound(candidate)[goal]):
            if is_open(candidate, None) and (
                guess is None or self.bound(candidate)[goal] < 1.15 * self.score(guess)[goal]
            ):
                if not candidate.is_timed:
                    self._time(candidate)
                guess = better(guess, candidate)
            timed.append(candidate)
        timed.sort(key=lambda candidate: self.bound(candidate)[goal])

        best, unproved = None, math.inf
        for candidate in [guess, *timed] if guess else timed:
            if is_open(candidate, best) and not candidate.is_timed:
                self._time(candidate)
            if not is_open(candidate, best):
                continue
            is_owed = best is None and (must_retrace or self._is_small(candidate))
            if candidate.outcome is None and (is_owed or self._can_afford(candidate)):
                self.retrace(candidate)
            if candidate.outcome is None:
                unproved = min(unproved, self.bound(candidate)[goal])
            if candidate.outcome or not (must_retrace or self._is_small(candidate)):
                best = better(best, candidate)
        return Best(best, max(1 - unproved / self.score(best)[goal], 0.0)) if best else None

    def _can_afford(self, candidate: Candidate) -> bool:
        is_free = self._is_unlimited or (self._is_small(candidate) and not self._is_on_extras)
        return is_free or self._effort_ops + self._effort(candidate) <= _PROOF_OPS

    def _is_small(self, candidate: Candidate) -> bool:
        return candidate.sketch.census.ops < _SMALL_MODEL_OPS

    def turn_to_extras(self) -> None:
        """What remains is only context. A small model's rows are still retraced, but their proofs are rationed."""
        self._is_on_extras = True
        if all(self._is_small(own[0]) for own in self.candidates.values() if own):
            self._effort_ops = _PROOF_OPS // 2

    def _effort(self, candidate: Candidate) -> int:
        """In ops. It does not depend on what is cached, so neither does the answer."""
        return candidate.sketch.census.ops * (3 + 2 * (candidate.way.mesh.pipeline > 1))

    def retrace(self, candidate: Candidate) -> None:
        if not candidate.is_timed:
            self._time(candidate)
        self._effort_ops += self._effort(candidate)
        outcome = candidate.outcome = self._outcomes.of(lambda: self.workload(candidate.machine, candidate.way))
        if outcome.fits:  # should a bound ever prove too high, all of them give way by as much
            self._slack = min(self._slack, outcome.step_seconds / (candidate.pace.least_seconds or 1))


def _score(candidate: Candidate, step_seconds: float, joules: float) -> Score:
    """One's own machine has no price, so its cost goes by its GPUs' time."""
    machine, samples = candidate.machine, candidate.way.samples
    per_hour = machine.usd_per_hour or machine.gpus
    return Score(per_hour * step_seconds / 3600 / samples, step_seconds / samples, joules / samples)


def _simplest_like(base: Workload, way: Way, has_master: bool) -> Workload:
    """A workload that traces as this way does."""
    kinds = {"fsdp": 2 if has_master else 1, "tensor": way.mesh.tensor}
    parallel = ",".join(f"{kind}={degree}" for kind, degree in kinds.items())
    return base.replace(gpus=1, parallel=parallel, checkpointing=way.checkpointing)


def _flops_only(sketch: Sketch, base: Workload, card: Card) -> PassTimes:
    """A first bound that needs no kernel timed: the matrix products at the card's peak."""
    rate = card.device.matrix_rate(base.compute_dtype, allows_tf32=True)[0] * (2 if base.quant else 1)
    forward, backward = (flops / rate * (card.gpu.calibration is None) for flops in sketch.product_flops)
    return PassTimes(forward, backward, 0, 0)
