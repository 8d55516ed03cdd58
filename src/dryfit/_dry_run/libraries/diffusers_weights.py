"""Lets diffusers load a model from a folder that has only its config."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dryfit._dry_run.libraries.downloads import own_folder
from dryfit._dry_run.libraries.hollow import WEIGHTS_NOTE
from dryfit._dry_run.libraries.safetensors_files import listing_of, write_hollow_file

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".flashpack")


def replace_loading(session: "ScriptSession", library: Any) -> None:
    real = library.ModelMixin.from_pretrained.__func__

    def from_pretrained(kind: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        folder = Path(pretrained_model_name_or_path, options.get("subfolder") or "")
        if not (folder / kind.config_name).is_file() or any(f.suffix in _WEIGHT_SUFFIXES for f in folder.iterdir()):
            return real(kind, pretrained_model_name_or_path, **options)
        twin = Path(tempfile.mkdtemp(dir=own_folder()))
        shutil.copy(folder / kind.config_name, twin)
        with torch.device("meta"):
            listing = listing_of(kind.from_config(kind.load_config(twin)).state_dict())
        write_hollow_file(twin / library.SAFETENSORS_WEIGHTS_NAME, listing)
        session.log.assumptions.append(WEIGHTS_NOTE)
        return real(kind, twin, **options | {"subfolder": None, "variant": None, "use_safetensors": True})

    library.ModelMixin.from_pretrained = classmethod(from_pretrained)
