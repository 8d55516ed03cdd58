"""Reads a folder of safetensors a few rows at a time."""

import math
import mmap
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from dryfit._base.errors import ModelError, summarize
from dryfit._commands.weights.configs import CHECKPOINT_DTYPES, check_fetched, check_shape, is_present, read_fetched
from dryfit._commands.weights.floats import numpy_dtype
from dryfit._ir.trace import ITEM_BYTES
from dryfit._transform.cache_schemes import Array

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
WEIGHTS_KEY = "transformers_weights"  # with which a config names another file or index than those two
_NUMBERED_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
_WINDOW_ITEMS = 2**20


@dataclass(frozen=True)
class SavedTensor:
    """The location, shape and dtype of a tensor in a file."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return Array(self.shape, self.dtype).nbytes

    def as_matrix(self) -> "SavedTensor":
        """Return the tensor as a matrix. Any other shape becomes one column."""
        return self if len(self.shape) == 2 and all(self.shape) else replace(self, shape=(math.prod(self.shape), 1))

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Map these rows of a matrix into memory, for only as long as the returned array lives."""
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
        """Yield a matrix's rows a few MiB at a time, each window with the index of its first row."""
        stop = self.shape[0] if stop is None else stop
        step = max(_WINDOW_ITEMS // (self.shape[1] * multiple), 1) * multiple
        for first in range(start, stop, step):
            yield first, self.rows(first, min(first + step, stop))


class _Index(BaseModel, defer_build=True):
    weight_map: dict[str, str] = Field(min_length=1)


def weights_in(folder: Path, named: object = None) -> Path:
    """Return the file or index that transformers would load, or else the folder. `named` is the config's choice."""
    if named is None:
        return next(filter(is_present, (folder / SINGLE_NAME, folder / INDEX_NAME)), folder)
    if not isinstance(named, str) or not stays_inside(named):
        raise ModelError(f"{WEIGHTS_KEY} in the config.json of {folder} must name a file in that folder. Correct it.")
    return folder / named


def read_checkpoint(place: Path, folder: Path) -> dict[str, SavedTensor]:
    """List a checkpoint's tensors. `place` is a safetensors file, an index in `folder`, or the folder."""
    if place.suffix == ".json" and place != folder:
        return _read_indexed(place, folder)
    tensors = _read_files(_files_in(folder) if place == folder else [place])
    if not tensors:
        raise ModelError(
            f"{place} has no safetensors weights, and dryfit loads no pickle such as pytorch_model.bin. "
            "Load the model in transformers and call save_pretrained."
        )
    return tensors


def _read_indexed(index: Path, folder: Path) -> dict[str, SavedTensor]:
    files = read_fetched(_Index, index).weight_map
    names = sorted(set(files.values()))
    if outside := [name for name in names if not stays_inside(name)]:
        raise ModelError(f"{index} names {outside[0]!r}, which leaves the folder. Correct it.")
    tensors = _read_files([folder / name for name in names])
    if missing := files.keys() - tensors.keys():
        raise ModelError(f"{index} lists {min(missing)}, which {files[min(missing)]} lacks. Fetch both again.")
    return tensors


def _files_in(folder: Path) -> list[Path]:
    """List a folder's safetensors files, and raise if their numbered names show that one is missing."""
    paths = sorted(folder.glob("*.safetensors"))
    series = Counter(match.groups() for path in paths if (match := _NUMBERED_NAME.fullmatch(path.name)))
    for (stem, total), count in series.items():
        if count < int(total):
            raise ModelError(f"{folder} has {count} of the {int(total)} files {stem}-*.safetensors. Fetch the others.")
    return paths


def _read_files(paths: list[Path]) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    for path in paths:
        for tensor in _read_header(path):
            if tensor.name in tensors:
                raise ModelError(f"{tensor.name} is in both {tensors[tensor.name].path} and {path}. Remove one file.")
            tensors[tensor.name] = tensor
    return tensors


def stays_inside(relative_path: str) -> bool:
    """Return whether a relative path stays in its folder, on any system and when read as a URL.

    Only the spelling is checked, and links are allowed, since Hugging Face's cache is made of them. A URL drops tabs,
    line breaks and spaces at its ends.
    """
    steps = re.split(r"[/\\]", relative_path.strip(" ").lower().replace("%2e", "."))
    return bool(steps[0]) and ".." not in steps and not re.search(r"[:\x00-\x1f]", relative_path)


def _read_header(path: Path) -> Iterator[SavedTensor]:
    """Yield a file's tensors. safetensors gives no offsets, but it checks that they are contiguous to the end."""
    check_fetched(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, check_shape(tuple(s.get_shape())), s.get_dtype()) for name, s in slices.items()]
        offset = path.stat().st_size
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. Fetch it again.") from error
    except (safetensors.SafetensorError, ValueError) as error:
        raise ModelError(f"{path} does not hold what its header says ({summarize(error)}). Fetch it again.") from error
    for name, shape, dtype in reversed(entries):
        if dtype not in CHECKPOINT_DTYPES:
            raise ModelError(f"{name} in {path} is {dtype}. Pack from real weights of 16 bits or more.")
        offset -= Array(shape, CHECKPOINT_DTYPES[dtype]).nbytes
        yield SavedTensor(name, path, offset, shape, CHECKPOINT_DTYPES[dtype])
