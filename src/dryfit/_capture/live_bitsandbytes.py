"""Puts plain layers in the place of a live model's bitsandbytes layers, to be quantized as a checkpoint's are."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from dryfit._capture import torch_private


class _Unpacked(nn.Linear):
    """A layer that holds its whole weight in bitsandbytes' compute dtype, and answers in its input's dtype."""

    def __init__(self, packed: Any, dtype: torch.dtype) -> None:
        dtype = getattr(packed, "compute_dtype", None) or dtype
        super().__init__(packed.in_features, packed.out_features, bias=False, device="meta", dtype=dtype)
        self.weight.requires_grad_(False)
        self.bias = packed.bias
        self.quant_type = getattr(packed.weight, "quant_type", None)
        self.has_double_quant = bool(getattr(packed.weight, "compress_statistics", False))

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype
        return linear(input.to(dtype), self.weight, None if self.bias is None else self.bias.to(dtype)).to(input.dtype)


class Linear4bit(_Unpacked):
    """Stands for bitsandbytes' class of this name."""


class Linear8bitLt(_Unpacked):
    """Stands for bitsandbytes' class of this name."""


def is_of_bitsandbytes(layer_or_weight: object) -> bool:
    return type(layer_or_weight).__module__.startswith("bitsandbytes.")


def unpack_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace the layers in place. Call it inside `standing_in`, which puts them back."""
    unpacked: dict[nn.Module, nn.Module] = {}
    for parent in list(model.modules()):
        children = torch_private.own_tables(parent)[2]
        for name, child in children.items():
            if isinstance(child, nn.Linear) and is_of_bitsandbytes(child):
                children[name] = unpacked.setdefault(child, _unpacked(child, dtype))


def _unpacked(layer: Any, dtype: torch.dtype) -> nn.Module:
    if hasattr(layer.weight, "quant_type"):
        return Linear4bit(layer, dtype)
    if not getattr(layer.weight, "has_fp16_weights", True):
        return Linear8bitLt(layer, dtype)
    whole = nn.Linear(layer.in_features, layer.out_features, device="meta")  # it is quantized anew in each call
    whole.weight, whole.bias = layer.weight, layer.bias
    return whole


def unpacked_settings(modules: Iterable[nn.Module]) -> dict[str, Any] | None:
    """Return the quantization_config that packs these modules' unpacked layers again, if there are any."""
    layers = [module for module in modules if isinstance(module, _Unpacked)]
    narrow = [layer for layer in layers if isinstance(layer, Linear4bit)]
    if not layers:
        return None
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": bool(narrow),
        "load_in_8bit": not narrow,
        "bnb_4bit_quant_type": narrow[0].quant_type if narrow else None,
        "bnb_4bit_use_double_quant": all(layer.has_double_quant for layer in narrow),
    }
