"""Switches off whatever would change the Hugging Face Hub. Each call returns what lets the script go on."""

from functools import wraps
from typing import Any

from dryfit._containment.imports import when_imported

_NAME = "dry-run"
_CHANGING_VERBS = (
    "accept add assign batch cancel change comment copy create delete disable duplicate edit enable grant hide like "
    "merge move pause permanently preupload push reject rename request rerun restart resume scale set super suspend "
    "sync trigger unassign unlike update upload"
)
_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")


def _changes_hub(method: str) -> bool:
    return method.partition("_")[0] in _CHANGING_VERBS.split() or method in ("run_job", "run_uv_job")


def _switch_off(module: Any) -> None:
    from concurrent.futures import Future

    def result_of(method: str, api: Any, repo_id: str, repo_type: str | None) -> Any:
        full_name = repo_id if "/" in repo_id else f"{_NAME}/{repo_id}"
        url = f"{api.endpoint}/{'' if repo_type in (None, 'model') else f'{repo_type}s/'}{full_name}"
        if method == "create_repo":
            return module.RepoUrl(url, endpoint=api.endpoint)
        if method in _COMMITS:
            endpoint = {"_endpoint": api.endpoint} if hasattr(module.CommitInfo, "_endpoint") else {}
            commit = "0" * 40
            return module.CommitInfo(
                commit_url=f"{url}/commit/{commit}", commit_message="", commit_description="", oid=commit, **endpoint
            )
        return None

    def switched_off(method: str) -> Any:
        @wraps(getattr(module.HfApi, method))
        def call(api: Any, *arguments: Any, **named: Any) -> Any:
            repo_id = named.get("repo_id") or (arguments[0] if method == "create_repo" else _NAME)
            result = result_of(method, api, repo_id, named.get("repo_type"))
            if not named.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return call

    for method in filter(_changes_hub, list(vars(module.HfApi))):
        setattr(module.HfApi, method, switched_off(method))
        if hasattr(module, method):  # the module's functions are methods of one client, bound already
            setattr(module, method, getattr(module.api, method))


def _skip_push(*owners: Any) -> None:
    for owner in owners:
        owner.push_to_hub = wraps(owner.push_to_hub)(lambda *_, **__: None)


def switch_off_uploads() -> None:
    when_imported("huggingface_hub.hf_api", _switch_off)
    # These read the repository that they would have made, so they are skipped whole.
    when_imported("datasets", lambda data: _skip_push(data.Dataset, data.DatasetDict))
    when_imported("transformers.utils.hub", lambda hub: _skip_push(hub.PushToHubMixin))
    when_imported("diffusers.utils.hub_utils", lambda hub: _skip_push(hub.PushToHubMixin))
    when_imported("huggingface_hub.repocard", lambda cards: _skip_push(cards.RepoCard))
