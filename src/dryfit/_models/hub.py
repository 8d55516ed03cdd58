"""Downloads configs and weights from Hugging Face."""

import errno
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from dryfit._base.errors import DryfitError, ModelError, suggest, summarize

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC)
_RANGE_SECONDS = 20


def fetch_file(repository: str, name: str, revision: str | None, similar_names: Iterable[str] = ()) -> Path | None:
    """Return a file of a repository from the client's cache, after fetching it, or None if the repository lacks it."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        if cached is None:
            # With no network, a download would retry for half a minute and log each try. This fails at once.
            with suppress(hub.errors.RemoteEntryNotFoundError):  # the download notes that in the cache
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision))
        elif not isinstance(cached, str):  # known to be absent
            return None
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client's own network errors have no common base
        if type(error) is hub.errors.HfHubHTTPError and error.response.status_code == HTTPStatus.NOT_FOUND:
            return None  # a mirror does not say what is missing
        nearest = suggest(repository.rpartition("/")[2], similar_names)
        others = f"{nearest} `dryfit models` lists the models that work offline."
        raise _explained(error, repository, revision, "pass its config.json", others) from error


def fetch_range(repository: str, name: str, commit: str | None, offset: int, count: int) -> bytes:
    """Return up to `count` bytes of a file, and never more, even from a server that ignores the range."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if isinstance(cached := hub.try_to_load_from_cache(repository, name, revision=commit), str):
        with Path(cached).open("rb") as file:
            file.seek(offset)
            return file.read(count)
    url, content = hub.hf_hub_url(repository, name, revision=commit), bytearray()
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
    try:
        with hub.get_session().stream("GET", url, headers=headers, timeout=_RANGE_SECONDS) as response:
            status = response.status_code
            if status == HTTPStatus.PARTIAL_CONTENT or (status == HTTPStatus.OK and offset == 0):
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) >= count:
                        break
                return bytes(content[:count])
    except Exception as error:  # the client's own network errors have no common base
        raise DryfitError(f"{repository}/{name} could not be read ({summarize(error)}).") from error
    if status == HTTPStatus.NOT_FOUND:
        raise FileNotFoundError(name)
    raise DryfitError(f"{repository}/{name} could not be read (HTTP {status}).")


def fetch_weights(repository: str, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, *COMPANION_FILES]
    unwanted = ["*/*", "consolidated*"]  # the same weights again, for other libraries
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # the client's own network errors have no common base
        raise _explained(error, repository, revision, "pass a folder with its weights") from error


def _explained(error: Exception, repository: str, revision: str | None, instead: str, others: str = "") -> DryfitError:
    """Return an error that names the cause of a failed download, and the next step.

    `instead` says how to do without the Hub. `others` suggests other models, in case the name is misspelt.
    """
    from huggingface_hub import errors

    cause: BaseException = error
    if isinstance(error, errors.LocalEntryNotFoundError):  # the client looked in its cache after the real failure
        cause = error.__cause__ or error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its terms on Hugging Face and run `hf auth login`, or {instead}.{others}"
        )
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"There is no model {repository!r}, built in or on Hugging Face (a private one needs `hf auth login`)."
            f"{others}"
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no branch, tag or commit {revision!r}. Correct --revision, or drop it.")
    if isinstance(cause, OSError) and cause.errno in _UNWRITABLE:
        return DryfitError(
            f"Hugging Face's cache cannot be written ({summarize(cause)}). Set HF_HOME to a folder that can."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled) or _is_offline():
        return DryfitError(
            f"{repository} is not in Hugging Face's cache, and HF_HUB_OFFLINE is set. Unset it, or {instead}.{others}"
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return DryfitError(
            f"Hugging Face is limiting your requests (HTTP 429), so {repository} was not fetched. "
            f"Wait a few minutes, run `hf auth login` for a higher limit, or {instead}."
        )
    if status is not None:
        step = "Try again later" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "Check the name and your token"
        return DryfitError(f"Hugging Face refused {repository} (HTTP {status}). {step}, or {instead}.{others}")
    return DryfitError(
        f"Hugging Face could not be reached for {repository} ({summarize(cause)}). "
        f"Check the connection, or {instead}.{others}"
    )


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


TOKENIZER_FILES = (
    "tokenizer.model",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
)
# MLC does not read these, but an unpacked model should have them.
COMPANION_FILES = ("special_tokens_map.json", "chat_template.jinja", "generation_config.json")
