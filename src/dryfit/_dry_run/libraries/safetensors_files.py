"""Reads and writes safetensors files without the content of weights.

A file that a dry run writes is a valid one. It holds the tensors whose values are at hand, and its metadata lists the
others with their dtypes and shapes.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.sources.dtypes import DTYPES
from dryfit._dry_run.hollow_weights import REAL_WEIGHT_BYTES
from dryfit._dry_run.libraries.hollow import hollow_tensor
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.libraries.torch_files import small_content

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_HOLLOW_KEY = "dryfit.hollow"
_STORED_NAMES = {dtype: name for name, dtype in DTYPES.items()}
Listing = Mapping[str, tuple[str, Sequence[int]]]  # each tensor's dtype, as safetensors names it, and its shape


def listing_of(tensors: Mapping[str, Tensor]) -> Listing:
    return {name: (_STORED_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}


def write_hollow_file(path: Path, listing: Listing) -> None:
    header = json.dumps({"__metadata__": {"format": "pt", _HOLLOW_KEY: json.dumps(listing)}}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def is_hollow_file(path: Path) -> bool:
    with path.open("rb") as file:
        return _HOLLOW_KEY.encode() in file.read(2**16)


def replace_reader(session: "ScriptSession", safetensors: Any) -> None:
    replace(safetensors, "safe_open", _open)


def replace_writer(session: "ScriptSession", safetensors_torch: Any) -> None:
    replace(safetensors_torch, "save_file", partial(_save_file, session, safetensors_torch), alias="safe_save_file")


def _open(real: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if framework not in ("pt", "torch", "pytorch"):
        return real(filename, framework, device, **options)
    is_large = Path(filename).is_file() and Path(filename).stat().st_size > REAL_WEIGHT_BYTES
    return _OpenFile(real(filename, framework, "cpu", **options), "cpu" if device is None else device, is_large)


def _save_file(
    session: "ScriptSession", library: Any, real: Any, tensors: Any, filename: Any, metadata: Any = None
) -> Any:
    with torch_private.without_function_modes():
        absent = isinstance(tensors, dict) and {k: v for k, v in tensors.items() if isinstance(v, Tensor) and v.is_meta}
    if not absent:
        return real(tensors, filename, metadata)
    if shared := [names for names in library._find_shared_tensors(tensors) if len(names) > 1]:
        return real({name: tensors[name] for name in shared[0]}, filename, metadata)  # which refuses them
    if any(map(session.log.has, absent.values())):
        session.log.synchronize()
    known = {name: content for name, tensor in absent.items() if (content := small_content(tensor)) is not None}
    at_hand = {name: tensor for name, tensor in tensors.items() if name not in absent} | known
    listing = listing_of({name: tensor for name, tensor in absent.items() if name not in known})
    return real(at_hand, filename, {**(metadata or {}), _HOLLOW_KEY: json.dumps(listing)})


class _OpenFile:
    """What `safe_open` returns. Weights come out hollow, and data, whose names have no dots, keep their values."""

    def __init__(self, file: Any, device: Any, is_large: bool) -> None:
        self._file, self._device, self._is_large = file, device, is_large
        self._listing: Listing = json.loads((file.metadata() or {}).get(_HOLLOW_KEY, "{}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._file.__exit__(*exception)

    def keys(self) -> list[str]:
        return sorted([*self._file.keys(), *self._listing])

    def offset_keys(self) -> list[str]:
        return [*self._file.offset_keys(), *self._listing]

    def metadata(self) -> dict[str, str] | None:
        return {key: value for key, value in (self._file.metadata() or {}).items() if key != _HOLLOW_KEY} or None

    def get_slice(self, name: str) -> "_Slice":
        if name in self._listing:
            return _Slice(*self._listing[name], None, self._device)
        stored = self._file.get_slice(name)
        dtype = stored.get_dtype()
        is_float = dtype in DTYPES and DTYPES[dtype].is_floating_point
        is_weight = is_float and "." in name and (self._is_large or self._device != "cpu")
        return _Slice(dtype, stored.get_shape(), None if is_weight else stored, self._device)

    def get_tensor(self, name: str) -> Any:
        stored = self.get_slice(name)
        return stored[...] if stored.content is None else self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}


class _Slice:
    def __init__(self, dtype: str, shape: Sequence[int], content: Any, device: Any) -> None:
        self.content = content
        self._dtype, self._shape, self._device = dtype, shape, device

    def get_dtype(self) -> str:
        return self._dtype

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def __getitem__(self, index: Any) -> Any:
        whole = hollow_tensor(self._shape, DTYPES[self._dtype]) if self.content is None else self.content
        return whole[index].to(self._device)
