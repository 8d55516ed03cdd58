"""Saving and loading traces. The format is JSON, described in docs/formats.md."""

import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from dryfit._base.errors import DryfitError, NewerFormat, first_problem
from dryfit._base.files import write_atomically
from dryfit._ir import trace as record
from dryfit._ir.trace import Call, Kernel, KernelChoice, Module, Op, Parameter, Phase, Role, Storage, Trace
from dryfit._ir.work import work_of
from dryfit._workload.workload import Workload

FORMAT = "dryfit-trace"
FORMAT_VERSION = 1

_MARKERS = {kernel.name: kernel for kernel in (record.ENTER, record.EXIT, record.GRADIENT_READY, record.LIFETIME)}


class _StoredOp(NamedTuple):
    kernel: NonNegativeInt
    phase: Phase
    call: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    allocates: tuple[int, ...]
    frees: tuple[int, ...]
    node: int


class _StoredStorage(NamedTuple):
    """A storage in a file. It has no device, since only captured traces are saved and theirs are all on the GPU."""

    nbytes: int
    role: Role
    stream: int = 0


class _StoredTrace(BaseModel, defer_build=True):
    format: Literal["dryfit-trace"]
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    versions: dict[str, str]
    workload: Workload
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    facts: dict[str, Any]
    kernel_choice: KernelChoice
    modules: list[Module]
    parameters: list[Parameter]
    calls: list[Call]
    storages: list[_StoredStorage]
    resident: tuple[int, ...]
    kernels: list[Kernel]
    ops: list[_StoredOp]


_CONVERTED_FIELDS = ("format", "format_version", "storages", "kernels", "ops")
_SHARED_FIELDS = [name for name in _StoredTrace.model_fields if name not in _CONVERTED_FIELDS]


def save_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    write_atomically(path, trace_text(trace))


def trace_text(trace: Trace) -> str:
    numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(op.kernel for op in trace.ops))}
    stored = _StoredTrace.model_construct(
        format="dryfit-trace",
        format_version=FORMAT_VERSION,
        storages=[_StoredStorage(storage.nbytes, storage.role, storage.stream) for storage in trace.storages],
        kernels=list(numbers),
        ops=[
            _StoredOp(numbers[op.kernel], op.phase, op.call, op.reads, op.writes, op.allocates, op.frees, op.node)
            for op in trace.ops
        ],
        **{name: getattr(trace, name) for name in _SHARED_FIELDS},
    )
    return stored.model_dump_json()


def load_trace(path: object, text: str) -> Trace:
    try:
        stored = _StoredTrace.model_validate_json(text[max(text.find("{"), 0) : text.rfind("}") + 1])
        _check_references(stored)
    except ValueError as error:
        for problem in error.errors() if isinstance(error, ValidationError) else ():
            if (problem["loc"], problem["type"]) == (("format_version",), "less_than_equal"):
                raise NewerFormat(path, f"trace format {problem['input']}") from None
        reason = first_problem(error) if isinstance(error, ValidationError) else error
        raise DryfitError(f"The trace {path} is damaged ({reason}). Make it again with `dryfit trace`.") from error
    kernels = [_MARKERS.get(kernel.name, kernel) for kernel in stored.kernels]
    ops = [Op(kernels[op.kernel], *op[1:]) for op in stored.ops]
    storages = [Storage(*storage) for storage in stored.storages]
    return Trace(ops=ops, storages=storages, **{name: getattr(stored, name) for name in _SHARED_FIELDS})


def _check_references(stored: _StoredTrace) -> None:
    """Raise ValueError unless every index and lifetime is valid, since the estimators rely on them without checking."""

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise ValueError(fault)

    storages = range(len(stored.storages))
    require(all(0 <= storage.nbytes < 2**63 for storage in stored.storages), "a storage's size is impossible")
    require(bool(stored.modules) and stored.modules[0].parent == -1, "the root module is missing")
    for index, module in enumerate(stored.modules):
        require(index == 0 or 0 <= module.parent < index, f"module {index} has no parent")
        require(all(0 <= held < len(stored.parameters) for held in module.parameters), "a parameter is missing")
    require(all(0 <= call.module < len(stored.modules) for call in stored.calls), "a module is missing")
    require(all(parameter.storage in storages for parameter in stored.parameters), "a weight has no storage")
    specs = [spec for kernel in stored.kernels for spec in kernel.inputs + kernel.outputs]
    specs += [parameter.spec for parameter in stored.parameters]
    require(all(spec.is_possible for spec in specs), "a tensor's layout is impossible")
    require(all(len(k.inputs) == len(k.input_names) for k in stored.kernels), "a kernel's inputs lack their names")
    weights = {parameter.storage for parameter in stored.parameters}
    alive = set(stored.resident)
    require(all(storage in storages for storage in alive), "a resident storage is missing")
    for index, op in enumerate(stored.ops):
        require(op.kernel < len(stored.kernels) and -1 <= op.call < len(stored.calls), f"op {index} is unknown")
        kernel, used = stored.kernels[op.kernel], op.reads + op.writes
        if kernel.name == record.GRADIENT_READY.name:
            require(len(op.reads) == len(op.writes) == 1 and op.reads[0] in weights, f"op {index} has no weight")
        elif kernel.name not in _MARKERS:
            is_matched = (len(op.reads), len(op.writes)) == (len(kernel.inputs), len(kernel.outputs))
            require(is_matched, f"op {index} does not match its kernel")
        require(all(s in storages or s == record.HOST for s in used), f"op {index} uses a missing storage")
        require(all(s in storages and s not in alive for s in op.allocates), f"op {index} allocates twice")
        alive.update(op.allocates)
        require(alive.issuperset(op.frees) and len(set(op.frees)) == len(op.frees), f"op {index} frees twice")
        alive.difference_update(op.frees)


def parse_trace(path: object, text: str) -> Trace:
    trace = load_trace(path, text)
    check_kernels(path, {op.kernel for op in trace.ops})
    return trace


def check_kernels(path: object, kernels: Iterable[Kernel]) -> None:
    """Raise an error if a kernel lacks the operands that its operator's formula needs."""
    for kernel in kernels:
        try:
            work_of(kernel)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise DryfitError(f"{path} is damaged ({kernel.name} has the wrong operands). Make it again.") from error
