"""Lays out a cache's records and shards from the weights' shapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dryfit._commands.weights.manifest import NARROWING_FORMAT, Manifest, ManifestRecord, ManifestShard, stored_bytes
from dryfit._commands.weights.weight import Weight, count_params
from dryfit._transform.cache_schemes import Array, CacheScheme

SHARD_CAP_BYTES = 32 * 2**20


class StoredWeight(NamedTuple):
    weight: Weight
    arrays: dict[str, Array]  # by record: the weight itself, or its codes and its scales
    is_transposed: bool

    @property
    def is_quantized(self) -> bool:
        return len(self.arrays) == 2


@dataclass(frozen=True)
class Layout:
    scheme: CacheScheme
    stored: list[StoredWeight]
    params: int

    @property
    def weights(self) -> list[Weight]:
        return [stored.weight for stored in self.stored]

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: array for stored in self.stored for name, array in stored.arrays.items()}

    @property
    def memory_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def bits_per_param(self) -> float:
        return 8 * self.memory_bytes / max(self.params, 1)

    def manifest(self) -> Manifest:
        arrays, format = self.arrays, "raw" if self.scheme.legacy else NARROWING_FORMAT
        sizes = {name: stored_bytes(*array, format) or 0 for name, array in arrays.items()}
        shards = []
        for number, names in enumerate(fill_shards(sizes, SHARD_CAP_BYTES)):
            records, used = [], 0
            for name in names:
                (shape, dtype), nbytes = arrays[name], sizes[name]
                records.append(
                    ManifestRecord(name=name, shape=shape, dtype=dtype, format=format, nbytes=nbytes, offset=used)
                )
                used += nbytes
            shards.append(ManifestShard(path=f"params_shard_{number}.bin", nbytes=used, records=records))
        metadata: dict[str, Any] = {"ParamSize": len(arrays)}
        if not self.scheme.legacy:
            metadata |= {"ParamBytes": float(self.memory_bytes), "BitsPerParam": self.bits_per_param}
        return Manifest(metadata=metadata, shards=shards)


def fill_shards(sizes: dict[str, int], cap_bytes: int) -> Iterator[list[str]]:
    """Group records into shards by TVM's rule.

    A large record that does not fit gets the next file to itself, while the open shard stays open.
    """
    names: list[str] = []
    used = 0
    for name, nbytes in sizes.items():
        if used + nbytes >= cap_bytes:
            if 2 * nbytes >= cap_bytes:
                yield [name]
                continue
            yield names
            names, used = [], 0
        names.append(name)
        used += nbytes
    if names:
        yield names


def lay_out(weights: list[Weight], scheme: CacheScheme) -> Layout:
    stored, count = [], 0
    for weight in weights:
        is_transposed = scheme.transposes and weight.kind == "linear"
        if scheme.bits and weight.kind != "plain":
            stem = weight.name.removesuffix("weight")
            arrays = dict(zip((f"{stem}q_weight", f"{stem}q_scale"), scheme.arrays(*weight.shape), strict=True))
        else:
            arrays = {weight.name: Array(weight.shape, weight.dtype or scheme.dtype)}
        if is_transposed:
            arrays = {name: array._replace(shape=array.shape[::-1]) for name, array in arrays.items()}
        if scheme.legacy:
            arrays = {f"param_{number}": array for number, array in enumerate(arrays.values(), start=count)}
        count += len(arrays)
        stored.append(StoredWeight(weight, arrays, is_transposed))
    return Layout(scheme, stored, count_params(weights))
