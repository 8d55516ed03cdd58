"""Skips the pretrained weights of torch.hub, torchvision and timm. Their models are built before they load any."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlparse

import torch
from torch import nn

from dryfit._base.errors import DryfitError
from dryfit._dry_run.libraries.hollow import WEIGHTS_NOTE
from dryfit._dry_run.libraries.replacing import replace

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession


class _Unfetched(dict[str, Any]):
    """A checkpoint that was not downloaded. It is empty, and so is whatever is taken out of it."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __missing__(self, key: str) -> "_Unfetched":
        return self

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str, default: Any = None) -> Any:
        return super().pop(key, self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise DryfitError(f"it looks into the weights at {self._url}, which are read only once torch.hub has them")


def replace_in_torch(session: "ScriptSession") -> None:
    def fetch(real: Any, url: str, model_dir: Any = None, *args: Any, **options: Any) -> Any:
        folder = Path(model_dir or Path(torch.hub.get_dir(), "checkpoints"))
        name = options.get("file_name") or Path(urlparse(url).path).name
        if (folder / name).exists() or url.startswith("file:"):
            return real(url, model_dir, *args, **options)
        if WEIGHTS_NOTE not in session.log.assumptions:
            session.log.assumptions.append(WEIGHTS_NOTE)
        skipped.append(url)
        return _Unfetched(url)

    def load_state_dict(
        real: Any, module: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
    ) -> Any:
        # A script that renames or filters the keys is left with a plain, empty dict.
        if skipped and all(isinstance(value, _Unfetched) for value in state_dict.values()):
            return type(real(module, {}, strict=False))([], [])
        return real(module, state_dict, strict, assign)

    skipped: list[str] = []
    replace(torch.hub, "load_state_dict_from_url", fetch)
    replace(nn.Module, "load_state_dict", load_state_dict)


def replace_in_timm(session: "ScriptSession", builder: Any) -> None:
    replace(builder, "load_pretrained", partial(_load_pretrained, session, builder))


def _load_pretrained(
    session: "ScriptSession", builder: Any, real: Any, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any
) -> None:
    source, _ = builder._resolve_pretrained_source(pretrained_cfg or getattr(model, "pretrained_cfg", {}))
    if source in ("url", "hf-hub"):
        session.log.assumptions.append(WEIGHTS_NOTE)
    else:
        real(model, pretrained_cfg, *args, **kwargs)
