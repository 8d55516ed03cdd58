"""The settings that a search tries under a real trainer. None of them changes what is learned."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.job import Job
from dryfit._predict.strategy import Settings, Strategy
from dryfit._workload.deepspeed import with_offloading_stage
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.trainer_support import STATE_OFFLOADS, SUPPORT, objections
from dryfit._workload.workload import LossKernel

_LEANEST_FIRST: tuple[LossKernel, ...] = ("fused-linear", "in-place", "chunked")


class Choice(NamedTuple):
    """The part of a strategy that is neither its mesh nor its batch."""

    checkpointing: bool
    chunked_loss: bool
    settings: Settings | None = None


def choices_on(job: Job, mesh: Mesh, *, is_single: bool) -> list[Choice]:
    """Return what the trainer can run on a mesh, with micro-batches of a single sample or of more.

    What was asked for may draw objections, as a file for an older release does. A choice must draw no others.
    """
    asked = job.workload
    if asked.trainer == "plain":
        checkpointings = (False, True) if asked.mode == "train" and "checkpointing" not in job.pinned else None
        # Only the emitted job has a chunked loss, and it runs no model that is cut.
        may_chunk = job.may_chunk_loss and asked.objective == "sft"
        chunkings = (False, True) if may_chunk and mesh.tensor * mesh.pipeline == 1 else (False,)
        return [Choice(*pair) for pair in product(checkpointings or (asked.checkpointing,), chunkings)]
    known = set(objections(with_offloading_stage(job.as_given)))
    # On one rank, sharding serves only to offload, unless it is what the trainer does anyway.
    must_offload = mesh.sharding and mesh.sharding_group.ranks == 1 and mesh.sharding != mesh_of(job.as_given).sharding

    def can_run(choice: Choice) -> bool:
        strategy = Strategy(mesh, choice.checkpointing, 1 if is_single else 2, mesh.pipeline, *choice[1:])
        if must_offload and choice.settings and set(choice.settings.offload) <= {"activations"}:
            return False
        try:
            return known.issuperset(objections(strategy.applied_to(asked)))
        except WorkloadError:
            return False

    return list(filter(can_run, dict.fromkeys(_kept_pinned(job, choice) for choice in _ladder(job, mesh))))


def _ladder(job: Job, mesh: Mesh) -> Iterator[Choice]:
    """Yield the settings as asked, and then ever leaner ones. Offloading costs most, so it comes on top of the rest."""
    asked, support = job.workload, SUPPORT[job.workload.trainer]
    splits_tokens = mesh.tensor > 1 and asked.trainer in ("torchtitan", "megatron")
    as_asked = Settings.of(asked)._replace(
        sequence_parallel=splits_tokens, keep_gathered=asked.keep_gathered and mesh.sharding == "fsdp"
    )
    yield Choice(asked.checkpointing, False, as_asked)
    own = as_asked._replace(recompute=None, offload=(), keep_gathered=False)
    lean = _with_lean_kernels(job, own)
    is_leaner = lean.loss_kernel != own.loss_kernel
    partly = "selective" if "selective" in support.recompute else "every=2" if support.recompute else None
    for settings, has_lean_loss in ((own, False), (lean, is_leaner)):
        yield from (Choice(checkpointing, has_lean_loss, settings) for checkpointing in (False, True))
    yield Choice(False, is_leaner, lean._replace(recompute=partly))
    if mesh.sharding == "fsdp" and mesh.shard > 1 and mesh.pipeline == 1:
        yield from (Choice(False, is_leaner, lean._replace(recompute=r, keep_gathered=True)) for r in (None, partly))
    if mesh.gpus == mesh.replicas * mesh.context:
        for activations, state in product(((), ("activations",)), ((), *STATE_OFFLOADS.get(mesh.sharding, ()))):
            yield Choice(True, is_leaner, lean._replace(offload=activations + state))


def _with_lean_kernels(job: Job, settings: Settings) -> Settings:
    asked, support = job.workload, SUPPORT[job.workload.trainer]
    if not job.is_language_model:
        return settings
    kernels = (*_LEANEST_FIRST, *(["compiled"] if asked.compile else []))
    leanest = next((kernel for kernel in kernels if kernel in support.loss_kernel), None)
    keeps_loss = settings.loss_kernel not in (None, "plain") or asked.objective != "sft"
    loss_kernel = settings.loss_kernel if keeps_loss else leanest or settings.loss_kernel
    return settings._replace(loss_kernel=loss_kernel, fused_kernels=support.fused_kernels or settings.fused_kernels)


def _kept_pinned(job: Job, choice: Choice) -> Choice:
    asked, pinned = job.workload, job.pinned
    assert choice.settings is not None
    kept = {name: value for name, value in Settings.of(asked)._asdict().items() if name in pinned}
    return Choice(
        asked.checkpointing if "checkpointing" in pinned else choice.checkpointing,
        choice.chunked_loss and "loss_kernel" not in pinned,
        choice.settings._replace(**kept),
    )
