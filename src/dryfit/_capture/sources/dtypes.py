"""Gives a model's tensors the dtypes that `from_pretrained` would."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._models.headers import Headers

# By the names that safetensors gives them.
_TORCH_NAMES = (
    "F64=float64 F32=float32 F16=float16 BF16=bfloat16 I64=int64 I32=int32 I16=int16 I8=int8 U64=uint64 U32=uint32 "
    "U16=uint16 U8=uint8 BOOL=bool C64=complex64 F8_E4M3=float8_e4m3fn F8_E5M2=float8_e5m2 F8_E8M0=float8_e8m0fnu "
    "F8_E4M3FNUZ=float8_e4m3fnuz F8_E5M2FNUZ=float8_e5m2fnuz"
)
DTYPES: dict[str, torch.dtype] = {
    pair.split("=")[0]: getattr(torch, pair.split("=")[1]) for pair in _TORCH_NAMES.split()
}
_STORED_DTYPES = {name: DTYPES[name] for name in ("F16", "BF16", "F32", "F64")}


def loaded_dtype(config: Any, settings: Mapping[str, Any], headers: Headers) -> Any:
    """Return the config's dtype, or else that of the first stored weight, as `dtype="auto"` does.

    With no weights to look at, a nested config tells how they were saved. The result is None if nothing does.
    """
    stored = (_STORED_DTYPES[tensor.dtype] for tensor in headers.tensors.values() if tensor.dtype in _STORED_DTYPES)
    return config.dtype or next(stored, None) or _nested_dtype(settings)


def _nested_dtype(settings: Mapping[str, Any]) -> torch.dtype | None:
    """Return the text model's dtype, or else the widest of the other parts'."""
    stated = getattr(torch, str(settings.get("dtype") or settings.get("torch_dtype")), None)
    if stated in _STORED_DTYPES.values():
        return stated
    parts = {name: part for name, part in settings.items() if isinstance(part, dict) and "quant" not in name}
    dtypes = {name: dtype for name, part in parts.items() if (dtype := _nested_dtype(part))}
    return dtypes.get("text_config") or max(dtypes.values(), key=lambda dtype: dtype.itemsize, default=None)


def keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """Widen the modules that the model's class keeps in fp32 under this dtype. `_from_config` leaves them narrow."""
    # The first releases of transformers 5 have one plan for every dtype.
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else model.dtype_plan
    if not plan:
        return
    pattern = re.compile("|".join(glob.replace("*", ".*") for glob in plan))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if pattern.search(name) and tensor.is_floating_point():
            tensor.data = tensor.data.float()


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, the buffers and the tensors that are plain attributes, under each of their names."""
    plain = (
        (f"{owner}.{name}", value)
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    )
    return chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False), plain)
