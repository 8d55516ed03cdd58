"""Reads a safetensors file's header, or a part of its data, from a folder or from the Hub."""

import math
import stat
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from dryfit._base.errors import ModelError, first_problem
from dryfit._base.text_file import MAX_FILE_BYTES, refuse_lfs_pointer
from dryfit._models.hub import fetch_range

_LENGTH_BYTES = 8
_FIRST_READ_BYTES = 2**17  # holds nearly every header, which spares a second request
_Size = Annotated[int, Field(ge=0, lt=2**63)]


class _Entry(BaseModel, defer_build=True):
    dtype: str
    shape: Annotated[tuple[_Size, ...], Field(max_length=64)]
    data_offsets: tuple[_Size, _Size]


class _Header(BaseModel, extra="allow", defer_build=True):
    __pydantic_extra__: dict[str, _Entry]
    metadata: object = Field(None, alias="__metadata__")


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint. `dtype` is safetensors' name, such as BF16."""

    shape: tuple[int, ...]
    dtype: str
    file: str
    offset: int
    nbytes: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


STORED_TENSORS = TypeAdapter(dict[str, StoredTensor], config=ConfigDict(defer_build=True))


class WeightFile(NamedTuple):
    """A file of a folder (a Path), or of a Hugging Face id (a str) at a commit."""

    place: Path | str
    commit: str | None
    name: str

    def __str__(self) -> str:
        return str(self.place / self.name) if isinstance(self.place, Path) else f"{self.place}/{self.name}"

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes. A file that does not exist raises FileNotFoundError."""
        if not isinstance(self.place, Path):
            return fetch_range(self.place, self.name, self.commit, offset, count)
        path = self.place / self.name
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # a pipe would never open
                raise ModelError(f"{self} is not a file. Fetch it again.")
            refuse_lfs_pointer(path)
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self}: {getattr(error, 'strerror', error)}. Check the file.") from error

    def tensors(self) -> dict[str, StoredTensor]:
        """Return what the header lists. safetensors' own reader needs the whole file, and on this machine."""
        head = self.read(0, _FIRST_READ_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
        if len(head) == _FIRST_READ_BYTES < end <= MAX_FILE_BYTES:
            head = self.read(0, end)
        if len(head) < end:
            raise ModelError(f"{self} is cut short, or is no safetensors file. Fetch it again.")
        try:
            entries = _Header.model_validate_json(head[_LENGTH_BYTES:end]).__pydantic_extra__
        except ValidationError as error:
            raise ModelError(f"{self} has a damaged header ({first_problem(error)}). Fetch it again.") from error
        return {
            name: StoredTensor(entry.shape, entry.dtype, self.name, end + first, max(last - first, 0))
            for name, entry in entries.items()
            for first, last in [entry.data_offsets]
        }
