"""The mesh: how a workload's GPUs are arranged along named axes."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from dryfit._base.errors import WorkloadError, suggest
from dryfit._workload.consumer import PIPELINE_OPTIONS
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.option import flag
from dryfit._workload.precision import Dtypes
from dryfit._workload.sharding_policy import SHARDING_POLICIES, UNSHARDED, ShardingPolicy
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import MAX_GPUS, MAX_MICROBATCHES, Workload

Axis = Literal["tensor", "context", "shard", "replicate", "pipeline"]
AXES: tuple[Axis, ...] = get_args(Axis)  # innermost first: neighbours along `tensor` have consecutive ranks

# The kinds that --parallel names, and the axis that each one sizes.
_AXIS_OF_KIND: dict[str, Axis] = {
    "dataparallel": "replicate",
    "ddp": "replicate",
    **dict.fromkeys(SHARDING_POLICIES, "shard"),
    "tensor": "tensor",
    "context": "context",
    "pipeline": "pipeline",
}
EXPERT = "expert"  # it divides the data-parallel ranks, and so has no axis of its own
# What a trainer does with the state of ranks that split a sequence, unless another kind is named. torchtitan and
# accelerate always shard it. Megatron's recipes turn the distributed optimizer on.
_SHARDING_UNDER_CONTEXT = {"torchtitan": "fsdp", "megatron": "zero1", **dict.fromkeys(BUILT_ON_TRAINER, "fsdp")}


class Group(NamedTuple):
    """The ranks that differ only along some axes of a mesh. A collective runs among them."""

    axes: tuple[Axis, ...]
    ranks: int
    stride: int = 1  # the distance between neighbouring ranks, which decides the links that they use

    def thinned(self, step: int) -> "Group":
        """Return the group of every `step`-th rank."""
        return Group(self.axes, self.ranks // step, self.stride * step)


class Holders(NamedTuple):
    """The data-parallel ranks that have a weight in common. A group of one rank runs no collective."""

    sharding: Group  # those among which FSDP or ZeRO shares it out
    replicas: Group  # those that have the same share
    everyone: Group  # both together


class Mesh(NamedTuple):
    """The degree of each axis, and how data parallelism uses its two."""

    replicate: int = 1  # by DDP, or by nn.DataParallel when `in_one_process`
    shard: int = 1
    tensor: int = 1
    sharding: str | None = None  # the name of the policy on the `shard` axis
    in_one_process: bool = False
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    def degree(self, axis: Axis) -> int:
        degree: int = getattr(self, axis)
        return degree

    def group(self, *axes: Axis) -> Group:
        """Return the group along one axis, or along several neighbouring ones."""
        used = tuple(axis for axis in AXES if axis in axes and self.degree(axis) > 1) or axes[:1]
        inner_axes = AXES[: AXES.index(used[0])]
        return Group(used, math.prod(map(self.degree, used)), math.prod(map(self.degree, inner_axes)))

    @property
    def policy(self) -> ShardingPolicy:
        return SHARDING_POLICIES[self.sharding] if self.sharding else UNSHARDED

    @property
    def gpus(self) -> int:
        return math.prod(map(self.degree, AXES))

    @property
    def replicas(self) -> int:
        """The data-parallel degree: how many different micro-batches are in work at once."""
        return self.replicate * self.shard

    @property
    def sharding_group(self) -> Group:
        """The ranks that share out what is sharded. Those that split a sequence hold the same weights, and join in."""
        return self.group("shard", "context") if self.context > 1 else self.group("shard")

    @property
    def expert_group(self) -> Group:
        """The ranks among which a layer's experts are divided: the nearest ones that work on different tokens."""
        return self.group("context", "shard", "replicate")._replace(ranks=self.expert)

    def holders(self, *, of_experts: bool = False) -> Holders:
        """Return the ranks that hold the same weight. Under expert parallelism fewer of them hold the same expert."""
        everyone = self.group("context", "shard", "replicate")
        sharding, replicas = (self.sharding_group, self.group("replicate"))
        if not self.sharding:
            sharding, replicas = self.group("shard"), everyone
        expert_ranks = self.expert if of_experts else 1
        from_shards = math.gcd(expert_ranks, sharding.ranks)
        return Holders(
            sharding.thinned(from_shards), replicas.thinned(expert_ranks // from_shards), everyone.thinned(expert_ranks)
        )

    def spelled(self) -> str | None:
        """Return the value of --parallel that gives this mesh on `gpus` GPUs."""
        replication = "dataparallel" if self.in_one_process else "ddp"
        outer = (("pipeline", self.pipeline), (replication, self.replicate), (self.sharding, self.shard))
        inner = (("context", self.context), ("tensor", self.tensor), (EXPERT, self.expert))
        # Context alone would bring its trainer's sharding, so what is done with its ranks' state is always named.
        always = self.sharding or (replication if self.context > 1 else None)
        used = [(kind, degree) for kind, degree in (*outer, *inner) if kind and (degree > 1 or kind == always)]
        return (used[0][0] if len(used) == 1 else ",".join(f"{kind}={degree}" for kind, degree in used)) or None


def mesh_of(workload: Workload) -> Mesh:
    """Return the mesh that --parallel and --gpus describe. Several GPUs alone mean DDP."""
    gpus = None if workload.gpus == 1 else workload.gpus
    mesh = _parse_mesh(workload.parallel or "ddp", gpus, shards_on_one_gpu(workload))
    if mesh.context > 1 and not mesh.sharding and workload.mode == "train" and not _replicates(workload, mesh):
        mesh = mesh._replace(sharding=_SHARDING_UNDER_CONTEXT.get(workload.trainer))
    if mesh.in_one_process and (mesh.gpus > workload.gpus_per_node or workload.mode == "generate"):
        raise WorkloadError("nn.DataParallel works within one node, and does not generate. Use --parallel ddp.")
    if mesh.sharding and not mesh.policy.parameters.is_sharded and workload.mode != "train":
        raise WorkloadError(f"{mesh.sharding} shards what only training has. Use --parallel ddp, fsdp or tensor.")
    if mesh.sharding == "zero3" and workload.mode != "train":
        raise WorkloadError("zero3 is modelled for training only. Use --parallel fsdp, which also gathers weights.")
    return mesh


def _replicates(workload: Workload, mesh: Mesh) -> bool:
    return mesh.replicate > 1 or "ddp" in parse_degrees(workload.parallel or "ddp")


def shards_on_one_gpu(workload: Workload) -> bool:
    """Return whether FSDP or DeepSpeed counts even with one rank: a trainer runs it then, or it offloads."""
    return workload.trainer != "plain" or bool(workload.offload)


def parse_degrees(text: str) -> dict[str, int | None]:
    """Return each kind that a value of --parallel names, with its degree if it has one."""
    degrees: dict[str, int | None] = {}
    for part in text.lower().replace(" ", "").split(","):
        kind, has_degree, degree = part.partition("=")
        if kind not in (kinds := (*_AXIS_OF_KIND, EXPERT)):
            raise WorkloadError(f"--parallel has no kind {kind!r}.{suggest(kind, kinds)} Use {', '.join(kinds)}.")
        if kind in degrees or (has_degree and not (degree.isdecimal() and len(degree) < 9 and int(degree) > 0)):
            raise WorkloadError(f"--parallel cannot be {text!r}. Name each kind once, as in fsdp=8,tensor=4.")
        degrees[kind] = int(degree) if has_degree else None
    return degrees


@lru_cache(maxsize=4096)
def _parse_mesh(text: str, gpus: int | None, keeps_sharding: bool) -> Mesh:
    """Parse --parallel. One kind may go without a degree, and then takes the GPUs that are left."""
    degrees = parse_degrees(text)
    experts = degrees.pop(EXPERT, 1)
    if experts != 1 and all(degrees.values()) and {"shard", "replicate"}.isdisjoint(map(_AXIS_OF_KIND.get, degrees)):
        degrees["ddp"] = None if gpus or not experts else experts // math.gcd(experts, degrees.get("context") or 1)
    kind_of_axis = {_AXIS_OF_KIND[kind]: kind for kind in degrees}
    if len(kind_of_axis) < len(degrees) or ("dataparallel" in degrees and len(degrees) > 1):
        raise WorkloadError(f"--parallel {text} mixes kinds that exclude each other. Keep one of them.")
    unsized = [kind for kind, degree in degrees.items() if degree is None]
    if len(unsized) > 1:
        raise WorkloadError(f"--parallel {text} needs degrees, as in fsdp=8,tensor=4.")

    fixed = math.prod(degree for degree in degrees.values() if degree)
    total = gpus or fixed
    if total % fixed or (not unsized and total != fixed) or total > MAX_GPUS:
        raise WorkloadError(f"--parallel {text} multiplies to {fixed}, and --gpus is {gpus or 1}. Make them agree.")
    sizes = dict.fromkeys(AXES, 1) | {axis: degrees[kind] or total // fixed for axis, kind in kind_of_axis.items()}
    expert_ranks = sizes["replicate"] * sizes["shard"] * sizes["context"]
    if experts and expert_ranks % experts:
        raise WorkloadError(f"--parallel {text} has {expert_ranks} data-parallel ranks, and expert must divide them.")
    return Mesh(
        replicate=sizes["replicate"],
        shard=sizes["shard"],
        tensor=sizes["tensor"],
        sharding=kind_of_axis.get("shard") if keeps_sharding or sizes["shard"] * sizes["context"] > 1 else None,
        in_one_process="dataparallel" in degrees and total > 1,
        pipeline=sizes["pipeline"],
        context=sizes["context"],
        expert=experts or expert_ranks,
    )


def check_pipeline_options(workload: Workload) -> None:
    given = [name for name in PIPELINE_OPTIONS if getattr(workload, name)]
    if given and "pipeline" not in (workload.parallel or "").lower():
        raise WorkloadError(f"{flag(given[0])} applies to pipelines. Add --parallel pipeline, or drop it.")
    if workload.chunks and workload.schedule != "interleaved":
        raise WorkloadError("--chunks applies to one schedule only. Add --schedule interleaved, or drop it.")
    if workload.schedule == "interleaved" and workload.mode == "generate":
        raise WorkloadError("Generation is not interleaved. Drop --schedule.")


def resolved(workload: Workload) -> Workload:
    """Return the workload with its GPU count, the spelling of --parallel and a pipeline's defaults filled in."""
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
    """Return whether FSDP's mixed precision changes the pass, by gathering in 16 bits what would else be fp32."""
    return has_weights_to_cast(workload) and mesh_of(workload).policy.parameters.is_sharded


def has_weights_to_cast(workload: Workload) -> bool:
    """Return whether mixed precision is on, with weights that the pass reads in fp32: all of them, or the adapters."""
    if workload.dtypes.autocasts or not workload.lora or workload.precision in ("fp32", "tf32"):
        return workload.dtypes.autocasts
    # Under FSDP1 each adapter is a unit, which is still fp32 when peft casts its input to match.
    return PassHabits.of(workload).autocast and FsdpHabits.of(workload).fsdp_version > 1


def dtypes_of(workload: Workload) -> Dtypes:
    """Return the dtypes that a workload runs in on its mesh."""
    return workload.dtypes.gathered() if gathers_in_16_bits(workload) else workload.dtypes
