"""The running record of a trace: each op with its module and phase, and each storage's allocation and release."""

import bisect
import gc
import sys
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from dryfit._capture import torch_private
from dryfit._capture.assumptions import Assumed
from dryfit._capture.operators import spec_of
from dryfit._capture.values import Cell, cell_of, existing_cell
from dryfit._ir.trace import (
    ENTER,
    EXIT,
    GRADIENT_READY,
    HOST,
    LIFETIME,
    NO_CALL,
    NO_NODE,
    Call,
    Kernel,
    Op,
    Parameter,
    Phase,
    Role,
)

MAX_TRACE_OPS = 4_000_000


class TooManyOps(BaseException):
    """The trace passed MAX_TRACE_OPS. It is a BaseException, so that no `except Exception` lets the run go on."""


class OpPattern(NamedTuple):
    """An op whose storages are places in a list."""

    kernel: Kernel
    reads: list[int]
    writes: list[int]
    allocates: list[int]
    frees: list[int]


class Log:
    def __init__(self) -> None:
        self.phase: Phase = "forward"
        self.ops = [Op(LIFETIME, self.phase)]
        self.storage_bytes: list[int] = []
        self.roles: dict[int, Role] = {}
        self.resident: list[int] = []
        self.parameters: list[Parameter] = []
        self.outside_parameters: list[Parameter] = []  # met during the run, and owned by no tracked module
        self.calls: list[Call] = []
        self.open_calls: list[int] = []
        self.assumed: dict[Assumed, int] = {}  # with the call that first relied on it
        self._is_open = True
        self._gradient_hooks: list[RemovableHandle] = []
        self._op_count = 0
        self._imported_modules = len(sys.modules)
        self._guesses: Counter[int] = Counter()
        self._forward_nodes: list[int] = []
        self._forward_calls: list[int] = []

    @property
    def call(self) -> int:
        return self.open_calls[-1] if self.open_calls else NO_CALL

    def close(self) -> None:
        """Stop recording, and take the log's hooks off the parameters."""
        self._is_open = False
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def assume(self, *assumptions: Assumed) -> None:
        for assumed in assumptions:
            self.assumed.setdefault(assumed, self.call)

    def count_guess(self) -> int:
        """Count a read of an unknown value, and return the current module call's total."""
        self._guesses[self.call] += 1
        return self._guesses[self.call]

    def count_op(self) -> None:
        """Count an op towards the limit."""
        self._op_count += 1
        if self._op_count > MAX_TRACE_OPS:
            raise TooManyOps(f"more than {MAX_TRACE_OPS:,} ops")

    def count_host_op(self) -> None:
        """Count an op that is not kept, since a loop may have no others."""
        self.count_op()

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the values that an unknown tensor is read as."""
        self.assume(Assumed.NUMBER)
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")

    def storage_of(self, tensor: torch.Tensor, role: Role | None = None) -> int:
        """Return the index of the tensor's storage. One that no recorded op made is added as resident."""
        if not tensor.is_meta:
            return HOST
        cell = cell_of(tensor)
        if cell.owner is not self:
            self.resident.append(self._adopt(cell, tensor))
        if role is not None:
            self.roles.setdefault(cell.storage, role)
        return cell.storage

    def has(self, tensor: torch.Tensor) -> bool:
        cell = existing_cell(tensor)
        return cell is not None and cell.owner is self

    def add_parameter(self, name: str, parameter: torch.Tensor, *, is_outside: bool = False) -> None:
        listed = self.outside_parameters if is_outside else self.parameters
        weight = self.storage_of(parameter, "weight")  # kept, since a forward that casts a module gives it another
        listed.append(Parameter(name, spec_of(parameter), weight))
        if parameter.requires_grad:
            self._gradient_hooks.append(
                parameter.register_post_accumulate_grad_hook(partial(self._gradient_ready, weight))
            )

    def _gradient_ready(self, weight: int, parameter: torch.Tensor) -> None:
        with torch_private.without_function_modes():
            if parameter.grad is not None:
                self.roles[self.storage_of(parameter.grad)] = "gradient"
                self.append(GRADIENT_READY, (weight,), [parameter.grad])

    def append(self, kernel: Kernel, reads: tuple[int, ...], outputs: Iterable[torch.Tensor] = ()) -> None:
        self.count_op()
        self._collect_after_imports()
        writes, allocates = [], []
        for tensor in outputs:
            if not tensor.is_meta:
                writes.append(HOST)
                continue
            cell = cell_of(tensor)
            if cell.owner is not self:
                allocates.append(self._adopt(cell, tensor))
            writes.append(cell.storage)
        phase, call, node = self._position(kernel)
        self.ops.append(Op(kernel, phase, call, reads, tuple(writes), tuple(allocates), (), node))

    def repeat(self, patterns: list[OpPattern], operands: list[int], allocated_bytes: list[int]) -> list[int]:
        """Append ops that add no autograd node. Return their storages: the operands, and a new one for each size."""
        self._collect_after_imports()
        first = len(self.storage_bytes)
        self.storage_bytes += allocated_bytes
        storages = [*operands, *range(first, len(self.storage_bytes))]
        at = storages.__getitem__
        phase, call, node = self._position(patterns[0].kernel)
        for kernel, reads, writes, allocates, frees in patterns:
            self.count_op()
            used = tuple(map(at, reads)), tuple(map(at, writes)), tuple(map(at, allocates)), tuple(map(at, frees))
            self.ops.append(Op(kernel, phase, call, *used, node))
        return storages

    def resized(self, tensor: torch.Tensor) -> None:
        storage = self.storage_of(tensor)
        if storage != HOST:
            self.storage_bytes[storage] = max(self.storage_bytes[storage], tensor.untyped_storage().nbytes())

    def freed(self, storage: int) -> None:
        if self._is_open:
            self.ops[-1].frees += (storage,)

    def enter(self, call: Call, inputs: tuple[int, ...]) -> None:
        self.open_calls.append(len(self.calls))
        self.calls.append(call)
        self.append(ENTER, inputs)

    def exit(self, outputs: list[torch.Tensor]) -> None:
        module, input_shapes, _ = self.calls[self.call]
        self.calls[self.call] = Call(module, input_shapes, tuple([tuple(tensor.shape) for tensor in outputs]))
        self.append(EXIT, tuple(map(self.storage_of, outputs)))
        self.open_calls.pop()

    def _collect_after_imports(self) -> None:
        """Collect garbage after a lazy import, whose frame can keep every caller's tensors alive in a cycle."""
        if len(sys.modules) != self._imported_modules:
            self._imported_modules = len(sys.modules)
            gc.collect(0)  # the collector is paused, so all that the run made is still young

    def _adopt(self, cell: Cell, tensor: torch.Tensor) -> int:
        cell.owner, cell.storage = self, len(self.storage_bytes)
        self.storage_bytes.append(tensor.untyped_storage().nbytes())
        return cell.storage

    def _position(self, kernel: Kernel) -> tuple[Phase, int, int]:
        """Return the phase, the module call and the autograd node that the running op belongs to."""
        if self.phase != "backward" or self.open_calls or torch.is_grad_enabled():
            node = torch_private.newest_autograd_node()
            if kernel.trait == "marker":
                node = NO_NODE
            elif not self._forward_nodes or node > self._forward_nodes[-1]:
                self._forward_nodes.append(node)
                self._forward_calls.append(self.call)
            if self.phase != "backward":
                return self.phase, self.call, node
            return "recompute", self.call if self.open_calls else self._call_of_running_node()[0], node
        return ("backward", *self._call_of_running_node())

    def _call_of_running_node(self) -> tuple[int, int]:
        node = torch_private.running_autograd_node()
        found = len(self._forward_nodes) if node is None else bisect.bisect_left(self._forward_nodes, node)
        if node is None or found == len(self._forward_nodes):  # accumulating a gradient has no forward op
            return (self.ops[-1].call if self.ops[-1].phase == "backward" else NO_CALL), NO_NODE
        return self._forward_calls[found], self._forward_nodes[found]
