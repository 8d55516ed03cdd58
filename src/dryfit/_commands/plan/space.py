"""The strategies that a search may try for a job on so many GPUs."""

import math
from collections.abc import Collection, Iterator
from functools import cache, partial

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.settings import choices_on
from dryfit._predict.strategy import Strategy
from dryfit._workload.mesh import Mesh, mesh_of, shards_on_one_gpu
from dryfit._workload.sharding_policy import SHARDING_POLICIES
from dryfit._workload.trainer_support import SUPPORT
from dryfit._workload.workload import MAX_MICROBATCHES

_MAX_STAGES = 32
_LEAST_CONTEXT_TOKENS = 4096  # on each rank; with fewer, attention cannot hide the exchange of keys and values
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
    kinds = _kinds_of(job)
    for tensor in _divisors(math.gcd(gpus, per_node)) if "tensor" in kinds else [1]:
        for stages in (n for n in _divisors(gpus // tensor) if n <= _MAX_STAGES) if "pipeline" in kinds else [1]:
            left = gpus // tensor // stages
            for context in _context_degrees(job, left) if "context" in kinds else [1]:
                split = Mesh(tensor=tensor, pipeline=stages, context=context)
                for mesh in _data_parallel(job, kinds, split, left // context, per_node):
                    experts = _expert_degrees(job, left, per_node // tensor) if "expert" in kinds else [1]
                    yield from (mesh._replace(expert=degree) for degree in experts)


def _kinds_of(job: Job) -> Collection[str]:
    """Return the kinds of parallelism to try. For the plain loop they are those that need no more than torch's."""
    if job.workload.objective != "sft":  # TRL's loops cut no model
        return ("zero1", "zero2", "zero3", "fsdp")
    if job.workload.trainer != "plain":
        return SUPPORT[job.workload.trainer].parallel
    if job.workload.mode != "train":
        return ("tensor", "pipeline")
    return ("fsdp",) if job.data_parallel_only else ("zero1", "zero2", "fsdp", "tensor", "pipeline")


def _data_parallel(job: Job, kinds: Collection[str], split: Mesh, replicas: int, per_node: int) -> Iterator[Mesh]:
    asked = job.workload
    if split.context == 1:  # ranks that split a sequence always shard their state
        yield split._replace(replicate=replicas)
    if replicas > 1 or shards_on_one_gpu(asked):
        yield from (split._replace(shard=replicas, sharding=kind) for kind in SHARDING_POLICIES if kind in kinds)
    for shard in _divisors(replicas)[1:-1] if "fsdp" in kinds and split.pipeline * split.context == 1 else ():
        fills_node = shard * split.tensor == per_node
        if fills_node or (split.tensor == 1 and asked.trainer == "plain"):  # replicas of a sharded model
            yield split._replace(replicate=replicas // shard, shard=shard, sharding="fsdp")


def _context_degrees(job: Job, ranks: int) -> list[int]:
    seq = job.workload.seq or 0
    return [n for n in _divisors(ranks) if n == 1 or (seq >= n * _LEAST_CONTEXT_TOKENS and seq % (2 * n) == 0)]


def _expert_degrees(job: Job, ranks: int, ranks_in_node: int) -> list[int]:
    """Return 1, the most that stay within a machine, and the most of all."""
    most = math.gcd(job.experts or 1, ranks)
    return sorted({1, math.gcd(most, max(ranks_in_node, 1)), most})


def strategies_of(job: Job, gpus: int, per_node: int) -> list[Strategy]:
    """Return every strategy for so many GPUs that keeps what the job has pinned."""
    strategies = list[Strategy]()
    for mesh in _meshes(job, gpus, per_node):
        choices = cache(partial(choices_on, job, mesh))
        for batch, microbatches in _batchings(job, mesh):
            fills_pipeline = microbatches >= mesh.pipeline or "parallel" in job.pinned
            if mesh.pipeline == 1 or (fills_pipeline and microbatches <= MAX_MICROBATCHES):
                strategies += (
                    Strategy(mesh, checkpointing, batch, microbatches, chunked_loss, settings)
                    for checkpointing, chunked_loss, settings in choices(is_single=batch == 1)
                )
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
