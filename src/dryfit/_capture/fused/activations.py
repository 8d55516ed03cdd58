"""Runs `activation(gate) * up` as one kernel, which saves its two inputs and overwrites them with their gradients."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from dryfit._capture.scans.recording import Gradients, blank, record
from dryfit._capture.torch_private import tree_map_only

_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)
GATE_AND_UP = "dryfit_gate_and_up"  # the attribute of a fused activation's output that holds its inputs


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """Record the forward kernel."""
    output = blank(*gate.shape, dtype=gate.dtype)
    record("gated_activation", {"gate": gate, "up": up}, [output])
    return output


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        gate, up = (saved.detach() for saved in ctx.saved_tensors)
        record("gated_activation_backward", {"gate": gate, "up": up, "gradient": gradient}, [gate, up])
        return gate, up


class _Deferred:
    """An activation that has not run yet. Multiplying it by its like is fused, and any other use runs it plainly."""

    def __init__(self, gate: Tensor, plain: Callable[[Tensor], Tensor], on_use: Callable[[], None]) -> None:
        self._gate, self._plain, self._on_use = gate, plain, on_use

    @cached_property
    def _value(self) -> Tensor:
        return self._plain(self._gate)

    def __mul__(self, up: Any) -> Any:
        if not isinstance(up, Tensor) or (up.shape, up.dtype) != (self._gate.shape, self._gate.dtype):
            return self._value * up
        self._on_use()
        output = _Gated.apply(self._gate, up)
        setattr(output, GATE_AND_UP, (self._gate, up))
        return output

    __rmul__ = __mul__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value, name)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) == 2 and isinstance(args[1], cls):
            return args[1] * args[0]
        args, kwargs = tree_map_only(cls, lambda deferred: deferred._value, (args, kwargs or {}))
        return func(*args, **kwargs)


def _plainly(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._value, name)(*args)


# Python looks operators up on the class, so `__getattr__` never sees them.
for _name in ("add", "radd", "sub", "rsub", "truediv", "rtruediv", "matmul", "rmatmul", "pow", "neg", "getitem"):
    setattr(_Deferred, f"__{_name}__", _plainly(f"__{_name}__"))


def deferred(plain: Callable[[Tensor], Tensor], on_use: Callable[[], None]) -> Callable[[Tensor], Any]:
    """Return an activation's forward that waits to see what is done with its result."""
    return lambda gate: _Deferred(gate, plain, on_use)


def is_gated(module: nn.Module) -> bool:
    """Return whether a module's own matrices widen twice as far as one of them narrows, as a gated MLP's do."""
    own = [*module.parameters(recurse=False), *(getattr(child, "weight", None) for child in module.children())]
    shapes = [weight.shape for weight in own if isinstance(weight, Tensor) and weight.dim() > 1]
    sizes = sorted(shape.numel() for shape in shapes)
    return len(sizes) in (2, 3) and sum(sizes[1:]) == 2 * sizes[0]


def activations_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that compute SiLU or a GELU, which are what the libraries have kernels for."""
    points = torch.linspace(-4, 4, 9, device="cpu")
    for child in module.children():
        if next(child.parameters(), None) is None:
            with suppress(Exception):  # it may be any module, and want other inputs
                answer = child.forward(points.clone())
                if any(torch.allclose(answer, known(points), atol=0.03) for known in (silu, gelu)):
                    yield child
