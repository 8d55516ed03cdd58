"""Runs each op on the meta device and writes it to the log."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dryfit._capture import propagation, reads, torch_private
from dryfit._capture.assumptions import HIGH_DRAW, Assumed
from dryfit._capture.log import Log
from dryfit._capture.operators import by_name, describe, fingerprint, kernel_of, tensors_of
from dryfit._capture.shape_rules import SHAPE_RULES
from dryfit._capture.torch_private import OpOverload, tree_map_only
from dryfit._capture.values import cell_of, is_unknown, meta_like
from dryfit._ir.trace import Kernel

aten = torch.ops.aten
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_META = torch.device("meta")
_MASK_DTYPES = (torch.bool, torch.uint8)


class _CachedCall(NamedTuple):
    """The cached outcome of a call's first run. Meta kernels are mostly slow Python, so each runs only once."""

    kernel: Kernel
    replay: Callable[[Arguments, Keywords], Any]
    ignores_unknowns: bool
    is_view: bool


class Recorder(torch_private.DispatchMode):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self._cached_calls: dict[Any, _CachedCall] = {}
        self._value_dependent_kernels: dict[Any, Kernel] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        with torch_private.without_function_modes():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        inputs: list[Tensor] = []
        key = (op, fingerprint(args, inputs), fingerprint(kwargs.items(), inputs) if kwargs else ())
        cached = self._cached_calls.get(key)
        if cached is None:
            with torch_private.without_layers():
                return self._first_run(op, args, kwargs, inputs, key)
        return self._record(cached, op, args, kwargs, inputs, cached.replay(args, kwargs))

    def _record(
        self, cached: _CachedCall, op: OpOverload, args: Arguments, kwargs: Keywords, inputs: list[Tensor], result: Any
    ) -> Any:
        self.log.append(cached.kernel, tuple(map(self.log.storage_of, inputs)), tensors_of(result))
        if cached.is_view:
            return result
        if op is aten.embedding.default:
            reads.check_lookup(args[0], args[1])
        elif op is aten._grouped_mm.default:
            self.log.assume(Assumed.ROUTING)
        if not (cached.ignores_unknowns and any(map(is_unknown, inputs))):
            propagation.propagate(op, args, kwargs, inputs, result)
        return result

    def _first_run(self, op: OpOverload, args: Arguments, kwargs: Keywords, inputs: list[Tensor], key: Any) -> Any:
        operator, device = describe(op), kwargs.get("device")
        if device != _META and not any(tensor.is_meta for tensor in inputs):
            return self._run_host_op(op, args, kwargs)
        if op not in SHAPE_RULES:
            if operator.is_composite:
                with self:
                    return torch_private.decompose(op, args, kwargs)
            if _writes_to_host(op, args, kwargs):
                return self._record_unrepeatable(op, args, kwargs, inputs, key, reads.run_on_host)
            if reads.needs_values(op):
                return self._record_unrepeatable(op, args, kwargs, inputs, key, reads.run_with_values)
            if op is aten.index.Tensor and any(index.dtype in _MASK_DTYPES for index in inputs[1:]):
                return self._dispatch(op, (args[0], self._masks_to_indices(args[1])), kwargs)

        run = self._meta_runner(op, inputs)
        try:
            result = run(args, kwargs)
        except NotImplementedError:  # no meta kernel: a real run on stand-in values tells the shapes
            return self._record_unrepeatable(op, args, kwargs, inputs, key, reads.run_with_values)
        outputs = tensors_of(result)
        cached = self._cached_calls[key] = _CachedCall(
            kernel_of(op, args, kwargs, result),
            (None if operator.changes_layout else _shortcut(args, inputs, result)) or run,
            ignores_unknowns=propagation.can_skip(operator, outputs),
            is_view=operator.trait == "view",
        )
        return self._record(cached, op, args, kwargs, inputs, result)

    def _meta_runner(self, op: OpOverload, inputs: list[Tensor]) -> Callable[[Arguments, Keywords], Any]:
        kernel = SHAPE_RULES.get(op, op)
        has_host_operand = not all(tensor.is_meta for tensor in inputs)
        may_resize = describe(op).changes_layout

        def run(args: Arguments, kwargs: Keywords) -> Any:
            if has_host_operand:
                args, kwargs = tree_map_only(Tensor, lambda t: t if t.is_meta else meta_like(t), (args, kwargs))
            result = kernel(*args, **kwargs)
            if may_resize:
                for tensor in tensors_of(result):
                    self.log.resized(tensor)
            return result

        return run

    def _run_host_op(self, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        self.log.count_host_op()
        result = op(*args, **kwargs)
        if op.overloadpacket is aten.rand and result.numel() == 1 and self.log.open_calls:
            self.log.assume(Assumed.KEEP_LAYERS)
            result.fill_(HIGH_DRAW)
        return result

    def _record_unrepeatable(
        self, op: OpOverload, args: Arguments, kwargs: Keywords, inputs: list[Tensor], key: Any, run: Callable[..., Any]
    ) -> Any:
        result = run(self.log, op, args, kwargs)
        outputs = tensors_of(result)
        key = (key, fingerprint(outputs, []))
        if key not in self._value_dependent_kernels:
            self._value_dependent_kernels[key] = kernel_of(op, args, kwargs, result)
        self.log.append(self._value_dependent_kernels[key], tuple(map(self.log.storage_of, inputs)), outputs)
        return result

    def _masks_to_indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Convert boolean masks to integer indices, as torch does before it indexes."""
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in _MASK_DTYPES:
                expanded.extend(self._dispatch(aten.nonzero.default, (index,), {}).unbind(1))
            else:
                expanded.append(index)
        return expanded


def _writes_to_host(op: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
    if kwargs.get("device") not in (None, _META):
        return True
    named = by_name(op, args, kwargs)
    return any(not tensor.is_meta for name in describe(op).mutated for tensor in tensors_of(named.get(name)))


def _shortcut(args: Arguments, inputs: list[Tensor], result: Any) -> Callable[[Arguments, Keywords], Any] | None:
    """Return a function that repeats the call without its meta kernel, or None if its outputs alias anything."""
    if args and result is args[0]:
        return lambda args, _: args[0]
    is_single = isinstance(result, Tensor)
    outputs = [result] if is_single else result
    if not isinstance(outputs, list | tuple) or any(isinstance(output, list | tuple) for output in outputs):
        return None
    seen = {id(cell_of(tensor)) for tensor in inputs if tensor.is_meta}
    for tensor in tensors_of(outputs):
        is_whole = tensor.is_meta and tensor.untyped_storage().nbytes() == meta_like(tensor).untyped_storage().nbytes()
        if not is_whole or id(cell_of(tensor)) in seen or tensor.is_conj():
            return None
        seen.add(id(cell_of(tensor)))
    makers = [_maker(output) for output in outputs]
    if is_single:
        return lambda args, _: makers[0]()
    container = list if isinstance(result, list) else tuple
    return lambda args, _: container(make() for make in makers)


def _maker(output: Any) -> Callable[[], Any]:
    if not isinstance(output, Tensor):
        return lambda: output
    shape, strides, dtype = tuple(output.shape), output.stride(), output.dtype
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=_META)
