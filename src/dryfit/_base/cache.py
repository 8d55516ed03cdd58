"""The disk cache of traces and predictions. Losing an entry costs only time, so a cache failure is never an error."""

import gzip
import hashlib
import json
import os
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from dryfit._base.errors import DryfitError
from dryfit._base.files import write_atomically
from dryfit._base.libraries import LIBRARIES
from dryfit._base.partials import remove_abandoned

MAX_CACHE_BYTES = 512 * 2**20
_SUFFIX = ".dryfit.gz"
_BLOCK_BYTES = 4096


@cache
def _installed() -> list[object]:
    """Return the library versions and a hash of dryfit's source, since either can change a result."""
    versions: list[object] = []
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append((name, metadata.version(name)))
    sources = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".json", ".toml"))
    return [*versions, hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()]


class Cache:
    """A folder of compressed text entries, which evicts the least recently used first.

    Entries are written atomically, so parallel runs never read a partial one.
    """

    def __init__(self, scope: object) -> None:
        self._scope = json.dumps([scope, _installed()], sort_keys=True, default=str)
        self._folder = Path(os.environ.get("DRYFIT_CACHE_DIR") or platformdirs.user_cache_path("dryfit", False))
        self._free_bytes = 0  # how much may be written before the next pruning

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256((self._scope + json.dumps(key, default=str)).encode()).hexdigest()
        return self._folder / (digest[:32] + _SUFFIX)

    def get(self, key: object) -> str | None:
        """Return the entry's text, or None if it is missing or fails gzip's checksum."""
        path = self._path(key)
        try:
            text = gzip.decompress(path.read_bytes()).decode()
        except (OSError, EOFError, zlib.error, UnicodeDecodeError):
            return None
        with suppress(OSError):
            os.utime(path)
        return text or None

    def put(self, key: object, text: str) -> None:
        content = gzip.compress(text.encode(), compresslevel=1)
        with suppress(OSError, DryfitError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), content, clears_folder=False)
            self._free_bytes -= max(len(content), _BLOCK_BYTES)
            if self._free_bytes < 0:
                self._prune()

    def _prune(self) -> None:
        remove_abandoned(self._folder / _SUFFIX)
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}*"):
            with suppress(FileNotFoundError):  # another run is pruning too
                entries.append((path.stat().st_mtime, max(path.stat().st_size, _BLOCK_BYTES), path))
        total = sum(nbytes for _, nbytes, _ in entries)
        for _, nbytes, path in sorted(entries):
            if total <= 0.9 * MAX_CACHE_BYTES:
                break
            path.unlink(missing_ok=True)
            total -= nbytes
        self._free_bytes = MAX_CACHE_BYTES // 10
