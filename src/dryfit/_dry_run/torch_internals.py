"""The private torch APIs that only a dry run uses, so that a new torch release can break only this file."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.data import dataloader

from dryfit._capture.askers import is_users_file

_C: Any = torch._C
CAN_SET_DATA = torch._has_compatible_shallow_copy_type
CHECKS_ARGUMENTS = torch._is_all_true
PLAIN_REDUCTION = "_reduce_ex_internal"  # the method that tells pickle how to rebuild a tensor
parse_to: Callable[..., tuple[Any, ...]] = _C._nn._parse_to
# These run below the script, and build or save tensors by what they really are.
UNDERLYING_MODULES = (
    *("torch._tensor", "torch.serialization", "torch.storage", "torch.multiprocessing.reductions"),
    *("torch.backends.cudnn", "torch.profiler", "torch.autograd.profiler"),
    *("torch._subclasses", "torch._library", "torch._custom_op", "torch._functorch", "torch._meta_registrations"),
    *("torch._refs", "torch._prims", "torch._decomp", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension"),
)


def default_device_for(function: Any) -> torch.device | None:
    """Return the default device, if one is set and this function makes a tensor on it."""
    device: torch.device | None = torch.utils._device.CURRENT_DEVICE
    return device if device is not None and function in torch.utils._device._device_constructors() else None


def local_tensor(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds a wrapper's data on this GPU, such as a DTensor's shard."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap or grad
        tensor = _C._functorch.get_unwrapped(tensor)
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def is_held_by_script(parameter: Any) -> bool:
    """Return whether TorchScript's C++ holds a parameter that a module is moving, so that it must be replaced."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_apply")
    return parameter._use_count() > 1 and any(
        isinstance(frame.f_locals.get("self"), torch.jit.ScriptModule) for frame in frames
    )


def replace_content(tensor: Tensor, content: Tensor) -> None:
    """Give a tensor the content of one on another kind of device, while it stays the same Python object."""
    _C._swap_tensor_impl(tensor, content.detach().requires_grad_(tensor.requires_grad))


@contextmanager
def function_mode_on(mode: TorchFunctionMode) -> Iterator[None]:
    """Switch a function mode back on, inside an op that it has passed on."""
    with _C._EnableTorchFunction(), nullcontext() if mode in _get_current_function_mode_stack() else mode:
        yield


def followable_body(op: Any) -> Callable[..., Any] | None:
    """Return the Python function behind a custom op, unless the op is a library's and can tell its shapes without."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    if definition is None or not (kinds := definition._backend_fns.keys() & {"cuda", None}):
        return None
    source = getattr(definition._init_fn, "__code__", None)
    is_triton_op = definition._init_fn.__module__ == "torch._library.triton"
    is_followed = definition._abstract_fn is None or is_triton_op or (source and is_users_file(source.co_filename))
    return definition._backend_fns["cuda" if "cuda" in kinds else None] if is_followed else None


def can_run_without_gpu(op: Any) -> bool:
    keys = ("Meta", "CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def around_backward(mode: TorchFunctionMode, run: Callable[[Callable[[], Any], Any], Any]) -> None:
    """Send every backward pass through `run(go, roots)`, with the function mode on for hooks and recomputation."""
    autograd: Any = torch.autograd
    engine = autograd._engine_run_backward

    def replacement(roots: Any, *args: Any, **kwargs: Any) -> Any:
        def go() -> Any:
            with nullcontext() if mode in _get_current_function_mode_stack() else mode:
                return engine(roots, *args, **kwargs)

        return run(go, roots)

    autograd._engine_run_backward = replacement


def in_saving_hooks(mode: TorchFunctionMode) -> None:
    """Turn the function mode on in the hooks that offload saved tensors. They run inside an op, where it is off."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    initialize = hooks.__init__

    def __init__(self: Any, pack_hook: Callable[..., Any], unpack_hook: Callable[..., Any]) -> None:
        def pack(tensor: Tensor) -> Any:
            with _C._EnableTorchFunction(), nullcontext() if mode in _get_current_function_mode_stack() else mode:
                return pack_hook(tensor)

        initialize(self, pack_hook if type(self).__module__ == "torch.utils.checkpoint" else pack, unpack_hook)

    hooks.__init__ = __init__  # type: ignore[method-assign]


def around_module_calls(run: Callable[..., Any]) -> None:
    """Send every call of a module through `run(call, module, args, kwargs)`. Hooks would be copied and pickled."""
    call = nn.Module._call_impl

    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(call, module, args, kwargs)

    nn.Module._call_impl = _call_impl  # type: ignore[method-assign, assignment]


def around_next_batch(run: Callable[[Callable[[Any], Any], Any], Any]) -> None:
    """Send every DataLoader's step through `run(fetch, iterator)`."""
    iterator: Any = dataloader._BaseDataLoaderIter
    fetch = iterator.__next__
    iterator.__next__ = lambda batches: run(fetch, batches)


def load_without_pinning() -> None:
    """Keep a DataLoader from pinning memory, which it would do on a thread of its own."""
    iterator: Any = dataloader._BaseDataLoaderIter
    initialize = iterator.__init__

    def __init__(batches: Any, loader: Any) -> None:
        initialize(batches, loader)
        batches._pin_memory = False

    iterator.__init__ = __init__


def group_by_apparent_device(device_of: Callable[[Tensor], torch.device]) -> None:
    """Make optimizers and clipping group tensors under the device that the script sees."""
    group = _C._group_tensors_by_device_and_dtype

    def grouped(lists: Any, with_indices: bool = False) -> Any:
        groups = group(lists, with_indices)
        return {(device_of(members[0][0][0]), dtype): members for (_, dtype), members in groups.items()}

    _C._group_tensors_by_device_and_dtype = grouped


def checkpoint_without_devices() -> None:
    """Keep checkpointing from comparing devices. Its hook that saves a tensor hears "meta", and the other "cuda"."""
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def is_recording() -> bool:
    """Return whether this thread's ops are being recorded."""
    return bool(_C._len_torch_dispatch_stack())


def leave_modes() -> None:
    """Switch this thread's modes off for good."""
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    while _C._len_torch_dispatch_stack():
        _C._pop_torch_dispatch_stack(None)


def is_compiled_module(module: nn.Module) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


def graph_of(roots: Any) -> Iterator[Any]:
    """Yield the autograd nodes that lead to these tensors or gradient edges."""
    pending = [node for root in roots if (node := getattr(root, "grad_fn", None) or getattr(root, "node", None))]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
