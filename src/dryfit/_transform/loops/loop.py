"""What every training loop provides, and the pass that adds to existing gradients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from dryfit._ir.trace import Label, Op, Role, Trace
from dryfit._transform.compiling.regions import returns_gradients_together
from dryfit._transform.editing import Edit, gradients_of, renamed
from dryfit._transform.fusion import fuse
from dryfit._transform.loop_ops import adding_kernel, followed_by
from dryfit._transform.optimizer import Update
from dryfit._workload.habits.update import DEEPSPEED_HABITS, MEGATRON_HABITS, UpdateHabits
from dryfit._workload.mesh import Mesh
from dryfit._workload.option import in_words
from dryfit._workload.sharding_policy import MemoryDevice


class Loop(ABC):
    """One rank's training loop. `stored` is the pass as it is given, and `trace` is the pass as this rank runs it.

    A subclass adds its storages to `edit`, and what it has to say to `assumptions` and `warnings`.
    """

    program: ClassVar[str] = "PyTorch"

    def __init__(self, stored: Trace, mesh: Mesh, *, fusing: bool = False) -> None:
        self.stored, self.mesh, self.workload = stored, mesh, stored.workload
        self.habits = UpdateHabits.of(self.workload)
        trace = self.distributed()
        self.trace = fuse(trace) if fusing else trace
        self.edit = Edit(self.trace)
        self.ready = gradients_of(self.trace.ops)
        self.gradients = tuple({gradient: None for _, gradient in self.ready.values()})
        self.trained = [parameter for parameter in self.trace.parameters if parameter.storage in self.ready]
        self.resident = list(self.trace.resident)
        self.assumptions: list[str] = []
        self.warnings = list(self._idle_habits())
        if self.workload.keep_gathered and mesh.sharding != "fsdp":
            self.warnings.append("--keep-gathered was ignored: it applies to --parallel fsdp")
        self.set_up()

    def _idle_habits(self) -> Iterator[str]:
        given = set(self.workload.habit_names)
        for program, habits in (("DeepSpeed", DEEPSPEED_HABITS), ("Megatron", MEGATRON_HABITS)):
            if program != self.program and (idle := sorted(given & habits)):
                verb = "was" if len(idle) == 1 else "were"
                yield f"--habit {in_words(idle)} {verb} ignored, since {program}'s loop does not run"

    def distributed(self) -> Trace:
        """Return the pass with the rewrites that must see its ops before they are fused, such as gathering weights."""
        return self.stored

    @abstractmethod
    def set_up(self) -> None:
        """Make what stays allocated from before the first step."""

    @abstractmethod
    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        """Return the forward and backward of one of a step's micro-batches. Those of a pipeline are never the last."""

    @abstractmethod
    def update(self) -> Update:
        """Return what follows a step's last backward."""

    def start(self) -> list[Op]:
        """Return what comes before the first step, and leaves nothing but cached blocks."""
        return []

    def zero_grad(self) -> list[Op]:
        """Return what begins each step but the first."""
        return []

    @property
    def keeps_gradients(self) -> bool:
        """Whether a later step's first micro-batch finds gradients to add to."""
        return False

    def standing(self, nbytes: int, role: Role, name: str, device: MemoryDevice = "gpu") -> int:
        """Return a new storage that is never freed."""
        self.resident.append(self.labelled(nbytes, role, name, device))
        return self.resident[-1]

    def labelled(self, nbytes: int, role: Role, name: str, device: MemoryDevice = "gpu", stream: int = 0) -> int:
        storage = self.edit.new_storage(nbytes, role, stream, device)
        self.edit.labels[storage] = Label(name)
        return storage

    @cached_property
    def accumulating(self) -> list[Op]:
        """The pass for when gradients exist already: each new one is added to the old, and freed."""
        edit, added = self.edit, dict[int, list[Op]]()
        last_ready = {gradient: index for index, gradient in self.ready.values()}
        if returns_gradients_together(self.workload):
            last_ready = dict.fromkeys(last_ready, max(last_ready.values(), default=0))
        fresh = {}
        for gradient, index in last_ready.items():
            nbytes, _, stream, device, _ = edit.storages[gradient]
            fresh[gradient] = edit.new_storage(nbytes, "temporary", stream, device)
            operands = (gradient, fresh[gradient])
            addition = self.trace.ops[index].beside(adding_kernel(nbytes), reads=operands, frees=operands[1:])
            added.setdefault(index, []).append(addition)
        return followed_by((renamed(op, fresh) for op in self.trace.ops), added)

    def warn_of_keep_grads(self) -> None:
        if self.workload.keep_grads:
            self.warnings.append(f"--keep-grads was ignored: {self.program} manages the gradients itself")
