"""vLLM's paged cache, in which all kinds of layers form equal groups that draw on one pool of blocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dryfit._base.rounding import rounded_up
from dryfit._ir.trace import ITEM_BYTES
from dryfit._serving.capacity.cache_pool import CacheGroup
from dryfit._serving.capacity.stage import Stage
from dryfit._serving.engines import VLLM_EXTENSIBLE_CACHE, traits_of
from dryfit._serving.formats import cache_bytes_per_token
from dryfit._serving.model.served_model import Layer, State
from dryfit._serving.replica import Replica
from dryfit._transform.editing import ceil_div

_FREES_CHUNKS = (0, 13)  # before it, chunked layers were stored as full ones
_MOST_PAGES_IN_ONE = 8


class Paging(NamedTuple):
    block_tokens: int
    groups: tuple[CacheGroup, ...]
    block_bytes: tuple[int, ...]  # on one GPU of each stage


class _Need(NamedTuple):
    """What one layer keeps."""

    group: CacheGroup
    nbytes: int  # for each token, or for each request if it is a state


def state_bytes(state: State, replica: Replica) -> int:
    """Return one layer's state for one request. SGLang keeps the recurrent part in fp32, whatever the config says."""
    element_bytes = ITEM_BYTES[replica.dtype]
    is_wide = state.recurrent_dtype == "float32" or replica.engine.name == "sglang"
    return state.recurrent_elements * (4 if is_wide else element_bytes) + state.convolution_elements * element_bytes


def paging_of(replica: Replica, stages: Sequence[Stage]) -> Paging:
    stages_of_need: dict[_Need, list[int]] = defaultdict(list)  # has an entry for each layer
    for number, stage in enumerate(stages):
        for layer in stage.layers:
            for need in _needs(layer, replica):
                stages_of_need[need].append(number)
    block_tokens = _block_tokens(replica, stages, list(stages_of_need))
    pages = {need: need.nbytes * (1 if need.group.kind == "state" else block_tokens) for need in stages_of_need}
    kinds = tuple(dict.fromkeys(need.group for need in pages))
    if len(kinds) == 1:
        sizes = (sum(pages[need] * stages_of_need[need].count(n) for need in pages) for n in range(len(stages)))
        return Paging(block_tokens, kinds, tuple(sizes))

    counts = [len(numbers) for numbers in stages_of_need.values()]
    group_layers = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    page_bytes = _common_page_bytes(pages)
    groups, most_layers = list[CacheGroup](), Counter[int]()
    for need, numbers in stages_of_need.items():
        count = ceil_div(len(numbers), group_layers)
        groups += [need.group] * count * ceil_div(pages[need], page_bytes)
        for index in range(count):  # layers are dealt in turn, so that each group has some in every stage
            most_layers |= Counter(numbers[index::count])
    return Paging(block_tokens, tuple(groups), tuple(most_layers[n] * page_bytes for n in range(len(stages))))


def _needs(layer: Layer, replica: Replica) -> list[_Need]:
    needs = [_Need(CacheGroup("state"), state_bytes(layer.state, replica))] if layer.state else []
    if (attention := layer.attention) and not attention.shares_cache:
        is_full = not attention.window_tokens or (attention.is_chunked and replica.engine.version < _FREES_CHUNKS)
        group = CacheGroup("full") if is_full else CacheGroup("sliding", attention.window_tokens)
        needs.append(_Need(group, cache_bytes_per_token(attention, replica)))
    return needs


def _block_tokens(replica: Replica, stages: Sequence[Stage], needs: Sequence[_Need]) -> int:
    """Beside states, a block grows until a page of attention holds one."""
    is_latent = any(layer.attention and layer.attention.latent_size for stage in stages for layer in stage.kinds)
    least = max(traits_of(replica.engine).block_tokens, 64 if is_latent else 1)
    states = [need.nbytes for need in needs if need.group.kind == "state"]
    tokens = [need.nbytes for need in needs if need.group.kind != "state"]
    if not (states and tokens):
        return least
    multiple = 128 if is_latent and replica.engine.version >= VLLM_EXTENSIBLE_CACHE else least
    return rounded_up(ceil_div(max(states), max(tokens)), multiple)


def _common_page_bytes(pages: dict[_Need, int]) -> int:
    """vLLM gives narrow layers longer blocks. Here a wide layer takes several narrow pages, which comes to the same."""
    largest, divisor = max(pages.values()), math.gcd(*pages.values())
    has_states = any(need.group.kind == "state" for need in pages)
    return largest if has_states or largest > _MOST_PAGES_IN_ONE * divisor else divisor
