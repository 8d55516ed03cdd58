"""How a workload is spread over GPUs."""

import math
from typing import NamedTuple

from dryfit._base.errors import WorkloadError, suggest
from dryfit._workload.workload import AUTOCAST_DTYPES, MAX_GPUS, MAX_MICROBATCHES, Workload, flag

SHARDINGS = ("zero1", "zero2", "fsdp")
_KINDS = ("dataparallel", "ddp", *SHARDINGS, "tensor", "pipeline")
_PIPELINE_FIELDS = ("microbatches", "schedule", "chunks", "at")


class Mesh(NamedTuple):
    """Ranks are numbered with tensor parallelism innermost, then sharding, replication, and the pipeline."""

    replicate: int = 1  # by DDP, or by nn.DataParallel when `in_one_process`
    shard: int = 1
    tensor: int = 1
    sharding: str | None = None
    in_one_process: bool = False
    pipeline: int = 1

    @property
    def gpus(self) -> int:
        return self.replicas * self.tensor * self.pipeline

    @property
    def replicas(self) -> int:
        """How many different micro-batches are in work at once."""
        return self.replicate * self.shard

    def spelled(self) -> str | None:
        replication = "dataparallel" if self.in_one_process else "ddp"
        degrees = ((replication, self.replicate), (self.sharding, self.shard), ("tensor", self.tensor))
        used = [(kind, degree) for kind, degree in (("pipeline", self.pipeline), *degrees) if degree > 1]
        return (used[0][0] if len(used) == 1 else ",".join(f"{kind}={degree}" for kind, degree in used)) or None


def mesh_of(workload: Workload) -> Mesh:
    """One kind may go without a degree, and then takes the GPUs that are left. Several GPUs alone mean DDP."""
    text = workload.parallel or "ddp"
    degrees: dict[str, int | None] = {}
    for part in text.lower().replace(" ", "").split(","):
        kind, has_degree, degree = part.partition("=")
        if kind not in _KINDS:
            raise WorkloadError(f"--parallel has no kind {kind!r}.{suggest(kind, _KINDS)} Use {', '.join(_KINDS)}.")
        if kind in degrees or (has_degree and not (degree.isdecimal() and len(degree) < 9 and int(degree) > 0)):
            raise WorkloadError(f"--parallel cannot be {text!r}. Name each kind once, as in fsdp=8,tensor=4.")
        degrees[kind] = int(degree) if has_degree else None
    shardings = [kind for kind in degrees if kind in SHARDINGS]
    if len(shardings) > 1 or ("dataparallel" in degrees and len(degrees) > 1):
        raise WorkloadError(f"--parallel {text} mixes kinds that exclude each other. Keep one of them.")

    fixed = math.prod(degree for degree in degrees.values() if degree)
    unsized = [kind for kind, degree in degrees.items() if degree is None]
    if len(unsized) > 1:
        raise WorkloadError(f"--parallel {text} needs degrees, as in fsdp=8,tensor=4.")
    gpus = fixed if workload.gpus == 1 else workload.gpus
    if gpus % fixed or (not unsized and gpus != fixed) or gpus > MAX_GPUS:
        raise WorkloadError(f"--parallel {text} multiplies to {fixed}, and --gpus is {workload.gpus}. Make them agree.")
    sizes = {kind: degree or gpus // fixed for kind, degree in degrees.items()}
    shard = sizes[shardings[0]] if shardings else 1
    mesh = Mesh(
        replicate=sizes.get("ddp", 1) * sizes.get("dataparallel", 1),
        shard=shard,
        tensor=sizes.get("tensor", 1),
        sharding=shardings[0] if shard > 1 else None,
        in_one_process=sizes.get("dataparallel", 1) > 1,
        pipeline=sizes.get("pipeline", 1),
    )
    if mesh.in_one_process and (mesh.gpus > workload.gpus_per_node or workload.mode == "generate"):
        raise WorkloadError("nn.DataParallel works within one node, and does not generate. Use --parallel ddp.")
    if mesh.sharding in ("zero1", "zero2") and workload.mode != "train":
        raise WorkloadError(f"{mesh.sharding} shards what only training has. Use --parallel ddp, fsdp or tensor.")
    return mesh


def check_pipeline_options(workload: Workload) -> None:
    given = [name for name in _PIPELINE_FIELDS if getattr(workload, name)]
    if given and "pipeline" not in (workload.parallel or "").lower():
        raise WorkloadError(f"{flag(given[0])} applies to pipelines. Add --parallel pipeline, or drop it.")
    if workload.chunks and workload.schedule != "interleaved":
        raise WorkloadError("--chunks applies to one schedule only. Add --schedule interleaved, or drop it.")
    if workload.schedule == "interleaved" and workload.mode == "generate":
        raise WorkloadError("Generation is not interleaved. Drop --schedule.")


def resolved(workload: Workload) -> Workload:
    """With the count of GPUs, the spelling of --parallel and a pipeline's defaults filled in."""
    mesh = mesh_of(workload)
    workload = workload.replace(gpus=mesh.gpus, parallel=mesh.spelled())
    if mesh.pipeline == 1:
        return workload.replace(microbatches=None, schedule=None, chunks=None, at=())
    microbatches, is_interleaved = workload.micro_batches_per_step, workload.schedule == "interleaved"
    if microbatches > MAX_MICROBATCHES:
        raise WorkloadError(f"A pipeline takes {MAX_MICROBATCHES} micro-batches at most. Use a larger --batch.")
    if is_interleaved and microbatches % max(microbatches // mesh.pipeline, 1):
        raise WorkloadError(
            f"{microbatches} micro-batches do not interleave over {mesh.pipeline} stages. "
            f"Use a multiple of {mesh.pipeline}."
        )
    chunks = workload.chunks or (2 if is_interleaved else None)
    return workload.replace(microbatches=microbatches, schedule=workload.schedule or "1f1b", chunks=chunks)


def gathers_in_16_bits(workload: Workload) -> bool:
    """Mixed precision under FSDP: the shards are fp32, and the model itself runs wholly in 16 bits."""
    return workload.precision in AUTOCAST_DTYPES and mesh_of(workload).sharding == "fsdp"
