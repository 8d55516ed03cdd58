"""Describes the launches of memory-bound kernels: elementwise ops, norms, reductions, copies and fusions of them."""

import math
import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from dryfit._estimate.channels_last import is_channels_last
from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.features import FUSED, FUSED_COUNTS, STREAMING, STYLES
from dryfit._estimate.timing.launch import Launch, scale
from dryfit._ir.kinds import has_costly_math
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._ir.work import Work, work_of

_STYLE_FLAGS = {style: {f"is_{each}": each == style for each in STYLES} for style in STYLES}
_STYLES_BY_NAME = {
    r".*(batch|group)_norm_backward": "batch_norm_backward",
    r".*batch_norm.*": "batch_norm",
    r".*group_norm": "group_norm",
    r".*_norm.*backward": "layer_norm_backward",
    r".*(layer|rms|weight)_norm.*": "layer_norm",
    r".*softmax_backward.*": "softmax_backward",
    r".*softmax": "softmax",
    r".*(pool|upsample|sampler|roi_align|unfold).*backward": "pool_backward",
    r".*upsample_(bi|tri)?(linear|cubic).*": "interpolate",
    r".*max_pool.*": "max_pool",
    r".*native_dropout": "dropout",
    r"aten\.(cat|stack|roll)": "cat",
}
_STYLES_BY_KIND = {"pooling": "average_pool", "reduction": "reduce", "softmax": "softmax", "norm": "layer_norm"}


class Access(NamedTuple):
    """How a kernel walks through its operands. The fields are features of the same names."""

    log_axes: float = 0
    has_slow_cast: bool = False
    has_gaps: bool = False
    is_outer_reduction: bool = False
    log_reuse_distance: float = 0
    log_source_stride: float = 0
    is_in_place: bool = False
    write_balance: float = 0


_PLAIN_ACCESS = Access()


def _axis_order(spec: TensorSpec) -> list[int]:
    return sorted((axis for axis, size in enumerate(spec.shape) if size > 1), key=spec.strides.__getitem__)


def _is_dense(spec: TensorSpec) -> bool:
    """Return whether a tensor's elements fill its memory without gaps or overlaps, in any order of axes."""
    expected = 1
    for axis in _axis_order(spec):
        if spec.strides[axis] != expected:
            return False
        expected *= spec.shape[axis]
    return True


@cache
def _style_by_name(name: str) -> str | None:
    return next((style for pattern, style in _STYLES_BY_NAME.items() if re.fullmatch(pattern, name)), None)


def _largest(kernel: Kernel, work: Work) -> TensorSpec:
    """Return the operand that sets the size of a kernel's work."""
    candidates = kernel.outputs if work.kind in ("gather", "fill") else kernel.inputs + kernel.outputs
    largest = max(candidates, key=lambda spec: spec.numel, default=TensorSpec.flat(1))
    if work.kind == "scatter" or (largest.dtype == "uint8" and kernel.name.startswith("dryfit.")):
        return TensorSpec.dense((work.bytes_moved // 8 + 1,), "float32")
    return largest


def style_of(kernel: Kernel, work: Work) -> str:
    """Return which kind of CUDA implementation a kernel gets, as one of `STYLES`."""
    style, largest = _style_by_name(kernel.name), _largest(kernel, work)
    if style == "batch_norm" and not kernel.arguments.get("training"):
        return "batch_norm_eval"
    style = style or _STYLES_BY_KIND.get(work.kind) or (work.kind if work.kind in _STYLE_FLAGS else None)
    if style or kernel.name.startswith("dryfit."):
        return style or "vectorized"
    # Elementwise kernels use wide loads only when all operands are laid out alike, and compute offsets otherwise.
    operands = [spec for spec in kernel.inputs + kernel.outputs if spec.numel > 1]
    whole = [spec for spec in operands if spec.nbytes == largest.numel * spec.item_bytes]
    if len({spec.innermost_axis for spec in whole}) > 1:
        return "transpose"
    order = _axis_order(largest)
    if len(whole) < len(operands) or not all(_is_dense(spec) and _axis_order(spec) == order for spec in whole):
        return "strided"
    return "cast" if len({spec.dtype for spec in operands}) > 1 else "vectorized"


def _row_length(style: str, kernel: Kernel, largest: TensorSpec) -> float:
    """Return how many elements are reduced together, or else how many are contiguous."""
    if style == "reduce" and kernel.outputs:
        return largest.numel / max(kernel.outputs[0].numel, 1)
    if "layer_norm" in style:
        return int(math.prod(kernel.arguments.get("normalized_shape", largest.shape[-1:])))
    if "softmax" in style and largest.shape:
        return largest.shape[int(kernel.arguments.get("dim", -1))]
    if "norm" in style:
        return math.prod(largest.shape[2:])
    return largest.shape[largest.innermost_axis] if largest.shape else 1


def _access(style: str, kernel: Kernel, largest: TensorSpec) -> Access:
    if style not in ("strided", "transpose", "reduce", "cat") or not (kernel.outputs and largest.shape):
        return _PLAIN_ACCESS
    has_gaps = not all(_is_dense(spec) for spec in kernel.inputs if 0 not in spec.strides)
    if style == "cat":  # which copies its inputs one by one, unless all have one layout
        return Access(has_gaps=has_gaps or len({spec.innermost_axis for spec in kernel.inputs}) > 1)
    if style == "reduce":
        rank = len(largest.shape)
        axes = kernel.arguments.get("dim") or range(rank)
        reduced = {axis % rank - rank for axis in ([axes] if isinstance(axes, int) else axes)}
        return Access(has_gaps=has_gaps, is_outer_reduction=largest.innermost_axis not in reduced)
    output = kernel.outputs[0]
    strides = [_broadcast_strides(spec, len(output.shape)) for spec in kernel.inputs if spec.numel > 1]
    order = _axis_order(output)
    breaks = sum(any(each[b] != each[a] * output.shape[a] for each in strides) for a, b in pairwise(order))
    has_cast = len({spec.dtype for spec in kernel.inputs + kernel.outputs if spec.numel > 1}) > 1
    access = Access(scale(1 + breaks, 2) * 2, has_cast, has_gaps)
    source = max(strides, key=lambda each: each[order[0]], default=None) if order else None
    if style != "transpose" or not source or not source[order[0]]:
        return access
    innermost = min((axis for axis in order if source[axis]), key=source.__getitem__)
    return access._replace(
        log_reuse_distance=scale(output.strides[innermost], 256), log_source_stride=scale(source[order[0]], 256)
    )


def _broadcast_strides(spec: TensorSpec, rank: int) -> list[int]:
    strides = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
    return [0] * (rank - len(strides)) + strides


def copy_launches(spec: TensorSpec, to_channels_last: bool, device: Device) -> list[Launch]:
    """Return the launch that copies a tensor into a dense layout."""
    dense = TensorSpec.dense(spec.shape, spec.dtype)
    if to_channels_last:
        batch, *sides, channels = TensorSpec.dense((spec.shape[0], *spec.shape[2:], spec.shape[1]), spec.dtype).strides
        dense = dense._replace(strides=(batch, channels, *sides))
    copy = Kernel("aten.clone", (spec,), ("self",), (dense,), trait="pointwise")
    return streaming_launches(copy, work_of(copy), device)


def streaming_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    if kernel.name == "dryfit.fused":
        return [_fused_launch(kernel, work, device)]
    largest, style = _largest(kernel, work), style_of(kernel, work)
    nbytes = work.bytes_moved + hand_set.REREADS.get(style, 0) * largest.nbytes
    window = math.prod(kernel.arguments.get("kernel_size", (1,))) / math.prod(kernel.arguments.get("stride") or (1,))
    traits = (has_costly_math(kernel), scale(max(window, 1), 1), _row_length(style, kernel, largest))
    written_share = min(sum(spec.nbytes for spec in kernel.outputs) / max(nbytes, 1), 1)
    access = _access(style, kernel, largest)
    access = access._replace(is_in_place=kernel.name.endswith("_"), write_balance=2 * written_share - 1)
    return [streaming_launch(style, largest, nbytes, device, *traits, access)]


def streaming_launch(
    style: str,
    largest: TensorSpec,
    nbytes: float,
    device: Device,
    is_costly: bool = False,
    overlap: float = 0,
    row_length: float = 256,
    access: Access = _PLAIN_ACCESS,
) -> Launch:
    """Return the launch of a memory-bound kernel that moves `nbytes`.

    `overlap` describes overlapping pooling windows.
    """
    has_channels_inside = is_channels_last(largest) or ("batch_norm" in style and len(largest.shape) == 2)
    has_block_per_channel = style in ("batch_norm", "batch_norm_backward") and not has_channels_inside
    sms_per_busy_sm = max(device.gpu.sms / max(largest.shape[1], 1), 1) if has_block_per_channel else 1
    padding = _row_padding(style, max(row_length, 1))
    compute, memory, cached = _ideal_times(largest.numel * padding * sms_per_busy_sm, nbytes, device)
    if style == "interpolate" and not is_channels_last(largest):
        # This kernel has a thread for each pixel, and each walks through all samples and channels.
        threads = min(math.prod(largest.shape[2:]), hand_set.THREADS_PER_SM * device.gpu.sms)
        compute = max(compute, largest.numel / threads * hand_set.SERIAL_STEP_SECONDS)
    is_laid_out = style not in ("vectorized", "cast", "fill", "dropout")
    features = STREAMING(
        **_STYLE_FLAGS[style],
        **access._asdict(),
        has_channels_inside=is_laid_out and has_channels_inside,
        is_below_32_bits=largest.item_bytes < 4,
        has_costly_math=is_costly,
        log_window_overlap=overlap,
        log_row_length=scale(row_length, 256) if is_laid_out and not has_channels_inside else 0,
        log_inner_channels=scale(largest.shape[1], 256) if is_laid_out and has_channels_inside else 0,
        is_row_off_4_elements=row_length % 4 != 0 and ("norm" in style or "softmax" in style),
        log_channels_per_sm=scale(largest.shape[1], device.gpu.sms) if "batch_norm" in style else 0,  # a block each
        cached_share=cached,
        cached_share_cubed=cached**3,
        log_idle_sms=scale(sms_per_busy_sm, 1),
        log_row_padding=scale(padding, 1),
    )
    return Launch("streaming", compute, memory, features, device.features(1, False))


def _row_padding(style: str, row_length: float) -> float:
    """Return how many elements a kernel's threads have room for, for each one that a row has."""
    if style == "layer_norm":
        return max(hand_set.NORM_BLOCK_ELEMENTS / row_length, 1)
    if "softmax" in style and row_length <= hand_set.LONGEST_WARP_SOFTMAX:
        return float(2 ** math.ceil(math.log2(row_length)) / row_length)
    return 1


def _ideal_times(elements: float, nbytes: float, device: Device) -> tuple[float, float, float]:
    """Return the ideal compute time, the ideal memory time, and the share of the bytes in the L2 cache.

    The cache matters because the previous op has often left its output there.
    """
    cached = device.cached_share(nbytes)
    compute = elements / (hand_set.ELEMENTS_PER_SM_CYCLE * device.sm_cycles_per_second)
    return compute, nbytes * (1 - hand_set.STREAMING_CACHE_SAVING * cached) / device.bytes_per_second, cached


def _fused_launch(kernel: Kernel, work: Work, device: Device) -> Launch:
    """Return the launch of a kernel that torch.compile fuses from several ops."""
    parts = kernel.arguments
    compute, memory, cached = _ideal_times(parts["elements"] / 4, work.bytes_moved, device)
    features = FUSED(
        log_ops=scale(parts["ops"], 3),
        log_bytes_saved=scale(parts["unfused_bytes"], max(work.bytes_moved, 1)),
        **{name: min(parts[name], 3) / 2 for name in FUSED_COUNTS},
        has_odd_rows=parts["has_odd_rows"],
        cached_share_cubed=cached**3,
        cached_share=cached,
    )
    return Launch("fused", compute, memory, features, device.features(1, False))
