"""Each engine's rule for how much of a GPU goes to the cache. Their fractions all mean different things."""

from typing import NamedTuple

from dryfit._estimate.allocator import MIB
from dryfit._hardware.gpus import GIB
from dryfit._serving.capacity.working_memory import WorkingMemory
from dryfit._serving.engines import (
    VLLM_CHARGES_GRAPHS,
    VLLM_EXTENSIBLE_CACHE,
    graph_tokens,
    prefill_graphs,
    step_limits,
)
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica


class Budget(NamedTuple):
    """One GPU's memory, divided."""

    weight_bytes: int
    working: WorkingMemory
    cache_bytes: int  # negative where the rule leaves none
    spare_bytes: int  # free at the busiest moment; negative where what lies outside the fraction does not fit


def budget_of(replica: Replica, weight_bytes: int, working: WorkingMemory) -> Budget:
    """Divide one GPU of a replica whose settings are all filled in."""
    total, fraction = replica.gpu.usable_bytes, replica.settings.memory_fraction or 0
    engine, free_bytes = replica.engine, total - working.setup_bytes
    profiled_bytes = weight_bytes + working.non_torch_bytes + working.peak_bytes
    needed_bytes = profiled_bytes + working.graph_bytes + working.backend_bytes
    if engine.name == "trtllm":  # a share of what is left
        cache_bytes = min(fraction * (free_bytes - needed_bytes), free_bytes - needed_bytes)
    elif engine.name == "sglang":  # a share for the weights and the cache alone
        cache_bytes = fraction * _sglang_scale(replica) * free_bytes - weight_bytes
    elif engine.version >= VLLM_EXTENSIBLE_CACHE:  # measured after warm-up
        margin_bytes = max((3 if replica.gpu.vendor == "amd" else 1) * GIB, 0.75 * working.transient_bytes)
        cache_bytes = min(fraction * total, free_bytes - margin_bytes) - needed_bytes
    else:
        cache_bytes = fraction * total - profiled_bytes - working.graph_bytes * (engine.version >= VLLM_CHARGES_GRAPHS)
    return Budget(weight_bytes, working, int(cache_bytes), int(free_bytes - needed_bytes - max(cache_bytes, 0)))


def default_fraction(model: ServedModel, replica: Replica) -> float:
    engine = replica.engine
    if engine.name == "sglang":
        return _sglang_fraction(model, replica)
    if engine.name == "trtllm" or engine.version < VLLM_CHARGES_GRAPHS:
        return 0.9
    return 1.0 if engine.version >= VLLM_EXTENSIBLE_CACHE else 0.92


def _sglang_scale(replica: Replica) -> float:
    """On AMD's cards SGLang lowers even a fraction that was asked for, to leave its attention kernels a workspace."""
    return 0.85 if replica.gpu.vendor == "amd" and (replica.settings.max_model_len or 0) > 8192 else 1


def _sglang_fraction(model: ServedModel, replica: Replica) -> float:
    """SGLang guesses what lies outside the fraction from its settings, without a look at the model's sizes."""
    total_mib, chunk_tokens = replica.gpu.usable_bytes / MIB, step_limits(replica)[0]
    reserve_mib = 512 + 1.5 * max(chunk_tokens, 2048) + 2 * graph_tokens(replica) + 128 * replica.gpus
    if replica.engine.version >= (1, 0):
        is_latent = any(layer.attention and layer.attention.latent_size for layer in model.layers)
        reserve_mib += 1536 if is_latent else 8 * prefill_graphs(replica)
    if total_mib > 60 * 1024:
        reserve_mib = max(reserve_mib, 10 * 1024)
    fraction = max(round(1 - reserve_mib / total_mib, 3), 0.001)
    return round(0.95 * fraction, 3) if model.tower_params else fraction  # for an encoder the size of ViT-L
