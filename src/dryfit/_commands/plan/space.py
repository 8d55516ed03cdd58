"""The strategies that a search may try for a job on so many GPUs."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.job import Job
from dryfit._predict.strategy import Strategy
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.workload import MAX_MICROBATCHES

_MAX_STAGES = 32
_MAX_INFERENCE_BATCH = 2**16
_LEAST_STEPS = 10  # of an inference job, so that a last step that is partly empty matters little
_ROUNDS_IN_FLIGHT = {"infer": 4, "generate": 1}  # a pipeline's micro-batches, for each stage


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
        # Only the emitted job has a chunked loss, and it runs no model that is cut.
        chunkings = (False, True) if job.may_chunk_loss and mesh.tensor * mesh.pipeline == 1 else (False,)
        for batch, microbatches in _batchings(job, mesh):
            fills_pipeline = microbatches >= mesh.pipeline or "parallel" in job.pinned
            if mesh.pipeline == 1 or (fills_pipeline and microbatches <= MAX_MICROBATCHES):
                for checkpointing, chunked_loss in product(checkpointings, chunkings):
                    strategies.append(Strategy(mesh, checkpointing, batch, microbatches, chunked_loss))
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
