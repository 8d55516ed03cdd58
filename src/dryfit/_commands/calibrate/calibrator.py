"""Times the suite of probes on this machine."""

import random
import statistics
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dryfit._capture.tracer import Tracer
from dryfit._commands.calibrate.local_gpu import Stopwatch, local_gpu
from dryfit._commands.calibrate.probes import ProbeSpec, probe_specs
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.hand_set import AUTOGRAD_COST
from dryfit._estimate.timing.host import host_units
from dryfit._estimate.timing.kernel_time import KernelTime
from dryfit._ir.trace import NO_CALL, Kernel
from dryfit._ir.work import work_of
from dryfit._models.model_spec import ModelSpec
from dryfit._results.base import basis_of
from dryfit._results.calibration import Calibration, Probe
from dryfit._runtime import devices
from dryfit._runtime.gpu_stopwatch import GpuStopwatch
from dryfit._runtime.passes import optimizer_for
from dryfit._runtime.sweep import Clock, Work, timed
from dryfit._transform.program import program_of
from dryfit._workload.workload import Workload

_PROBE_SECONDS = 0.03  # what the largest probes are sized for
_MIN_ELEMENTS = 1.2e7  # in the largest probes, which must outgrow the caches and malloc's heap
_NOISY_SHARE = 0.2
_REUSED_BYTES = 30 * 2**20
_GROUP_PROBES = 40  # more would overflow oneDNN's cache of compiled kernels, which no one model does


