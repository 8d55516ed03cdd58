"""Turns the bytes of each stage's cache into the pool that the engine's scheduler draws on."""

from collections.abc import Sequence
from typing import Protocol

from dryfit._serving.capacity.cache_pool import CacheGroup, CachePool
from dryfit._serving.capacity.paging import paging_of, state_bytes
from dryfit._serving.capacity.stage import Stage
from dryfit._serving.engines import VLLM_EXTENSIBLE_CACHE, step_limits, traits_of
from dryfit._serving.formats import cache_bytes_per_token
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._transform.editing import ceil_div

_STATES_TO_KEYS = 0.9  # SGLang's ratio of the two pools' bytes
_WINDOWED_TO_FULL = 0.8  # its ratio of the two pools' tokens
_WINDOWED_BEFORE_1 = ("gpt_oss", "llama4", "llama4_text")  # the model types for which SGLang 0.5 has that second pool


class Pools(Protocol):
    def pool(self, replica: Replica, cache_bytes: Sequence[int], request_tokens: int) -> tuple[CachePool, int]:
        """Return the pool that these bytes of each stage make, and the stage that limits it."""

    def needed_bytes(self, replica: Replica, context_tokens: int, stage: int) -> int:
        """Return the least cache with which the engine starts, and serves one request of this length."""


def pools_of(model: ServedModel, replica: Replica, stages: Sequence[Stage]) -> Pools:
    return _SharedPool(replica, stages) if replica.engine.name == "vllm" else _FixedPools(model, replica, stages)


def blocks_held(pool: CachePool, tokens: int) -> int:
    """Return the blocks of a request of this length while it decodes. A window may straddle one block more."""
    whole = ceil_div(tokens, pool.block_tokens)

    def of_group(group: CacheGroup) -> int:
        if group.kind == "state":
            return 1
        return min(whole, ceil_div(group.window_tokens - 1, pool.block_tokens) + 1) if group.window_tokens else whole

    return sum(map(of_group, pool.groups))


def requests_held(pool: CachePool, tokens: int, shared_prefix_tokens: int = 0) -> float:
    """Return how many requests of this length fit. They share a prefix's whole blocks in the layers with no window."""
    shared_blocks = shared_prefix_tokens // pool.block_tokens * pool.groups.count(CacheGroup("full"))
    held = (pool.blocks - shared_blocks) / (blocks_held(pool, tokens) - shared_blocks)
    return held if pool.max_requests is None else min(held, pool.max_requests)


class _SharedPool:
    """vLLM's. Every stage has as many blocks as the poorest, and one of them is a placeholder."""

    def __init__(self, replica: Replica, stages: Sequence[Stage]) -> None:
        self._paging = paging_of(replica, stages)

    def pool(self, _: Replica, cache_bytes: Sequence[int], __: int) -> tuple[CachePool, int]:
        paging = self._paging
        blocks, stage = min((cache_bytes[n] // max(size, 1), n) for n, size in enumerate(paging.block_bytes))
        return CachePool(max(blocks - 1, 0), paging.block_tokens, paging.groups), stage

    def needed_bytes(self, replica: Replica, context_tokens: int, stage: int) -> int:
        paging, traits = self._paging, traits_of(replica.engine)
        in_flight_tokens, seqs = step_limits(replica)
        is_extensible = replica.engine.version >= VLLM_EXTENSIBLE_CACHE
        if is_extensible:  # a window is freed only once the steps in flight have ended
            in_flight_tokens *= replica.pipeline + 1

        def most_blocks(group: CacheGroup) -> int:
            if group.kind == "state":
                return 2 if traits.caches_prefixes_of_states else 1
            if group.window_tokens is None:
                return ceil_div(context_tokens, paging.block_tokens)
            return ceil_div(min(group.window_tokens - 1 + in_flight_tokens, context_tokens), paging.block_tokens) + 1

        blocks = 1 + sum(map(most_blocks, paging.groups))
        if replica.engine.version >= (0, 20) and CacheGroup("state") in paging.groups:
            blocks = max(blocks, seqs)  # it refuses to capture a batch with more states than it has blocks
        return blocks * paging.block_bytes[stage]


class _FixedPools:
    """SGLang's and TensorRT-LLM's, which set the memory for states, and for windows, apart at the start."""

    def __init__(self, model: ServedModel, replica: Replica, stages: Sequence[Stage]) -> None:
        self._is_sglang = replica.engine.name == "sglang"
        self._block_tokens = traits_of(replica.engine).block_tokens
        # SGLang's prefix cache keeps more states than the running one, and from 1.0 overlapping takes two more.
        self._states_per_request = 1 if not self._is_sglang else 5 if replica.engine.version >= (1, 0) else 3
        windows = {layer.attention.window_tokens for layer in model.layers if layer.attention}
        has_window_pool = replica.engine.version >= (1, 0) or model.model_type in _WINDOWED_BEFORE_1
        is_mixed = None in windows and len(windows) > 1
        self._window_tokens = max(filter(None, windows)) if self._is_sglang and is_mixed and has_window_pool else 0
        self._token_bytes = [self._bytes_per_token(stage, replica) for stage in stages]
        self._state_bytes = [
            sum(state_bytes(layer.state, replica) for layer in stage.layers if layer.state) for stage in stages
        ]

    def _bytes_per_token(self, stage: Stage, replica: Replica) -> float:
        windowed_share = _WINDOWED_TO_FULL if self._window_tokens else 1
        return sum(
            cache_bytes_per_token(attention, replica) * (windowed_share if attention.window_tokens else 1)
            for layer in stage.layers
            if (attention := layer.attention)
        )

    def pool(self, replica: Replica, cache_bytes: Sequence[int], request_tokens: int) -> tuple[CachePool, int]:
        tokens, limits = [], []
        for nbytes, token_bytes, per_state in zip(cache_bytes, self._token_bytes, self._state_bytes, strict=True):
            states = step_limits(replica)[1]
            if per_state and self._is_sglang:
                states = int(max(nbytes, 0) * _STATES_TO_KEYS / (1 + _STATES_TO_KEYS) // per_state)
            if per_state:
                limits.append(states // self._states_per_request)
            tokens.append((nbytes - states * per_state) / max(token_bytes, 1))
        blocks = max(int(min(tokens) // self._block_tokens), 0)
        if self._window_tokens:
            limits.append(int(_WINDOWED_TO_FULL * blocks) // min(request_tokens, self._window_tokens))
        return CachePool(blocks, self._block_tokens, max_requests=min(limits, default=None)), tokens.index(min(tokens))

    def needed_bytes(self, replica: Replica, context_tokens: int, stage: int) -> int:
        step_tokens, seqs = step_limits(replica)
        windowed_tokens = min(context_tokens, self._window_tokens + step_tokens) if self._window_tokens else 0
        tokens = max(context_tokens, windowed_tokens / _WINDOWED_TO_FULL) + self._block_tokens
        key_bytes, per_state = tokens * self._token_bytes[stage], self._state_bytes[stage]
        if per_state and self._is_sglang:
            beside_states_bytes = self._states_per_request * per_state / _STATES_TO_KEYS
            return 1 + int((1 + _STATES_TO_KEYS) * max(key_bytes, beside_states_bytes))
        return 1 + int(key_bytes + seqs * per_state)
