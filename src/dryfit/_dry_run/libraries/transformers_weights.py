"""Makes transformers' `from_pretrained` load hollow tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._capture.sources.unread_checkpoint import unread_checkpoints
from dryfit._dry_run.libraries.hollow import WEIGHTS_NOTE, hollow_tensor
from dryfit._dry_run.libraries.safetensors_files import is_hollow_file

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession


def replace_loading(session: "ScriptSession", library: Any) -> None:
    def weight(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        session.log.assumptions.append(WEIGHTS_NOTE)
        return hollow_tensor(shape, dtype)

    session.patches.enter_context(unread_checkpoints(library, weight, is_hollow_file))
