"""Intercepts the torch calls that bypass the dispatcher, or that would lose a value before reaching it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dryfit._capture.askers import PRETENCE
from dryfit._capture.assumptions import Assumed
from dryfit._capture.cuda_api import FIRST_GPU
from dryfit._capture.log import Log
from dryfit._capture.repeated_calls import REPEATABLE, RepeatedCalls
from dryfit._capture.torch_private import run_backward, tree_map_only, unrecorded
from dryfit._capture.values import is_unknown, meta_like

_META = torch.device("meta")
# What a tensor on the GPU says of itself. `is_meta` stays true, since code asks it in order to skip what needs values.
_ON_THE_GPU: dict[Any, Any] = {
    Tensor.device.__get__: FIRST_GPU,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
}
_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _on_meta(device: Any) -> Any:
    """Map any accelerator device to the meta device."""
    if isinstance(device, torch.device | str) and torch.device(device).type != "cpu":
        return _META
    return _META if type(device) is int else device


def to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu") if tensor.is_meta else tensor


class PythonCalls(TorchFunctionMode):
    def __init__(self, log: Log, *, is_building: bool = False, repeats_calls: bool = False) -> None:
        super().__init__()
        self._log = log
        self._is_building = is_building
        self._repeated = RepeatedCalls(log)
        self._repeatable = REPEATABLE if repeats_calls else frozenset()
        self._outside_weights: dict[Tensor, Tensor] = {}
        reads = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__)
        self._handlers: dict[Any, _Handler] = {
            **dict.fromkeys(reads, self._read),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), self._from_data),
            Tensor.__getitem__: self._index,
            Tensor.__setitem__: self._index,
            Tensor.to: self._move,
            Tensor.cpu: lambda _, args, kwargs: self._move(Tensor.to, (args[0], "cpu"), {}),
            Tensor.cuda: lambda _, args, kwargs: args[0].to(_META),
            Tensor.type: self._type,
            Tensor.record_stream: lambda *_: None,
            Tensor.backward: self._backward,
            **dict.fromkeys(() if is_building else _ON_THE_GPU, self._where),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = _on_meta(kwargs["device"])
        if not torch.is_grad_enabled():
            if func in self._repeatable and func not in self._handlers:
                return self._repeated.run(func, args, kwargs)
        elif len(args) > 1:
            for argument in args:
                if isinstance(argument, Tensor) and argument.requires_grad and self._is_foreign(argument):
                    args = tree_map_only(Tensor, self._trainable_on_device, args)
                    break
        handler = self._handlers.get(func)
        return func(*args, **kwargs) if handler is None else handler(func, args, kwargs)

    def _is_foreign(self, tensor: Tensor) -> bool:
        if not tensor.is_meta:
            return tensor.requires_grad
        return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and not self._log.has(tensor)

    def _trainable_on_device(self, tensor: Tensor) -> Tensor:
        """Replace a trainable tensor from outside the model, such as a loss's weight, with a meta copy.

        Backward then never reaches the caller's own tensor.
        """
        if self._is_building or not self._is_foreign(tensor) or not torch.is_grad_enabled():
            return tensor
        if not tensor.is_leaf:
            return tensor.to(_META)
        if tensor not in self._outside_weights:
            with unrecorded():
                self._outside_weights[tensor] = meta_like(tensor).requires_grad_()
            name = f"(outside the model).{len(self._outside_weights)}"
            self._log.add_parameter(name, self._outside_weights[tensor], is_outside=True)
            self._log.assume(Assumed.OUTSIDE_WEIGHTS)
        return self._outside_weights[tensor]

    def _backward(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Label a driver's `loss.backward()` as the backward phase. One inside a module is that module's own work."""
        if self._is_building or self._log.open_calls or self._log.phase == "backward":
            return func(*args, **kwargs)
        earlier_phase, self._log.phase = self._log.phase, "backward"
        try:
            with self, torch.no_grad():  # torch switches a mode off while its handler runs
                return run_backward(*args, **kwargs)
        finally:
            self._log.phase = earlier_phase

    def _read(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(to_host(args[0]), *args[1:], **kwargs)

    def _from_data(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Build a tensor from Python data on the CPU and then move it, since a meta constructor drops the data."""
        position = 1 if func is Tensor.new_tensor else 0
        if len(args) <= position or isinstance(args[position], Tensor):
            return func(*args, **kwargs)
        device = kwargs.get("device") or (args[0].device if position else torch.get_default_device())
        if func is torch.tensor and type(args[0]) is list and not args[0] and device == _META:
            return torch.empty(0, **kwargs)  # as each layer of a key-value cache starts, with nothing to copy
        data = args[position] if _is_plain(args[position]) else tree_map_only(Tensor, to_host, args[position])
        requires_grad = kwargs.pop("requires_grad", False)
        built = func(*args[:position], data, *args[position + 1 :], **kwargs | {"device": "cpu"})
        moved = built.to(device)
        return moved.requires_grad_() if requires_grad else moved

    def _index(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Index with lists and assigned numbers as CPU tensors, since meta ones would lose their data."""
        tensor, index, *assigned = args
        if tensor.is_meta:
            index = tuple(map(_index_tensor, index)) if type(index) is tuple else _index_tensor(index)
            if assigned and isinstance(assigned[0], int | float):
                assigned = [torch.tensor(assigned[0], dtype=tensor.dtype, device="cpu")]
        if func in self._repeatable and not torch.is_grad_enabled():
            return self._repeated.run(func, (tensor, index), {})
        return func(tensor, index, *assigned)

    def _move(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        is_cast = len(rest) == 1 and type(rest[0]) is torch.dtype and not kwargs
        if is_cast and func in self._repeatable and not torch.is_grad_enabled():
            return self._repeated.run(func, args, kwargs)
        if rest:
            rest[0] = _on_meta(rest[0])
        target = kwargs.get("device") or (rest[0] if rest else None)
        device = target.device if isinstance(target, Tensor) else target
        leaves_device = tensor.is_meta and isinstance(device, torch.device | str) and torch.device(device) != _META
        if leaves_device and is_unknown(tensor):
            # It has no content to move, and the work done on it afterwards must still be seen.
            self._log.assume(Assumed.MOVED)
            dtypes = [value.dtype if isinstance(value, Tensor) else value for value in (*rest, kwargs.get("dtype"))]
            return tensor.to(next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), tensor.dtype))
        return func(tensor, *rest, **kwargs)

    def _type(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle `Tensor.type` with a legacy name such as torch.FloatTensor, by taking its dtype and not its device."""
        wanted = args[1] if len(args) > 1 else None
        if isinstance(wanted, str):
            wanted = getattr(torch, wanted.rpartition(".")[2])
        if isinstance(wanted, type) and args[0].is_meta:
            return args[0].to(wanted.dtype)  # type: ignore[attr-defined]
        answer, pretence = func(*args, **kwargs), PRETENCE.get()
        if isinstance(answer, str) and pretence and not self._is_building and pretence.convinces(sys._getframe(1)):
            return answer.replace(".meta.", ".cuda.")
        return answer

    def _where(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer a question about a tensor's device."""
        pretence = PRETENCE.get()
        if pretence and args[0].is_meta and pretence.convinces(sys._getframe(1)):
            return _ON_THE_GPU[func]
        return func(*args)


def _is_plain(data: Any) -> bool:
    """Whether it is a number or a flat list of them, which spares it the slow search for tensors."""
    return all(type(item) in (bool, int, float) for item in (data if type(data) is list else [data]))


def _index_tensor(index: Any) -> Any:
    is_flat_list = type(index) is list and index and all(isinstance(item, int | np.integer) for item in index)
    return torch.tensor(index, device="cpu") if is_flat_list or isinstance(index, np.ndarray) else index
