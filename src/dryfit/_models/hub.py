"""Downloads configs and weights from Hugging Face."""

import errno
from collections.abc import Iterable
from pathlib import Path

from dryfit._base.errors import DryfitError, ModelError, suggest, summarize


def fetch_config(repository: str, builtin_names: Iterable[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    nearest = suggest(repository.rpartition("/")[2], builtin_names)
    others = f"{nearest} `dryfit models` lists the models that work offline."
    try:
        # With no network, a download would retry for half a minute and log each try. This fails at once.
        if not isinstance(huggingface_hub.try_to_load_from_cache(repository, "config.json"), str):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, "config.json"))
        return Path(huggingface_hub.hf_hub_download(repository, "config.json"))
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated. Accept its terms on Hugging Face and run `hf auth login`, "
            f"or pass its config.json.{nearest}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"There is no model {repository!r}, built in or on Hugging Face (a private one needs `hf auth login`)."
            f"{others}"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{repository} has no config.json. Build the model in file.py:factory.") from error
    except Exception as error:  # the client's own network errors have no common base
        check_hub_cache(error)
        raise DryfitError(
            f"{repository!r} is no built-in model, and Hugging Face could not be reached or refused it. "
            f"Check the name and the connection, or pass its config.json.{others}"
        ) from error


def check_hub_cache(error: Exception) -> None:
    """Raise a clear error if a download failed because the Hub's cache is read-only or full."""
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC):
        raise DryfitError(
            f"Hugging Face's cache cannot be written ({summarize(error)}). Set HF_HOME to a folder that can."
        ) from error


def fetch_weights(repository: str) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    wanted = ["config.json", "*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, *COMPANION_FILES]
    unwanted = ["*/*", "consolidated*"]  # the same weights again, for other libraries
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted))
    except errors.GatedRepoError as error:
        raise ModelError(f"{repository} is gated. Accept its terms on Hugging Face and run `hf auth login`.") from error
    except Exception as error:  # the client's own network errors have no common base
        check_hub_cache(error)
        raise DryfitError(
            f"The weights of {repository} could not be fetched ({summarize(error)}). Try again, or give a folder."
        ) from error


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
