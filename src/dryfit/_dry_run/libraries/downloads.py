"""Fetches only the header of a large safetensors file from the Hub. The Hub's own cache never sees the result."""

import tempfile
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit._base.errors import DryfitError
from dryfit._dry_run.hollow_weights import REAL_WEIGHT_BYTES
from dryfit._dry_run.libraries.hollow import WEIGHTS_NOTE
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.libraries.safetensors_files import write_hollow_file
from dryfit._models.weight_file import WeightFile

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession


@cache
def own_folder() -> Path:
    """Return a folder for files that only stand for weights."""
    return Path(tempfile.mkdtemp(prefix="dryfit-weights-"))


def _twin_of(repository: str) -> Path:
    return own_folder() / repository.replace("/", "--")


def replace_file_download(session: "ScriptSession", library: Any) -> None:
    replace(library, "hf_hub_download", partial(_download_file, session, library))


def replace_snapshot_download(session: "ScriptSession", library: Any) -> None:
    replace(library, "snapshot_download", _download_snapshot)


def _download_file(
    session: "ScriptSession", library: Any, real: Any, repo_id: str, filename: str, **options: Any
) -> Any:
    name, revision = "/".join(filter(None, (options.get("subfolder"), filename))), options.get("revision")
    is_weights = name.endswith(".safetensors") and options.get("repo_type") in (None, "model") and ".." not in name
    if not is_weights or options.get("dry_run") or options.get("local_files_only"):
        return real(repo_id, filename, **options)
    if isinstance(library.try_to_load_from_cache(repo_id, name, options.get("cache_dir"), revision), str):
        return real(repo_id, filename, **options)
    try:
        tensors = WeightFile(repo_id, revision, name).tensors()
    except (FileNotFoundError, DryfitError):  # the library then raises its own error, which its callers expect
        return real(repo_id, filename, **options)
    if sum(tensor.nbytes for tensor in tensors.values()) <= REAL_WEIGHT_BYTES and "-of-" not in name:
        return real(repo_id, filename, **options)
    path = _twin_of(repo_id) / name
    write_hollow_file(path, {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()})
    session.log.assumptions.append(WEIGHTS_NOTE)
    return str(path)


def _download_snapshot(real: Any, repo_id: str, **options: Any) -> Any:
    """Return a folder that has the hollow files beside links to those that were fetched."""
    folder, twin = real(repo_id, **options), _twin_of(repo_id)
    if not (isinstance(folder, str) and twin.exists()):
        return folder
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        if not (link := twin / file.relative_to(folder)).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
    return str(twin)
