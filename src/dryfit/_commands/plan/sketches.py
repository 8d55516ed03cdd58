"""Censuses of a model in each way that it can be traced, and their kernels' times on each card."""

from collections.abc import Callable, Hashable
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.census import Census, Peaks, Unit, census_of, kernel_toward
from dryfit._estimate.speed import POWER_SHARES
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.host import host_units
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import host_unit_seconds, times_on
from dryfit._hardware.gpus import Gpu
from dryfit._ir.trace import Kernel, Trace
from dryfit._transform.fusion import fuse
from dryfit._transform.program import as_stored
from dryfit._workload.workload import Workload

ShallowTrace = Callable[[Workload], Trace]

_SMALL, _LARGE = 2, 4  # the batches that are traced; batch 1 runs other ops


class PassTimes(NamedTuple):
    """One micro-batch on one card, without any collective."""

    forward_seconds: float
    backward_seconds: float
    host_seconds: float
    powered_seconds: float  # weighted by the share of the card's power that each kernel draws


class Weights(NamedTuple):
    """The whole model's, before any sharding. The last two count only those that are trained."""

    stored_bytes: float
    trained_bytes: float
    updated_bytes: float  # what the optimizer works on, which under FSDP's mixed precision is fp32
    elements: float
    tensors: float


@lru_cache(maxsize=256)
def weights_of(units: tuple[Unit, ...], has_master: bool) -> Weights:
    trained_bytes = sum(unit.trained_bytes * unit.copies for unit in units)
    elements = sum(unit.trained_elements * unit.copies for unit in units)
    return Weights(
        stored_bytes=sum(unit.stored_bytes * unit.copies for unit in units),
        trained_bytes=trained_bytes,
        updated_bytes=4 * elements if has_master else trained_bytes,
        elements=elements,
        tensors=sum(unit.tensors * unit.copies for unit in units),
    )


class Sketch:
    """One pass at one batch."""

    def __init__(self, census: Census, toward: tuple[Census, float] | None = None) -> None:
        self._base, self._toward = census, toward
        self.census = census.sizes_toward(*toward) if toward else census
        self.peaks: Peaks = self.census.peaks

    @cached_property
    def kernels(self) -> list[Kernel]:
        if self._toward is None:
            return self._base.kernels
        other, share = self._toward
        return [kernel_toward(a, b, share) for a, b in zip(self._base.kernels, other.kernels, strict=True)]

    @cached_property
    def identities(self) -> list[Hashable]:
        """Sketches share most of their kernels, as equal objects that are not the same one."""
        return [hash(_identity(kernel)) for kernel in self.kernels]

    def _extrapolated(self, figures: Callable[[Census], Any]) -> Any:
        own = figures(self._base)
        return own if self._toward is None else own + self._toward[1] * (figures(self._toward[0]) - own)

    @cached_property
    def product_flops(self) -> list[float]:
        """In forward and in backward."""
        return list(self._extrapolated(lambda census: census.product_flops).tolist())

    @cached_property
    def all_reduces(self) -> list[list[float]]:
        """Tensor parallelism's all-reduces: the bytes, and how many run in forward and in backward."""
        return list(self._extrapolated(lambda census: census.all_reduces).tolist())


def _identity(kernel: Kernel) -> Hashable:
    if kernel.trait in ("marker", "view"):
        return kernel.name
    layouts = tuple(spec[:3] for spec in kernel.inputs + kernel.outputs)
    return kernel.name, layouts, repr(kernel.arguments)


class Sketches:
    def __init__(self, shallow_trace: ShallowTrace, *, batch_is_fixed: bool) -> None:
        self._trace, self._batch_is_fixed = shallow_trace, batch_is_fixed
        self._censuses: dict[Any, Census | DryfitError] = {}
        self._sketches: dict[Any, Sketch] = {}
        self._pairs: dict[int, tuple[Census, Census] | None] = {}
        self._kernel_costs: dict[Device, dict[Hashable, tuple[float, float, float]]] = {}

    def _census(self, workload: Workload) -> Census:
        trace = self._trace(workload)
        key = (id(trace.ops), trace.workload.gpus, trace.workload.parallel)
        if key not in self._censuses:
            try:
                stored = as_stored(trace)
                self._censuses[key] = census_of(stored, fuse(stored) if workload.compile else stored)
            except DryfitError as error:
                self._censuses[key] = error
        if isinstance(census := self._censuses[key], DryfitError):
            raise census
        return census

    def family(self, workload: Workload) -> Callable[[int], Sketch]:
        """The sketch at any batch. It raises if the model cannot run this way."""

        @cache
        def traced(batch: int) -> Sketch:
            census = self._census(workload.replace(batch=batch))
            return self._sketches.get(id(census)) or self._sketches.setdefault(id(census), Sketch(census))

        if self._batch_is_fixed:
            return traced
        small, large = (self._census(workload.replace(batch=batch)) for batch in (_SMALL, _LARGE))
        if id(small) not in self._pairs:
            self._pairs[id(small)] = small.lined_up_with(large)
        if (pair := self._pairs[id(small)]) is None:
            return traced
        small, large = pair

        def extrapolated(batch: int) -> Sketch:
            if (id(small), batch) not in self._sketches:
                self._sketches[id(small), batch] = Sketch(small, (large, (batch - _SMALL) / (_LARGE - _SMALL)))
            return self._sketches[id(small), batch]

        return extrapolated

    def times(self, sketch: Sketch, workload: Workload, gpu: Gpu) -> PassTimes:
        device, constants = Device.running(workload, gpu), fitted_constants()
        known = self._kernel_costs.setdefault(device, {})
        new = {
            name: kernel for name, kernel in zip(sketch.identities, sketch.kernels, strict=True) if name not in known
        }
        times = times_on(new.values(), device, constants)
        for name, kernel in new.items():
            time = times[kernel]
            power = POWER_SHARES["compute" if time.is_compute_bound else "memory"]
            known[name] = (time.seconds, host_units(kernel, time, device), time.seconds * power)
        forward, backward = sketch.census.runs.T @ np.array([known[name] for name in sketch.identities])
        host_seconds = (forward[1] + backward[1]) * host_unit_seconds(workload, gpu, constants)
        return PassTimes(float(forward[0]), float(backward[0]), float(host_seconds), float(forward[2] + backward[2]))
