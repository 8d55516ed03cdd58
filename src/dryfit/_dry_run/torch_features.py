"""Makes the parts of torch that would reach for a real GPU work without one."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from dryfit._dry_run import torch_internals
from dryfit._dry_run.script_calls import ScriptCalls
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.script_modules import ScriptModules
from dryfit._ir.trace import EMPTY_CACHE

_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def replace_features(log: ScriptLog, calls: ScriptCalls, modules: ScriptModules) -> None:
    """Replace them for the rest of this process."""

    def set_device(device: Any) -> None:
        calls.gpu_index = calls.resolved(device).index or 0

    def reset_peak(*_: Any, **__: Any) -> None:
        log.peak_allocated_bytes = log.allocated_bytes

    replacements: dict[str, Callable[..., Any]] = {
        "synchronize": lambda *_, **__: log.synchronize(),
        "empty_cache": lambda: log.append(EMPTY_CACHE, ()),
        "set_device set_device_index set_device_idx": set_device,
        "current_device current_device_index current_device_idx": lambda: calls.gpu_index,
        "reset_peak_memory_stats reset_max_memory_allocated": reset_peak,
    }
    for owner in (torch.cuda, torch.accelerator):
        for names, replacement in replacements.items():
            vars(owner).update({name: replacement for name in names.split() if name in vars(owner)})
    for owner in (torch.cuda.memory, torch.cuda.random):  # which define what torch.cuda exports
        vars(owner).update({name: getattr(torch.cuda, name) for name in owner.__all__ if hasattr(torch.cuda, name)})
    vars(torch.cuda).update({f"{kind}Tensor": _legacy_type(f"{kind}Tensor") for kind in _LEGACY_TYPES})
    vars(torch).update(
        compile=partial(_compile, torch.compile, modules),
        Generator=_generator_class(torch.Generator),
        set_default_tensor_type=partial(_set_default_tensor_type, torch.set_default_tensor_type),
    )
    vars(torch.cuda)["default_generators"] = defaultdict(partial(torch.Generator, "cuda"))
    torch_internals.load_without_pinning()
    torch_internals.in_saving_hooks(calls)
    torch_internals.checkpoint_without_devices()


def _compile(real: Callable[..., Any], modules: ScriptModules, model: Any = None, **_: Any) -> Any:
    """Wrap a model or a function as torch.compile does, and run it eagerly."""
    if model is None:
        return partial(_compile, real, modules)
    torch.compiler.set_stance("force_eager")
    wrapped = real(model, backend="eager")
    if isinstance(model, nn.Module | type):
        return wrapped
    return wraps(model)(lambda *args, **kwargs: modules.compiled(wrapped, *args, **kwargs))


def _legacy_type(name: str) -> type:
    """Return a stand-in for a class such as torch.cuda.FloatTensor."""
    on_host = getattr(torch, name)

    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_host(*args).cuda(device)

        def __instancecheck__(cls, tensor: object) -> bool:
            return isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.dtype == on_host.dtype

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": on_host.dtype, "is_cuda": True})


def _set_default_tensor_type(real: Callable[[Any], None], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    real(name.replace(".cuda", ""))
    torch.set_default_device("cuda" if ".cuda" in name else None)


def _generator_class(real: Any) -> type:
    """Return a class whose generators for the GPU draw on the host, where known values are computed."""

    class Kind(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    class Generator(real, metaclass=Kind):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real() if torch.device(device).type == "cpu" else real.__new__(cls)

        device = torch.device("cuda")

    return Generator
