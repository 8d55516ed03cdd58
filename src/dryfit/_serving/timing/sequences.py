"""The time of the kernels that depend on each request's past: paged attention, and scans."""

import math
from typing import NamedTuple

from dryfit._estimate.timing.device import Device
from dryfit._ir.trace import ITEM_BYTES
from dryfit._serving.engines import TRTLLM_PYTORCH
from dryfit._serving.formats import cache_bytes_per_token, index_bytes_per_token
from dryfit._serving.model.served_model import Attention, State
from dryfit._serving.replica import Replica
from dryfit._serving.timing.card import Card
from dryfit._serving.timing.constants import Constants
from dryfit._serving.timing.curves import blended
from dryfit._serving.timing.kernels import attention_rates, has_newer_attention, peak_flops

_MASKED_TILE_TOKENS = 64  # that a row computes beyond the diagonal, on average
_LEAST_QUERY_ROWS = 16  # of a tile, which the query heads of one key head share in a decode
_SCALAR_PEAK_SHARE = 0.4  # of the fp32 rate, in a decode without tensor cores
_LATENT_KERNELS, _SCAN_KERNELS = 4, 6  # the further small kernels of such a layer
_SCORE_BYTES = 8  # an indexer writes each score in fp32, and reads it again
_SCAN_PEAK_SHARE = 0.3  # as in the kernel model's scans
_SCAN_PASSES = 4  # over a token's channels: the convolution, the chunks' states, and the output


class Reading(NamedTuple):
    """The cost of reading the past, in the layers that look back equally far."""

    reach_tokens: float
    decode_token_seconds: float  # for each token that a decode reads
    pair_seconds: float  # for each token that a prompt's token reads
    cached_token_seconds: float  # for each earlier token that a chunk loads


class SequenceCosts(NamedTuple):
    """What one layer's attention or scan costs."""

    launch_seconds: float  # once, if the step has decodes, and once more if it has prompts
    decode_seconds: float
    prompt_token_seconds: float
    readings: tuple[Reading, ...] = ()


def _cache_factor(is_latent: bool, replica: Replica, constants: Constants) -> float:
    """Return how much slower than weights the cache is read. FlashAttention gains little from an fp8 one."""
    is_flash_fp8 = replica.has_fp8_cache and replica.engine.name != "trtllm" and replica.gpu.capability == 90
    factor = constants["latent_attention_factor"] if is_latent else 1
    return factor * (constants["flash_fp8_cache_factor"] if is_flash_fp8 else 1)


def _decodes_on_tensor_cores(replica: Replica) -> bool:
    """Older kernels work through each query head in scalar arithmetic, even where heads share their keys."""
    is_built_engine = replica.engine.name == "trtllm" and replica.engine.version < TRTLLM_PYTORCH
    return (replica.gpu.capability or 90) >= (89 if is_built_engine else 80)


def _decode_flop_seconds(heads: int, kv_heads: int, replica: Replica, device: Device) -> float:
    """Return the time for one FLOP of each query head in a decode."""
    if _decodes_on_tensor_cores(replica):
        return max(heads, kv_heads * _LEAST_QUERY_ROWS) / peak_flops(device, "float16")
    return heads / (_SCALAR_PEAK_SHARE * peak_flops(device, "float32"))


def attention_costs(attention: Attention, replica: Replica, card: Card) -> SequenceCosts:
    constants, device, heads, latent_size = card.constants, card.device, attention.heads, attention.latent_size
    kv_heads = 1 if latent_size else attention.kv_heads
    rates = attention_rates(heads, kv_heads, attention.key_size, device)
    prompt_factor = constants["newer_prompt_attention_factor"] if has_newer_attention(device) else 1
    flop_seconds = max(card.compute_factor * prompt_factor / rates.flops_per_second, 1 / peak_flops(device, "float16"))
    byte_seconds = card.reading_byte_seconds(_cache_factor(bool(latent_size), replica, constants))
    token_bytes = cache_bytes_per_token(attention._replace(shares_cache=False, index_size=0), replica)
    reading_seconds = token_bytes * byte_seconds + constants["paging_cycles"] / device.sm_cycles_per_second

    launch_seconds = rates.launch_seconds + card.kernel_seconds  # the second writes the cache
    prompt_flops = decode_flops = 2 * (attention.key_size + attention.value_size)  # of one head, for a pair of tokens
    loading_seconds = reading_seconds
    if latent_size:  # it decodes with its projections absorbed, as multi-query attention over the cached vector
        decode_flops = 2 * (2 * latent_size - attention.rotary_size)
        launch_seconds += _LATENT_KERNELS * card.kernel_seconds
        if attention.selected_tokens:  # sparse kernels keep them absorbed for prompts too
            prompt_flops = decode_flops
        else:  # the cached part of a prompt is expanded into keys and values again
            loading_seconds += latent_size * heads * prompt_flops * flop_seconds
    pair_seconds = heads * prompt_flops * flop_seconds
    decode_seconds = blended(reading_seconds, decode_flops * _decode_flop_seconds(heads, kv_heads, replica, device))
    reach = attention.selected_tokens or attention.window_tokens or math.inf
    readings = [Reading(reach, decode_seconds, pair_seconds, loading_seconds)]
    if attention.index_heads:  # an indexer scores every earlier token in fp8, and the best are picked
        launch_seconds += constants["indexer_seconds"] * card.latency_factor
        index_seconds = (index_bytes_per_token(attention) + _SCORE_BYTES) * byte_seconds
        scoring_seconds = attention.index_heads * attention.index_size * flop_seconds + _SCORE_BYTES * card.byte_seconds
        readings.append(Reading(math.inf, index_seconds, scoring_seconds, index_seconds))
    token_seconds = _MASKED_TILE_TOKENS * pair_seconds + 2 * reading_seconds
    return SequenceCosts(launch_seconds, rates.request_seconds, token_seconds, tuple(readings))


def scan_costs(state: State, card: Card) -> SequenceCosts:
    """A decode reads and writes its request's whole state. A prompt is scanned in chunks."""
    state_bytes = state.recurrent_elements * ITEM_BYTES[state.recurrent_dtype] + 2 * state.convolution_elements
    byte_seconds = max(card.byte_seconds, 1 / card.device.bytes_per_second)
    rate = _SCAN_PEAK_SHARE * peak_flops(card.device, "float16" if state.chunk_tokens > 1 else "float32")
    token_seconds = 2 * _SCAN_PASSES * state.channels * card.byte_seconds + state.scan_flops / rate
    token_seconds *= card.constants["scan_factor"]
    return SequenceCosts(_SCAN_KERNELS * card.kernel_seconds, 2 * state_bytes * byte_seconds, token_seconds)


def pairs_within(tokens: float, reach_tokens: float) -> float:
    """Return how many tokens the first `tokens` of a request read in all, if none looks back beyond its reach."""
    return tokens * tokens / 2 if tokens <= reach_tokens else reach_tokens * (tokens - reach_tokens / 2)
