"""MLC's quantization schemes: which arrays stand for a matrix, and how large they are."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dryfit._base.errors import WorkloadError, suggest
from dryfit._ir.trace import ITEM_BYTES
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class CacheScheme:
    name: str
    dtype: str  # of the activations, the scales and whatever is not quantized
    bits: int = 0  # 0: weights are only cast
    group_size: int = 1
    transposes: bool = False  # a linear layer's arrays are stored with K first
    legacy: bool = False  # as the name was used before March 2024

    @property
    def precision(self) -> str:
        return "fp16" if self.dtype == "float16" else "fp32"

    @property
    def zero_code(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def word_dtype(self) -> str:
        return "uint16" if self.legacy and self.bits == 3 else "uint32"

    @property
    def codes_per_word(self) -> int:
        return 8 * ITEM_BYTES[self.word_dtype] // self.bits

    @property
    def words_per_group(self) -> int:
        return self.group_size // self.codes_per_word

    @property
    def is_asymmetric(self) -> bool:
        """Whether each group has a minimum beside its scale, with which it shares a word."""
        return self.legacy and self.bits > 0 and self.dtype == "float32"

    @property
    def bits_per_weight(self) -> float:
        """The bits that one weight takes in a whole group, with its share of the scale."""
        return 8 * sum(array.nbytes for array in self.arrays(1, self.group_size)) / self.group_size

    def groups(self, columns: int) -> int:
        return -(-columns // self.group_size)

    def arrays(self, rows: int, columns: int) -> tuple[Array, Array]:
        """Return the codes and the scales of a matrix, before any transposition."""
        groups = self.groups(columns)
        codes = Array((rows, groups * self.words_per_group), self.word_dtype)
        return codes, Array((rows, groups), "uint32" if self.is_asymmetric else self.dtype)


CACHE_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        CacheScheme("q0f32", "float32"),
        CacheScheme("q0f16", "float16"),
        CacheScheme("q4f32_1", "float32", 4, 32),
        CacheScheme("q4f16_0", "float16", 4, 32, transposes=True),
        CacheScheme("q4f16_1", "float16", 4, 32),
        CacheScheme("q3f16_0", "float16", 3, 40, transposes=True),
        CacheScheme("q3f16_1", "float16", 3, 40),
    )
}


def find_scheme(name: str, *, legacy: bool = False) -> CacheScheme:
    if name not in CACHE_SCHEMES:
        nearest = suggest(str(name), CACHE_SCHEMES)
        raise WorkloadError(f"--quant cannot be {name!r}.{nearest} The schemes are {', '.join(CACHE_SCHEMES)}.")
    return replace(CACHE_SCHEMES[name], legacy=legacy)


def with_cache_precision(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the precision that an MLC scheme's name implies, unless they give one."""
    scheme = CACHE_SCHEMES.get(str(options.get("quant")))
    return {"precision": scheme.precision} | options if scheme else options


def check_cache_workload(workload: Workload) -> None:
    name = str(workload.quant)
    if workload.mode == "train":
        raise WorkloadError(f"{name} is MLC's format for inference. Use --mode infer or generate, or --quant nf4.")
    if workload.lora:
        raise WorkloadError(f"A cache in {name} has no adapters. Drop --lora, as if they were merged.")
    if workload.precision != CACHE_SCHEMES[name].precision:
        raise WorkloadError(
            f"{name} computes in {CACHE_SCHEMES[name].precision}, not {workload.precision}. "
            f"Use --precision {CACHE_SCHEMES[name].precision}."
        )
    if mesh_of(workload).policy.parameters.is_sharded:
        raise WorkloadError(f"MLC cannot gather weights in {name} as {workload.parallel} does. Use --parallel tensor.")
