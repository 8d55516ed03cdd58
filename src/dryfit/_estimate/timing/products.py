"""Describes the launches of matrix kernels: products, convolutions, attention and RNNs."""

import math
from functools import lru_cache
from typing import NamedTuple

from dryfit._base.rounding import rounded_up
from dryfit._estimate.channels_last import is_channels_last
from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.features import ATTENTION, CONVOLUTION, DEPTHWISE, MATMUL
from dryfit._estimate.timing.launch import Launch, scale
from dryfit._estimate.timing.streaming import streaming_launch
from dryfit._ir.flops import Product, factor_positions, product_of, rnn_matrices
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._ir.work import Work


class _Operands(NamedTuple):
    """How a product's operands are laid out."""

    is_off_16_bytes: bool = False
    is_off_4_bytes: bool = False
    is_left_transposed: bool = False
    is_right_transposed: bool = False
    has_bias: bool = False
    is_depth_off_16_bytes: bool = False
    is_off_8_bytes: bool = False


_PLAIN_OPERANDS = _Operands()
_GROUP_WIDTHS = (4, 8, 16, 32)  # in channels, that cuDNN has grouped kernels for


@lru_cache(maxsize=2**16)
def _tiled(product: Product, sms: int) -> tuple[float, float]:
    """Return the FLOPs that occupy the GPU, and the number of waves, for the best tile size.

    The FLOPs include the padding of tiles and the idle part of the last wave.
    """
    count, k = product.count, max(product.k, 1)
    long, short = max(product.m, product.n, 1), max(min(product.m, product.n), 1)
    options = []
    for rows, columns, efficiency in hand_set.TILES:
        tiles = max(count, 1) * math.ceil(long / rows) * math.ceil(short / columns)
        splits = max(1, min(sms // tiles, k // hand_set.LEAST_K_PER_SPLIT))
        depth = math.ceil(k / splits / hand_set.K_STEP) * hand_set.K_STEP
        busy_flops = math.ceil(tiles * splits / sms) * sms * 2 * rows * columns * depth / efficiency
        options.append((busy_flops, tiles / sms))
    return min(options)


def _row_length(spec: TensorSpec) -> int:
    return spec.shape[-2] if len(spec.shape) > 1 and spec.strides[-1] != 1 else spec.shape[-1]


def _product_launch(
    device: Device,
    product: Product,
    dtype: str,
    nbytes: float,
    operands: _Operands = _PLAIN_OPERANDS,
    copies: float = 1,
) -> Launch:
    """Return the launch of one batched matrix product."""
    rate, on_tensor_cores = device.matrix_rate(dtype, allows_tf32=device.tf32_matmul)
    peak_rate = rate
    if on_tensor_cores and operands.is_off_16_bytes:
        rate = min(rate, hand_set.MISALIGNED_FLOPS_PER_SM_CYCLE[operands.is_off_4_bytes] * device.sm_cycles_per_second)
    busy_flops, waves = _tiled(product, device.gpu.sms)
    cached = device.cached_share(nbytes) if device.operands_cached else 0.0
    compute, memory = (
        product.flops / rate,
        nbytes * (1 - hand_set.MATRIX_CACHE_SAVING * cached) / device.bytes_per_second,
    )
    features = MATMUL(
        log_compute_to_memory=scale(busy_flops / rate, memory),
        log_waves=scale(waves, 4),
        log_padding=scale(busy_flops, max(product.flops, 1)),
        log_short_side=scale(min(product.m, product.n), 256),
        log_long_side=scale(max(product.m, product.n), 4096),
        log_depth=scale(product.k, 512),
        log_ideal_seconds=scale(compute + memory, 1e-4) / 2,
        is_batched=product.count > 1,
        is_on_tensor_cores=on_tensor_cores,
        is_fp32=dtype == "float32",
        is_8_bit=dtype.startswith(("float8", "int8")),
        cached_share=cached,
        is_off_16_bytes=operands.is_off_16_bytes,
        is_off_4_bytes=operands.is_off_4_bytes,
        is_depth_off_16_bytes=operands.is_depth_off_16_bytes,
        is_left_transposed=operands.is_left_transposed,
        is_right_transposed=operands.is_right_transposed,
        has_bias=operands.has_bias,
        is_off_8_bytes=operands.is_off_8_bytes,
        is_compiled_off_16_bytes=device.is_compiled and operands.is_off_16_bytes,
        is_thin=min(product.m, product.n) <= 16,
        is_shallow=product.k <= 64,
    )
    return Launch("matmul", busy_flops / rate, memory, features, device.features(peak_rate, on_tensor_cores), copies)


def has_grouped_kernel(kernel: Kernel, device: Device) -> bool:
    """Return whether the GPU has a grouped matmul kernel. Without one, torch loops over the groups on the host."""
    return kernel.inputs[0].dtype in ("bfloat16", "float8_e4m3fn") and (device.gpu.capability or 0) // 10 in (9, 10)


def multiplied_dtype(kernel: Kernel, operand_dtype: str) -> str:
    """Return the dtype that a product is computed in.

    Under fp8 and int8 quantization that is the 8-bit type, although the trace records the operands' original dtype.
    """
    return {"fp8": "float8_e4m3fn", "int8": "int8"}.get(kernel.arguments.get("method", ""), operand_dtype)


def matmul_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    """Return the launches of a matrix product, which may be batched, grouped or quantized."""
    factors = factor_positions(kernel)
    if factors is None:  # only its FLOPs are known, so it is taken as a cube
        side = max(round((work.flops / 2) ** (1 / 3)), 1)
        dtype = kernel.inputs[0].dtype if kernel.inputs else "float32"
        return [_product_launch(device, Product(1, side, side, side), dtype, work.bytes_moved)]
    left, right = (kernel.inputs[position] for position in factors)
    product, dtype, nbytes = product_of(kernel), multiplied_dtype(kernel, left.dtype), float(work.bytes_moved)
    if bits := kernel.arguments.get("weight_bits"):
        weight, outputs = (
            (left, product.m) if kernel.arguments.get("weight_position") == factors[0] else (right, product.n)
        )
        weight_bytes = min(weight.nbytes, product.count * product.k * outputs * weight.item_bytes)
        nbytes -= weight_bytes * (1 - bits / 8 / weight.item_bytes)
    common_row_bytes = math.gcd(_row_length(left), _row_length(right), product.n) * left.item_bytes
    operands = _Operands(
        is_off_16_bytes=common_row_bytes % 16 != 0,
        is_off_8_bytes=common_row_bytes % 8 != 0,
        is_off_4_bytes=common_row_bytes % 4 != 0,
        is_left_transposed=left.strides[-1] != 1,
        is_right_transposed=right.strides[-1] != 1,
        has_bias=len(kernel.inputs) > 2,
        is_depth_off_16_bytes=product.k * left.item_bytes % 16 != 0,
    )
    if "offs" in kernel.input_names and not has_grouped_kernel(kernel, device):
        return [
            _product_launch(device, product._replace(count=1), dtype, nbytes / product.count, operands, product.count)
        ]
    launch = _product_launch(device, product, dtype, nbytes, operands)
    is_rowwise = kernel.arguments.get("scaling") == "rowwise"
    return [launch._replace(compute_seconds=launch.compute_seconds / hand_set.ROWWISE_RATE) if is_rowwise else launch]


def convolution_launches(kernel: Kernel, device: Device) -> list[Launch]:
    """Return the launches of a convolution or its backward.

    cuDNN adds the bias, and sums the bias's gradient, in separate kernels.
    """
    arguments = kernel.arguments
    if kernel.name.endswith("backward"):
        output, image, weight = kernel.inputs[:3]
        *wanted, has_bias = arguments.get("output_mask", (True, True, False))
        passes = [name for name, is_wanted in zip(("input", "weight"), wanted, strict=True) if is_wanted]
        bias = streaming_launch("reduce", output, output.nbytes, device)
    else:
        (image, weight), output = kernel.inputs[:2], kernel.outputs[0]
        passes, has_bias = ["forward"], "bias" in kernel.input_names
        bias = streaming_launch("strided", output, 2 * output.nbytes, device)
    if arguments.get("transposed"):  # which is an ordinary convolution's input gradient
        image, output = output, image
        passes = [{"forward": "input", "input": "forward"}.get(name, name) for name in passes]
    launches = [_convolution_launch(name, image, weight, output, kernel, device) for name in passes]
    return [*launches, bias] if has_bias and not device.is_compiled else launches


def _convolution_launch(
    direction: str, image: TensorSpec, weight: TensorSpec, output: TensorSpec, kernel: Kernel, device: Device
) -> Launch:
    """Return the launch of one convolution pass. `direction` is "forward", or the gradient: "input" or "weight"."""
    groups, window = kernel.arguments.get("groups", 1), math.prod(weight.shape[2:])
    stride = math.prod(kernel.arguments.get("stride", (1,)))
    inward, outward = weight.shape[1], weight.shape[0] // groups  # channels of one group
    area = math.prod(output.shape[2:])
    positions = output.shape[0] * area
    nbytes = image.nbytes + weight.nbytes + output.nbytes
    memory = nbytes / device.bytes_per_second
    input_pixel_bytes, output_pixel_bytes = image.shape[1] * image.item_bytes, output.shape[1] * image.item_bytes
    channels_last = kernel.arguments.get("channels_last") or any(map(is_channels_last, (image, weight, output)))
    common: dict[str, float] = {
        "is_input_gradient": direction == "input",
        "is_weight_gradient": direction == "weight",
        "is_channels_last": channels_last,
        "is_compiled": device.is_compiled,
        "is_fp32": image.dtype == "float32",
        "log_window": scale(window, 9),
        "is_pointwise": window == 1,
        "log_stride": scale(stride, 1),
        "is_dilated": max(kernel.arguments.get("dilation", (1,))) > 1,
        "log_output_area": scale(area, 400),
        "log_output_positions": scale(positions, 1e5) / 2,
        "cached_share": device.cached_share(nbytes),
        "is_input_off_16_bytes": input_pixel_bytes % 16 != 0,
        "is_input_off_4_bytes": input_pixel_bytes % 4 != 0,
        "is_output_off_16_bytes": output_pixel_bytes % 16 != 0,
        "is_output_off_4_bytes": output_pixel_bytes % 4 != 0,
        "is_beyond_32_bit_offsets": max(image.numel, output.numel) >= 2**31,
    }
    if inward == 1 and groups > 1:
        rate = device.gpu.fp32_tflops * 1e12
        is_torchs = not (channels_last or _prefers_cudnn_depthwise(kernel, image, weight))
        is_square = len(set(weight.shape[2:])) == 1
        torchs_rate = 2 * hand_set.DEPTHWISE_MULTIPLY_ADDS_PER_SM_CYCLE * device.sm_cycles_per_second
        compute = 2 * positions * weight.numel / (torchs_rate if is_torchs else rate)
        features = DEPTHWISE(
            **common,
            log_groups=scale(groups, 256),
            has_multiplier=outward > 1,
            is_off_32_groups=groups % 32 != 0,
            is_3x3_or_5x5=window in (9, 25),
            is_7x7=window == 49,
            is_oblong=not is_square,
            is_torchs_kernel=is_torchs,
            is_cudnn_fallback=not is_torchs and not (is_square and window in (9, 25, 49) and outward == 1),
            is_cudnn_channels_first=not (is_torchs or channels_last),
            log_compute_to_memory=scale(compute, memory),
        )
        return Launch("depthwise", compute, memory, features, device.features(rate, False))

    product = {
        "forward": Product(groups, positions, outward, inward * window),
        "input": Product(groups, positions * stride, inward, math.ceil(outward * window / stride)),
        "weight": Product(groups, outward, inward * window, positions),
    }[direction]
    rate, on_tensor_cores = device.matrix_rate(image.dtype, allows_tf32=device.tf32_convolution)
    busy_flops, waves = _tiled(product, device.gpu.sms)
    features = CONVOLUTION(
        **common,
        log_compute_to_memory=scale(busy_flops / rate, memory),
        log_waves=scale(waves, 16),
        log_padding=scale(busy_flops, max(product.flops, 1)),
        log_input_channels=scale(inward, 128),
        log_output_channels=scale(outward, 128),
        is_grouped=groups > 1,
        has_grouped_kernel=groups > 1 and inward in _GROUP_WIDTHS,
        log_groups=scale(groups, 1),
        is_patchwise=1 < window <= stride,
        needs_transposes=on_tensor_cores and not channels_last and area > 1 and window * stride > 1,
        is_input_off_8_channels=inward % 8 != 0,
        is_input_off_32_channels=inward % 32 != 0,
        is_output_off_32_channels=outward % 32 != 0,
        is_on_tensor_cores=on_tensor_cores,
        lacks_grouped_kernel=groups > 1 and not (inward in _GROUP_WIDTHS and inward == outward),
        is_grouped_channels_last_gradient=groups > 1 and direction != "forward" and channels_last,
        is_stem=image.shape[1] <= 4,
        is_channels_first_off_8_pixels=not channels_last and area > 1 and area % 8 != 0,
        is_channels_first_pointwise=not channels_last and window * stride == 1 and area > 1,
        is_plain_3x3=window == 9 and stride == 1 and groups == 1,
    )
    # Grouped kernels put several groups in one tile, so the padding of a single group overstates their work.
    compute = (math.sqrt(busy_flops * product.flops) if groups > 1 else busy_flops) / rate
    return Launch("convolution", compute, memory, features, device.features(rate, on_tensor_cores))


def _prefers_cudnn_depthwise(kernel: Kernel, image: TensorSpec, weight: TensorSpec) -> bool:
    """Return whether torch hands a channels-first depthwise convolution to cuDNN, and does not run its own kernel."""
    stride, dilation = (max(kernel.arguments.get(name, (1,))) for name in ("stride", "dilation"))
    channels, width = image.shape[1], image.shape[-1]
    if image.dtype != "float16" or dilation > 1 or channels < 32 or width < 7:
        return False
    is_wide = channels >= 512 or (channels >= 256 and width >= 28)
    return weight.shape[2:] in ((1, 1), (3, 3), (5, 5)) and (stride == 1 or (stride == 2 and is_wide))


def attention_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    """Return the launch of a fused attention kernel, forward or backward."""
    query, key = kernel.tensor("query"), kernel.tensor("key")
    (batch, heads, rows, head_size), keys = query.shape, key.shape[2]
    is_causal, is_decoding = bool(kernel.arguments.get("is_causal")), rows == 1
    # The efficient kernel builds an fp32 product from three TF32 ones.
    rate, on_tensor_cores = device.matrix_rate(query.dtype, allows_tf32=True)
    rate = max(rate / 3, device.gpu.fp32_tflops * 1e12) if query.dtype == "float32" else rate
    if "cudnn" not in kernel.name:
        rate *= hand_set.OLD_ATTENTION_RATE.get(device.gpu.capability or 0, 1)
    row_tile = 64 if "efficient" in kernel.name else 128
    key_tile = row_tile if head_size <= 64 else 64
    padded_rows = 16 * key.shape[1] / heads if is_decoding else rounded_up(rows, row_tile)
    padded_keys = rounded_up(keys, key_tile)
    visited = min(1.0, (padded_keys + 128) / (2 * padded_keys)) if is_causal else 1.0  # masked blocks are skipped
    visited *= kernel.arguments.get("visited_share", 1)
    padding = padded_rows * padded_keys * rounded_up(head_size, 32) / max(rows * keys * head_size, 1)
    waves = batch * heads * math.ceil(rows / 128) / device.gpu.sms
    cached = device.cached_share(work.bytes_moved) if device.operands_cached else 0.0
    compute = work.flops * visited * padding / rate
    memory = work.bytes_moved * (1 - hand_set.MATRIX_CACHE_SAVING * cached) / device.bytes_per_second
    # The fit knows backward attention only from runs of older kernels. cuDNN's on Blackwell keeps forward's pace.
    is_new = "cudnn" in kernel.name and (device.gpu.capability or 0) // 10 == 10
    is_slower_backward = kernel.name.endswith("backward") and not is_new
    slowdown = is_slower_backward * (_long_backward_slowdown(keys) if key.shape[1] < heads else 1)
    features = ATTENTION(
        log_compute_to_memory=scale(compute, memory),
        log_waves=scale(waves, 4),
        log_queries=scale(rows, 512),
        log_keys=scale(keys, 512),
        log_head_size=scale(head_size, 64),
        log_heads_per_key_head=scale(heads, key.shape[1]),
        is_decoding=is_decoding,
        backward_slowdown=slowdown,
        is_efficient_kernel="efficient" in kernel.name,
        is_causal=is_causal,
        log_padding=0 if is_decoding else scale(padding, 1),
        has_mask="attn_bias" in kernel.input_names,
        cached_share=cached,
    )
    return [Launch("attention", compute, memory, features, device.features(rate, on_tensor_cores))]


def _long_backward_slowdown(keys: int) -> float:
    """Return the share of the fitted slowdown that backward keeps over so many grouped keys.

    The fit's long sequences all ran on a Triton kernel from before FlashAttention-2, which could not group keys.
    """
    start, end = hand_set.SLOWDOWN_FADES_KEYS
    return 1 - (1 - hand_set.LEAST_SLOWDOWN) * min(max(math.log(max(keys, 1) / start) / math.log(end / start), 0), 1)


def rnn_launches(kernel: Kernel, device: Device) -> list[Launch]:
    """Return the launches of a cuDNN RNN.

    Input weights multiply all time steps at once. Recurrent weights multiply one step at a time, and each such product
    is followed by a kernel for the gates.
    """
    sequence, arguments = kernel.tensor("input"), kernel.arguments
    tokens = math.prod(sequence.shape[:-1])
    steps = len(arguments["batch_sizes"]) or sequence.shape[arguments["batch_first"]]
    batch, is_backward = math.ceil(tokens / steps), kernel.name.endswith("backward")
    device = device._replace(tf32_matmul=device.tf32_convolution)  # cuDNN has one switch for both

    def product(m: int, n: int, k: int, copies: int) -> Launch:
        nbytes = (m * k + k * n + m * n) * sequence.item_bytes
        used = device._replace(operands_cached=copies > 2)
        return _product_launch(used, Product(1, m, n, k), sequence.dtype, nbytes, copies=copies)

    launches, matrices = [], rnn_matrices(kernel)
    per_layer = 3 if arguments["proj_size"] else 2
    for index, (gates, width) in enumerate(matrix.shape for matrix in matrices):
        if index % per_layer == 0:
            launches.append(product(tokens, gates, width, 1))
        else:
            state = TensorSpec.dense((batch, gates), sequence.dtype)
            launches.append(product(batch, gates, width, steps))
            launches.append(streaming_launch("vectorized", state, 3 * state.nbytes, device)._replace(copies=steps))
        if is_backward:
            launches.append(product(gates, width, tokens, 1))
    return launches
