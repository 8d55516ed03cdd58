"""Makes `torch.cuda` and `torch.accelerator` answer for a GPU that is not there."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import torch

from dryfit._capture.askers import PRETENCE, Pretence

FIRST_GPU = torch.device("cuda", 0)
_AMD_CAPABILITY = 94  # what ROCm's torch reports for an MI300X


def _nothing(*_: Any, **__: Any) -> None:
    return None


class Event:
    """An event that has always happened already."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = FIRST_GPU

    record = wait = synchronize = staticmethod(_nothing)

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: object) -> float:
        return 1.0  # not 0, since people divide by it


class Stream(torch.Stream):
    """A stream whose work counts as the default stream's."""

    cuda_stream = 0
    device = FIRST_GPU
    wait_stream = wait_event = synchronize = __exit__ = staticmethod(_nothing)

    def __enter__(self) -> Self:
        return self

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> Any:
        return event or Event()


_DEFAULT_STREAM = Stream(device="cpu")  # torch checks the class of a stream, and can make none on an absent GPU


def _properties(pretence: Pretence) -> SimpleNamespace:
    pretence.was_asked_which, gpu = True, pretence.gpu
    major, minor = divmod(gpu.capability or _AMD_CAPABILITY, 10)
    maker = "NVIDIA" if gpu.vendor == "nvidia" else "AMD"
    return SimpleNamespace(
        name=gpu.name if gpu.name.startswith(maker) else f"{maker} {gpu.name}",
        major=major,
        minor=minor,
        total_memory=gpu.usable_bytes,
        multi_processor_count=gpu.sms,
        L2_cache_size=int(gpu.l2_mib * 2**20),
        warp_size=32 if gpu.vendor == "nvidia" else 64,
        max_threads_per_multi_processor=2048,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.name,
        uuid="00000000-0000-0000-0000-000000000000",
    )


def _memory_stats(pretence: Pretence) -> dict[str, int]:
    figures = dict(zip(("current", "peak"), pretence.allocated_bytes(), strict=True))
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    return defaultdict(int, {f"{kind}.all.{when}": nbytes for kind in kinds for when, nbytes in figures.items()})


def _free_and_total_bytes(pretence: Pretence) -> tuple[int, int]:
    total: int = _properties(pretence).total_memory
    return max(total - pretence.allocated_bytes()[0], 0), total


_ANSWERS: dict[str, Callable[[Pretence], Any]] = {
    "is_available is_initialized": lambda _: True,
    "device_count": lambda pretence: pretence.count,
    "current_device current_device_index current_device_idx utilization": lambda _: 0,
    "current_accelerator": lambda _: torch.device("cuda"),
    "get_device_properties": _properties,
    "get_device_name": lambda pretence: _properties(pretence).name,
    "get_device_capability": lambda pretence: (_properties(pretence).major, _properties(pretence).minor),
    "is_bf16_supported": lambda _: True,  # torch counts emulation, so it says this of any GPU
    "is_tf32_supported": lambda pretence: _properties(pretence).major >= 8,
    "is_current_stream_capturing": lambda _: False,
    "mem_get_info get_memory_info": _free_and_total_bytes,
    "memory_allocated memory_reserved memory_cached": lambda pretence: pretence.allocated_bytes()[0],
    "max_memory_allocated max_memory_reserved max_memory_cached": lambda pretence: pretence.allocated_bytes()[1],
    "memory_stats": _memory_stats,
    "memory_summary": lambda pretence: f"{pretence.allocated_bytes()[0]:,} bytes are allocated",
    "current_stream default_stream": lambda _: _DEFAULT_STREAM,
    "get_rng_state": lambda _: torch.zeros(16, dtype=torch.uint8, device="cpu"),
    "get_rng_state_all": lambda pretence: [torch.zeros(16, dtype=torch.uint8, device="cpu")] * pretence.count,
    "initial_seed": lambda _: 0,
    "init synchronize empty_cache ipc_collect set_device set_device_index set_device_idx set_stream": _nothing,
    "manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all set_sync_debug_mode": _nothing,
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": _nothing,
    "reset_accumulated_memory_stats set_per_process_memory_fraction": _nothing,
    "Stream": lambda _: Stream(device="cpu"),
    "Event": lambda _: Event(),
    "stream device device_of device_index": lambda _: nullcontext(),
}


def _answering(real: Any, answer: Callable[[Pretence], Any], /, *args: Any, **kwargs: Any) -> Any:
    pretence = PRETENCE.get()
    return answer(pretence) if pretence and pretence.offers_cuda(sys._getframe(2)) else real(*args, **kwargs)


def stand_in_for(real: Any, answer: Callable[[Pretence], Any]) -> Any:
    """Return a function or a class, as `real` is, whose calls give the answer to those who are told of the GPU."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return _answering(real, answer, *args, **kwargs)

    if not isinstance(real, type):
        return wraps(real)(function)

    class Answering(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:  # a library's own subclass
                return super().__call__(*args, **kwargs)
            return _answering(real, answer, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not stand_in:
                return bool(super().__instancecheck__(instance))
            return isinstance(instance, real) or (
                type(instance) in (Stream, Event) and type(instance).__name__ == real.__name__
            )

    stand_in = Answering(real.__name__, (real,), {"__module__": real.__module__})
    return stand_in


@contextmanager
def pretending(pretence: Pretence | None) -> Iterator[None]:
    """Tell the code that `pretence` convinces that it has the GPU. Other code, and other threads, hear the truth."""
    with ExitStack() as stack:
        stack.callback(PRETENCE.reset, PRETENCE.set(pretence))
        for owner in (torch.cuda, torch.accelerator) if pretence else ():
            for names, answer in _ANSWERS.items():
                for name in filter(vars(owner).__contains__, names.split()):
                    stack.enter_context(patch.object(owner, name, stand_in_for(getattr(owner, name), answer)))
        yield
