"""Writes the shards from many threads. The thread that completes a shard hashes it, while the others go on."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from dryfit._base.folders import flush
from dryfit._commands.weights.encoding import Band, RecordBlock
from dryfit._commands.weights.manifest import Manifest

Extra = TypeVar("Extra")


def md5_of(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


@contextmanager
def workers(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that cancels its pending tasks on an error or Ctrl-C."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def write_shards(
    folder: Path,
    manifest: Manifest,
    bands: Sequence[Band],
    encode: Callable[[Band], Iterable[RecordBlock]],
    threads: int,
    meanwhile: Callable[[], Extra],
) -> tuple[Manifest, Extra]:
    """Encode the bands into shard files. Return the manifest with their md5s, and the result of `meanwhile`.

    That runs on this thread while the others wait for their kernel to compile, and an error in it stops them.
    """
    places = {record.name: (shard.path, record.offset) for shard in manifest.shards for record in shard.records}
    unwritten_bytes = {shard.path: shard.nbytes for shard in manifest.shards}
    md5s: dict[str, str] = {}
    flushes: list[Future[None]] = []
    counting = threading.Lock()

    def write(band: Band) -> None:
        for block in encode(band):
            name, offset = places[block.record]
            _write_block(folder / name, offset, block)
            with counting:
                unwritten_bytes[name] -= block.values.nbytes
                is_complete = not unwritten_bytes[name]
            if is_complete:
                flushes.append(disk.submit(flush, folder / name))
                md5s[name] = md5_of(folder / name)

    for name in unwritten_bytes:
        (folder / name).touch()
    with workers(1) as disk, workers(threads) as pool:  # the first only waits for the disk
        written = pool.map(write, bands)
        extra = meanwhile()
        list(written)
        for flushed in flushes:
            flushed.result()
    assert not any(unwritten_bytes.values())
    shards = [s.model_copy(update={"md5": md5s.get(s.path) or md5_of(folder / s.path)}) for s in manifest.shards]
    return manifest.model_copy(update={"shards": shards}), extra


def _write_block(path: Path, offset: int, block: RecordBlock) -> None:
    values = np.ascontiguousarray(block.values)
    with path.open("r+b") as file:
        for index, run in enumerate([values] if values.shape[1] == block.pitch else values):
            file.seek(offset + (block.start + index * block.pitch) * values.itemsize)
            file.write(run.data)
