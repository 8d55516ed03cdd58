"""Checks that a trace or a program is well formed. The tests run it after every rewrite."""

import math
from collections.abc import Iterable, Iterator

from dryfit._ir.collectives import group_of
from dryfit._ir.flops import factor_positions
from dryfit._ir.kinds import kind_of
from dryfit._ir.program import Program
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._ir.trace import GRADIENT_READY, HOST, NO_CALL, Kernel, Op, TensorSpec, Trace
from dryfit._workload.mesh import AXES, Group, Mesh, mesh_of


class MalformedTrace(AssertionError):
    """A trace breaks a rule of the IR, which is a bug in whatever made it."""


def verify_trace(trace: Trace, *, has_lifetimes: bool = True, is_stage: bool = False) -> None:
    """Raise MalformedTrace at the first broken rule.

    A fused trace no longer has lifetimes to check. A pipeline stage may use and free storages that another stage makes.
    """
    _raise_first(_table_faults(trace))
    _raise_first(_op_faults(trace, trace.ops, mesh_of(trace.workload)))
    if has_lifetimes:
        received = _made_elsewhere(trace, trace.ops) if is_stage else set()
        _raise_first(_lifetime_faults(trace, trace.ops, set(trace.resident), set(), received))


def verify_program(program: Program, *, has_lifetimes: bool = True, is_stage: bool = False) -> None:
    """Raise MalformedTrace at the first broken rule in the first step or in two later ones."""
    trace = program.trace
    _raise_first(_table_faults(trace))
    for part in program.first_step + program.later_step:
        _raise_first(_op_faults(trace, part.ops, program.mesh))
    if has_lifetimes:
        alive = set(trace.resident)
        received = _made_elsewhere(trace, [op for part in program.first_step for op in part.ops]) if is_stage else set()
        for part in program.first_step + 2 * program.later_step:
            # What an earlier pass left, such as its outputs, is replaced when it is allocated again.
            _raise_first(_lifetime_faults(trace, part.ops, alive, alive.difference(trace.resident), received))


def _made_elsewhere(trace: Trace, ops: list[Op]) -> set[int]:
    made_here = {*trace.resident, *(storage for op in ops for storage in op.allocates)}
    return {number for number, storage in enumerate(trace.storages) if storage.role != "weight"} - made_here


def _raise_first(faults: Iterable[str]) -> None:
    for fault in faults:
        raise MalformedTrace(fault)


def _describe(trace: Trace, index: int, op: Op) -> str:
    return f"Op {index} ({op.kernel.name}, {op.phase}, in {trace.module_name(op) or 'the root'})"


def _table_faults(trace: Trace) -> Iterator[str]:
    storages = range(len(trace.storages))
    for number, storage in enumerate(trace.storages):
        if storage.nbytes < 0:
            yield f"Storage {number} has {storage.nbytes} bytes"
    if len(set(trace.resident)) < len(trace.resident) or not all(number in storages for number in trace.resident):
        yield "A resident storage is missing, or is listed twice"
    resident = set(trace.resident)
    for name, spec, number in trace.parameters:
        if number not in resident:
            yield f"The parameter {name} is not resident"
        elif not spec.is_possible or trace.storages[number].nbytes < _least_bytes(trace, spec, number):
            yield f"The parameter {name}, {spec}, does not fit its {trace.storages[number].nbytes} bytes"


def _op_faults(trace: Trace, ops: list[Op], mesh: Mesh) -> Iterator[str]:
    storages, weights = range(len(trace.storages)), {parameter.storage for parameter in trace.parameters}
    checked: set[Kernel] = set()
    for index, op in enumerate(ops):
        if not NO_CALL <= op.call < len(trace.calls):
            yield f"Op {index} belongs to a call that does not exist"
        faults = list(_kernel_faults(op.kernel, mesh)) if op.kernel not in checked else []
        checked.add(op.kernel)
        used = [storage for storage in op.reads + op.writes if storage != HOST]
        if not all(storage in storages for storage in (*used, *op.allocates, *op.frees)):
            faults.append("names a storage that does not exist")
        elif op.kernel is GRADIENT_READY:
            if len(op.reads) != 1 or len(op.writes) != 1 or op.reads[0] not in weights:
                faults.append("does not name one weight and its gradient")
        elif op.kernel.trait != "marker" and not faults:
            faults += _operand_faults(trace, op)
        if op.stream == "communication" and kind_of(op.kernel) != "communication":
            faults.append("computes on the communication stream")
        if op.stream == "transfer" and "pinned" not in op.kernel.arguments:
            faults.append("computes on the transfer stream")
        yield from (f"{_describe(trace, index, op)} {fault}" for fault in faults)


