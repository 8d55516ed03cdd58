"""FSDP's units: the groups of modules whose weights are gathered together, and whose gradients are reduced together."""

from collections import defaultdict
from typing import NamedTuple

from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import Module, Trace
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.mesh import gathers_in_16_bits

# These two facts each list the names of one unit's modules. Only a transformers model has them.
EMBEDDING_FACT = "embedding_unit"  # the input embedding, unless the head is tied to it
HEAD_FACT = "head_unit"  # the last norm, the head, and an embedding that is tied to it
GATHERED_DTYPE_FACT = "gathered_dtype"  # of a trace made under FSDP's mixed precision
LOADING_FACT = "loading_bytes"  # that each GPU holds before the weights are sharded
WIDE_SHARDS_FACT = "wide_shards"  # lists "trained" and "frozen" if such weights were fp32 before that cast


class Units(NamedTuple):
    """A model's units. Each is known by the number of its first module, and the root has whatever is left."""

    of_module: list[int]
    embedding: int | None = None
    head: int | None = None
    batch_norms: frozenset[int] = frozenset()  # which lie inside other units

    def stays_gathered(self, unit: int) -> bool:
        """Return whether a unit other than the root keeps its weights from forward until its backward is over."""
        return unit == self.head or unit in self.batch_norms

    def of_parameters(self, trace: Trace) -> list[int]:
        """Return each parameter's unit. One that several units hold belongs to the root."""
        holders: defaultdict[int, set[int]] = defaultdict(set)
        for module, unit in zip(trace.modules, self.of_module, strict=True):
            for number in module.parameters:
                holders[number].add(unit)
        return [holders[n].pop() if len(holders[n]) == 1 else ROOT for n in range(len(trace.parameters))]


def has_running_statistics(module: Module) -> bool:
    """Return whether a module is a batch norm with weights, which must have the dtype of its fp32 statistics."""
    return bool(module.parameters) and "running_mean" in module.tensor_names


def fsdp_units(trace: Trace) -> Units:
    """Return the units that accelerate makes, and under mixed precision one more for each batch norm."""
    of_module = blocks_of_modules(trace)
    embedding = head = None
    if FsdpHabits.of(trace.workload).fsdp_version > 1:  # for FSDP1 it wraps only the blocks
        embedding, head = (_carve_out(trace, of_module, fact) for fact in (EMBEDDING_FACT, HEAD_FACT))
    batch_norms: frozenset[int] = frozenset()
    if GATHERED_DTYPE_FACT in trace.facts and gathers_in_16_bits(trace.workload):
        batch_norms = frozenset(i for i, module in enumerate(trace.modules) if i and has_running_statistics(module))
        of_module = [index if index in batch_norms else unit for index, unit in enumerate(of_module)]
    return Units(of_module, embedding, head, batch_norms)


def _carve_out(trace: Trace, of_module: list[int], fact: str) -> int | None:
    """Move the modules that a fact names, with all that they contain, from the root to a new unit, and return it."""
    names, unit = trace.facts.get(fact), None
    if isinstance(names, list):  # a saved trace's facts are unchecked
        for index, module in enumerate(trace.modules[1:], start=1):
            if of_module[index] == ROOT and (module.name in names or of_module[module.parent] == unit):
                of_module[index] = unit = unit or index
    return unit
