"""Finds the cheapest set-up that fits, for each card that has a price."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dryfit._estimate.memory import Footprint
from dryfit._hardware.prices import Offer
from dryfit._record.errors import ModelError, WorkloadError
from dryfit._record.parallel import mesh_of
from dryfit._record.plan_result import RuledOut, SetUp
from dryfit._record.speed_result import Speed
from dryfit._record.trace import Trace
from dryfit._record.workload import Workload
from dryfit._search.evaluator import SEARCHED_COUNTS, SPARE_MEMORY, Evaluator, suited_precision

MAX_GPUS = 1024
_MAX_INFERENCE_BATCH = 256
_NODE_GPUS = 8
_SIZES_TRIED = 2  # more GPUs seldom cost less once the model fits, unless the next size spares it checkpointing


class Job(NamedTuple):
    """`reference` is a trace of the workload as asked, and `pinned` names the options that the user gave."""

    reference: Trace
    pinned: frozenset[str]
    global_batch: int | None
    samples: float | None


class _Machine(NamedTuple):
    offer: Offer
    instances: int

    @property
    def gpus(self) -> int:
        return self.offer.gpus * self.instances

    @property
    def usd_per_hour(self) -> float:
        return self.offer.usd_per_hour * self.instances


class Planner:
    def __init__(self, job: Job, evaluator: Evaluator) -> None:
        self._job = job
        self._evaluator = evaluator
        self._reason = ""  # why the card in hand has no set-up, should it have none

    def best_for(self, gpu_id: str, offers: list[Offer]) -> SetUp | RuledOut:
        asked, gpu = self._job.reference.workload, self._evaluator.gpus[gpu_id]
        precision = asked.precision if "precision" in self._job.pinned else suited_precision(asked, gpu)
        workload = asked.replace(gpu=gpu_id, precision=precision)
        machines = self._machines(offers)
        self._reason = f"It does not fit on {machines[-1].gpus}, the most that were tried" if machines else ""
        try:
            gpu.check_supports(workload)
        except WorkloadError as error:
            return RuledOut(gpu=gpu_id, reason=str(error))
        found: list[SetUp] = []
        sizes_that_fit = 0
        for machine in machines:
            is_cheaper = found and machine.usd_per_hour / machine.gpus < min(p.usd_per_hour / p.gpus for p in found)
            needs_relief = sizes_that_fit < _SIZES_TRIED and any(p.checkpointing or p.parallel for p in found)
            if not found or is_cheaper or needs_relief:
                set_ups = list(self._set_ups(workload, machine))
                sizes_that_fit += bool(set_ups)
                found += set_ups
        if not found:
            return RuledOut(gpu=gpu_id, reason=self._reason or "No instance with that many of them has a price")
        return min(found, key=lambda plan: plan.usd_per_million_samples)

    def _machines(self, offers: list[Offer]) -> list[_Machine]:
        """The cheapest instance of each size, then several of a whole node."""
        by_size = {offer.gpus: offer for offer in sorted(offers, key=lambda offer: -offer.usd_per_hour)}
        machines = [_Machine(by_size[size], 1) for size in sorted(by_size)]
        node, asked = machines[-1].offer, self._job.reference.workload
        if "gpus" in self._job.pinned or "=" in (asked.parallel or ""):
            whole = [m.offer for m in machines if asked.gpus % m.gpus == 0]
            return [_Machine(whole[-1], asked.gpus // whole[-1].gpus)] if whole else []
        if node.gpus >= _NODE_GPUS:
            machines += [_Machine(node, 2**power) for power in range(1, int(math.log2(MAX_GPUS / node.gpus)) + 1)]
        return [machine for machine in machines if machine.gpus > 1 or "parallel" not in self._job.pinned]

    def _set_ups(self, workload: Workload, machine: _Machine) -> Iterator[SetUp]:
        workload = workload.replace(gpus=machine.gpus)
        if machine.instances > 1 and "gpus_per_node" not in self._job.pinned:
            workload = workload.replace(gpus_per_node=machine.offer.gpus)
        is_training = workload.mode == "train"
        kinds = [None] if machine.gpus == 1 else ["ddp", "fsdp" if is_training else "tensor"]
        recomputing = [False, True] if is_training and "checkpointing" not in self._job.pinned else []
        for parallel in [workload.parallel] if "parallel" in self._job.pinned else kinds:
            for checkpointing in recomputing or [workload.checkpointing]:
                try:
                    best = self._largest(workload.replace(parallel=parallel, checkpointing=checkpointing))
                except (WorkloadError, ModelError) as error:  # this one cannot exist; another may
                    if parallel != "tensor" and checkpointing == workload.checkpointing:
                        self._reason = str(error)
                    continue
                if best is not None:
                    speed = self._evaluator.speed(best)
                    yield self._priced(speed, self._evaluator.footprint(best, SPARE_MEMORY), machine)
                    if speed.bound != "communication" and speed.seconds_by_bound["host"] < 0.1 * speed.step_seconds:
                        break  # checkpointing adds work, and pays only if a larger batch hides waiting

    def _largest(self, workload: Workload) -> Workload | None:
        mesh = mesh_of(workload)
        if self._evaluator.weights_overflow(workload, self._job.reference, mesh.gpus // mesh.replicate):
            return None
        return self._evaluator.largest_batch(self._batchings(workload, mesh.replicas), SPARE_MEMORY)

    def _batchings(self, workload: Workload, replicas: int) -> list[Workload]:
        """Micro-batches in rising order, each with the accumulation that makes up the global batch."""
        pinned, global_batch = self._job.pinned, self._job.global_batch
        if global_batch is None:
            sizes = [2**power for power in range(_MAX_INFERENCE_BATCH.bit_length())]
            return [workload] if "batch" in pinned else [workload.replace(batch=size) for size in sizes]
        share, remainder = divmod(global_batch, replicas)
        sizes = sorted({d for n in range(1, math.isqrt(share) + 1) if share % n == 0 for d in (n, share // n)})
        if "batch" in pinned:
            sizes = [size for size in sizes if size == workload.batch]
        if "accumulate" in pinned:
            sizes = [size for size in sizes if size * workload.accumulate == share]
        if remainder or not sizes:
            self._reason = (
                self._reason or f"A global batch of {global_batch} cannot be shared among {replicas} that way"
            )
            return []
        spaced = [sizes[0]]
        for size in sizes[1:]:
            if size >= 1.5 * spaced[-1]:
                spaced.append(size)
        return [workload.replace(batch=size, accumulate=share // size) for size in spaced]

    def _priced(self, speed: Speed, footprint: Footprint, machine: _Machine) -> SetUp:
        workload, samples = speed.workload, self._job.samples
        steps = {"": speed.step_seconds, "_low": speed.step_seconds_low, "_high": speed.step_seconds_high}
        totals: dict[str, float | None] = {}
        for suffix, seconds in steps.items():
            hours = samples and samples / speed.samples_per_second * seconds / speed.step_seconds / 3600
            totals |= {f"hours{suffix}": hours, f"usd{suffix}": hours and hours * machine.usd_per_hour}
        return SetUp(
            **workload.model_dump(
                include={"gpu", "gpus", "parallel", "precision", "batch", "accumulate", "checkpointing"}
            ),
            **totals,  # type: ignore[arg-type]
            peak_reserved_bytes=footprint.peak_reserved_bytes,
            samples_per_second=speed.samples_per_second,
            usd_per_million_samples=machine.usd_per_hour / 3600 / speed.samples_per_second * 1e6,
            usd_per_hour=machine.usd_per_hour,
            provider=machine.offer.provider,
            instance=machine.offer.instance,
            instances=machine.instances,
            price_source=machine.offer.source,
            flags=workload.flags(SEARCHED_COUNTS),
            warnings=speed.warnings,
        )
