"""A folder of safetensors, read a few rows at a time."""

import json
import math
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import BaseModel

from dryfit._formats.json_file import read_as
from dryfit._formats.text_file import refuse_lfs_pointer
from dryfit._record.errors import ModelError, summarize
from dryfit._record.trace import ITEM_BYTES
from dryfit._weights.floats import numpy_dtype

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
_DTYPES = {
    **{
        f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"},
}
_WINDOW_ITEMS = 2**20


@dataclass(frozen=True)
class SavedTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def as_matrix(self) -> "SavedTensor":
        """What is no matrix becomes one column."""
        return self if len(self.shape) == 2 and all(self.shape) else replace(self, shape=(math.prod(self.shape), 1))

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Of a matrix. Only these are mapped, and only while the array lives, so memory stays small."""
        row_bytes = self.shape[1] * ITEM_BYTES[self.dtype]
        begin = self.offset + start * row_bytes
        slack = begin % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb", buffering=0) as file:
                length = slack + (stop - start) * row_bytes
                mapped = mmap.mmap(file.fileno(), length, offset=begin - slack, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.name} from {self.path} ({summarize(error)}). Try again.") from error
        return np.frombuffer(mapped, numpy_dtype(self.dtype), offset=slack).reshape(stop - start, self.shape[1])

    def read(self) -> NDArray[Any]:
        matrix = self.as_matrix()
        values = matrix.rows(0, matrix.shape[0]) if self.nbytes else np.empty(0, numpy_dtype(self.dtype))
        return values.reshape(self.shape)

    def windows(self, start: int = 0, stop: int | None = None, multiple: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
        """A matrix's rows, a few MiB at a time, each with the number of its first row."""
        stop = self.shape[0] if stop is None else stop
        step = max(_WINDOW_ITEMS // (self.shape[1] * multiple), 1) * multiple
        for first in range(start, stop, step):
            yield first, self.rows(first, min(first + step, stop))


class _Index(BaseModel):
    weight_map: dict[str, str]


def read_checkpoint(place: Path) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    for path in [place] if place.is_file() else _files_in(place):
        for tensor in _read_header(path):
            if tensor.name in tensors:
                raise ModelError(f"{tensor.name} is in both {tensors[tensor.name].path} and {path}. Remove one file.")
            tensors[tensor.name] = tensor
    if not tensors:
        raise ModelError(
            f"{place} has no safetensors weights, and dryfit loads no pickle such as pytorch_model.bin. "
            "Load the model in transformers and call save_pretrained."
        )
    return tensors


def _files_in(folder: Path) -> list[Path]:
    """With transformers' own order of preference."""
    if (folder / SINGLE_NAME).exists():
        return [folder / SINGLE_NAME]
    if not (folder / INDEX_NAME).exists():
        return sorted(folder.glob("*.safetensors"))
    names = sorted(set(read_as(_Index, folder / INDEX_NAME).weight_map.values()))
    if outside := [name for name in names if not stays_inside(name)]:
        raise ModelError(f"{folder / INDEX_NAME} names {outside[0]!r}, which leaves the folder. Correct it.")
    return [folder / name for name in names]


def stays_inside(relative_path: str) -> bool:
    """By its spelling, on any system and as a URL. Links are followed, since Hugging Face's cache is made of them."""
    steps = re.split(r"[/\\]", relative_path.lower().replace("%2e", "."))
    return bool(steps[0]) and ".." not in steps and not re.search(r"[:\x00]", relative_path)


def _read_header(path: Path) -> Iterator[SavedTensor]:
    try:
        refuse_lfs_pointer(path)
        # The library checks every size against the file, but does not tell where a tensor lies.
        with safetensors.safe_open(path, "np"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. Fetch it again.") from error
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} does not hold what its header says ({error}). Fetch it again.") from error
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ModelError(f"{name} in {path} is {entry['dtype']}. Pack from weights of 16 bits or more.")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        yield SavedTensor(name, path, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
