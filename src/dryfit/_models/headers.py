"""Lists the tensors of a safetensors checkpoint from its headers, without fetching or loading any weights."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dryfit._base.errors import DryfitError, ModelError
from dryfit._models.repository import Repository, commit_cache
from dryfit._models.weight_file import STORED_TENSORS, StoredTensor, WeightFile

WEIGHTS_FILE = "model.safetensors"
MAX_SHARDS = 4096
_INDEX_SUFFIX = ".index.json"
_PARALLEL_REQUESTS = 8
_CHUNK_BYTES = 2**22
_HUB_SAMPLE_BYTES = 2**14


@dataclass(frozen=True)
class Headers:
    """The tensors of a checkpoint's files that could be read, and a problem for each file that is damaged.

    `stamp` changes whenever a file does.
    """

    place: Path | str = ""
    commit: str | None = None
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    stamp: str = ""

    @property
    def is_whole(self) -> bool:
        return bool(self.tensors) and not self.problems

    def warnings(self) -> list[str]:
        if not self.problems:
            return []
        others = f" The same goes for {len(self.problems) - 1} more of its files." if self.problems[1:] else ""
        return [f"{self.problems[0]}{others} The model was not checked against the whole checkpoint"]

    def hold_equal_values(self, one: str, other: str) -> bool:
        """Return whether two tensors are known to be equal. On the Hub only their first and last bytes are compared."""
        pair = self.tensors[one], self.tensors[other]
        if len({(tensor.shape, tensor.dtype, tensor.nbytes) for tensor in pair}) > 1:
            return False
        nbytes = pair[0].nbytes
        if isinstance(self.place, Path):
            spans = [(start, min(_CHUNK_BYTES, nbytes - start)) for start in range(0, nbytes, _CHUNK_BYTES)]
        else:
            count = min(nbytes, _HUB_SAMPLE_BYTES)
            spans = [(0, count), (nbytes - count, count)]

        def read(tensor: StoredTensor, start: int, count: int) -> bytes:
            return WeightFile(self.place, self.commit, tensor.file).read(tensor.offset + start, count)

        cache = commit_cache(self.place, self.commit)
        if cache and (known := cache.get(("equal", pair))):
            return known == "True"
        are_equal = all(read(pair[0], *span) == read(pair[1], *span) for span in spans)
        if cache:
            cache.put(("equal", pair), str(are_equal))
        return are_equal


def read_headers(repository: Repository, name: str = WEIGHTS_FILE) -> Headers:
    """Read the file of this name, or else the shards that its index lists. With neither, there are no tensors."""
    place = repository.place.resolve() if isinstance(repository.place, Path) else repository.place
    cache, problems = commit_cache(place, repository.commit), list[str]()
    if cache and (kept := cache.get(("headers", name))):
        tensors = STORED_TENSORS.validate_json(kept)
    else:
        tensors, problems = _read_all(repository, name)
        if cache and not problems and not repository.unreached:
            cache.put(("headers", name), STORED_TENSORS.dump_json(tensors).decode())
    if not (tensors or problems):
        return Headers(place, repository.commit)
    versions: list[object] = [repository.commit]
    if isinstance(place, Path):
        ends: dict[str, int] = {}
        for tensor in tensors.values():
            ends[tensor.file] = max(ends.get(tensor.file, 0), tensor.offset + tensor.nbytes)
        for file, end in ends.items():
            status = (place / file).stat()
            versions.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            if status.st_size < end:
                label = repository.label(file)
                problems.append(f"{label} is cut short, at {status.st_size:,} of {end:,} bytes. Fetch it again.")
    stamp = hashlib.sha256(repr((versions, problems)).encode() + STORED_TENSORS.dump_json(tensors)).hexdigest()
    return Headers(place, repository.commit, tensors, tuple(problems), stamp)


def _read_all(repository: Repository, name: str) -> tuple[dict[str, StoredTensor], list[str]]:
    def read(file: str) -> dict[str, StoredTensor] | Exception:
        try:
            return WeightFile(repository.place, repository.commit, repository.inside(file)).tensors()
        except (FileNotFoundError, DryfitError) as error:
            return error

    found = {} if name.endswith(_INDEX_SUFFIX) else {name: read(name)}
    if not found or isinstance(found[name], FileNotFoundError):
        try:
            shards = _shards(repository, name.removesuffix(_INDEX_SUFFIX) + _INDEX_SUFFIX)
        except DryfitError as error:
            return {}, [str(error)]
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            found = dict(zip(shards, pool.map(read, shards), strict=True))
    tensors, problems = dict[str, StoredTensor](), []
    for file, result in found.items():
        if isinstance(result, FileNotFoundError):
            problems.append(f"{repository.label(file)} is missing, though the index lists it. Fetch it.")
        elif isinstance(result, Exception):
            problems.append(str(result))
        else:
            tensors |= dict(sorted(result.items()))
    return tensors, problems


def _shards(repository: Repository, index_name: str) -> list[str]:
    """Return the files that an index lists, in the order in which transformers loads them."""
    index = repository.settings(index_name)
    repository.parsed.pop(index_name, None)  # it can take megabytes, and the headers say all that it does
    if index is None:
        return []
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ModelError(f"{repository.label(index_name)} has no weight_map of tensors to files. Fetch it again.")
    names = sorted(set(files.values()))
    if len(names) > MAX_SHARDS:
        raise ModelError(f"{repository.label(index_name)} lists over the limit of {MAX_SHARDS:,} files. Check it.")
    return [str(PurePosixPath(index_name).parent / name) for name in names]
