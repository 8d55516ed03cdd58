"""The steps from a trace to a program, remembered so that predictions for several GPUs or meshes make each once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from dryfit._hardware.gpus import Gpu
from dryfit._ir.folding import unfolded
from dryfit._ir.program import Program
from dryfit._ir.quantization_facts import checkpoint_method, lacking_formats
from dryfit._ir.trace import Trace
from dryfit._transform.program import as_stored, loop_of
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import mesh_of

if TYPE_CHECKING:
    from dryfit._pipeline.chain import Chain

_MOST_KEPT_OPS = 1_200_000  # about 400 MB

Made = TypeVar("Made")


class SharedWork:
    """A cache of rewritten traces and programs. The least recently used go first."""

    def __init__(self) -> None:
        self._made: OrderedDict[Hashable, tuple[Any, int, Trace]] = OrderedDict()
        self._kept_ops = 0

    def folded_pass(self, trace: Trace) -> Trace:
        """Return one rank's pass, quantized and split by tensor parallelism, and as folded as the trace is."""
        return _labelled(self._once(("folded", pass_key(trace)), trace, lambda: as_stored(trace)), trace)

    def whole_pass(self, trace: Trace) -> Trace:
        """Return one rank's pass with all its blocks. The rewrites have seen each repeated block only once."""
        return self._unfolded(self.folded_pass(trace))

    def program(self, trace: Trace, *, fusing: bool = False) -> Program:
        """Return one rank's loop over the undivided model. `fusing` applies --compile, which only timing can use."""
        fusing = fusing and trace.workload.compile
        key = ("program", program_key(trace), fusing)
        program = self._once(key, trace, lambda: loop_of(self.whole_pass(trace), fusing=fusing))
        return replace(program, trace=_labelled(program.trace, trace))

    def chain(self, trace: Trace, gpu: Gpu) -> "Chain":
        """Return the model's pieces on as many GPUs as its pipeline has stages."""
        from dryfit._pipeline.chain import Chain  # only a pipeline waits for it

        stages = mesh_of(trace.workload).pipeline
        return Chain([(self._unfolded(trace), gpu)] * stages, stored=self.whole_pass(trace), as_trainer_cuts=True)

    def _unfolded(self, trace: Trace) -> Trace:
        whole = self._once(("unfolded", id(trace.ops), id(trace.storages)), trace, lambda: unfolded(trace))
        return replace(whole, workload=trace.workload, warnings=trace.warnings)

    def _once(self, key: Hashable, source: Trace, make: Callable[[], Made]) -> Made:
        """Keys hold the identity of `source`'s ops, so an entry keeps it alive."""
        if key not in self._made:
            made: Any = make()
            ops = sum(len(part.ops) for part in made.later_step) if isinstance(made, Program) else len(made.ops)
            self._made[key] = (made, ops, source)
            self._kept_ops += ops
            while self._kept_ops > _MOST_KEPT_OPS and len(self._made) > 1:
                self._kept_ops -= self._made.popitem(last=False)[1][1]
        self._made.move_to_end(key)
        found: Made = self._made[key][0]
        return found


def pass_key(trace: Trace) -> Hashable:
    """Return a value that is equal for traces whose ranks run the same pass, whatever loop is around it."""
    workload, mesh = trace.workload, mesh_of(trace.workload)
    is_quantized = workload.quant or checkpoint_method(trace)
    quantization = is_quantized and (workload.quant, mesh.sharding)  # some formats cannot be sharded
    experts = mesh.expert > 1 and mesh.expert_group
    splitting = (mesh.tensor, mesh.context, experts, workload.sequence_parallel, SplittingHabits.of(workload))
    formats = (workload.precision, workload.fp8, quantization, lacking_formats(trace))
    compiling = (workload.compile, workload.compile and mesh.pipeline > 1, workload.fp8 and mesh.sharding)
    return id(trace.ops), trace.warnings, formats, splitting, compiling, "activations" in workload.offload


def program_key(trace: Trace) -> Hashable:
    """Return a value that is equal for traces whose ranks run the same program, whatever GPU they run it on."""
    on_any_gpu = trace.workload.replace(gpu=None, gpus_per_node=8, network=None)
    return id(trace.ops), trace.warnings, lacking_formats(trace), on_any_gpu


def _labelled(rewritten: Trace, trace: Trace) -> Trace:
    return replace(rewritten, workload=trace.workload)
