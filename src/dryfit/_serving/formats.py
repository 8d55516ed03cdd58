"""The formats of a replica's weights and cache, and the dtypes that its card computes them in."""

from dataclasses import replace
from typing import NamedTuple

from dryfit._ir.trace import ITEM_BYTES
from dryfit._serving.checkpoint import Stored, WeightPart, quantizes_cache, stored_parts
from dryfit._serving.model.served_model import Attention, ServedModel
from dryfit._serving.replica import Quant, Replica

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn_x2"

# What --quant stands for where the checkpoint does not say. 8-bit scales, one for each row or block, round to nothing.
_USUAL: dict[Quant, Stored] = {
    "fp8": Stored("fp8", 8),
    "int8": Stored("int8", 8),
    "int4": Stored("int4", 4 + (16 + 4) / 128, is_weight_only=True),  # a scale and a zero point for 128 inputs
    "mxfp4": Stored("mxfp4", 4 + 8 / 32),
    "nvfp4": Stored("nvfp4", 4 + 8 / 16),
}
# The parts of a mixture of experts that published checkpoints usually leave whole.
_LEFT_IN_MIXTURES: dict[Quant, tuple[WeightPart, ...]] = {
    "int4": ("state",),
    "mxfp4": ("attention", "state", "mlp"),
    "nvfp4": ("attention", "state"),
}
_SCALED_ELEMENTS = 128  # of a sparse layer's cache, which share one fp32 scale


class WeightFormat(NamedTuple):
    bits: float  # of the mean weight, with scales and zero points
    compute_dtype: str
    quant: Quant | None = None


def checkpoint_quant(model: ServedModel) -> Quant | None:
    """Return the format of most of the checkpoint's quantized weights, if it has any."""
    stored = stored_parts(model).values()
    return max(stored, key=lambda part: part.params).quant if stored else None


def uses_own_checkpoint(model: ServedModel, replica: Replica) -> bool:
    """Whether the weights are the checkpoint's, and not those of another that --quant stands for."""
    return replica.quant is None or replica.quant == checkpoint_quant(model)


def stored_as(part: WeightPart, model: ServedModel, replica: Replica) -> Stored | None:
    """Return how the part is quantized, or None if it is whole."""
    if replica.quant is None or uses_own_checkpoint(model, replica):
        return stored_parts(model).get(part)
    is_left = part in _LEFT_IN_MIXTURES.get(replica.quant, ()) and any(layer.experts for layer in model.layers)
    return None if is_left or part in ("router", "head") else _USUAL[replica.quant]


def weight_format(part: WeightPart, model: ServedModel, replica: Replica) -> WeightFormat:
    whole_bits = 8 * ITEM_BYTES[replica.dtype]
    stored = stored_as(part, model, replica)
    if stored is None:
        return WeightFormat(whole_bits, replica.dtype)
    bits = stored.share * stored.bits + (1 - stored.share) * whole_bits
    if stored.share < 0.5:
        return WeightFormat(bits, replica.dtype)
    return WeightFormat(bits, _compute_dtype(stored, replica), stored.quant)


def _compute_dtype(stored: Stored, replica: Replica) -> str:
    """Without units for a format, the kernels expand each tile of weights as they read it."""
    capability = replica.gpu.capability or 0
    if stored.is_weight_only:
        return replica.dtype
    narrow = {
        "fp8": replica.gpu.fp8_tflops and FP8,
        "int8": "int8",
        "nvfp4": capability >= 100 and FP4,
        "mxfp4": capability >= 100 and replica.engine.name != "vllm" and FP8,
    }
    return str(narrow.get(stored.quant) or replica.dtype)


def with_default_cache(model: ServedModel, replica: Replica) -> tuple[Replica, tuple[str, ...]]:
    """Return the replica with the cache that its engine picks unasked, and the reason if that is fp8."""
    engine, is_own = replica.engine, uses_own_checkpoint(model, replica)
    is_sparse = any(layer.attention and layer.attention.selected_tokens for layer in model.layers)
    if replica.has_fp8_cache or not reads_fp8_cache(model, replica):
        return replica, ()
    if is_own and quantizes_cache(model, engine.name):
        reason = f"the checkpoint's quantization_config says so, and {engine.title} follows it"
    elif not is_own and _is_usually_modelopt(replica):
        reason = f"NVIDIA's {replica.quant} checkpoints state one, and {engine.title} follows them"
    elif is_sparse and engine.name == "sglang" and (replica.gpu.capability or 0) >= 100:
        reason = f"{engine.title} picks it for sparse attention on Blackwell"
    else:
        return replica, ()
    return replace(replica, has_fp8_cache=True), (f"The cache is fp8, because {reason}",)


def _is_usually_modelopt(replica: Replica) -> bool:
    """TensorRT-LLM is run on NVIDIA's own checkpoints, and so is nvfp4 anywhere. vLLM long ignored their cache."""
    if replica.engine.name == "trtllm":
        return replica.quant in ("fp8", "nvfp4")
    return replica.quant == "nvfp4" and (replica.engine.name == "sglang" or replica.engine.version >= (0, 14))


def reads_fp8_cache(model: ServedModel, replica: Replica) -> bool:
    """Whether the engine has attention kernels for an fp8 cache of this model on this card."""
    needs_units = replica.engine.name == "trtllm" or any(
        layer.attention and layer.attention.latent_size for layer in model.layers
    )
    return bool(replica.gpu.fp8_tflops) or (not needs_units and (replica.gpu.capability or 0) >= 80)


def cache_bytes_per_token(attention: Attention, replica: Replica) -> int:
    """Return what one layer on one rank caches for a token, with a sparse layer's index."""
    if attention.shares_cache:
        return 0
    element_bytes = 1 if replica.has_fp8_cache else ITEM_BYTES[replica.dtype]
    if attention.latent_size is None:
        elements = attention.kv_heads * (attention.key_size + attention.value_size)
        return elements * element_bytes + index_bytes_per_token(attention)
    latent_bytes = attention.latent_size * element_bytes
    if attention.selected_tokens and replica.has_fp8_cache and (replica.gpu.capability or 0) // 10 != 10:
        # FlashMLA's layout, in which the rotary part stays in 16 bits. Blackwell's kernels read the plain one.
        latent_bytes = _with_scales(attention.latent_size - attention.rotary_size) + 2 * attention.rotary_size
    return latent_bytes + index_bytes_per_token(attention)


def index_bytes_per_token(attention: Attention) -> int:
    """Return the size of the key that a sparse layer's indexer caches, which is always fp8."""
    return _with_scales(attention.index_size)


def _with_scales(elements: int) -> int:
    return elements + 4 * (elements // _SCALED_ELEMENTS)
