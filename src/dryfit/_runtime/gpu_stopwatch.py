"""Times kernels on a CUDA GPU's own clock, without the host's time to launch them."""

import statistics

import torch

from dryfit._capture import torch_private
from dryfit._runtime.sweep import Work

_HEAD_START_CYCLES = 6_000_000  # 2 to 4 ms, in which the host queues a few hundred ops
_EMPTY_TIMINGS = 9
_LEAST_SECONDS = 1e-6  # an event's clock ticks about this often


class GpuStopwatch:
    """A callable that returns the GPU's seconds for some work on the current device.

    An idle GPU would pass the first event at once, and then wait for each launch. So it is kept busy while the host
    queues the work, as it is by the layers before in a model.
    """

    def __init__(self) -> None:
        self._empty_seconds = statistics.median(_between_events(lambda: None) for _ in range(_EMPTY_TIMINGS))

    def __call__(self, work: Work) -> float:
        return max(_between_events(work) - self._empty_seconds, _LEAST_SECONDS)


def _between_events(work: Work) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch_private.keep_gpu_busy(_HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    milliseconds: float = start.elapsed_time(end)
    return milliseconds / 1e3
