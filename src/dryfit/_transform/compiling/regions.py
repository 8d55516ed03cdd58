"""Says which graph of torch.compile each op lies in, and which ops Inductor writes kernels for."""

from functools import lru_cache

from dryfit._ir.kinds import kind_of, waits_for_gpu
from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import Kernel, Op, Trace
from dryfit._transform.expert_parallel import READ_COUNTS
from dryfit._workload.habits.recomputation import RecomputationHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

_FUSABLE_KINDS = ("reduction", "norm", "softmax", "pooling", "copy", "gather", "elementwise", "fill")
EAGER = -1
# These take a forward op's input only for its shape, which a graph knows.
_SHAPE_ONLY = ("aten.nll_loss_backward", "aten.max_pool2d_with_indices_backward", "aten.avg_pool2d_backward")


@lru_cache(maxsize=2**14)
def is_fusable(kernel: Kernel) -> bool:
    """Return whether Inductor generates this op's code. Others call a library, or are someone's own kernel."""
    return kind_of(kernel) in _FUSABLE_KINDS and not kernel.name.startswith("dryfit.")


def values_read(op: Op) -> tuple[int, ...]:
    """Return the storages whose values a compiled op needs."""
    if op.kernel.name in _SHAPE_ONLY:
        return tuple(s for s, name in zip(op.reads, op.kernel.input_names, strict=True) if name != "self")
    return op.reads


def compiles_blocks_only(trace: Trace) -> bool:
    return RecomputationHabits.of(trace.workload).compile_scope == "blocks"


def graphs_of_modules(trace: Trace) -> list[int]:
    """Return, for each module, the block that it is compiled with, or else the root, or EAGER.

    torchtitan, which compiles by block, leaves the dispatch of tokens to their experts outside any graph.
    """
    blocks = blocks_of_modules(trace)
    if not compiles_blocks_only(trace):
        return blocks
    experts = {index for index, module in enumerate(trace.modules) if "experts" in module.name.split(".")}
    eager = experts | {trace.modules[index].parent for index in experts}
    return [EAGER if block == ROOT or index in eager else block for index, block in enumerate(blocks)]


def returns_gradients_together(workload: Workload) -> bool:
    """Return whether one backward graph makes all the gradients before any is added. DDP and FSDP break the graph."""
    mesh = mesh_of(workload)
    is_one_graph = mesh.replicas == mesh.pipeline == 1 and not mesh.policy.gradients.is_sharded
    return workload.compile and is_one_graph and RecomputationHabits.of(workload).compile_scope == "model"


def _checkpointed_by_transformers(trace: Trace, graphs: list[int]) -> set[int]:
    """Return the blocks whose checkpoints break a whole model's graph if the `kernels` package is installed."""
    is_checkpointed = trace.workload.checkpointing or trace.workload.recompute
    if not is_checkpointed or compiles_blocks_only(trace) or "attention_heads" not in trace.facts:
        return set()
    return set(graphs) - {ROOT}


class Regions:
    """Each block is a region, and so is the rest of the model if that is compiled too.

    A whole model's graph is thus cut at its blocks' ends. That changes little, since the tensor that crosses there is
    saved either way, and it lets identical blocks come out alike.
    """

    def __init__(self, trace: Trace) -> None:
        self.blocks, graphs = blocks_of_modules(trace), graphs_of_modules(trace)
        # A pipeline may be cut anywhere outside the blocks, and what crosses a cut must exist.
        eager = {ROOT} if mesh_of(trace.workload).pipeline > 1 else set()
        waiting = {kernel for kernel in {op.kernel for op in trace.ops} if waits_for_gpu(kernel)}
        waiting.discard(READ_COUNTS)  # trainers compile around the experts' exchange
        # A value that the host reads breaks the graph. Inside a loop or a checkpoint, dynamo then runs it all eagerly.
        self.broken = {graphs[trace.module_of(op)] for op in trace.ops if op.kernel in waiting} - {ROOT, EAGER}
        self.unsure = _checkpointed_by_transformers(trace, graphs)
        eager |= self.unsure
        units = (graphs[call.module] for call in trace.calls)
        self._of_call = [*(EAGER if unit in eager or unit in self.broken else unit for unit in units), EAGER]

    def of(self, op: Op) -> int:
        return self._of_call[op.call]  # NO_CALL, which is -1, has the last

    @property
    def are_all_eager(self) -> bool:
        return set(self._of_call) == {EAGER}