def _kernel_faults(kernel: Kernel, mesh: Mesh) -> Iterator[str]:
    if len(kernel.inputs) != len(kernel.input_names):
        yield "has inputs without names"
    for spec in kernel.inputs + kernel.outputs:
        if not spec.is_possible or min(spec.strides, default=0) < 0:
            yield f"has the impossible operand {spec}"
            return
    if kind_of(kernel) == "communication":
        group = group_of(kernel)
        if not group.axes or not set(group.axes) <= set(AXES):
            yield f"runs along {group.axes}, which are not axes of a mesh"
        elif group.ranks < 2 or not _lies_within(group, mesh.group(*group.axes)):
            yield f"runs among {group}, which is not part of {mesh}"
    elif factors := factor_positions(kernel):
        left, right = (kernel.inputs[position].shape for position in factors)
        if len(left) == len(right) > 1 and "offs" not in kernel.input_names:
            if left[:-2] != right[:-2] or left[-1] != right[-2]:
                yield f"multiplies {left} by {right}"
            elif kernel.outputs[0].shape[-2:] != (left[-2], right[-1]):
                yield f"makes {kernel.outputs[0].shape} of {left} and {right}"
    elif kernel.trait == "pointwise" and len(kernel.outputs) == 1:
        shape = kernel.outputs[0].shape
        for spec in kernel.inputs:
            if any(own not in (1, size) for own, size in zip(spec.shape[::-1], shape[::-1], strict=False)):
                yield f"cannot broadcast {spec.shape} to {shape}"


def _lies_within(group: Group, whole: Group) -> bool:
    """Whether a group is some neighbouring ranks of another, or every so many of them, as hold the same experts."""
    return group.stride % whole.stride == 0 and whole.ranks * whole.stride % (group.ranks * group.stride) == 0


def _operand_faults(trace: Trace, op: Op) -> Iterator[str]:
    """Ops that a rewrite adds may name only the storages that order them, and not one for each operand."""
    kernel = op.kernel
    if kernel.name.startswith("dryfit.") or not op.writes:
        return
    if (len(op.reads), len(op.writes)) != (len(kernel.inputs), len(kernel.outputs)):
        yield "does not have one storage for each operand"
        return
    for storage, spec in zip(op.reads + op.writes, kernel.inputs + kernel.outputs, strict=True):
        if trace.workload.compile and not trace.storages[storage].nbytes:  # it exists only inside a fused kernel
            continue
        if storage != HOST and trace.storages[storage].nbytes < _least_bytes(trace, spec, storage):
            yield f"reaches past the {trace.storages[storage].nbytes} bytes of storage {storage} with {spec}"


def _least_bytes(trace: Trace, spec: TensorSpec, storage: int) -> int:
    """Return the bytes from a tensor's first element to its last. A quantized weight needs only a bit for each."""
    if not spec.numel:
        return 0
    elements = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    if trace.storages[storage].role in ("weight", "reference") and (trace.workload.quant or checkpoint_method(trace)):
        matrix = min(elements, math.prod(spec.shape[-2:]))  # a product may pick one expert many times
        return matrix // 8 - trace.storages[storage].unsharded_bytes
    return elements * spec.item_bytes


def _lifetime_faults(
    trace: Trace, ops: list[Op], alive: set[int], replaceable: set[int], received: set[int]
) -> Iterator[str]:
    """Play the ops on the set of live storages. Each one in `replaceable` may be allocated once while it is alive."""
    for index, op in enumerate(ops):
        for storage in op.allocates:
            if storage in alive and storage not in replaceable:
                yield f"{_describe(trace, index, op)} allocates storage {storage}, which is alive"
            replaceable.discard(storage)
            alive.add(storage)
        for storage in op.reads + op.writes if op.kernel.trait != "marker" or op.kernel is GRADIENT_READY else ():
            if storage != HOST and storage not in alive and storage not in received:
                yield f"{_describe(trace, index, op)} uses storage {storage}, which is not alive"
        for storage in op.frees:
            if storage not in alive and storage not in received:
                yield f"{_describe(trace, index, op)} frees storage {storage}, which is not alive"
            alive.discard(storage)
