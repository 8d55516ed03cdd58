"""Handles the torch calls by which a script places tensors on devices, asks where they are, and reads them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.askers import Pretence
from dryfit._capture.assumptions import Assumed
from dryfit._capture.python_calls import PythonCalls, to_host
from dryfit._capture.values import cell_of, is_unknown
from dryfit._dry_run import torch_internals
from dryfit._dry_run.branches import Branches
from dryfit._dry_run.roles import Weights
from dryfit._dry_run.script_log import CPU, META, ScriptLog

_MAX_REAL_BYTES = 2**26  # a larger result that moves to the host stays hollow
_QUESTIONS: dict[Any, Any] = {
    Tensor.device.__get__: lambda device: device,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda device: device == CPU,  # type: ignore[attr-defined]
    Tensor.is_meta.__get__: lambda device: device == META,  # type: ignore[attr-defined]
    Tensor.get_device: lambda device: device.index if device.type == "cuda" else -1,
}
_SCALAR_READS = (Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.tolist)
_COMPARISONS = (torch.equal, torch.allclose, Tensor.equal, Tensor.allclose)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_Call = tuple[Any, ...]
_Keywords = dict[str, Any]


class ScriptCalls(PythonCalls):
    _log: ScriptLog

    def __init__(self, log: ScriptLog, pretence: Pretence, weights: Weights, branches: Branches) -> None:
        super().__init__(log)
        self.max_real_bytes = _MAX_REAL_BYTES
        self.gpu_index = 0  # of the GPU that "cuda" alone names
        self._pretence, self._weights, self._branches = pretence, weights, branches
        del self._handlers[Tensor.backward]
        self._handlers |= {
            **dict.fromkeys(_QUESTIONS, self._where),
            **dict.fromkeys((*_SCALAR_READS, *_COMPARISONS), self._read_and_steer),
            **dict.fromkeys(_FROM_DATA, self._from_data),
            Tensor.to: self._move,
            Tensor.cpu: lambda _, args, kwargs: self.moved(args[0], CPU, **kwargs),
            Tensor.cuda: self._cuda,
            Tensor.type_as: lambda _, args, kwargs: self._move(Tensor.to, (*args, *kwargs.values()), {}),
            Tensor.pin_memory: lambda _, args, kwargs: args[0],
            Tensor.__repr__: self._repr,
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
            torch_internals.CAN_SET_DATA: lambda func, args, _: (
                func(*args) or not torch_internals.is_held_by_script(args[0])
            ),
            torch_internals.CHECKS_ARGUMENTS: self._passing_check,
        }

    def __torch_function__(self, func: Any, types: Any, args: _Call = (), kwargs: _Keywords | None = None) -> Any:
        kwargs = kwargs or {}
        if handler := self._handlers.get(func):
            return handler(func, args, kwargs)
        device = kwargs.get("device")
        if device is None and (device := torch_internals.default_device_for(func)) is None:
            return func(*args, **kwargs | {"pin_memory": False}) if "pin_memory" in kwargs else func(*args, **kwargs)
        if func is torch.device or func is torch_internals.parse_to:
            return func(*args, **kwargs)
        device = self.resolved(device)
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if device != CPU:
            with self._log.placing(device):
                return func(*args, **kwargs | {"device": META})
        is_hollow = args and isinstance(args[0], Tensor) and args[0].is_meta and args[0].nbytes > self.max_real_bytes
        with self._log.placing(CPU):
            return func(*args, **kwargs | {"device": META if is_hollow else CPU})

    def handle(self, function: Any, handler: Any) -> None:
        """Send a torch function's calls to `handler(function, args, kwargs)`."""
        self._handlers[function] = handler

    @contextmanager
    def handling(self, functions: Iterable[Any], handler: Any) -> Iterator[None]:
        """Do as `handle` does, within a block."""
        with patch.dict(self._handlers, dict.fromkeys(functions, handler)):
            yield

    def resolved(self, device: Any) -> torch.device:
        """Return the device that a number, a name or a device stands for, with a GPU's index filled in."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type not in ("cuda", "cpu", "meta"):
            raise RuntimeError(f"The script asks for a {device.type} device, and this machine has CUDA GPUs")
        if device.type != "cuda":
            return torch.device(device.type)
        return torch.device("cuda", self.gpu_index) if device.index is None else device

    def device_of(self, tensor: Tensor) -> torch.device:
        """Return the device that the script takes a tensor to be on."""
        with torch_private.without_function_modes():
            if not tensor.is_meta:
                return tensor.device
            plain = torch_internals.local_tensor(tensor)
            return cell_of(plain).device or torch.device("cuda", self.gpu_index)

    def moved(
        self, tensor: Tensor, device: torch.device, dtype: Any = None, is_hollow: bool = False, **options: Any
    ) -> Tensor:
        """Return the tensor on a device, as `Tensor.to` does."""
        with torch_private.without_function_modes():
            if device == self.device_of(tensor):
                return Tensor.to(tensor, dtype=dtype, **options)  # a subclass's own `to` is what called this
            if tensor.is_meta and tensor.requires_grad and torch.is_grad_enabled():
                return cast("Tensor", _Move.apply(tensor, self, device, dtype, options))
            stays_hollow = is_hollow or isinstance(tensor, nn.Parameter)
            is_real = device == CPU and not (stays_hollow or tensor.nbytes > self.max_real_bytes)
            with self._log.placing(device):
                options["copy"] = True
                moved = Tensor.to(tensor, CPU if is_real else META, dtype, **options)
            if moved.is_meta and isinstance(tensor, nn.Parameter) and torch_internals.local_tensor(moved) is moved:
                cell_of(moved).recipe = None
            return moved

    def _move(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        tensor, *rest = args
        named = dict(kwargs)
        copy = rest.pop() if [type(each) for each in rest[-2:]] == [bool, bool] else named.pop("copy", False)
        device, dtype, non_blocking, layout = torch_internals.parse_to(*map(self._as_device, rest), **named)
        if rest and isinstance(rest[0], Tensor):
            device = self.device_of(rest[0])
        if device is None:
            return func(*args, **kwargs)
        options = {"non_blocking": non_blocking, "copy": copy, "memory_format": layout or torch.preserve_format}
        return self.moved(tensor, self.resolved(device), dtype, **options)

    def _as_device(self, argument: Any) -> Any:
        return self.resolved(argument) if type(argument) is int else argument

    def _cuda(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        device = kwargs.pop("device", args[1] if len(args) > 1 else None)
        return self.moved(args[0], self.resolved("cuda" if device is None else device), **kwargs)

    def _from_data(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        position = int(func is Tensor.new_tensor)
        data = args[position] if len(args) > position else kwargs.pop("data")
        like = args[0] if position else data if isinstance(data, Tensor) else None
        device = kwargs.pop("device", None)
        if device is None:
            device = self.device_of(like) if like is not None else torch_internals.default_device_for(func) or CPU
        requires_grad = kwargs.pop("requires_grad", False)
        kwargs.pop("pin_memory", None)
        if isinstance(data, Tensor):
            built = func(*args[:position], data, *args[position + 1 :], **kwargs, device=data.device)
        else:
            on_host = torch_private.tree_map_only(Tensor, to_host, data) if _holds_tensors(data) else data
            built = func(*args[:position], on_host, *args[position + 1 :], **kwargs, device=CPU)
        built = self.moved(built, self.resolved(device))
        return built.requires_grad_() if requires_grad else built

    def _type(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        """Handle `Tensor.type`, whose legacy types, such as torch.cuda.FloatTensor, name a device too."""
        wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
        if wanted is None:
            place = "cuda." if self.device_of(args[0]).type == "cuda" else ""
            return f"torch.{place}{func(args[0]).rpartition('.')[2]}"
        if isinstance(wanted, torch.dtype):
            return func(*args, **kwargs)
        name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
        dtype = getattr(getattr(torch, name.rpartition(".")[2]), "dtype", torch.float32)
        return self.moved(args[0], self.resolved("cuda" if ".cuda." in name else "cpu"), dtype)

    def _where(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        if args[0].is_meta and self._pretence.convinces(sys._getframe(1)):
            return _QUESTIONS[func](self.device_of(args[0]))
        return func(*args)

    def _set_data(self, func: Any, args: _Call, kwargs: _Keywords) -> None:
        """Handle `tensor.data = other`, by which modules move their weights without breaking ties or optimizers."""
        tensor, content = args
        if torch_internals.CAN_SET_DATA(tensor, content):
            func(tensor, content)
        else:
            torch_internals.replace_content(tensor, content)
        if tensor.is_meta and isinstance(tensor, nn.Parameter) and torch_internals.local_tensor(tensor) is tensor:
            cell_of(content).recipe = None
            self._weights.note(tensor)

    def _read_and_steer(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        operands = [torch_internals.local_tensor(each) for each in args if isinstance(each, Tensor) and each.is_meta]
        value = func(to_host(args[0])) if func is Tensor.tolist else func(*args, **kwargs)
        guesses = {guess for each in operands for guess in _guesses_behind(each)}
        if not guesses:
            return value
        return self._branches.steered(value, is_arbitrary=guesses != {Assumed.FINITE})

    def _passing_check(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        """Pass a distribution's check of its arguments, which still waits for the GPU."""
        if not (args[0].is_meta and _guesses_behind(args[0])):
            return func(*args)
        self._log.synchronize()
        return torch.ones((), dtype=torch.bool, device=CPU)

    def _repr(self, func: Any, args: _Call, kwargs: _Keywords) -> Any:
        tensor = args[0]
        if not tensor.is_meta or torch_internals.local_tensor(tensor) is not tensor or self.device_of(tensor) == META:
            return func(*args, **kwargs)
        place = "" if self.device_of(tensor) == CPU else f", device='{self.device_of(tensor)}'"
        if tensor.nbytes > _MAX_REAL_BYTES:
            return f"tensor(..., size={tuple(tensor.shape)}{place})"
        return f"{func(to_host(tensor), **kwargs)[:-1]}{place})"


class _Move(torch.autograd.Function):
    """A move between two devices that are both meta to torch, whose gradient must be moved back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, calls: ScriptCalls, device: torch.device, dtype: Any, options: Any) -> Tensor:
        ctx.back = partial(calls.moved, device=calls.device_of(tensor), dtype=tensor.dtype, is_hollow=True)
        return calls.moved(tensor, device, dtype, is_hollow=True, **options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(gradient), None, None, None, None


def _holds_tensors(data: Any) -> bool:
    """Return whether nested lists hold tensors. Only the first item is looked into, since they may be very long."""
    if isinstance(data, list | tuple):
        return bool(data) and (_holds_tensors(data[0]) or any(isinstance(item, Tensor) for item in data[1:16]))
    return isinstance(data, Tensor)


def _guesses_behind(tensor: Tensor) -> frozenset[Assumed]:
    if is_unknown(tensor):
        return frozenset({Assumed.NUMBER})
    recipe = cell_of(tensor).recipe
    return (recipe.assumed if recipe else frozenset()) - {Assumed.RANDOM, Assumed.KEEP_LAYERS}
