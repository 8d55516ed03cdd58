"""Lets the downloaders of Hugging Face and torch hub fill their real caches.

The exception goes by who writes, not by where. A script that saves a model into a cache stays in the layer, as does
the result of a data set's `map`, which a real run would otherwise take up with its made-up values.
"""

import os
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from dryfit._containment.file_functions import real_files
from dryfit._containment.imports import when_imported
from dryfit._containment.view import View, is_within


def _shows_real_folder(view: View, folder: str) -> bool:
    """Say whether the script would see what is really put into a folder, which need not exist yet."""
    folder = os.path.realpath(folder)
    while not os.path.exists(folder):
        folder, name = os.path.split(folder)
        if os.path.isdir(folder) and view.is_hidden(view.find(folder), name):
            return False
    return view.origin(view.find(folder)) == folder


def _really_writing(view: View, original: Any, cache_of: Callable[..., str | None]) -> Any:
    @wraps(original)
    def download(*arguments: Any, **named: Any) -> Any:
        cache = cache_of(*arguments, **named)
        if cache is None or not _shows_real_folder(view, cache):
            return original(*arguments, **named)
        with real_files():
            return original(*arguments, **named)

    return download


def _hugging_face(view: View, module: Any) -> None:
    def repository_cache(*, cache_dir: str, repo_id: str, repo_type: str, **_: Any) -> str:
        return os.path.join(cache_dir, module.repo_folder_name(repo_id=repo_id, repo_type=repo_type))

    if hasattr(module, "_hf_hub_download_to_cache_dir"):
        download = module._hf_hub_download_to_cache_dir
        module._hf_hub_download_to_cache_dir = _really_writing(view, download, repository_cache)


def _torch_hub(view: View, hub: Any) -> None:
    def folder_in_cache(url: str, dst: str, *_: Any, **__: Any) -> str | None:
        folder = os.path.realpath(os.path.dirname(os.path.expanduser(dst)))
        is_new = not os.path.lexists(dst) and os.path.isdir(folder)
        if not (is_new and is_within(folder, os.path.realpath(hub.get_dir())) and _shows_real_folder(view, folder)):
            return None
        with real_files():
            os.makedirs(folder, exist_ok=True)  # the caller has made it only in the layer
        return folder

    hub.download_url_to_file = _really_writing(view, hub.download_url_to_file, folder_in_cache)
    hub._get_cache_or_reload = _really_writing(view, hub._get_cache_or_reload, lambda *_, **__: hub.get_dir())


def allow_downloads(view: View) -> None:
    when_imported("huggingface_hub.file_download", partial(_hugging_face, view))
    when_imported("torch.hub", partial(_torch_hub, view))
