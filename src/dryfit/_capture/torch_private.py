"""Every private torch API that dryfit uses, so that a new torch release can break only this file."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.fx.experimental.proxy_tensor  # torch.autocast looks this up whenever a function mode is active
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward
from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "tree_leaves", "tree_map_only"]

_C: Any = torch._C

without_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
unrecorded: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_dispatch_modes: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch
below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this would add imports the compiler and slows every op


class DispatchLayer:
    """A set of kernels that run above autograd, only on threads that have switched it on.

    Unlike a patched function, a layer also sees the calls that torch makes to itself, and the autograd engine carries
    it into a checkpoint's recomputation. It borrows one of the two dispatch keys that torch keeps free.
    """

    def __init__(self, key_name: str) -> None:
        self._key_name = key_name
        self._key = _C._parse_dispatch_key(key_name)
        self._keys = _C.DispatchKeySet(self._key)
        self._fallback: torch.library.Library | None = None
        self._kernels = torch.library.Library("aten", "IMPL")
        self._waiting: list[tuple[OpOverload, Callable[..., Any]]] = []

    def register(self, op: OpOverload, kernel: Callable[..., Any]) -> None:
        """Register a kernel for `op`. It runs with the layer off, so calling `op` inside it reaches torch's own."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.off(), without_function_modes():
                return kernel(*args, **kwargs)

        self._waiting.append((op, run))
        if self._fallback is not None:
            self._install()

    def _install(self) -> None:
        """Tell torch of the layer. That is slow, so it waits until the layer is first used."""
        if self._fallback is None:
            self._fallback = torch.library.Library("_", "IMPL")
            self._fallback.fallback(torch.library.fallthrough_kernel, self._key_name)
        while self._waiting:
            self._kernels.impl(*self._waiting.pop(), self._key_name)

    def on(self) -> AbstractContextManager[None]:
        self._install()
        guard: AbstractContextManager[None] = _C._IncludeDispatchKeyGuard(self._key)
        return guard

    def off(self) -> AbstractContextManager[None]:
        guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(self._keys)
        return guard


AUTOCAST_LAYER = DispatchLayer("TESTING_ONLY_GenericMode")
KERNEL_LAYER = DispatchLayer("TESTING_ONLY_GenericWrapper")  # below autocast


@contextmanager
def without_layers() -> Iterator[None]:
    with AUTOCAST_LAYER.off(), KERNEL_LAYER.off():
        yield


def is_recording() -> bool:
    return _get_current_dispatch_mode() is not None


def is_dispatch_plain() -> bool:
    """Return whether a call from a function mode meets one dispatch mode, and nothing else that changes its ops."""
    return bool(
        _C._len_torch_dispatch_stack() == 1
        and not _C._len_torch_function_stack()
        and not _C._is_any_autocast_enabled()
        and not _C._are_functorch_transforms_active()
        and not torch.is_inference_mode_enabled()
        and forward_ad._current_level < 0
    )


def top_dispatch_mode() -> object:
    return _get_current_dispatch_mode()


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that only waits, on the current CUDA stream."""
    _C._cuda_sleep(cycles)


@cache
def schema_of(op: OpOverload) -> Any:
    return op._schema


def mutates(target: object) -> bool:
    return isinstance(target, OpOverload) and schema_of(target).is_mutable


def op_name(op: OpOverload) -> str:
    """Return the name without its overload, such as "aten.mm"."""
    return str(schema_of(op).name.replace("::", "."))


def is_composite(op: OpOverload) -> bool:
    """Return whether CUDA decomposes the op. Such ops reach a dispatch mode only under inference mode."""
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_registered = _C._dispatch_has_kernel(op.name())
    return bool(is_registered and has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"))


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_cuda_autocast(name: str) -> bool:
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA"))


def ops_with_cuda_autocast() -> set[str]:
    return set(filter(has_cuda_autocast, _C._dispatch_get_all_op_names()))


def newest_autograd_node() -> int:
    """Return the latest autograd node's sequence number, which is the running op's if it needs a gradient."""
    return int(_C._autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else number_of_node(node)


def number_of_node(node: torch.autograd.graph.Node) -> int:
    return int(node._sequence_nr())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def run_backward(
    loss: torch.Tensor,
    gradient: torch.Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: torch.Tensor | Iterable[torch.Tensor] | None = None,
) -> None:
    """Do what `loss.backward()` does, but leave function modes on for a checkpoint's recomputation."""
    if gradient is None and loss.numel() != 1:
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    gradients = (torch.ones_like(loss) if gradient is None else gradient,)
    keeps_graph = create_graph if retain_graph is None else retain_graph
    leaves = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs or ())
    _engine_run_backward((loss,), gradients, keeps_graph, create_graph, leaves, True, True)


def foreach_optimizers_on_meta() -> AbstractContextManager[Any]:
    """Make optimizers update all meta tensors at once by default, as they do CUDA's."""
    devices = [*_get_foreach_kernels_supported_devices(), "meta"]
    return patch.multiple(sys.modules["torch.optim.optimizer"], _get_foreach_kernels_supported_devices=lambda: devices)


def is_under_compile() -> bool:
    """Return whether the caller was reached through a function or module that torch.compile wraps."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def is_compiled(model: torch.nn.Module) -> bool:
    """Return whether `compile()` was called on the model or on any of its modules."""
    return any(module._compiled_call_impl is not None for module in model.modules())


@contextmanager
def replacing_block_attention(flex: Callable[..., Any], varlen: Callable[..., Any]) -> Iterator[None]:
    """Replace the operators behind `flex_attention` and `varlen_attn`, if those have been imported."""
    with ExitStack() as stack:
        if module := sys.modules.get("torch.nn.attention.flex_attention"):
            # Masks index through an autograd function, which vmap cannot take through dryfit's dispatch layers.
            indexing = importlib.import_module("torch._dynamo._trace_wrapped_higher_order_op")
            stack.enter_context(patch.object(indexing, "mod_index", torch.ops.aten.index))

            replaced = {
                "flex_attention_hop": partial(flex, vars(module)["flex_attention_hop"]),
                "_validate_device": lambda *_: None,
                "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
            }
            stack.enter_context(patch.dict(vars(module), replaced))
        if "torch.nn.attention.varlen" in sys.modules:
            operators = torch.ops.torch_attn
            stack.enter_context(patch.object(operators, "_varlen_attn", partial(varlen, operators._varlen_attn)))
        yield


def unfused_flex_attention(*args: Any) -> Any:
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args)


def own_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return a module's own parameters, buffers and children by name, duplicates included."""
    return module._parameters, module._buffers, module._modules


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def pipelines_can_train() -> bool:
    """Return whether torch is 2.13 or later. Earlier stages demand gradients even for masks and token ids."""
    return bool(torch.__version__ >= "2.13")


def pipeline_stage_class() -> Any:
    """Return a PipelineStage that infers shapes on zeros, since uninitialised integers may be bad indices."""
    from torch.distributed.pipelining import PipelineStage

    class Stage(PipelineStage):
        def _to_tensor(self, arg: Any) -> torch.Tensor:
            tensor = super()._to_tensor(arg)
            if not isinstance(arg, torch.Tensor):
                tensor.detach().zero_()
            return tensor

    return Stage


def compiling_every_shape() -> AbstractContextManager[Any]:
    """Raise torch.compile's recompile limit. By default it runs eagerly after eight shapes."""
    from torch._dynamo import config

    limits: AbstractContextManager[Any] = config.patch(recompile_limit=2**12, accumulated_recompile_limit=2**12)
    return limits


def map_as_fsdp_does(function: Callable[[torch.Tensor], torch.Tensor], inputs: Any) -> Any:
    """Apply a function to the tensors that FSDP finds among a module's inputs. It does not look inside a cache."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(function, inputs)
