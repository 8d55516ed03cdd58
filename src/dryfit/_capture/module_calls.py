"""Lists a model's modules and parameters, and tells the log when each module is called."""

from collections import Counter, defaultdict
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from dryfit._capture import torch_private
from dryfit._capture.log import Log
from dryfit._capture.nested import plain_tensors, split_tensors
from dryfit._capture.transformers_support import states_kept_by
from dryfit._ir.trace import NO_CALL, Call, Module


class ModelTree:
    """The modules and parameters of one or more models. A module registered in several places has an entry for each."""

    EMPTY_ROOT = Module("", "Module", -1, ())

    def __init__(self, model: nn.Module | None = None) -> None:
        self.modules: list[Module] = []
        self.instances: list[nn.Module] = []
        self.parameters: list[tuple[str, nn.Parameter]] = []
        self._parameter_numbers: dict[int, int] = {}
        if model is not None:
            self.add(model)

    def add(self, model: nn.Module, name: str = "") -> None:
        """Add a model as the root or, if it has a name, as a child of the root."""
        if any(module.name == name for module in self.modules):
            raise ValueError(f"The tree already has a module named {name!r}. Give this model another name.")
        if name and not self.modules:
            self._add(nn.Module(), "", -1, ())
        self._add(model, name, 0 if name else -1, ())

    def _add(self, module: nn.Module, name: str, parent: int, ancestors: tuple[int, ...]) -> None:
        parameters, buffers, children = torch_private.own_tables(module)
        prefix = f"{name}." if name else ""
        own = tuple(self._number(prefix + key, value) for key, value in parameters.items() if value is not None)
        index = len(self.modules)
        tensor_names = tuple(key for key, value in (parameters | buffers).items() if value is not None)
        self.modules.append(Module(name, type(module).__name__, parent, own, tensor_names))
        self.instances.append(module)
        ancestors += (id(module),)
        for key, child in children.items():
            if child is not None and id(child) not in ancestors:
                self._add(child, prefix + key, index, ancestors)

    def _number(self, name: str, parameter: nn.Parameter) -> int:
        if id(parameter) not in self._parameter_numbers:
            self._parameter_numbers[id(parameter)] = len(self.parameters)
            self.parameters.append((name, parameter))
        return self._parameter_numbers[id(parameter)]


class CallTracker:
    """Tells the log when each call of a module in the tree begins and ends."""

    def __init__(self, tree: ModelTree, log: Log) -> None:
        self._tree = tree
        self._log = log
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._call_counts: Counter[int] = Counter()
        self._hooks: list[RemovableHandle] = []
        self._hooked_count = 0

    def hook_new_modules(self) -> None:
        """Hook the modules that the tree has gained since the last call."""
        for index, module in enumerate(self._tree.instances[self._hooked_count :], self._hooked_count):
            if id(module) not in self._places:
                self._hooks.append(module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(self._exit, always_call=True, with_kwargs=True))
            self._places[id(module)].append(index)
        self._hooked_count = len(self._tree.instances)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def module_name(self, call: int) -> str:
        return "" if call == NO_CALL else self._tree.modules[self._log.calls[call].module].name

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with torch_private.without_function_modes():
            inputs = plain_tensors((args, kwargs))
            call = Call(self._place(module), tuple(tuple(tensor.shape) for tensor in inputs), ())
            self._log.enter(call, tuple(map(self._log.storage_of, inputs)))

    def _exit(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        with torch_private.without_function_modes():
            outputs = plain_tensors(output)
            if len(self._log.open_calls) == 1 and self._log.phase != "backward":
                outputs, cached = split_tensors(output)
                # A model may fill a cache that it was given without returning it, or keep states in its modules.
                for tensor in (*cached, *split_tensors(kwargs)[1], *states_kept_by(module)):
                    self._log.storage_of(tensor, "cache")
            self._log.exit(outputs)

    def _place(self, module: nn.Module) -> int:
        """Return the tree entry for this call. A shared module rotates among its entries under the calling module."""
        places = self._places[id(module)]
        if len(places) == 1:
            return places[0]
        caller = self.module_name(self._log.call)
        nearby = [place for place in places if self._tree.modules[place].name.startswith(f"{caller}.")]
        place = min(nearby or places, key=self._call_counts.__getitem__)
        self._call_counts[place] += 1
        return place
