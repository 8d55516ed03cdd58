"""The time of a layer's products: its projections, and the experts that a step touches."""

import math

import numpy as np

from dryfit._serving.formats import WeightFormat
from dryfit._serving.model.served_model import Experts, Projection
from dryfit._serving.replica import Replica
from dryfit._serving.timing.card import Card
from dryfit._serving.timing.curves import SIZES, TOKENS, Seconds, blended, compute_share
from dryfit._serving.timing.kernels import (
    compute_bits,
    flops_per_second,
    is_expanded,
    peak_flops,
    product_times,
    reading_rates,
)

_MARLIN_FLOPS_PER_SM_CYCLE = 1900  # it has only Ampere's matrix instructions
_USUAL_EXPERTS = 128
_TILE_ROWS = (8, 128)  # the least and the most that grouped kernels pad an expert's rows to


def projection_seconds(projection: Projection, weights: WeightFormat, card: Card) -> Seconds:
    shape = (projection.inputs, projection.outputs)
    if is_expanded(weights):  # such kernels deal narrow tiles evenly, where the kernel model would pad wide ones
        is_marlin = card.device.gpu.capability != 90  # Hopper has Machete
        return _even_seconds(shape, np.ones_like(TOKENS), TOKENS, weights, card, (1, 1), is_marlin)
    seconds, memory, compute = product_times(*shape, weights, card.device)
    share = compute_share(memory, compute)
    seconds = seconds * ((1 - share) * card.memory_factor + share * card.compute_factor_of(weights))
    seconds = np.maximum(seconds, np.maximum(memory, compute))
    if compute_bits(weights) < 16:  # the input is quantized first, by a kernel that half of the time is fused
        seconds += (card.kernel_seconds + 3 * TOKENS * projection.inputs * card.byte_seconds) / 2
    return seconds


def _even_seconds(
    shape: tuple[int, int],
    matrices: Seconds,
    rows: Seconds,
    weights: WeightFormat,
    card: Card,
    factors: tuple[float, float],
    is_marlin: bool,
) -> Seconds:
    """Return the time of a kernel that spreads so many matrices, and their rows in all, evenly over the SMs.

    `factors` are on its memory time and its compute time.
    """
    device, elements = card.device, math.prod(shape)
    element_seconds = weights.bits / 8 * card.reading_byte_seconds(factors[0])
    if is_expanded(weights):
        expansion_rate = card.constants["expanded_weights_per_cycle"] * device.sm_cycles_per_second
        element_seconds = blended(element_seconds, 1 / expansion_rate)
    rate = flops_per_second(*shape, weights, device)
    if is_marlin:
        rate = min(rate, _MARLIN_FLOPS_PER_SM_CYCLE * device.sm_cycles_per_second)
    rate = min(rate / factors[1] / card.compute_factor_of(weights), peak_flops(device, weights.compute_dtype))
    return reading_rates(device)[0] + blended(matrices * elements * element_seconds, 2 * rows * elements / rate)


def touched_experts(total: int, chosen: int, correlation: float) -> Seconds:
    """Return how many experts a step is expected to touch, at each of SIZES.

    Experts differ in how often they are chosen. That chance is taken as beta-distributed, which makes two tokens'
    choices of an expert correlated, and the chance that t tokens all miss it a ratio of beta functions.
    """
    if chosen >= total:
        return np.full_like(TOKENS, total)
    both = 1 / correlation - 1
    misses = both * (1 - chosen / total)
    start = math.lgamma(both) - math.lgamma(misses)
    log_missed = (start + math.lgamma(misses + size) - math.lgamma(both + size) for size in SIZES)
    return np.array([-total * math.expm1(logarithm) for logarithm in log_missed])


def _expected_greatest(ranks: int) -> float:
    """Return about how many standard deviations the greatest of so many normal draws lies above their mean."""
    return 0.75 * math.pow(math.log(ranks), 0.85)


def busiest_rank(experts: Experts, ranks: int, correlation: float) -> tuple[Seconds, Seconds]:
    """Return the experts that the busiest rank touches, and the rows that it multiplies by them."""
    held, chance = experts.total / ranks, experts.chosen / experts.total
    touched = touched_experts(experts.total, experts.chosen, correlation) / ranks
    rows = TOKENS * experts.chosen / ranks
    deviations = _expected_greatest(ranks) * math.sqrt(1 - 1 / ranks)
    tail = deviations**2 / 6  # small counts are skewed upwards
    row_variance = rows * (1 - chance) * (1 + (TOKENS - 1) * correlation)
    return (
        np.minimum(touched + tail + deviations * np.sqrt(touched * np.maximum(1 - touched / held, 0)), held),
        np.minimum(rows + tail + deviations * np.sqrt(row_variance), TOKENS * min(experts.chosen, held)),
    )


def _expert_kernel(weights: WeightFormat, replica: Replica) -> str:
    """All three engines take TensorRT-LLM's generated kernels for fp4 on Blackwell, and two of them for fp8 too."""
    formats = ("mxfp4", "nvfp4") if replica.engine.name == "vllm" else ("mxfp4", "nvfp4", "fp8")
    if (replica.gpu.capability or 0) // 10 == 10 and weights.quant in formats:
        return "generated"
    return "expanding" if is_expanded(weights) else "general"


def experts_seconds(experts: Experts, weights: WeightFormat, replica: Replica, card: Card) -> Seconds:
    """Return the time of a layer's routed experts. `experts` counts those of all ranks, at one rank's widths."""
    constants, kernel = card.constants, _expert_kernel(weights, replica)
    touched, rows = busiest_rank(experts, replica.expert, constants["routing_correlation"])
    tile = np.clip(rows / touched, *_TILE_ROWS)
    padded_rows = np.maximum(rows + touched * tile / 2 - touched * _TILE_ROWS[0] / 2, touched * tile)
    factors = constants["expert_memory_factor"], constants[f"{kernel}_expert_compute_factor"]
    routing_seconds = constants[f"{kernel}_routing_seconds"] * card.latency_factor
    routing_seconds *= (experts.total / _USUAL_EXPERTS) ** constants["routing_growth"]
    routing_seconds *= constants["amd_routing_factor"] if replica.gpu.vendor == "amd" else 1
    # Rows are gathered, pass through the activation, and are weighed and summed. The Triton and Marlin kernels of
    # vLLM and SGLang keep room for other ranks' rows too.
    is_compact = kernel == "generated" or replica.engine.name == "trtllm"
    row_elements = constants["expert_row_passes"] * experts.inputs + 2 * (experts.up_outputs + experts.down_inputs)
    streamed_bytes = 2 * (rows if is_compact else TOKENS * experts.chosen) * row_elements
    seconds: Seconds = routing_seconds + streamed_bytes * card.byte_seconds
    for shape in ((experts.inputs, experts.up_outputs), (experts.down_inputs, experts.inputs)):
        seconds += _even_seconds(shape, touched, padded_rows, weights, card, factors, kernel == "expanding")
    return seconds
