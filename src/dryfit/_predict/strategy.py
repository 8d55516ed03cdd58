"""A strategy: the choices that a search makes about how a job uses its GPUs."""

import math
from typing import Any, NamedTuple

from dryfit._workload.mesh import Mesh, has_weights_to_cast, resolved
from dryfit._workload.sharded_precision import as_resharded
from dryfit._workload.workload import Workload


class Settings(NamedTuple):
    """The options that a search also chooses under a real trainer, by their names in a workload."""

    recompute: str | None
    loss_kernel: str | None
    fused_kernels: bool
    sequence_parallel: bool
    offload: tuple[str, ...]
    keep_gathered: bool

    @classmethod
    def of(cls, workload: Workload) -> "Settings":
        settings = cls._make(getattr(workload, name) for name in cls._fields)
        return settings._replace(loss_kernel="chunked") if workload.chunked_loss else settings

    def of_pass(self) -> "Settings":
        return self._replace(offload=(), keep_gathered=False)

    def of_loop(self) -> "Settings":
        return Settings(None, None, False, self.sequence_parallel, self.offload, self.keep_gathered)


class Strategy(NamedTuple):
    """How a step is spread over GPUs of any kind. `batch` is the size of one micro-batch."""

    mesh: Mesh
    checkpointing: bool
    batch: int
    microbatches: int
    chunked_loss: bool = False  # whether the search adds it, or the lean loss in `settings`; one asked for stays
    settings: Settings | None = None  # None keeps those of the workload

    @property
    def samples(self) -> int:
        """The samples in one step."""
        return self.batch * self.microbatches * self.mesh.replicas

    def applied_to(self, base: Workload) -> Workload:
        """Return the workload that runs `base` with this strategy."""
        choices: dict[str, Any] = {
            "gpus": self.mesh.gpus,
            "parallel": self.mesh.spelled(),
            "batch": self.batch,
            "checkpointing": self.checkpointing,
            "chunked_loss": self.chunked_loss or base.chunked_loss,
            "accumulate" if base.mode == "train" else "microbatches": self.microbatches,
        }
        if self.settings is not None:
            choices |= self.settings._asdict() | {"chunked_loss": self.settings.loss_kernel == "chunked"}
        return as_resharded(base, resolved(base.replace(**choices)))


class Variant(NamedTuple):
    """What else tells passes apart. The bounds infer nothing from one variant to another."""

    context: int = 1
    expert: int = 1
    sharding: str | None = None  # under a trainer, whose dtypes depend on it
    settings: Settings | None = None


class Pass(NamedTuple):
    """The part of a strategy that decides the ops of one rank's forward and backward."""

    batch: int
    checkpointing: bool
    tensor: int
    gathers_in_16_bits: bool  # FSDP's mixed precision
    chunked_loss: bool
    variant: Variant = Variant()

    @classmethod
    def of(cls, strategy: Strategy, base: Workload) -> "Pass":
        mesh, settings = strategy.mesh, strategy.settings and strategy.settings.of_pass()
        gathers = has_weights_to_cast(base) and mesh.policy.parameters.is_sharded
        variant = Variant(mesh.context, mesh.expert, None if base.trainer == "plain" else mesh.sharding, settings)
        return cls(strategy.batch, strategy.checkpointing, mesh.tensor, gathers, strategy.chunked_loss, variant)

    @property
    def weights(self) -> tuple[object, ...]:
        """A value that is equal for passes whose ranks have the same weights."""
        return self.tensor, self.gathers_in_16_bits, self.variant._replace(settings=None)

    def simplest_workload(self, base: Workload) -> Workload:
        """Return the workload on the fewest GPUs that runs this pass."""
        context, expert, sharding, settings = self.variant
        sharding = sharding or ("fsdp" if self.gathers_in_16_bits else None)
        ranks = max(expert // math.gcd(expert, context), 2 if sharding else 1)
        replicate, shard = (1, ranks) if sharding else (ranks, 1)
        mesh = Mesh(replicate, shard, self.tensor, sharding, context=context, expert=expert)
        in_plain_loop = base.without({"offload", "keep_gathered"})
        return Strategy(mesh, self.checkpointing, self.batch, 1, self.chunked_loss, settings).applied_to(in_plain_loop)
