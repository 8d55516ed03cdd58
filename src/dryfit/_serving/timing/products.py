"""The time of a layer's products: its projections, and the experts that a step touches."""

import math

import numpy as np

from dryfit._serving.formats import WeightFormat
from dryfit._serving.model.served_model import Experts, Projection
from dryfit._serving.timing.card import Card, compute_bits, is_expanded
from dryfit._serving.timing.curves import SIZES, TOKENS, Seconds, blended, compute_share
from dryfit._serving.timing.kernels import grouped_rates, peak_flops, product_times

_TILE_ROWS = (16, 128)  # the least and the most that grouped kernels pad an expert's rows to


def projection_seconds(projection: Projection, weights: WeightFormat, card: Card) -> Seconds:
    seconds, memory, compute = product_times(projection.inputs, projection.outputs, weights, card.device)
    memory_factor, compute_factor = card.product_factors(weights)
    seconds = seconds * (memory_factor + (compute_factor - memory_factor) * compute_share(memory, compute))
    seconds = np.maximum(seconds, np.maximum(memory, compute))
    if compute_bits(weights) < 16:  # the input is quantized first, by a kernel that half of the time is fused
        seconds += (card.kernel_seconds + 3 * TOKENS * projection.inputs * card.byte_seconds) / 2
    return seconds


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
    return total * (1 - np.exp([start + math.lgamma(misses + size) - math.lgamma(both + size) for size in SIZES]))


def _expected_greatest(ranks: int) -> float:
    """Return about how many standard deviations the greatest of so many normal draws lies above their mean."""
    return 0.75 * math.log(ranks) ** 0.85


def _slowest_rank(experts: Experts, ranks: int, correlation: float) -> tuple[Seconds, Seconds]:
    """Return the experts that the busiest rank touches, and the rows that it multiplies by them."""
    held, chance = experts.total / ranks, experts.chosen / experts.total
    touched = touched_experts(experts.total, experts.chosen, correlation) / ranks
    rows = TOKENS * experts.chosen / ranks
    deviations = _expected_greatest(ranks) * math.sqrt(1 - 1 / ranks)
    row_variance = rows * (1 - chance) * (1 + (TOKENS - 1) * correlation)
    return (
        np.minimum(touched + deviations * np.sqrt(touched * np.maximum(1 - touched / held, 0)), held),
        np.minimum(rows + deviations * np.sqrt(row_variance), TOKENS * min(experts.chosen, held)),
    )


def experts_seconds(experts: Experts, ranks: int, weights: WeightFormat, card: Card) -> Seconds:
    """Return the time of a layer's routed experts, which are dealt over `ranks`, and have one rank's widths."""
    constants, device = card.constants, card.device
    touched, rows = _slowest_rank(experts, ranks, constants["routing_correlation"])
    tile = np.clip(rows / touched, *_TILE_ROWS)
    padded_rows = np.maximum(rows + touched * tile / 2, touched * tile)
    memory_factor, compute_factor = card.product_factors(weights)
    memory_factor *= constants["expert_memory_factor"]
    compute_factor *= constants["expert_compute_factor"]
    if is_expanded(weights):
        compute_factor *= constants["expanded_expert_factor"]
    # Rows are gathered, pass through the activation, and are weighed and summed.
    streamed_bytes = 2 * rows * (2 * experts.inputs + experts.up_outputs + experts.down_inputs)
    seconds = constants["routing_seconds"] * card.latency_factor + streamed_bytes * card.byte_seconds
    for inputs, outputs in ((experts.inputs, experts.up_outputs), (experts.down_inputs, experts.inputs)):
        least_seconds, bytes_per_second, flops_per_second = grouped_rates(inputs, outputs, weights, device)
        byte_seconds = max(memory_factor / bytes_per_second, 1 / device.bytes_per_second)
        flop_seconds = max(compute_factor / flops_per_second, 1 / peak_flops(device, weights.compute_dtype))
        nbytes, flops = touched * inputs * outputs * weights.bits / 8, 2 * padded_rows * inputs * outputs
        seconds = seconds + least_seconds + blended(nbytes * byte_seconds, flops * flop_seconds)
    return seconds
