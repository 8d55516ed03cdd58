"""What one GPU of a pipeline stage holds: its layers, and its weights as the engine loads them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from dryfit._base.rounding import rounded_up
from dryfit._estimate.allocator import unsplit_bytes
from dryfit._ir.trace import ITEM_BYTES
from dryfit._serving.checkpoint import WEIGHT_PARTS, WeightPart
from dryfit._serving.formats import WeightFormat, checkpoint_quant, weight_format
from dryfit._serving.model.served_model import Experts, Layer, ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.sharding import local_head, local_layer, stages
from dryfit._transform.editing import ceil_div

_VLLM_NARROWS_BY_LAYER = (0, 19)  # the oldest release known to
_LOADABLE_SHARE = 0.9  # of a card; the rest is for the CUDA context, NCCL, and the weight that is being narrowed


class Stage(NamedTuple):
    layers: tuple[Layer, ...]  # at one rank's sizes
    kinds: tuple[Layer, ...]  # the layers that differ
    is_first: bool
    is_last: bool
    weight_bytes: int
    experts_format: WeightFormat


def loaded_stages(model: ServedModel, replica: Replica) -> list[Stage]:
    formats = {part: weight_format(part, model, replica) for part in WEIGHT_PARTS}
    local = {layer: local_layer(layer, replica) for layer in set(model.layers)}
    loaded = []
    for number, layers in enumerate(stages(model, replica)):
        counts = Counter(layers)
        is_first, is_last = number == 0, number == replica.pipeline - 1
        in_layers = sum(count * _layer_bytes(local[layer], formats, replica) for layer, count in counts.items())
        outside = _elements_outside_layers(model, replica, is_first, is_last) * ITEM_BYTES[replica.dtype]
        kinds = tuple(local[layer] for layer in counts)
        ordered = tuple(local[layer] for layer in layers)
        loaded.append(Stage(ordered, kinds, is_first, is_last, round(in_layers + outside), formats["experts"]))
    return loaded


def can_quantize_on_loading(model: ServedModel, replica: Replica) -> bool:
    """Whether the engine can make fp8 weights from an unquantized checkpoint as it starts, in the memory that it has.

    The later releases of vLLM narrow one layer at a time. The earlier ones, and SGLang, first load all of it whole.
    """
    if replica.quant != "fp8" or checkpoint_quant(model) or replica.engine.name == "trtllm":
        return False
    if replica.engine.name == "vllm" and replica.engine.version >= _VLLM_NARROWS_BY_LAYER:
        return True
    whole_bytes = max(stage.weight_bytes for stage in loaded_stages(model, replace(replica, quant=None)))
    return whole_bytes <= _LOADABLE_SHARE * replica.gpu.usable_bytes


def _layer_bytes(layer: Layer, formats: Mapping[WeightPart, WeightFormat], replica: Replica) -> float:
    tensors: list[tuple[int, WeightPart]] = [(each.params, each.part) for each in layer.projections]
    if layer.experts:
        experts = _padded(layer.experts, replica) if formats["experts"].quant == "mxfp4" else layer.experts
        widths = (experts.up_outputs, experts.down_inputs)
        tensors += [(experts.total * experts.inputs * width, "experts") for width in widths]
    whole_bytes = (layer.other_params + _absorbed_elements(layer)) * ITEM_BYTES[replica.dtype]
    return whole_bytes + sum(_tensor_bytes(params, formats[part]) for params, part in tensors)


def _tensor_bytes(params: int, stored: WeightFormat) -> float:
    """The scales are small tensors of their own, so the allocator rounds only the codes."""
    return params * stored.bits / 8 + unsplit_bytes(params * int(stored.bits) // 8)


def _padded(experts: Experts, replica: Replica) -> Experts:
    """The MXFP4 kernels work on whole tiles, so the engines pad each expert as they load it."""
    has_wide_tiles = (replica.gpu.capability or 100) // 10 == 10
    width = rounded_up(experts.down_inputs, 256 if has_wide_tiles else 128)
    products_up = round(experts.up_outputs / experts.down_inputs)
    return experts._replace(inputs=rounded_up(experts.inputs, 256), up_outputs=products_up * width, down_inputs=width)


def _absorbed_elements(layer: Layer) -> int:
    """Latent attention keeps an unquantized copy of the weight that expands its cache, to fold into the queries."""
    attention = layer.attention
    if not attention or not attention.latent_size:
        return 0
    head_size = attention.key_size - attention.rotary_size + attention.value_size
    return (attention.latent_size - attention.rotary_size) * attention.heads * head_size


def _elements_outside_layers(model: ServedModel, replica: Replica, is_first: bool, is_last: bool) -> int:
    """Every stage builds the towers, and a last stage that is not the first needs its own copy of a tied embedding."""
    head = local_head(model, replica)
    has_head = is_last and not (model.is_tied and is_first)
    embedding = ceil_div(model.embedding_params, replica.tensor) if is_first else 0
    towers = ceil_div(model.tower_params, replica.tensor)
    return embedding + has_head * head.inputs * head.outputs + towers + model.other_params + _rotary_elements(model)


def _rotary_elements(model: ServedModel) -> int:
    """The table of sines and cosines spans the config's whole context."""
    attention = next((layer.attention for layer in model.layers if layer.attention), None)
    return (model.context_tokens or 0) * (attention.rotary_size or attention.key_size) if attention else 0
