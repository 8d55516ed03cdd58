"""Estimates kernel times: ideal times from the shapes and the GPU, scaled by a small fitted correction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dryfit._estimate.channels_last import is_channels_last
from dryfit._estimate.operand_copies import copied_operands
from dryfit._estimate.timing import hand_set, products
from dryfit._estimate.timing.constants_file import read_constants
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.features import CARD
from dryfit._estimate.timing.launch import Family, Launch
from dryfit._estimate.timing.scans import scan_launches
from dryfit._estimate.timing.streaming import copy_launches, streaming_launches
from dryfit._ir.trace import Kernel
from dryfit._ir.work import Work, work_of

Constants = Mapping[str, Any]
MATRIX_FAMILIES = ("matmul", "convolution", "attention")
# A GPU that was measured has offsets to the corrections for each of these: what its specification does not explain.
UNITS = ("memory", "plain_cores", "tensor_cores")
_NO_OFFSETS = ((0.0,) * 4,) * len(UNITS)


@cache
def fitted_constants() -> Constants:
    """Return the time model's constants, which benchmarks/fit_speed.py writes."""
    return read_constants((files(__package__) / "constants.json").read_text(encoding="utf-8"))


def launches_of(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    """Return the launches that a kernel makes on the GPU. Views, synchronizations and collectives make none."""
    if work.kind in ("free", "sync", "communication") or not work.bytes_moved:
        return []
    copied = [] if device.is_compiled else copied_operands(kernel)  # a compiled graph lays them out as it makes them
    channels_last = work.kind == "convolution" and any(map(is_channels_last, kernel.outputs))
    copies = [launch for spec in copied for launch in copy_launches(spec, channels_last, device)]
    launches = copies + _own_launches(kernel, work, device)
    if (boost := device.held_boost) == 1:
        return launches
    return [launch._replace(compute_seconds=launch.compute_seconds / boost) for launch in launches]


def _own_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    match work.kind:
        case "matmul":
            return products.matmul_launches(kernel, work, device)
        case "convolution" if kernel.name != "aten.conv_tbc":
            return products.convolution_launches(kernel, device)
        case "attention":
            return products.attention_launches(kernel, work, device)
        case "rnn":
            return products.rnn_launches(kernel, device)
        case "scan":
            return scan_launches(kernel, work, device)
    return streaming_launches(kernel, work, device)


def units_of(family: Family, card: Any) -> Any:
    """Return, for each row of GPU features, the index in `UNITS` of what the launch mainly uses."""
    return (family in MATRIX_FAMILIES) * (1 + card[:, CARD.names.index("is_tensor")].astype(int))


def corrected_seconds(
    arrays: Any, family: Family, net: Mapping[str, Any], ideal: Any, shape: Any, card: Any, offsets: Any
) -> Any:
    """Apply a family's fitted network to launches' ideal times. `arrays` is numpy to predict, and torch to fit.

    Compute and memory overlap, and a further share of the memory time does not: layout conversions, split sums.
    """
    shape = arrays.clip(shape, net["lowest"], net["highest"])  # hold the correction still beyond what was measured
    hidden = arrays.tanh(shape @ net["hidden"] + net["hidden_bias"])
    factors = arrays.exp(hidden @ net["output"] + shape @ net["direct"] + card @ net["card"] + net["bias"] + offsets)
    microseconds = ideal * 1e6 + 1e-6  # keeps the powers below within float32's range
    compute = microseconds[:, 0] * (hand_set.COMPUTE_FLOORS[family] + factors[:, 0])
    memory = microseconds[:, 1] * (hand_set.MEMORY_FLOOR + factors[:, 1])
    sharpness = hand_set.OVERLAP_SHARPNESS
    overlapped = (compute**sharpness + memory**sharpness) ** (1 / sharpness) / 1e6
    busy = arrays.maximum(overlapped + ideal[:, 1] * factors[:, 2], ideal[:, 1])  # nothing outruns the memory bus
    return busy + hand_set.LATENCY_SECONDS * (0.5 + factors[:, 3])


def as_arrays(launches: list[Launch]) -> tuple[Any, Any, Any]:
    """Return the launches' ideal times, shape features and GPU features, as three arrays with a row for each launch."""
    return (
        _matrix([(launch.compute_seconds, launch.memory_seconds) for launch in launches]),
        _matrix([launch.shape_features for launch in launches]),
        _matrix([launch.card_features for launch in launches]),
    )


def _matrix(rows: list[tuple[float, ...]]) -> Any:
    """Return rows of equal length as an array, faster than `np.array` does."""
    return np.fromiter(chain.from_iterable(rows), float, len(rows) * len(rows[0])).reshape(len(rows), -1)


class KernelTime(NamedTuple):
    """A kernel's work, and its predicted time summed over its launches."""

    work: Work
    seconds: float
    launches: float
    is_compute_bound: bool


def time_kernels(kernels: Iterable[Kernel], device: Device, constants: Constants) -> dict[Kernel, KernelTime]:
    """Return each kernel's time from the fitted model. Launches are evaluated in one batch for each family."""
    work = {kernel: work_of(kernel) for kernel in kernels}
    by_family: defaultdict[Family, list[tuple[Kernel, Launch]]] = defaultdict(list)
    for kernel in work:
        for launch in launches_of(kernel, work[kernel], device):
            by_family[launch.family].append((kernel, launch))
    times = {kernel: KernelTime(work[kernel], 0.0, 0, False) for kernel in work}
    offsets = np.asarray(constants["offsets"].get(device.gpu.id, _NO_OFFSETS))
    for family, pairs in by_family.items():
        net = {name: np.asarray(values) for name, values in constants["kernels"][family].items()}
        ideal, shape, card = as_arrays([launch for _, launch in pairs])
        units = units_of(family, card)
        seconds = corrected_seconds(np, family, net, ideal, shape, card, offsets[units])
        seconds = (seconds * np.where(units == UNITS.index("tensor_cores"), device.sustained_slowdown, 1)).tolist()
        for (kernel, launch), each in zip(pairs, seconds, strict=True):
            so_far = times[kernel]
            computes = bool(so_far.work.flops) and launch.compute_seconds > launch.memory_seconds
            total, count = so_far.seconds + each * launch.copies, so_far.launches + launch.copies
            times[kernel] = KernelTime(so_far.work, total, count, so_far.is_compute_bound or computes)
    return times
