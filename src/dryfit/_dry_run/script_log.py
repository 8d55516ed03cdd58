"""The log of a dry run, which tells the GPU's tensors from the others that have no storage.

Three kinds of tensor are on torch's meta device. A storage's cell says which device it stands for:
    cuda    it is on the GPU, and the ops on it are recorded
    cpu     it is hollow: a large weight or result on the host, whose content is never needed
    meta    the script itself asked for the meta device
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from dryfit._capture.log import Log
from dryfit._capture.values import Cell, cell_of
from dryfit._dry_run.script_lines import ScriptLines
from dryfit._dry_run.stand_ins import stand_in_for
from dryfit._estimate.allocator import rounded_bytes
from dryfit._ir.kinds import kind_of, waits_for_gpu
from dryfit._ir.script_record import NO_LINE, Repeat
from dryfit._ir.trace import HOST, LIFETIME, Kernel, Role

CPU, META = torch.device("cpu"), torch.device("meta")
SYNCHRONIZE = Kernel("dryfit.synchronize")
_ON_META = -2  # as HOST is, for a tensor that is really meant to be on the meta device
_DESTINATION: ContextVar[torch.device | None] = ContextVar("destination", default=None)
_COPIES = ("aten._to_copy", "aten.copy_")
_OPS_BETWEEN_COLLECTIONS = 50_000


class ScriptLog(Log):
    def __init__(self) -> None:
        super().__init__()
        self.lines = ScriptLines()
        self.storage_lines: list[int] = []
        self.current_stream: Callable[[], int] = lambda: 0
        self.storage_streams: list[int] = []
        self.sync_lines: dict[int, int] = {}
        self.early_starts: dict[int, int] = {}
        self.repeats: list[Repeat] = []
        self.gpu_indices: set[int] = set()
        self.warnings: list[str] = []
        self.assumptions: list[str] = []
        self.allocated_bytes = self.peak_allocated_bytes = 0

    @contextmanager
    def placing(self, device: torch.device | None) -> Iterator[None]:
        """Put the tensors that the block makes on this device, whatever their operands are on."""
        earlier = _DESTINATION.set(device)
        try:
            yield
        finally:
            _DESTINATION.reset(earlier)

    def storage_of(self, tensor: Tensor, role: Role | None = None) -> int:
        if tensor.is_meta and (device := cell_of(tensor).device) is not None and device.type != "cuda":
            return _ON_META if device == META else HOST
        return super().storage_of(tensor, role)

    def append(self, kernel: Kernel, reads: tuple[int, ...], outputs: Iterable[Tensor] = ()) -> None:
        """Record an op if it touches the GPU. Either way, give its new tensors their device."""
        outputs, reads_gpu = list(outputs), max(reads, default=HOST) >= 0
        device = _DESTINATION.get() or (None if reads_gpu or not reads else META if _ON_META in reads else CPU)
        if device is not None:
            for cell in (cell_of(tensor) for tensor in outputs if tensor.is_meta):
                if cell.owner is None and cell.device is None:
                    cell.device = device
        on_gpu = [self._is_on_gpu(tensor) for tensor in outputs]
        if not (reads_gpu or any(on_gpu) or not (reads or outputs)):
            return
        if kernel.name in _COPIES and not any(on_gpu):
            if device != META and not kernel.arguments.get("non_blocking"):
                self.synchronize()
            return
        if reads_gpu and HOST in reads:
            refuse_mixed_devices(kernel)
        if waits_for_gpu(kernel):
            self.sync_lines[len(self.ops)] = self.lines.running_number()
        reads = tuple(max(storage, HOST) for storage in reads) if _ON_META in reads else reads
        super().append(kernel, reads, outputs if all(on_gpu) else _with_host_tensors(outputs, on_gpu))
        if kernel.name == _COPIES[0] and not reads_gpu:
            self.roles.update(dict.fromkeys(self.ops[-1].allocates, "input"))
        if not len(self.ops) % _OPS_BETWEEN_COLLECTIONS:
            gc.collect(1)

    def synchronize(self) -> None:
        """Record that the host waits for the GPU."""
        self.append(SYNCHRONIZE, ())

    def count_host_op(self) -> None:
        """Count nothing, since a script's data loading is bounded by the time limit."""

    def count_guess(self) -> int:
        """Count nothing, since `Branches` ends a script's loops."""
        return 0

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        return stand_in_for(self, tensor)

    def resized(self, tensor: Tensor) -> None:
        if self.has(tensor):
            super().resized(tensor)

    def reallocate(self, tensor: Tensor) -> None:
        """Record that a storage was resized by hand, which gives it another block and loses its content."""
        cell = cell_of(tensor)
        cell.recipe = None
        if cell.owner is self:
            earlier, cell.owner = cell.storage, None
            self.append(LIFETIME, (), [tensor])
            self.freed(earlier)
            self.storage_lines[cell.storage] = self.storage_lines[earlier]
            self.roles |= {cell.storage: self.roles[earlier]} if earlier in self.roles else {}

    def add_empty_storage(self) -> int:
        self.storage_bytes.append(0)
        self.storage_lines.append(NO_LINE)
        self.storage_streams.append(0)
        return len(self.storage_bytes) - 1

    def freed(self, storage: int) -> None:
        self.allocated_bytes -= rounded_bytes(self.storage_bytes[storage])
        super().freed(storage)

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        return tensor.is_meta and ((device := cell_of(tensor).device) is None or device.type == "cuda")

    def _adopt(self, cell: Cell, tensor: Tensor) -> int:
        storage = super()._adopt(cell, tensor)
        self.storage_lines.append(self.lines.running_number())
        self.storage_streams.append(self.current_stream())
        if cell.device is not None:
            self.gpu_indices.add(cell.device.index)
        self.allocated_bytes += rounded_bytes(self.storage_bytes[storage])
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
        return storage


def refuse_mixed_devices(kernel: Kernel) -> None:
    """Raise as torch does for a layer whose weights and input are apart. Many other ops do take host operands."""
    if kind_of(kernel) in ("matmul", "convolution") or kernel.name == "aten.embedding":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {kernel.name} got both cuda and cpu")


_ANY_HOST_TENSOR = torch.empty(0)


def _with_host_tensors(outputs: list[Tensor], on_gpu: list[bool]) -> list[Tensor]:
    return [tensor if is_on_gpu else _ANY_HOST_TENSOR for tensor, is_on_gpu in zip(outputs, on_gpu, strict=True)]
