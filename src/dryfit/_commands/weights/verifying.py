"""Checks a cache's shards against its manifest, and gathers every problem."""

import stat
from collections.abc import Iterator
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import is_lfs_pointer
from dryfit._commands.weights.cache import UnknownLayout, WeightCache
from dryfit._commands.weights.checkpoint import stays_inside
from dryfit._commands.weights.layout import Layout
from dryfit._commands.weights.manifest import ManifestShard
from dryfit._commands.weights.manifest_checks import Fault, manifest_problems, problems_in, runtime_warnings
from dryfit._commands.weights.planning import workload_of
from dryfit._commands.weights.result import Problem, Verified
from dryfit._commands.weights.shards import md5_of, workers
from dryfit._report.progress import progress
from dryfit._results.base import basis_of


def _in_file(path: Path, shard: ManifestShard) -> Iterator[Fault]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            yield "missing", None, "It is not a file. Fetch it again"
        elif status.st_size != shard.nbytes:
            sizes = f"{status.st_size:,} bytes where {shard.nbytes:,} are expected"
            if is_lfs_pointer(path):
                yield "lfs-pointer", None, f"It is a Git LFS pointer, {sizes}. Fetch the data with `git lfs pull`"
            elif status.st_size < shard.nbytes:
                yield "truncated", None, f"It is truncated: {sizes}. Fetch it again"
            else:
                yield "size", None, f"It is too long: {sizes}. Fetch it again"
        elif shard.md5 and (md5 := md5_of(path)) != shard.md5.lower():
            yield "md5", None, f"Its md5 is {md5} where {shard.md5} is expected. Fetch it again"
    except FileNotFoundError:
        yield "missing", None, "It is missing. Fetch it again"
    except (OSError, ValueError) as error:
        yield "missing", None, f"It cannot be read: {getattr(error, 'strerror', error)}"


def verify_cache(cache: WeightCache, threads: int) -> Verified:
    manifest, assumptions = cache.manifest, []
    try:
        layout = cache.expected_layout()
    except UnknownLayout as reason:
        layout = None
        assumptions.append(f"Names and shapes were not compared with a model: {reason}")
    shards = [shard for shard in manifest.shards if stays_inside(shard.path)]
    with progress("Verifying", sum(shard.nbytes for shard in shards)) as advance, workers(threads) as pool:

        def check(shard: ManifestShard) -> list[Problem]:
            found = problems_in(shard.path, _in_file(cache.folder / shard.path, shard))
            advance(shard.nbytes)
            return found

        by_shard = list(pool.map(check, shards))
    warnings = list(runtime_warnings(cache))
    if unhashed := sum(not shard.md5 for shard in shards):
        warnings.append(f"{unhashed} of {len(shards)} shards have no md5sum, so only their sizes were checked")
    problems = [problem for found in by_shard for problem in found] + manifest_problems(cache, layout)
    return Verified(
        workload=workload_of(str(cache.folder), layout.scheme.name if layout else cache.quant),
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(counted=("nbytes", "tensor_count", "shard_count"), measured=("problems",)),
        ok=not problems,
        manifest=str(cache.manifest_path),
        nbytes=manifest.nbytes,
        tensor_count=len(manifest.records),
        shard_count=len(manifest.shards),
        hashed_shard_count=sum(
            bool(shard.md5) and all(problem.kind == "md5" for problem in found)
            for shard, found in zip(shards, by_shard, strict=True)
        ),
        problems=problems,
    )


def verified_layout(cache: WeightCache, threads: int) -> Layout:
    """Verify the cache and return its layout, or raise. Readers may then trust every path, size and shape."""
    if problems := verify_cache(cache, threads).problems:
        first = problems[0]
        place = f"{first.tensor} in {first.file}" if first.tensor else first.file
        others = f" `dryfit weights verify` lists {len(problems) - 1} more." if problems[1:] else ""
        raise DryfitError(f"The cache {cache.folder} is faulty. {place}: {first.message.rstrip('.')}.{others}")
    try:
        return cache.expected_layout()
    except UnknownLayout as reason:
        raise DryfitError(f"The weights in {cache.folder} cannot be restored: {reason}.") from reason
