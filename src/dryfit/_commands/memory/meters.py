"""Reads how much memory a device's tensors take."""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from dryfit._capture import torch_private


class Meter(Protocol):
    """A reader of a device's memory use. Its peaks count from when it was entered."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: Any) -> None: ...
    def now(self) -> tuple[int, int]: ...  # allocated, reserved
    def peaks(self) -> tuple[int, int]: ...


def meter_for(device: torch.device, existing: Iterable[Tensor], held_bytes: int = 0) -> Meter:
    return AllocatorMeter(device, held_bytes) if device.type == "cuda" else StorageMeter(device, existing)


class AllocatorMeter:
    """A meter that reads CUDA's allocator, and leaves out `held_bytes` that are not the run's."""

    def __init__(self, device: torch.device, held_bytes: int = 0) -> None:
        self._device, self._held_bytes = device, held_bytes

    def __enter__(self) -> Self:
        torch.cuda.reset_peak_memory_stats(self._device)
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def now(self) -> tuple[int, int]:
        return self._read("current")

    def peaks(self) -> tuple[int, int]:
        return self._read("peak")

    def _read(self, moment: str) -> tuple[int, int]:
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated, reserved = (statistics[kind]["all"][moment] for kind in ("allocated_bytes", "reserved_bytes"))
        return allocated - self._held_bytes, reserved - self._held_bytes


class StorageMeter(torch_private.DispatchMode):
    """A meter that counts each storage that an op reads or makes, until it is freed. It misses kernels' scratch."""

    def __init__(self, device: torch.device, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self._device_type = device.type
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._bytes = self._peak_bytes = 0
        self._count(list(existing))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._count(torch_private.tree_leaves((args, kwargs, result)))
        return result

    def now(self) -> tuple[int, int]:
        return self._bytes, self._bytes

    def peaks(self) -> tuple[int, int]:
        return self._peak_bytes, self._peak_bytes

    def _count(self, values: list[Any]) -> None:
        for value in values:
            is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
            if is_plain and value.device.type == self._device_type and not value.is_nested:
                storage = value.untyped_storage()  # torch keeps this object for as long as the storage lives
                key, nbytes = id(storage), storage.nbytes()
                before, watch = self._live.get(key) or (0, weakref.ref(storage, lambda _, key=key: self._free(key)))  # type: ignore[misc]
                self._live[key] = (nbytes, watch)
                self._bytes += nbytes - before
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def _free(self, key: int) -> None:
        self._bytes -= self._live.pop(key)[0]
