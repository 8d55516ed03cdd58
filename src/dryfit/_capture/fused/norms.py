"""Finds a model's RMS and layer norms by what they compute, and runs each as one kernel that saves only its input."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, rms_norm

NormKind = Literal["rms", "layer"]
_PROBE_SPREAD = 30  # so wide that no epsilon matters


def may_be_norm(module: nn.Module) -> bool:
    """Return whether a module holds nothing but a vector of weights, and perhaps one of biases."""
    shapes = {name: weight.shape for name, weight in module.named_parameters()}
    return (
        "weight" in shapes and shapes.keys() <= {"weight", "bias"} and {len(shape) for shape in shapes.values()} == {1}
    )


def norm_kind(module: Any) -> NormKind | None:
    """Run a module on a few real numbers, and return the norm that gives its answer. Gemma's add one to the weight."""
    width, generator = len(module.weight), torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu")

    weights = {name: drawn(width) for name, _ in module.named_parameters()}
    hidden = _PROBE_SPREAD * drawn(1, 2, width)
    with suppress(Exception), torch.no_grad():  # it may be any module, and want other inputs
        answer = torch.func.functional_call(module, weights, (hidden,)) - weights.get("bias", 0)
        normalized: dict[NormKind, Tensor] = {"rms": rms_norm(hidden, [width]), "layer": layer_norm(hidden, [width])}
        for kind, plain in normalized.items():
            if any(torch.allclose(answer, plain * (weights["weight"] + offset), atol=1e-2) for offset in (0, 1)):
                return kind
    return None


def fused_norm(module: Any, kind: NormKind) -> Callable[..., Tensor]:
    """Return the module's forward as a fused kernel, which answers in its input's dtype even under autocast."""
    plain = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].shape[-1:] != module.weight.shape:  # a gate, or a residual
            return plain(*args, **kwargs)
        hidden, bias = args[0], getattr(module, "bias", None)
        weight, bias = module.weight.to(hidden.dtype), bias.to(hidden.dtype) if isinstance(bias, Tensor) else None
        with torch.autocast("cuda", enabled=False):
            if kind == "layer":
                return layer_norm(hidden, weight.shape, weight, bias)
            output = rms_norm(hidden, weight.shape, weight)
            return output if bias is None else output + bias

    return forward
