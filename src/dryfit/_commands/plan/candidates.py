"""The set-ups that might fit, each with bounds on its memory and its time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.need import Need, need_of
from dryfit._commands.plan.outcomes import Outcome
from dryfit._commands.plan.pace import Card, Pace, pace_of
from dryfit._commands.plan.sketches import PassTimes, Sketch, Sketches
from dryfit._commands.plan.space import Job, Machine, Way, machines_of, ways_of, workload_of
from dryfit._estimate.scratch import context_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._predict.evaluator import SPARE_MEMORY, suited_precision
from dryfit._workload.workload import AUTOCAST_DTYPES, Workload

SLACK = 0.99  # on each bound, for what a sketch cannot see: batch 1 makes fewer copies than its neighbours do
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
    def is_likely_to_fit(self) -> bool:
        """A pipeline's estimate is too rough to lean on."""
        return self.estimated_bytes <= self.limit_bytes if self.way.mesh.pipeline == 1 else self.is_safe

    @property
    def estimated_bytes(self) -> float:
        return _USUAL_MEMORY * self.need.even_bytes

    @property
    def estimated_seconds(self) -> float:
        return self.pace.seconds * (_USUAL_TIME if self.way.mesh.pipeline == 1 else _USUAL_PIPELINE_TIME)

    @property
    def fits(self) -> bool:
        return self.outcome.fits if self.outcome else self.is_safe


class Candidates:
    def __init__(self, job: Job, sketches: Sketches) -> None:
        self.job, self._sketches = job, sketches
        self.by_card: dict[str, list[Candidate]] = {}
        self.reasons: dict[str, str] = {}  # why a card has none
        self.nearest: tuple[float, Machine, Way] | None = None  # of those too large: its need, over the limit
        self.searched = 0
        self._bases: dict[str, Workload] = {}
        self._cards: dict[tuple[str, int], Card] = {}
        self._ways: dict[tuple[int, int], list[Way]] = {}
        self._needs: dict[tuple[int, Way, bool], Need] = {}
        self._times: dict[tuple[int, str], PassTimes] = {}

    def everything(self) -> list[Candidate]:
        return [candidate for own in self.by_card.values() for candidate in own]

    def add_cards(self, gpus: Mapping[str, Gpu], offers: Mapping[str, Sequence[Offer]]) -> None:
        for name, own in offers.items():
            asked, gpu = self.job.workload, gpus[name]
            precision = asked.precision if "precision" in self.job.pinned else suited_precision(asked, gpu)
            self._bases[name] = asked.replace(gpu=name, precision=precision)
            try:
                gpu.check_supports(self._bases[name])
                self.by_card[name] = self._fitting(gpu, machines_of(self.job, gpu, own))
            except DryfitError as error:
                self.reasons[name] = str(error)

    def _fitting(self, gpu: Gpu, machines: list[Machine]) -> list[Candidate]:
        """Those that the memory bound does not rule out."""
        base, found, least_fullness = self._bases[gpu.id], [], math.inf
        families = _Families(self._sketches, base)
        for machine in machines:
            size, too_large = (machine.gpus, machine.gpus_per_node), set()
            card = self._cards.setdefault((gpu.id, machine.gpus_per_node), Card(gpu, machine.gpus_per_node))
            if size not in self._ways:
                self._ways[size] = list(ways_of(self.job, *size))
            self.searched += len(self._ways[size])
            for way in self._ways[size]:
                mesh, has_master = way.mesh, self._has_master(gpu.id, way)
                if (mesh, way.checkpointing) in too_large:  # at a smaller batch already
                    continue
                if (sketch := families.sketch(way, has_master)) is None:
                    continue
                need = self._needs.get((id(sketch), way, has_master)) or need_of(base, way, sketch, has_master)
                self._needs[id(sketch), way, has_master] = need
                limit = (1 - SPARE_MEMORY) * gpu.usable_bytes - context_bytes(gpu, mesh, base.mode == "train")
                if (fullness := need.least_bytes * SLACK / max(limit, 1)) <= 1:
                    shares = need.shares_that_fit(limit / SLACK)
                    pace = pace_of(base, way, sketch, _flops_only(sketch, base, card), card, has_master, shares)
                    found.append(Candidate(machine, way, sketch, need, limit, pace))
                    continue
                least_fullness = min(least_fullness, fullness)
                if mesh.pipeline == 1 and way.microbatches != 2:  # the next has one micro-batch, and may hold less
                    too_large.add((mesh, way.checkpointing))
                if self.nearest is None or fullness < self.nearest[0]:
                    self.nearest = (fullness, machine, way)
        if not found:
            self.reasons[gpu.id] = self._why_none(machines, least_fullness, families.failures)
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

    def time(self, candidate: Candidate) -> None:
        """Tightens its bound with each kernel's time, which is too slow to do for all."""
        if candidate.is_timed:
            return
        machine, way, sketch = candidate.machine, candidate.way, candidate.sketch
        name, base = machine.gpu.id, self._bases[machine.gpu.id]
        if (id(sketch), name) not in self._times:
            self._times[id(sketch), name] = self._sketches.times(sketch, base, machine.gpu)
        card, times = self._cards[name, machine.gpus_per_node], self._times[id(sketch), name]
        shares = candidate.need.shares_that_fit(candidate.limit_bytes / SLACK)
        candidate.pace = pace_of(base, way, sketch, times, card, self._has_master(name, way), shares)
        candidate.is_timed = True


class _Families:
    """One card's sketches. Ways that trace alike are a family, whose sketches differ only in the batch."""

    def __init__(self, sketches: Sketches, base: Workload) -> None:
        self.failures: list[DryfitError] = []
        self._sketches, self._base = sketches, base
        self._known: dict[tuple[bool, int, bool], Callable[[int], Sketch] | None] = {}

    def sketch(self, way: Way, has_master: bool) -> Sketch | None:
        """None if the model cannot run this way. It may run another."""
        key = (way.checkpointing, way.mesh.tensor, has_master)
        try:
            if key not in self._known:
                self._known[key] = None  # which stays if it fails, so that it is tried once
                self._known[key] = self._sketches.family(_simplest_like(self._base, way, has_master))
            if (family := self._known[key]) is None:
                return None
            sketch = family(way.batch)
        except DryfitError as error:
            self.failures.append(error)
            return None
        stages = way.mesh.pipeline
        return sketch if stages == 1 or stages <= sum(unit.copies for unit in sketch.census.units) else None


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
