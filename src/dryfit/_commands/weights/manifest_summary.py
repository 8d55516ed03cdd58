"""Infers a cache's scheme and parameter count from its manifest alone."""

import math
import statistics
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from dryfit._commands.weights.cache import WeightCache
from dryfit._commands.weights.manifest import ManifestRecord
from dryfit._commands.weights.manifest_checks import manifest_problems
from dryfit._commands.weights.planning import shards_of, workload_of
from dryfit._commands.weights.result import ManifestSummary
from dryfit._results.base import basis_of
from dryfit._transform.cache_schemes import CACHE_SCHEMES, CacheScheme

_PROBLEMS_SHOWN = 3


class _Matrix(NamedTuple):
    """A quantized matrix. Its columns are padded to whole groups, so only their groups are known."""

    rows: int
    groups: int
    is_transposed: bool
    words_per_group: int
    word_dtype: str
    scale_dtype: str

    def columns(self, scheme: CacheScheme, widths: Set[int]) -> int | None:
        """Return the unpadded column count: one of the model's `widths` that needs exactly this many groups."""
        padded = self.groups * scheme.group_size
        return next((width for width in range(padded, padded - scheme.group_size, -1) if width in widths), None)


def manifest_summary(cache: WeightCache) -> ManifestSummary:
    manifest, is_legacy = cache.manifest, cache.is_legacy
    matrices, plain = _pair_codes_with_scales(manifest.records, is_legacy)
    widths = {size for record in plain for size in record.shape} | {matrix.rows for matrix in matrices}
    widths |= {matrix.rows // 2 for matrix in matrices}  # the gate and the up projection are joined
    schemes = _likeliest_schemes(matrices, plain, widths, is_legacy)
    schemes = [scheme for scheme in schemes if scheme.name == cache.quant] or schemes
    scheme = schemes[0] if len(schemes) == 1 else None
    quant = scheme.name if scheme else cache.quant
    assumptions = []
    if scheme and quant != cache.quant:
        assumptions.append("The scheme is inferred from the tensors' shapes and dtypes")
    assumptions.append("No shard was opened; `dryfit weights verify` checks them")
    warnings = []
    if quant is None:
        named = " and ".join(each.name for each in schemes)
        warnings.append(f"Its tensors fit {f'both {named}' if schemes else 'no scheme that dryfit knows'}")
    elif cache.quant not in (None, quant):
        warnings.append(f"The config beside it says {cache.quant}, but its tensors are in {quant}")

    memory_bytes = sum(_memory_bytes(record) for record in manifest.records)
    params, untied_params = _stated_params(manifest.metadata or {}), None
    if params is None and scheme is not None:
        sizes = [(m.rows, m.columns(scheme, widths) or m.groups * scheme.group_size) for m in matrices]
        sizes += [(math.prod(record.shape[:1]), math.prod(record.shape[1:])) for record in plain]
        params = sum(map(math.prod, sizes))
        tallest = max(sizes)  # the tokens' table, which a head matches
        untied_params = params - math.prod(tallest) if sizes.count(tallest) == 2 and tallest[1] > 1 else None
        assumptions.append("Parameters are counted from the shapes, with the head apart from the tokens' table")
    problems = manifest_problems(cache, None)
    warnings += [f"{problem.tensor or problem.file}: {problem.message}" for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        warnings.append(f"It has {len(problems) - _PROBLEMS_SHOWN:,} more problems")
    return ManifestSummary(
        workload=workload_of(str(cache.manifest_path), quant),
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(counted=("params", "nbytes", "bits_per_param", "bits_per_param_if_tied", "shards")),
        quant=quant,
        legacy=is_legacy,
        params=params,
        nbytes=manifest.nbytes,
        bits_per_param=8 * memory_bytes / params if params else None,
        bits_per_param_if_tied=8 * memory_bytes / untied_params if untied_params else None,
        tensor_count=len(manifest.records),
        shard_count=len(manifest.shards),
        shards=shards_of(manifest),
    )


def _memory_bytes(record: ManifestRecord) -> int:
    """Return a record's size after loading, when bfloat16 is widened to float32."""
    return record.nbytes * 2 if record.stored_dtype == "bfloat16" else record.nbytes


def _stated_params(metadata: dict[str, object]) -> int | None:
    nbytes, bits = metadata.get("ParamBytes"), metadata.get("BitsPerParam")
    if isinstance(nbytes, int | float) and isinstance(bits, int | float) and 0 < nbytes < 2**63 and 0.01 < bits < 1e4:
        return round(8 * nbytes / bits)
    return None


def _pair_codes_with_scales(
    records: list[ManifestRecord], is_legacy: bool
) -> tuple[list[_Matrix], list[ManifestRecord]]:
    """Pair codes with scales into quantized matrices, and return those and the remaining records."""
    left, matrices = {record.name: record for record in records}, []
    for codes in records:
        stem, _, number = codes.name.rpartition("_")
        is_numbered = is_legacy and number.isdecimal() and len(number) < 10
        scales = left.get(f"{stem}_{int(number) + 1}" if is_numbered else f"{stem}_scale")
        if scales is not None and codes.name in left and (matrix := next(_matrix_interpretations(codes, scales), None)):
            matrices.append(matrix)
            del left[codes.name], left[scales.name]
    return matrices, list(left.values())


def _matrix_interpretations(codes: ManifestRecord, scales: ManifestRecord) -> Iterator[_Matrix]:
    """Yield each way to read the pair as a matrix, with groups along the last axis or, if transposed, the first."""
    if codes.dtype.startswith("uint") and len(codes.shape) == len(scales.shape) >= 2 and all(scales.shape):
        for is_transposed in (False, True):
            *rows, words = codes.shape[::-1] if is_transposed else codes.shape
            *same_rows, groups = scales.shape[::-1] if is_transposed else scales.shape
            if rows == same_rows and words > groups and not words % groups:
                yield _Matrix(math.prod(rows), groups, is_transposed, words // groups, codes.dtype, scales.loaded_dtype)


def _likeliest_schemes(
    matrices: list[_Matrix], plain: list[ManifestRecord], widths: Set[int], is_legacy: bool
) -> list[CacheScheme]:
    """Return the schemes that best match the shapes and dtypes.

    3-bit and 4-bit groups both take four words, so only the count of groups for the model's widths tells them apart.
    """
    dtypes = {record.loaded_dtype for record in plain}
    if not dtypes <= {"float16", "float32"} or not (matrices or plain):
        return []
    # Some models keep the head's scales in float32 whatever the scheme.
    usual_scale = statistics.mode(matrix.scale_dtype for matrix in matrices) if matrices else None
    stored = {(matrix.words_per_group, matrix.word_dtype, usual_scale) for matrix in matrices}
    scores = {}
    for scheme in (replace(scheme, legacy=is_legacy) for scheme in CACHE_SCHEMES.values()):
        if not scheme.bits:
            is_possible = not matrices and max(plain, key=lambda r: r.nbytes).loaded_dtype == scheme.dtype
        else:
            codes, scales = scheme.arrays(1, scheme.group_size)
            is_possible = stored == {(codes.shape[1], codes.dtype, scales.dtype)}
        if is_possible and scheme.transposes == any(matrix.is_transposed for matrix in matrices):
            scores[scheme] = sum(matrix.columns(scheme, widths) is not None for matrix in matrices)
    return [scheme for scheme, score in scores.items() if score == max(scores.values())]
