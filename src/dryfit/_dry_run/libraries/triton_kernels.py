"""Catches the launches of Triton kernels, and records each as one op on the tensors that it is given."""

import ast
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._dry_run import torch_internals
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.libraries.unknown_kernels import record_unknown

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession


def catch_launches(session: "ScriptSession", triton: Any) -> None:
    replace(triton.runtime.JITFunction, "run", partial(_launch, session))
    replace(triton.runtime.Autotuner, "run", _launch_untuned)
    triton.runtime.driver.set_active(_driver(session, triton))


def _launch(
    session: "ScriptSession", real: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    if not warmup and torch_internals.is_recording():
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        # A tensor descriptor, or a tensor read as another dtype, has its tensor as `base`.
        operands = {name: getattr(value, "base", value) for name, value in given.items()}
        tensors = {name: value for name, value in operands.items() if isinstance(value, Tensor)}
        loaded, stored = _accesses(kernel)
        read = {name: tensor for name, tensor in tensors.items() if name in loaded or name not in stored}
        written = [tensor for name, tensor in tensors.items() if name in stored]
        file = kernel.fn.__module__.rpartition(".")[2].replace("__main__", "")
        record_unknown(session.log, ".".join(filter(None, ("triton", file, kernel.fn.__name__))), read, written)
    return SimpleNamespace(n_regs=32, n_spills=0, metadata=SimpleNamespace(shared=1), _init_handles=lambda: None)


def _launch_untuned(real: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    tuner.best_config = tuner.configs[0]
    return tuner.fn.run(*args, **kwargs | tuner.best_config.all_kwargs())


@cache
def _accesses(kernel: Any) -> tuple[set[str], set[str]]:
    """Return the parameters whose memory a kernel loads, and those that it stores to, as its source shows."""
    nodes = list(ast.walk(ast.parse(kernel.src)))
    sources = {name: {name} for name in kernel.arg_names}  # the parameters that each variable may point into

    def pointed_into(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return sources.get(node.id, set())
        if isinstance(node, ast.Call) and _called(node) == "load":
            return set()
        return set().union(*map(pointed_into, ast.iter_child_nodes(node)))

    assignments = [
        node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
    ]
    for assignment in sorted(assignments, key=lambda node: node.lineno):
        for target in ast.walk(assignment):
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                sources[target.id] = sources.get(target.id, set()) | pointed_into(assignment.value)  # type: ignore[arg-type]
    loaded, stored = set[str](), set[str]()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, operands = _called(call), [*call.args, *(keyword.value for keyword in call.keywords)]
        pointers = set().union(*map(pointed_into, (call.func, *operands[:1])))
        if name == "load" or name.startswith("atomic_"):
            loaded |= pointers
        if name == "store" or name.startswith("atomic_"):
            stored |= pointers
        if isinstance(helper := kernel.fn.__globals__.get(name), type(kernel)) and helper is not kernel:
            given = dict(zip(helper.arg_names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
            for own, helpers in zip((loaded, stored), _accesses(helper), strict=True):
                own.update(*(pointed_into(given[parameter]) for parameter in helpers & given.keys()))
    return loaded, stored


def _called(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _driver(session: "ScriptSession", triton: Any) -> Any:
    """Return what answers a script's questions about the GPU that Triton compiles for."""
    gpu = session.pretence.gpu
    is_nvidia = gpu.vendor == "nvidia"
    target = ("cuda", gpu.capability, 32) if is_nvidia else ("hip", "gfx942", 64)
    properties = {
        "multiprocessor_count": gpu.sms,
        "max_shared_mem": 99 * 2**10,
        "max_num_regs": 2**16,
        "warpSize": target[2],
    }
    return SimpleNamespace(
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*target),
        get_current_device=lambda: session.calls.gpu_index,
        get_active_torch_device=lambda: torch.device("cuda", session.calls.gpu_index),
        get_current_stream=lambda *_: 0,
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: triton.testing.do_bench,
        get_empty_cache_for_benchmark=lambda: None,
        clear_cache=lambda _: None,
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )
