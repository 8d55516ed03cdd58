"""Gives a stand-in's weights and adapters the dtypes that the workload's trainer gives them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dryfit._capture.bitsandbytes_layers import has_bitsandbytes_layers
from dryfit._capture.operators import dtype_name
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.pass_dtypes import autocasts, fuses_adapters, has_fp32_adapters
from dryfit._workload.workload import Workload

_UPCAST = "Whatever is not quantized is in fp32, as peft's prepare_model_for_kbit_training leaves it"
_AUTOCAST = "Forward runs under autocast, as with Trainer's bf16 or fp16 (--habit autocast=false runs it without)"


def cast_as_trainer_does(model: nn.Module, workload: Workload, dtype: torch.dtype) -> list[str]:
    """Cast a model whose weights are in `dtype` and that has its adapters, and return the assumptions made."""
    return list(_casts(model, workload, dtype)) if workload.mode == "train" else []


def _casts(model: nn.Module, workload: Workload, dtype: torch.dtype) -> Iterator[str]:
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    is_quantized = bool(layers) and has_bitsandbytes_layers(model, workload)
    if autocasts(workload) and not workload.dtypes.autocasts:
        yield _AUTOCAST
    if is_quantized and PassHabits.of(workload).kbit_upcast:
        _cast(list(model.parameters()), torch.float32)
        yield _UPCAST
    if layers and dtype.itemsize == 2 and not has_fp32_adapters(workload, is_quantized=is_quantized):
        _cast([weight for weight in model.parameters() if weight.requires_grad], dtype)
        yield f"Forward reads the adapters in {dtype_name(dtype)}"
    elif workload.lora:
        if workload.trainer == "llamafactory":  # which upcasts whole copies of modules too
            _cast([weight for weight in model.parameters() if weight.requires_grad], torch.float32)
        yield "The adapters are in fp32, as peft makes them"
    if is_quantized and workload.trainer != "plain" and not fuses_adapters(workload):
        for layer in layers:
            _as_over_bitsandbytes(layer, workload)


def _as_over_bitsandbytes(layer: Any, workload: Workload) -> None:
    """peft's layers for bitsandbytes leave their input's cast to autocast. The 4-bit one also copies its output."""
    layer.cast_input_dtype_enabled = not autocasts(workload)
    if workload.quant != "int8" and isinstance(layer.base_layer, nn.Linear):
        layer.base_layer.register_forward_hook(lambda _, __, output: output.clone())


def _cast(weights: list[nn.Parameter], dtype: torch.dtype) -> None:
    for weight in weights:
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
