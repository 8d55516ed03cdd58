"""Stands in for bitsandbytes' CUDA kernels. Its modules, autograd functions and optimizers are the real ones."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from dryfit._capture.operators import spec_of, tensors_of
from dryfit._capture.scans.recording import blank, record
from dryfit._capture.traced_gpu import TRACED_GPU
from dryfit._capture.values import cell_of
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.trace import Kernel, TensorSpec

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_MAX_FUSED_ROWS = 4  # every GPU multiplies so few rows by packed weights. With more, some expand the weights first
_PAGED_NOTE = (
    "A paged optimizer's state is counted on the GPU. Where that does not fit it moves to the host, and steps slow down"
)
_OUTLIERS_NOTE = "LLM.int8() finds no outliers, whose columns it would multiply in 16 bits"


def replace_kernels(session: "ScriptSession", library: Any) -> None:
    session.pretence.convince("bitsandbytes")  # now that it has chosen its binary
    session.op_stand_ins.append(lambda op: _STAND_INS.get(op.name()))

    def get_paged(real: Any, *shape: int, dtype: torch.dtype = torch.float32, device: Any = "cuda") -> Tensor:
        session.log.assumptions.append(_PAGED_NOTE)
        return torch.empty(shape, dtype=dtype, device=device)

    replace(library.functional, "get_paged", get_paged)
    replace(library.functional, "fill", lambda _, tensor, value, *__, **___: tensor.fill_(value))


def _recorded(name: str, source: Tensor, *outputs: Tensor) -> Any:
    record(name, {"weight": source}, outputs)
    return outputs if len(outputs) > 1 else outputs[0]


def _scales(tensor: Tensor, block: int) -> Tensor:
    return blank(-(tensor.numel() // -block))


def _as_weights(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Count the scales with the weights, although no module lists them."""
    for tensor in tensors:
        TRACED_GPU.get().log.storage_of(tensor, "buffer")
    return tensors


def _quantize_4bit(weight: Tensor, block: int, kind: str, storage: torch.dtype) -> Any:
    packed = blank(-(weight.numel() // (-2 * storage.itemsize)), 1, dtype=storage)
    return _as_weights(_recorded("quantize", weight, packed, _scales(weight, block)))


def _quantize_blockwise(tensor: Tensor, code: Tensor, block: int) -> Any:
    return _as_weights(_recorded("quantize", tensor, blank(*tensor.shape, dtype=torch.uint8), _scales(tensor, block)))


def _dequantize_4bit(
    packed: Tensor, scales: Tensor, block: int, kind: str, shape: Sequence[int], dtype: torch.dtype
) -> Any:
    return _recorded("dequantize", packed, blank(*shape, dtype=dtype))


def _dequantize_blockwise(packed: Tensor, scales: Tensor, code: Tensor, block: int, dtype: torch.dtype) -> Any:
    return _recorded("dequantize", packed, blank(*packed.shape, dtype=dtype))


def _dequantize_into(packed: Tensor, *rest: Any, out: Tensor | None = None) -> None:
    _recorded("dequantize", packed, rest[-1] if out is None else out)


@cache
def _fused_kernel(rows: int, outputs: int, inputs: int, dtype: str) -> Kernel:
    factors = TensorSpec.dense((rows, inputs), dtype), TensorSpec((inputs, outputs), (1, inputs), dtype, False)
    packing = {"weight_bits": 4, "weight_position": 1, "method": "expand"}
    return Kernel("aten.mm", factors, ("self", "mat2"), (TensorSpec.dense((rows, outputs), dtype),), packing)


def _fused_product(rows: Tensor, packed: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    log, output = TRACED_GPU.get().log, blank(*rows.shape[:-1], shape[0], dtype=rows.dtype)
    kernel = _fused_kernel(rows.shape[:-1].numel(), *shape, spec_of(rows).dtype)
    log.append(kernel, (log.storage_of(rows), log.storage_of(packed)), [output])
    return output


def _gemm_4bit(
    rows: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    narrow_scales: Tensor | None = None,
    code: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    if rows.shape[:-1].numel() <= _MAX_FUSED_ROWS:
        return _fused_product(rows, packed, shape)
    if narrow_scales is not None:
        scales = _recorded("dequantize", narrow_scales, blank(*narrow_scales.shape)) + offset
    return torch.nn.functional.linear(rows, _dequantize_4bit(packed, scales, block, kind, shape, rows.dtype), bias)


def _int8_quantize(tensor: Tensor, threshold: float = 0.0) -> Any:
    outliers = None
    if threshold:
        cell_of(tensor).recipe = None
        (tensor.abs() >= threshold).any().item()
        cast(ScriptLog, TRACED_GPU.get().log).assumptions.append(_OUTLIERS_NOTE)
        outliers = tensor.new_empty(0, dtype=torch.int64)
    scales = blank(tensor.shape[:-1].numel())
    return *_recorded("quantize", tensor, blank(*tensor.shape, dtype=torch.int8), scales), outliers


def _int8_product(
    rows: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    column_scales: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    product = torch.ops.aten._int_mm(rows.flatten(0, -2), weight.t())
    scaled = _recorded("dequantize", product, blank(*rows.shape[:-1], len(weight), dtype=torch.float16))
    return scaled.to(dtype or torch.float16)


def _int8_mixed_product(plain: Tensor, rows: Tensor, weight: Tensor, *rest: Any, **_: Any) -> Any:
    return _int8_product(rows, weight, rest[0], rest[1], dtype=plain.dtype), plain.new_empty(0)


def _update(rule: str, gradient: Tensor, *rest: Any, **_: Any) -> None:
    """Read the gradient, and read and write the weight and its state."""
    written = tensors_of(rest)
    read = {f"operand_{index}": tensor for index, tensor in enumerate((gradient, *written))}
    record("optimizer_update", read, written, tensors=1, sweeps=1)


_STAND_INS: dict[str, Any] = {
    f"bitsandbytes::{name}": stand_in
    for name, stand_in in {
        "quantize_4bit": _quantize_4bit,
        "quantize_blockwise": _quantize_blockwise,
        "dequantize_4bit": _dequantize_4bit,
        "dequantize_blockwise": _dequantize_blockwise,
        "dequantize_4bit.out": _dequantize_into,
        "dequantize_blockwise.out": _dequantize_into,
        "gemm_4bit": _gemm_4bit,
        "gemv_4bit": _fused_product,
        "int8_vectorwise_quant": _int8_quantize,
        "int8_scaled_mm": _int8_product,
        "int8_mixed_scaled_mm": _int8_mixed_product,
        "optimizer_update_32bit": _update,
        "optimizer_update_8bit_blockwise": _update,
    }.items()
}
