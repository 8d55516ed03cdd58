"""DeepSpeed's settings, with Trainer's "auto" values filled in."""

from collections import Counter
from typing import Literal, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._ir.outlines import unmerged
from dryfit._ir.trace import Trace
from dryfit._transform.optimizer import tables_of
from dryfit._workload.deepspeed import STAGES
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import Mesh


class Settings(NamedTuple):
    """Sizes count elements."""

    stage: int
    overlaps: bool
    bucket: int
    prefetch: int
    persistence: int

    @classmethod
    def of(cls, trace: Trace, mesh: Mesh) -> "Settings":
        habits, stage = UpdateHabits.of(trace.workload), STAGES[str(mesh.sharding)]
        if stage > 1 and mesh.pipeline > 1:
            raise WorkloadError(f"DeepSpeed's pipelines do not run with zero{stage}. Use zero1 or fsdp.")

        def filled(size: int | Literal["auto"], factor: float, power: int) -> int:
            return int(factor * _hidden_size(trace) ** power) if size == "auto" else size

        return cls(
            stage,
            stage == 3 if habits.overlap_comm is None else habits.overlap_comm,
            filled(habits.reduce_bucket_size, 1, 2),
            filled(habits.prefetch_bucket_size, 0.9, 2),
            filled(habits.param_persistence_threshold, 10, 1),
        )


def _hidden_size(trace: Trace) -> int:
    """Return the width of the largest embedding, or for want of one the most usual length of a norm or a bias."""
    tables, parameters = tables_of(trace), unmerged(trace, trace.parameters)
    if specs := [parameter.spec for parameter in parameters if parameter.name in tables]:
        return max(specs, key=lambda spec: spec.numel).shape[-1]
    lengths = Counter(parameter.spec.numel for parameter in parameters if len(parameter.spec.shape) == 1)
    return max(lengths, key=lambda length: (lengths[length], length), default=0)
