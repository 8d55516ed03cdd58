"""Attributes a script's ops to its modules, which are found as they are first called."""

from collections.abc import Callable
from threading import get_ident
from typing import Any
from weakref import ref

from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.nested import split_tensors
from dryfit._dry_run import torch_internals
from dryfit._dry_run.roles import Weights, mark
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.trace import Call, Module


class ScriptModules:
    """The tree of every module that has been called. It keeps none alive, since scripts delete models to make room."""

    def __init__(self, log: ScriptLog, weights: Weights, on_new_model: Callable[[nn.Module], None]) -> None:
        self.modules = [Module("", "Script", -1, ())]
        self.compiled_ops = 0
        self._log, self._weights = log, weights
        self._on_new_model = on_new_model
        self._places: dict[int, tuple[int, ref[nn.Module]]] = {}
        self._is_compiling = False
        self._thread = get_ident()

    def call(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Any:
        log = self._log
        is_beside_another = bool(log.open_calls) and self._thread != get_ident()  # calls can only nest
        if is_beside_another or not log.storage_bytes or not torch_internals.is_recording():
            return forward(module, *args, **kwargs)
        self._thread = get_ident()
        with torch_private.without_function_modes():
            if id(module) not in self._places:
                self._add(module, self._name_for(module), log.calls[log.call].module if log.open_calls else 0)
                self._on_new_model(module)
            log.enter(Call(self._places[id(module)][0], (), ()), ())
        try:
            if torch_internals.is_compiled_module(module):
                output = self.compiled(forward, module, *args, **kwargs)
            else:
                output = forward(module, *args, **kwargs)
            if len(log.open_calls) == 1 and log.phase != "backward" and not isinstance(output, Tensor):
                with torch_private.without_function_modes():
                    mark(log, split_tensors(output)[1], "cache")
            return output
        finally:
            log.exit([])

    def compiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that is under torch.compile, and count its ops."""
        was_compiling, self._is_compiling, before = self._is_compiling, True, len(self._log.ops)
        try:
            return function(*args, **kwargs)
        finally:
            self._is_compiling = was_compiling
            self.compiled_ops += 0 if was_compiling else len(self._log.ops) - before

    def _name_for(self, model: nn.Module) -> str:
        return type(next(model.children()) if torch_internals.is_compiled_module(model) else model).__name__

    def _add(self, module: nn.Module, name: str, parent: int) -> None:
        index, key = len(self.modules), id(module)
        self.modules.append(Module(name, type(module).__name__, parent, ()))
        self._places[key] = index, ref(module, lambda _: self._places.pop(key, None))
        parameters, buffers, children = torch_private.own_tables(module)
        mark(self._log, dict(buffers.items()).values(), "buffer")
        for own_name, parameter in parameters.items():
            self._weights.note(parameter, f"{name}.{own_name}")
        for own_name, child in children.items():
            if isinstance(child, nn.Module) and id(child) not in self._places:
                self._add(child, name if own_name == "_orig_mod" else f"{name}.{own_name}", index)