class _Prepared(NamedTuple):
    """A group of probes that is ready to time. `run` makes its tensors anew, so the suite never holds them all."""

    probes: list[tuple[str, list[Kernel]]]
    run: Callable[[], list[float]]


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Calibrator:
    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._device = device
        self._wall_seconds: Stopwatch = partial(timed, clock=clock, synchronize=partial(devices.synchronize, device))
        self._timed: Stopwatch = self._wall_seconds
        self._noise = torch.empty(0)
        self._pins: list[Tensor] = []  # only kept alive; see _pin_heap

    def run(self, rounds: int, progress: Callable[[int, int], None]) -> Calibration:
        """Time the suite. A round runs each probe of a group once, with cold caches, as a model runs its layers."""
        with devices.running_on(self._device), devices.matmul_precision(allows_tf32=False), torch.enable_grad():
            machine = devices.machine_of(self._device)
            if self._device.type == "cuda":
                self._timed = GpuStopwatch()
            self._gpu = local_gpu(self._device, machine, partial(_best_seconds, self._timed))
            suite = list(self._suite())
            time_host = self._host_timer()
            random.shuffle(suite)  # so that a slow spell hits no kind of kernel more than another
            self._pins = _pin_heap() if self._device.type == "cpu" else []
            series: list[tuple[float, ...]] = []
            host_seconds = []
            for first in range(0, len(suite), _GROUP_PROBES):
                group = suite[first : first + _GROUP_PROBES]
                timings = [[seconds for prepared in group for seconds in prepared.run()] for _ in range(rounds + 1)]
                series += zip(*timings[1:], strict=True)  # the first round warms up
                host_seconds.append(time_host())
                progress(first + len(group), len(suite))
        named = [probe for prepared in suite for probe in prepared.probes]
        spread = statistics.median(max(seconds) / min(seconds) - 1 for seconds in series)
        noise_warning = f"A probe's timings typically differ by {spread:.0%}. Close other programs and calibrate again"
        return Calibration(
            assumptions=[f"It holds for {machine.threads} threads and fp32"] if machine.device == "cpu" else [],
            warnings=[noise_warning] if spread > _NOISY_SHARE else [],
            basis=basis_of(measured=("card", "host_op_seconds", "probes")),
            machine=machine,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            card=self._gpu.model_dump(mode="json", exclude_defaults=True),
            host_op_seconds=statistics.median(host_seconds),
            probes_include_host=self._device.type != "cuda",
            probes=[
                Probe(name=name, kernels=kernels, seconds=statistics.median(seconds))
                for (name, kernels), seconds in zip(named, series, strict=True)
            ],
        )

    def _suite(self) -> Iterator[_Prepared]:
        gpu = self._gpu
        max_elements = min(max(gpu.bandwidth_gbs * 1e9 * _PROBE_SECONDS / 40, _MIN_ELEMENTS), 2**26)
        half = torch.bfloat16 if gpu.bf16_tflops else torch.float16
        rates = {torch.float32: gpu.fp32_tflops} | ({half: gpu.fp16_tflops} if gpu.fp16_tflops else {})
        for dtype, tflops in rates.items():
            max_flops = min(max(tflops * 1e12 * _PROBE_SECONDS, 2e9), 3e11)
            for probe_spec in probe_specs(max_flops, max_elements):
                yield self._prepare(probe_spec, dtype)
        for optimizer in ("adamw", "adamw-fused", "sgd-momentum", "sgd"):
            workload = Workload(model="").replace(optimizer=optimizer)
            for tensors, share in ((40, 0.001), (12, 0.03), (2, 0.25), (1, 0.8)):
                yield self._prepare_optimizer(workload, tensors, int(share * max_elements))

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        """Return a random tensor, copied from one long draw, which is several times faster than drawing again."""
        count = torch.Size(shape).numel()
        if count > len(self._noise):
            self._noise = torch.rand(count, device=self._device).sub_(0.5)
        return self._noise[:count].view(shape).to(dtype, copy=True, memory_format=_layout(shape, channels_last))

    def _prepare(self, probe_spec: ProbeSpec, dtype: torch.dtype) -> _Prepared:
        trains = "backward" in probe_spec.phases

        def inputs(make: Callable[..., Tensor]) -> list[Tensor]:
            """Make the inputs, the first one last, so that it is in the cache as a layer's input would be."""
            made = [
                make(shape, dtype, probe_spec.channels_last).requires_grad_(trains) for shape in probe_spec.shapes[::-1]
            ]
            return made[::-1]

        def run() -> list[float]:
            tensors, outputs = inputs(self._random), []
            seconds = [self._timed(lambda: outputs.append(probe_spec.function(*tensors)))]
            if trains:
                gradient = torch.empty_like(outputs[0]).copy_(self._random(outputs[0].shape, dtype))
                seconds.append(self._timed(lambda: torch.autograd.grad(outputs[0], tensors, gradient)))
            return seconds

        spec = ModelSpec(
            probe_spec.name,
            "module",
            _FunctionModule(probe_spec.function),
            args=inputs(_weightless),
            loss=lambda y: (y * y).sum(),
        )
        trace = Tracer(spec)(Workload(model=probe_spec.name, mode="train" if trains else "infer"), self._gpu)
        working = [op for op in trace.ops if op.call != NO_CALL and op.kernel.trait not in ("marker", "view")]
        return _Prepared(
            [(probe_spec.name, [op.kernel for op in working if op.phase == p]) for p in probe_spec.phases], run
        )

    def _prepare_optimizer(self, workload: Workload, tensors: int, elements: int) -> _Prepared:
        def run() -> list[float]:
            parameters = [nn.Parameter(self._random((elements,), torch.float32)) for _ in range(tensors)]
            for parameter in parameters:
                parameter.grad = self._random((elements,), torch.float32)
            optimizer = optimizer_for(parameters, workload)
            assert optimizer is not None
            optimizer.step()
            return [self._timed(optimizer.step)]

        weights = nn.ParameterList(torch.empty(elements, device="meta") for _ in range(tensors))
        model = _FunctionModule(lambda: sum(weight.sum() for weight in weights))
        model.weights = weights
        trace = Tracer(ModelSpec("", "module", model, args=()))(workload, self._gpu)
        return _Prepared([(workload.optimizer, [op.kernel for op in program_of(trace).later_step[-1].ops])], run)

    def _host_timer(self) -> Callable[[], float]:
        """Return a function that measures the host's seconds for one op, on a training pass with tiny tensors."""
        layers = (nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(8))
        tiny, tokens = nn.Sequential(*layers).to(self._device), torch.ones(1, 2, 8, device=self._device)
        ops = Tracer(ModelSpec("", "module", tiny, args=(tokens,)))(Workload(model=""), self._gpu).ops
        units = sum(host_units(op.kernel, KernelTime(work_of(op.kernel), 0, 1, False), Device(self._gpu)) for op in ops)
        return lambda: _best_seconds(self._wall_seconds, lambda: tiny(tokens).sum().backward()) / units / AUTOGRAD_COST


def _best_seconds(seconds_of: Stopwatch, work: Work) -> float:
    return min(seconds_of(work) for _ in range(5))


def _pin_heap() -> list[Tensor]:
    """Pin blocks of the heap so that malloc keeps freed memory between probes, as it does in a training loop.

    Free blocks between ones that are kept stay with the process. Larger tensors are mapped anew, in a model too.
    """
    torch.ones(_REUSED_BYTES + 2**20, dtype=torch.uint8)  # once this is freed, glibc takes smaller ones from its heap
    return [torch.ones(_REUSED_BYTES, dtype=torch.uint8) for _ in range(20)][1::2]


def _weightless(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=_layout(shape, channels_last))


def _layout(shape: tuple[int, ...], channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format
