"""Records a script's ops. Those on real host tensors just run."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from dryfit._capture import torch_private
from dryfit._capture.assumptions import Assumed
from dryfit._capture.operators import describe, tensors_of
from dryfit._capture.recorder import Arguments, Keywords, Recorder
from dryfit._capture.values import cell_of, define_constant, is_unknown, view_of
from dryfit._dry_run import torch_internals
from dryfit._dry_run.script_log import META, ScriptLog
from dryfit._dry_run.stand_ins import stand_in_number
from dryfit._ir.flops import matrix_flops

_MAX_COMPUTED_FLOPS = 10**8  # the result of a larger product is unknown, so that reading it costs no arithmetic
_MAX_KEPT_FLOATS = 2**20  # a larger batch of images or features is unknown too, so that no copy of it is kept
_ONE_OP_AT_A_TIME = threading.RLock()
_COPY = torch.ops.aten.copy_.default
_COMPARISONS = ("gt", "ge", "lt", "le")
_SCALER_OPS = ("_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_")


# Returns the Python function that runs in place of an op on the GPU, or None. That function's own ops are recorded.
StandInFinder = Callable[[torch_private.OpOverload], Callable[..., Any] | None]


class ScriptRecorder(Recorder):
    log: ScriptLog
    handlers: ClassVar[dict[str, Callable[[Any, Arguments, Keywords], Any]]] = {}  # for all the ops of a namespace

    def __init__(self, log: ScriptLog, calls: TorchFunctionMode, finders: list[StandInFinder]) -> None:
        super().__init__(log)
        self._calls = calls
        self._stand_in_for = cache(lambda op: next(filter(None, (find(op) for find in reversed(finders))), None))

    def __torch_dispatch__(self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        kwargs = kwargs or {}
        if any(map(torch_internals.dispatches_itself, types)):  # as DTensor does, into plain ops that come back here
            return NotImplemented
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        with torch_private.without_function_modes():
            if args and is_lazy(args[0]):  # it is empty, and refuses questions about its shape
                return func(*args, **kwargs)
            if func is _COPY and _is_offloaded(*args[:2]):
                return args[0]
            if handler := self.handlers.get(func.namespace):
                with torch_private.without_layers():
                    return handler(func, args, kwargs)
            operands = tensors_of((*args, *kwargs.values()))
            if kwargs.get("device") != META and not any(tensor.is_meta for tensor in operands):
                with torch_private.without_layers():
                    return self._run_host_op(func, args, kwargs)
            if not (stand_in := self._stand_in_for(func)):
                with _ONE_OP_AT_A_TIME:
                    return self._dispatch(func, args, kwargs)
        with self, torch_internals.function_mode_on(self._calls):
            return stand_in(*args, **kwargs)

    def _record(
        self, cached: Any, op: Any, args: Arguments, kwargs: Keywords, inputs: list[Tensor], result: Any
    ) -> Any:
        name = describe(op).short_name
        # No gradient overflows, so a GradScaler's flag and scale keep their values.
        if name in _SCALER_OPS or (name == "_to_copy" and _arrives_unknown(args[0])):
            self.log.append(cached.kernel, tuple(map(self.log.storage_of, inputs)), tensors_of(result))
            return result
        super()._record(cached, op, args, kwargs, inputs, result)
        if name in _COMPARISONS and result.numel() == 1 and any(map(is_unknown, inputs)):
            self._compare_stand_ins(op, args, result)
        is_known = cached.kernel.trait == "other" and isinstance(result, Tensor) and not is_unknown(result)
        if is_known and (matrix_flops(cached.kernel) or 0) > _MAX_COMPUTED_FLOPS:
            cell_of(result).recipe = None
        return result

    def _compare_stand_ins(self, op: Any, args: Arguments, result: Tensor) -> None:
        """Compare a single number, such as a loss, as its stand-in does, so that `loss > 100` is false."""

        def on_host(operand: Any) -> Any:
            if not isinstance(operand, Tensor) or not operand.is_meta:
                return operand
            view = view_of(operand)
            return view.evaluate() if view else torch.tensor(stand_in_number(self.log), device="cpu")

        define_constant(result, bool(op(*map(on_host, args))), frozenset({Assumed.THRESHOLD}))


def _is_offloaded(buffer: Tensor, source: Any) -> bool:
    """Return whether a copy fills a large host buffer with unknown values. Left untouched, it takes no host memory."""
    return (
        not buffer.is_meta and buffer.numel() > _MAX_KEPT_FLOATS and isinstance(source, Tensor) and is_unknown(source)
    )


def _arrives_unknown(tensor: Tensor) -> bool:
    is_real_float = not tensor.is_meta and tensor.is_floating_point()
    return is_real_float and (tensor.numel() > _MAX_KEPT_FLOATS or isinstance(tensor, torch.nn.Parameter))
