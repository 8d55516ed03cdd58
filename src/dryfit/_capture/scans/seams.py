"""Puts the stand-ins where transformers would put the installed kernels, and says which packages that assumes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor, nn

from dryfit._capture.log import TooManyOps
from dryfit._capture.operators import tensors_of
from dryfit._capture.scans import convolution, delta_rule, loops, mamba, mamba2, mlstm, rwkv
from dryfit._ir.scans import KERNEL_PACKAGES_FACT

Function = Callable[..., Any]


class _StandIn(NamedTuple):
    """A function that returns NotImplemented where the plain one would run, and the packages that it stands for."""

    run: Function
    packages: tuple[str, ...] = ()


_CONV, _MAMBA, _FLA = ("causal-conv1d",), ("mamba-ssm",), ("flash-linear-attention",)
_HUB_KERNELS = ("kernels", "ninja")
_SEAM_DECORATOR = "use_kernel_func_from_hub_with_fallback"
_NO_SEAMS = (
    "The scans are traced as plain PyTorch, which takes more memory and time than the fused kernels. "
    "To predict those needs transformers 5.15 or newer"
)
# By the names that transformers' model files give to the functions under that decorator.
DECORATED = {
    "causal_conv1d_fn": _StandIn(convolution.causal_conv1d_fn, _CONV),
    "causal_conv1d_update": _StandIn(convolution.causal_conv1d_update, _CONV),
    "mamba_inner_fn": _StandIn(mamba.mamba_inner_fn, _MAMBA + _CONV),
    "mamba_selective_scan": _StandIn(mamba.selective_scan_fn, _MAMBA),
    "mamba_selective_state_update": _StandIn(mamba.selective_state_update, _MAMBA),
    "mamba2_split_conv1d_scan_combined": _StandIn(mamba2.mamba_split_conv1d_scan_combined, _MAMBA + _CONV),
    "mamba2_chunk_scan": _StandIn(mamba2.mamba_chunk_scan_combined, _MAMBA),
    "mamba2_selective_state_update": _StandIn(mamba.selective_state_update, _MAMBA),
    "torch_chunk_gated_delta_rule": _StandIn(delta_rule.chunk_delta_rule, _FLA),
    "torch_recurrent_gated_delta_rule": _StandIn(delta_rule.recurrent_delta_rule, _FLA),
    "chunk_kimi_delta_attention": _StandIn(delta_rule.chunk_delta_rule, _FLA),
    "recurrent_kimi_delta_attention": _StandIn(delta_rule.recurrent_delta_rule, _FLA),
}
_MLSTM_KERNEL = "chunkwise--triton_xl_chunk"


class ScanKernels:
    """The stand-ins of one recording. Unless `is_fused`, the plain functions run, and are only watched."""

    def __init__(self, *, is_fused: bool) -> None:
        self._is_fused = is_fused
        self._packages: set[str] = set()  # that have kernels for the functions which the model called
        self._warnings: dict[str, None] = {}
        self._files: set[str] = set()
        self._wkv_tokens = 0

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in model.modules():
                for owner, name, replacement in self._replacements(module):
                    stack.enter_context(patch.object(owner, name, replacement))
            try:
                yield
            except TooManyOps as error:
                if _NO_SEAMS in self._warnings:
                    error.add_note(f"{_NO_SEAMS}.")
                raise

    def stand_in_for_good(self, model: nn.Module) -> None:
        """Put the stand-ins in place for the rest of the process, without keeping the model alive."""
        for module in model.modules():
            for owner, name, replacement in self._replacements(module):
                setattr(owner, name, replacement)

    def facts(self) -> dict[str, Any]:
        return {KERNEL_PACKAGES_FACT: sorted(self._packages)} if self._packages and self._is_fused else {}

    def assumptions(self) -> list[str]:
        if not self._packages:
            return []
        packages = " ".join(sorted(self._packages))
        if self._is_fused:
            return [
                f"The model's scans run as fused kernels, which need: pip install {packages}. Without them it is "
                "slower and needs far more memory; --attention eager gives that case"
            ]
        return [f"The model's scans take the plain PyTorch path, which they do only without these packages: {packages}"]

    def warnings(self) -> list[str]:
        return list(self._warnings)

    def _replacements(self, module: Any) -> Iterator[tuple[Any, str, Any]]:
        """Yield what to replace for one module: an object, the name of its attribute, and the new value."""
        for kind in type(module).__mro__:  # a user's subclass still runs the library's forward
            if kind.__module__.startswith("transformers.models.") and kind.__module__ not in self._files:
                self._files.add(kind.__module__)
                yield from self._replacements_in_file(sys.modules[kind.__module__])
        if not type(module).__module__.startswith("transformers.models."):
            return
        if hasattr(module, "_rnn_scan"):
            yield module, "_rnn_scan", self._either(module._rnn_scan, _StandIn(loops.rnn_scan))
        elif hasattr(module, "diagonal_decay") and hasattr(module, "qkv_proj"):
            yield module, "forward", self._either(module.forward, _StandIn(partial(loops.lightning_attention, module)))
        elif plain := getattr(module, "chunkwise_kernel_fn", None):
            fused = self._either(plain, _StandIn(mlstm.mlstm_chunkwise, ("xlstm",)))
            for name in ("_inference_fn", "_train_fn"):
                yield module, name, _rebound(getattr(module, name), plain, fused)
            if self._is_fused and module.config.chunkwise_kernel != _MLSTM_KERNEL:
                self._warnings[f'The figures hold only once the config\'s chunkwise_kernel is "{_MLSTM_KERNEL}"'] = None
        elif hasattr(module, "time_first") and self._is_fused:
            self._wkv_tokens = module.config.context_length

    def _replacements_in_file(self, file: Any) -> Iterator[tuple[Any, str, Any]]:
        stand_ins = DECORATED if hasattr(file, _SEAM_DECORATOR) else {}
        if self._is_fused and not stand_ins and any(hasattr(file, name) for name in DECORATED):
            self._warnings[_NO_SEAMS] = None
        for name, stand_in in (stand_ins | {"rwkv_linear_attention": _StandIn(self._wkv, _HUB_KERNELS)}).items():
            if hasattr(file, name):
                yield file, name, self._either(getattr(file, name), stand_in)

    def _wkv(self, *tensors: Tensor, **named: Any) -> Any:
        if tensors[-1].shape[1] > self._wkv_tokens:
            limit = f"The kernel refuses more tokens than the config's context_length of {self._wkv_tokens:,}"
            self._warnings[f"{limit}, so raise that before a real run"] = None
        return rwkv.rwkv_linear_attention(*tensors, **named)

    def _either(self, plain: Function, stand_in: _StandIn) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            # The files are shared with other threads, whose models are real.
            if not any(tensor.is_meta for tensor in tensors_of([*args, *kwargs.values()])):
                return plain(*args, **kwargs)
            result = stand_in.run(*args, **kwargs) if self._is_fused else plain(*args, **kwargs)
            if result is NotImplemented:
                return plain(*args, **kwargs)
            self._packages.update(stand_in.packages)
            return result

        return run


def _rebound(function: Any, old: Function, new: Function) -> Any:
    """Return a nest of partial functions with one function in it replaced."""
    if isinstance(function, partial):
        keywords = {name: _rebound(value, old, new) for name, value in function.keywords.items()}
        return partial(_rebound(function.func, old, new), *function.args, **keywords)
    return new if function is old else function
