"""The search space of a job: the machines that can be had, and the strategies for each."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.result import Goal
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._predict.strategy import Strategy
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.workload import MAX_MICROBATCHES, Workload

MAX_GPUS = 1024
_NODE_GPUS = 8  # smaller instances are not joined into clusters
_MAX_STAGES = 32
_MAX_INFERENCE_BATCH = 2**16
_LEAST_STEPS = 10  # of an inference job, so that a last step that is partly empty matters little
_ROUNDS_IN_FLIGHT = {"infer": 4, "generate": 1}  # a pipeline's micro-batches, for each stage


class Job(NamedTuple):
    """What is to be planned. `workload` is as asked, with what the model decides filled in.

    `pinned` names the options that were given.
    """

    workload: Workload
    pinned: frozenset[str]
    global_batch: int | None
    samples: float | None
    by: Goal = "cost"
    budget_usd: float | None = None
    deadline_hours: float | None = None
    max_gpus: int = MAX_GPUS
    data_parallel_only: bool = False


class Machine(NamedTuple):
    """So many GPUs of one kind. `offer` is None for one's own machine, which has no price."""

    gpu: Gpu
    gpus: int
    gpus_per_node: int
    offer: Offer | None

    @property
    def is_rented_whole(self) -> bool:
        return self.offer is not None and (
            self.gpus == self.offer.gpus or (self.gpus % self.offer.gpus == 0 and self.offer.gpus >= _NODE_GPUS)
        )

    @property
    def usd_per_hour(self) -> float | None:
        return self.offer.usd_per_hour * self.gpus / self.offer.gpus if self.offer else None


def machines_of(job: Job, gpu: Gpu, offers: Sequence[Offer]) -> list[Machine]:
    """Return the cheapest instance of each size, and then 2, 4, 8... whole nodes."""
    asked = job.workload
    by_size = {offer.gpus: offer for offer in sorted(offers, key=lambda offer: -offer.usd_per_hour)}
    largest = by_size.get(max(by_size, default=0))
    options = [(size, by_size[size]) for size in sorted(by_size)]
    if "gpus" in job.pinned or "=" in (asked.parallel or "") or largest is None:
        count = mesh_of(asked).gpus
        exact = [offer for size, offer in options if size == count or (count % size == 0 and size >= _NODE_GPUS)]
        if not exact and "gpu" not in job.pinned:
            return []
        # A machine that one has already is priced by the GPU, as the nearest instance would be.
        nearest = min(offers, key=lambda offer: (abs(offer.gpus - count), offer.usd_per_hour), default=None)
        per_node = (
            max(exact[-1].gpus, asked.gpus_per_node)
            if exact and "gpus_per_node" not in job.pinned
            else asked.gpus_per_node
        )
        return [Machine(gpu, count, per_node, exact[-1] if exact else nearest)]
    if largest.gpus >= _NODE_GPUS:
        options += [(largest.gpus * 2**power, largest) for power in range(1, MAX_GPUS.bit_length())]
    return [
        Machine(
            gpu, count, asked.gpus_per_node if "gpus_per_node" in job.pinned else max(offer.gpus, _NODE_GPUS), offer
        )
        for count, offer in options
        if count <= job.max_gpus and (count > 1 or "parallel" not in job.pinned)
    ]


@cache
def _divisors(number: int) -> list[int]:
    return sorted({d for n in range(1, math.isqrt(number) + 1) if number % n == 0 for d in (n, number // n)})


def _meshes(job: Job, gpus: int, per_node: int) -> Iterator[Mesh]:
    if "parallel" in job.pinned:
        try:
            yield mesh_of(job.workload.replace(gpus=gpus, gpus_per_node=per_node))
        except WorkloadError:  # its degrees do not divide this count
            return
        return
    is_training = job.workload.mode == "train"
    for tensor in [1] if job.data_parallel_only else _divisors(math.gcd(gpus, per_node)):
        for stages in [1] if job.data_parallel_only else (n for n in _divisors(gpus // tensor) if n <= _MAX_STAGES):
            replicas = gpus // tensor // stages
            yield Mesh(replicate=replicas, tensor=tensor, pipeline=stages)
            if replicas == 1 or not is_training:
                continue
            for kind in ("fsdp",) if job.data_parallel_only else ("zero1", "zero2", "fsdp"):
                yield Mesh(shard=replicas, tensor=tensor, sharding=kind, pipeline=stages)
            for shard in _divisors(replicas)[1:-1] if stages == 1 else ():  # replicas of a sharded model
                if tensor == 1 or shard * tensor == per_node:
                    yield Mesh(replicas // shard, shard, tensor, "fsdp")


def strategies_of(job: Job, gpus: int, per_node: int) -> list[Strategy]:
    """Return every strategy for so many GPUs that keeps what the job has pinned."""
    asked, strategies = job.workload, list[Strategy]()
    may_choose = asked.mode == "train" and "checkpointing" not in job.pinned
    checkpointings = (False, True) if may_choose else (asked.checkpointing,)
    for mesh in _meshes(job, gpus, per_node):
        for batch, microbatches in _batchings(job, mesh):
            fills_pipeline = microbatches >= mesh.pipeline or "parallel" in job.pinned
            if mesh.pipeline == 1 or (fills_pipeline and microbatches <= MAX_MICROBATCHES):
                strategies += (Strategy(mesh, checkpointing, batch, microbatches) for checkpointing in checkpointings)
    return strategies


def _batchings(job: Job, mesh: Mesh) -> list[tuple[int, int]]:
    """Return the sizes of a micro-batch, each with the count of them that makes up the global batch."""
    asked, is_pinned = job.workload, "batch" in job.pinned
    if job.global_batch is None:
        count = (asked.microbatches or _ROUNDS_IN_FLIGHT[asked.mode] * mesh.pipeline) if mesh.pipeline > 1 else 1
        sizes = [asked.micro_batch] if is_pinned else [2**power for power in range(_MAX_INFERENCE_BATCH.bit_length())]
        most = (job.samples or math.inf) / _LEAST_STEPS / count / mesh.replicas
        is_smallest_machine = (
            mesh.replicas * count == 1 or ("gpus" in job.pinned and count == 1) or "parallel" in job.pinned
        )
        return [(size, count) for size in sizes if size <= most or (size == sizes[0] and is_smallest_machine)]
    share, remainder = divmod(job.global_batch, mesh.replicas)
    return [
        (size, share // size)
        for size in ([] if remainder else _divisors(share))
        if (size == asked.batch or not is_pinned)
        and (share == size * asked.accumulate or "accumulate" not in job.pinned)
    ]
