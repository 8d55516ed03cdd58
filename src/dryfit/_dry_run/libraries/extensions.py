"""Names the compiled kernels that a script calls: torch.library ops that cannot tell their shapes, and extensions."""

import mmap
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dryfit._base.errors import DryfitError
from dryfit._capture import torch_private
from dryfit._capture.operators import by_name, describe, tensors_of
from dryfit._capture.scans.recording import blank_like
from dryfit._capture.shape_rules import SHAPE_RULES
from dryfit._dry_run import torch_internals
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.libraries.unknown_kernels import record_unknown
from dryfit._dry_run.script_log import ScriptLog

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_OWN_NAMESPACES = ("aten", "prim", "prims", "dryfit", "profiler", "torchvision", "fsdp", "c10d", "_c10d_functional")
_LINKED_NAMES_BYTES = 2**22  # a shared library lists what it needs near its start
_Function = Callable[..., Any]


def catch_calls(session: "ScriptSession") -> None:
    session.op_stand_ins.append(partial(_stand_in_for_op, session.log))
    replace(ExtensionFileLoader, "exec_module", partial(_run_extension, session.log))


def _stand_in_for_op(log: ScriptLog, op: torch_private.OpOverload) -> _Function | None:
    if op.namespace in _OWN_NAMESPACES or op in SHAPE_RULES:
        return None
    if body := torch_internals.followable_body(op):
        return body
    return None if torch_internals.can_run_without_gpu(op) else partial(_run_op, log, op)


def _run_op(log: ScriptLog, op: torch_private.OpOverload, *args: Any, **kwargs: Any) -> Any:
    named, operator = by_name(op, args, kwargs), describe(op)
    returns = [str(value.type) for value in torch_private.schema_of(op).returns]
    written = [tensor for name in operator.mutated for tensor in tensors_of(named.get(name))]
    return _run_unknown(log, operator.name, tensors_of(list(named.values())), written, returns)


def _run_unknown(
    log: ScriptLog, name: str, tensors: list[Tensor], written: list[Tensor], returns: Sequence[str]
) -> Any:
    """Record the call, and guess that each tensor which it returns is like its first operand."""
    if not tensors or not all(re.fullmatch(r"(\w+(\.|::))?Tensor", kind) for kind in returns):
        raise DryfitError(
            f"{name} is compiled for the GPU, and does not say what it returns; wrap it in torch.library.custom_op and "
            "give that a fake kernel"
        )
    outputs = [blank_like(tensors[0]) for _ in returns]
    record_unknown(log, name, {f"operand_{index}": tensor for index, tensor in enumerate(tensors)}, written + outputs)
    guess = "What it returns is taken to be like its first operand" if outputs else "It is taken to allocate nothing"
    if (warning := f"{name} is compiled for the GPU, and did not run. {guess}") not in log.warnings:
        log.warnings.append(warning)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _run_function(log: ScriptLog, name: str, result: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run an extension's function, given its result's type in Python or C++. It may write to any of its floats."""
    tensors, result = tensors_of([*args, *kwargs.values()]), result.strip()
    parts = re.fullmatch(r"(?:std::)?tuple[\[<](.*)[\]>]", result, re.IGNORECASE)
    returns = [] if result in ("None", "void") else re.split(r"\s*,\s*", parts[1].strip()) if parts else [result]
    written = [] if returns else [tensor for tensor in tensors if tensor.is_floating_point()]
    return _run_unknown(log, name, tensors, written, returns)


def _run_extension(log: ScriptLog, real: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
    """Load a compiled module. If it is built on torch, keep its functions from tensors that have no memory."""
    real(loader, module)
    functions = {
        name: (function, signature[1])
        for name, function in vars(module).items()
        if isinstance(function, BuiltinFunctionType)
        and (signature := re.search(r"\(.*Tensor.*\) -> (.+)", function.__doc__ or ""))  # as pybind11 writes it
    }
    for name, (function, result) in functions.items() if functions and _links_torch(loader.path) else ():
        setattr(module, name, _guarded(function, partial(_run_function, log, f"{module.__name__}.{name}", result)))


def _links_torch(path: str) -> bool:
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"libc10", 0, _LINKED_NAMES_BYTES) >= 0


def _guarded(real: _Function, stand_in: _Function) -> _Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch_private.without_function_modes():
            has_memory = not any(tensor.is_meta for tensor in tensors_of([*args, *kwargs.values()]))
        return (real if has_memory else stand_in)(*args, **kwargs)

    return call


def replace_builders(session: "ScriptSession", library: Any) -> None:
    """Keep `load` and `load_inline` from compiling CUDA code. The module that they return is read from its source."""

    def load(real: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        files = [Path(source) for source in _listed(sources)]
        if not (kwargs.get("with_cuda") or any(file.suffix in (".cu", ".hip") for file in files)):
            return real(name, sources, *args, **kwargs)
        return _Unbuilt(session.log, name, "\n".join(file.read_text(errors="replace") for file in files))

    def load_inline(real: Any, name: str, cpp_sources: Any, cuda_sources: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not cuda_sources:
            return real(name, cpp_sources, cuda_sources, *args, **kwargs)
        return _Unbuilt(session.log, name, "\n".join([*_listed(cpp_sources), *_listed(cuda_sources)]))

    replace(library, "load", load)
    replace(library, "load_inline", load_inline)


def _listed(sources: Any) -> list[Any]:
    return list(sources) if isinstance(sources, list | tuple) else [sources]


class _Unbuilt(ModuleType):
    def __init__(self, log: ScriptLog, name: str, source: str) -> None:
        super().__init__(name)
        self._log, self._source = log, source

    def __getattr__(self, name: str) -> _Function:
        if name.startswith("__"):
            raise AttributeError(name)
        bound = re.search(rf'\.def\(\s*"{name}"\s*,\s*&?([\w:]+)', self._source)
        declared = re.search(
            rf"^ *(?:static |inline )?(void|\w.{{0,200}}?[r>])\s+{bound[1] if bound else name}\s*\(",
            self._source,
            re.MULTILINE,
        )
        return partial(_run_function, self._log, f"{self.__name__}.{name}", declared[1] if declared else "")
