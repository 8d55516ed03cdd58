"""Estimates kernel times on a calibrated machine, correcting a first estimate by its error on the nearest probes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache

import numpy as np

from dryfit._estimate.channels_last import is_channels_last
from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.host import host_units
from dryfit._estimate.timing.kernel_time import KernelTime, fitted_constants, time_kernels
from dryfit._estimate.timing.streaming import style_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.flops import factor_positions, product_of
from dryfit._ir.trace import Kernel
from dryfit._ir.work import Work, work_of


class _Correction:
    """A Gaussian process that predicts log(measured / estimated time) from a kernel's log sizes."""

    def __init__(self, points: np.ndarray, errors: np.ndarray) -> None:
        self._points, self._errors = points, errors
        covariance = np.array([self._covariance(point) for point in points])
        self._weights = np.linalg.solve(covariance + hand_set.PROBE_NOISE * np.eye(len(points)), errors - errors.mean())

    def _covariance(self, point: np.ndarray) -> np.ndarray:
        """Return the Matérn 3/2 covariance of a point with each probe.

        The point is first clipped to the probes' range.
        """
        inside = point.clip(self._points.min(axis=0), self._points.max(axis=0))
        distances = math.sqrt(3) * np.linalg.norm(self._points - inside, axis=1) / hand_set.PROBE_REACH
        covariance: np.ndarray = (1 + distances) * np.exp(-distances)
        return covariance

    def factor_at(self, point: np.ndarray) -> float:
        return math.exp(self._errors.mean() + self._covariance(point) @ self._weights)


def kernel_times(kernels: Iterable[Kernel], device: Device) -> dict[Kernel, KernelTime]:
    """Return each kernel's time, corrected by the probes of the narrowest class that has any."""
    times = _first_estimates(kernels, device)
    table = _corrections(device.gpu)
    for kernel, time in times.items():
        keys = _classes(kernel, time.work) if time.seconds else []
        if found := next((key for key in keys if key in table), None):
            times[kernel] = time._replace(seconds=time.seconds * table[found].factor_at(_log_sizes(kernel, time.work)))
    return times


def is_probed(kernel: Kernel, gpu: Gpu) -> bool:
    """Return whether the calibration measured kernels like this one. The widest class does not count."""
    table = _corrections(gpu)
    return any(key in table for key in _classes(kernel, work_of(kernel))[:-1])


def _first_estimates(kernels: Iterable[Kernel], device: Device) -> dict[Kernel, KernelTime]:
    """Return uncorrected times: the fitted model's on a CUDA GPU, and elsewhere compute time plus memory time."""
    if device.gpu.device == "cuda":
        return time_kernels(kernels, device, fitted_constants())
    times = {}
    for kernel in kernels:
        work = work_of(kernel)
        compute, memory = work.flops / (device.gpu.fp32_tflops * 1e12), work.bytes_moved / device.bytes_per_second
        runs = work.kind not in ("free", "sync", "communication")
        times[kernel] = KernelTime(work, compute + memory if runs else 0.0, float(runs), compute > memory)
    return times


@lru_cache(maxsize=4)
def _corrections(gpu: Gpu) -> Mapping[Hashable, _Correction]:
    """Fit a correction to the calibration's probes for each class of kernel."""
    assert gpu.calibration is not None
    device, rows = Device(gpu), defaultdict(list)
    times = _first_estimates([kernel for probe in gpu.calibration.probes for kernel in probe.kernels], device)
    op_seconds = gpu.calibration.host_op_seconds if gpu.calibration.probes_include_host else 0.0
    for probe in gpu.calibration.probes:
        host = op_seconds * sum(host_units(k, times[k], device) for k in probe.kernels)
        estimate = sum(times[kernel].seconds for kernel in probe.kernels)
        if not estimate or probe.seconds - host < hand_set.PROBE_LEAST_DEVICE_SHARE * probe.seconds:
            continue
        error = math.log((probe.seconds - host) / estimate)
        for kernel in probe.kernels:
            if times[kernel].seconds >= hand_set.PROBE_MAIN_SHARE * estimate:
                for key in _classes(kernel, times[kernel].work):
                    rows[key].append((_log_sizes(kernel, times[kernel].work), error))
    return {key: _Correction(*map(np.array, zip(*found, strict=True))) for key, found in rows.items()}


def _classes(kernel: Kernel, work: Work) -> list[Hashable]:
    """Return the classes that a kernel belongs to, narrowest first. Within a class, `_log_sizes` has the same axes."""
    name, arguments = kernel.name.removesuffix("_"), kernel.arguments
    width = max((spec.item_bytes for spec in (kernel.inputs + kernel.outputs)[:1] if spec.is_float), default=4)
    if work.kind == "matmul" and (factors := factor_positions(kernel)):
        layout = tuple(kernel.inputs[factor].strides[-1] == 1 for factor in factors)
        is_batched = product_of(kernel).count > 1
        return [("product", width, is_batched, layout), ("product", width, is_batched), ("product", width)]
    weight_position = 2 if name.endswith("backward") else 1
    if work.kind == "convolution" and len(kernel.inputs) > weight_position:
        weight, groups = kernel.inputs[weight_position], arguments.get("groups", 1)
        plain = "pointwise" if math.prod(weight.shape[2:]) == 1 else "spatial"
        sort = plain if groups == 1 else "depthwise" if weight.shape[1] == 1 else "grouped"
        is_reordered = any(map(is_channels_last, kernel.inputs[:3]))
        return [(name, width, sort, is_reordered), (name, width, sort), ("convolution", width)]
    if work.kind in ("matmul", "convolution", "attention", "rnn"):
        family = (work.kind, name.endswith("backward"), width)
        return [
            (*family, bool(arguments.get("dropout_p")), bool(arguments.get("is_causal"))),
            (*family, bool(arguments.get("dropout_p"))),
            family,
        ]
    if work.kind == "optimizer":
        return [(name, arguments["sweeps"]), name, "optimizer"]
    style = style_of(kernel, work)
    return [
        (name, style, width, kernel.outputs[0].is_float if kernel.outputs else False),
        (name, style),
        (work.kind, style),
        ("streaming", style),
    ]


def _log_sizes(kernel: Kernel, work: Work) -> np.ndarray:
    """Return the logarithms of the sizes that decide a kernel's efficiency."""
    sizes: tuple[float, ...]
    image_position = 1 if kernel.name.endswith("backward") else 0
    if work.kind == "matmul" and factor_positions(kernel):
        count, m, n, k = product_of(kernel)
        sizes = (count**0.5, m, n, k)
    elif work.kind == "convolution" and len(kernel.inputs) > image_position + 1:
        image, weight = kernel.inputs[image_position : image_position + 2]
        window, stride = math.prod(weight.shape[2:]), math.prod(kernel.arguments.get("stride", (1,)))
        sizes = (weight.shape[0], weight.shape[1], window, stride, math.prod(image.shape[2:]) ** 0.5, image.numel**0.7)
    elif work.kind == "attention":
        query, key = kernel.tensor("query"), kernel.tensor("key")
        sizes = (query.shape[2], key.shape[2], query.shape[3], (query.numel * key.shape[2]) ** 0.5)
    elif work.kind in ("matmul", "convolution", "rnn"):
        sizes = (work.flops, work.bytes_moved)
    elif work.kind == "optimizer":
        sizes = (work.bytes_moved / kernel.arguments["tensors"],)
    else:  # a block that is too large for the cache, or for malloc to keep, costs far more for each byte
        sizes = (max((spec.nbytes for spec in kernel.outputs), default=1), work.bytes_moved)
    return np.log(np.maximum(sizes, 1))
