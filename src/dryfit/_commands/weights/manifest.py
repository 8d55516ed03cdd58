"""The manifest of an MLC or WebLLM weight cache, of any age. Reading one needs no shard."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dryfit._base.errors import DryfitError, first_problem
from dryfit._base.text_file import FilePath, read_text
from dryfit._ir.trace import ITEM_BYTES
from dryfit._tables.json_file import json_in

# The name changed in September 2025, and no runtime looks for both. Today's is first.
MANIFEST_NAMES = ("tensor-cache.json", "ndarray-cache.json")
BFLOAT16_MANIFEST_NAMES = ("tensor-cache-b16.json", "ndarray-cache-b16.json")
RENAMED_DTYPES = {"e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}
SHARD_FORMAT = "raw-shard"
NARROWING_FORMAT = "f32-to-bf16"  # it acts on float32 alone, though today's converter puts it on every record

Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class _ManifestModel(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, serialize_by_alias=True)


class ManifestRecord(_ManifestModel):
    name: str
    shape: Annotated[tuple[Count, ...], Field(max_length=32)]
    dtype: str
    format: str | None = None
    nbytes: Count
    offset: Count = Field(alias="byteOffset")

    @property
    def stored_dtype(self) -> str:
        return stored_dtype(self.dtype, self.format)

    @property
    def loaded_dtype(self) -> str:
        """The dtype after loading. Runtimes widen bfloat16 to float32, however it is labelled."""
        return "float32" if self.dtype == "bfloat16" else self.dtype

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


class ManifestShard(_ManifestModel):
    path: str = Field(alias="dataPath")
    format: str = SHARD_FORMAT
    nbytes: Count
    records: list[ManifestRecord]
    md5: str | None = Field(default=None, alias="md5sum")


class Manifest(_ManifestModel):
    metadata: dict[str, Any] | None = None
    shards: list[ManifestShard] = Field(alias="records")

    @property
    def records(self) -> list[ManifestRecord]:
        return [record for shard in self.shards for record in shard.records]

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    def to_json(self) -> str:
        return self.model_dump_json(indent=4, exclude_none=True)

    def as_bfloat16(self) -> "Manifest":
        """Return the manifest with narrowed floats labelled bfloat16, for a runtime that does not widen them."""

        def relabelled(record: ManifestRecord) -> ManifestRecord:
            is_narrowed = record.stored_dtype == "bfloat16"
            return record.model_copy(update={"dtype": "bfloat16", "format": "raw"}) if is_narrowed else record

        shards = [shard.model_copy(update={"records": list(map(relabelled, shard.records))}) for shard in self.shards]
        return self.model_copy(update={"shards": shards})


class _SingleFileTensor(_ManifestModel):
    """An entry in the manifest format of February 2023, which has one file for each tensor and no sizes."""

    name: str
    shape: Annotated[tuple[Count, ...], Field(max_length=32)]
    dtype: str
    path: str = Field(alias="dataPath")
    format: str = "raw"

    def as_shard(self) -> dict[str, Any]:
        nbytes = stored_bytes(self.shape, self.dtype, self.format) or 0
        record = self.model_dump() | {"nbytes": nbytes, "byteOffset": 0}
        return {"dataPath": self.path, "nbytes": nbytes, "records": [record]}


def stored_dtype(dtype: str, format: str | None) -> str:
    return "bfloat16" if (dtype, format) == ("float32", NARROWING_FORMAT) else RENAMED_DTYPES.get(dtype, dtype)


def stored_bytes(shape: tuple[int, ...], dtype: str, format: str | None) -> int | None:
    """Return a record's size on disk, or None for an unknown dtype."""
    item_bytes = ITEM_BYTES.get(stored_dtype(dtype, format))
    return item_bytes and math.prod(shape) * item_bytes


def read_manifest(path: FilePath) -> Manifest:
    return parse_manifest(path, read_text(path))


def parse_manifest(path: object, text: str) -> Manifest:
    content = json_in(path, text)
    try:
        if isinstance(content, list):
            content = {"records": [_SingleFileTensor.model_validate(entry).as_shard() for entry in content]}
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is no weight manifest ({first_problem(error)}). Fetch or write it again.") from error
