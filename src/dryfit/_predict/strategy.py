"""A strategy: the choices that a search makes about how a job uses its GPUs."""

from typing import NamedTuple

from dryfit._workload.mesh import Mesh, has_weights_to_cast, resolved
from dryfit._workload.workload import Workload


class Strategy(NamedTuple):
    """How a step is spread over GPUs of any kind. `batch` is the size of one micro-batch."""

    mesh: Mesh
    checkpointing: bool
    batch: int
    microbatches: int
    chunked_loss: bool = False  # whether the search adds it; one that was asked for stays in any case

    @property
    def samples(self) -> int:
        """The samples in one step."""
        return self.batch * self.microbatches * self.mesh.replicas

    def applied_to(self, base: Workload) -> Workload:
        """Return the workload that runs `base` with this strategy."""
        choices = {
            "gpus": self.mesh.gpus,
            "parallel": self.mesh.spelled(),
            "batch": self.batch,
            "checkpointing": self.checkpointing,
            "chunked_loss": self.chunked_loss or base.chunked_loss,
            "accumulate" if base.mode == "train" else "microbatches": self.microbatches,
        }
        return resolved(base.replace(**choices))


class Pass(NamedTuple):
    """The part of a strategy that decides the ops of one rank's forward and backward."""

    batch: int
    checkpointing: bool
    tensor: int
    gathers_in_16_bits: bool  # FSDP's mixed precision
    chunked_loss: bool

    @classmethod
    def of(cls, strategy: Strategy, base: Workload) -> "Pass":
        gathers = has_weights_to_cast(base) and strategy.mesh.policy.parameters.is_sharded
        return cls(strategy.batch, strategy.checkpointing, strategy.mesh.tensor, gathers, strategy.chunked_loss)

    @property
    def weights(self) -> tuple[int, bool]:
        """A value that is equal for passes whose ranks have the same weights."""
        return self.tensor, self.gathers_in_16_bits

    def simplest_workload(self, base: Workload) -> Workload:
        """Return the workload on the fewest GPUs that runs this pass."""
        mesh = (
            Mesh(tensor=self.tensor, shard=2, sharding="fsdp") if self.gathers_in_16_bits else Mesh(tensor=self.tensor)
        )
        return Strategy(mesh, self.checkpointing, self.batch, 1, self.chunked_loss).applied_to(base)
