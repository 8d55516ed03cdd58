"""axolotl's LoRA kernels. An adapter works in its input's dtype, and adds straight into its layer's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture.fused.activations import GATE_AND_UP, gated
from dryfit._capture.fused.products import add_product, product_dtype
from dryfit._capture.scans.recording import Gradients

_DROPPED = "dryfit_dropped"  # the attribute of an input that holds the one dropout which all its adapters share


class _AddAdapter(torch.autograd.Function):
    """`kept` is the adapter's input, or else the gate and the up projection from which backward makes that again."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, *kept: Tensor) -> Tensor:
        dtype = product_dtype(inputs)
        ctx.adapter_dtype, down, up = down.dtype, down.to(dtype), up.to(dtype)
        add_product(output.flatten(0, -2), inputs.flatten(0, -2).to(dtype) @ down.t(), up.t())
        ctx.save_for_backward(down, up, *kept)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        down, up, *kept = ctx.saved_tensors
        inputs = gated(*kept) if len(kept) == 2 else kept[0]
        shape, rows, flat = inputs.shape, inputs.flatten(0, -2).to(down.dtype), gradient.flatten(0, -2).to(down.dtype)
        narrow = flat @ up
        for_down, for_up = narrow.t() @ rows, flat.t() @ (rows @ down.t())
        del inputs, rows
        for_inputs = (narrow @ down).view(shape) if ctx.needs_input_grad[1] else None
        return gradient, for_inputs, for_down.to(ctx.adapter_dtype), for_up.to(ctx.adapter_dtype), *(None for _ in kept)


def has_plain_adapter(layer: Any) -> bool:
    """Return whether a module is a linear layer with one LoRA adapter of the ordinary kind."""
    is_linear = hasattr(layer, "lora_A") and isinstance(layer.base_layer, nn.Linear)
    return is_linear and len(layer.lora_A) == 1 and not getattr(layer, "lora_variant", None)


def _dropped(inputs: Tensor, dropout: nn.Module) -> Tensor:
    if not hasattr(inputs, _DROPPED) and (dropped := dropout(inputs)) is not inputs:
        setattr(inputs, _DROPPED, dropped)
    return getattr(inputs, _DROPPED, inputs)


def fused_adapter(layer: Any) -> Callable[[Tensor], Any]:
    """Return the forward of one of peft's layers as the fused kernels run it."""
    (name,) = layer.lora_A

    def forward(inputs: Tensor) -> Any:
        output = layer.base_layer(inputs)
        if layer.disable_adapters:
            return output
        kept = getattr(inputs, GATE_AND_UP, None)  # the MLP's kernel drops nothing before its last layer
        if kept is None:
            inputs = _dropped(inputs, layer.lora_dropout[name])
            kept = (inputs,)
        weights = layer.lora_A[name].weight, layer.lora_B[name].weight
        return _AddAdapter.apply(output, inputs, *weights, *(tensor.detach() for tensor in kept))

    return forward
