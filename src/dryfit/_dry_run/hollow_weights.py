"""Takes the storage from a large model that is built on the CPU, so that it costs no host memory and no time."""

from typing import Any

import torch
from torch import nn

from dryfit._capture import torch_private
from dryfit._dry_run import torch_internals
from dryfit._dry_run.roles import Weights
from dryfit._dry_run.script_log import CPU, META, ScriptLog

REAL_WEIGHT_BYTES = 128 * 2**20  # the first so many stay real, so a small model that stays on the CPU really runs


class HollowWeights:
    """A hook for the registration of parameters, which comes before a module fills them."""

    def __init__(self, log: ScriptLog, weights: Weights) -> None:
        self._log, self._weights = log, weights
        self._real_bytes = 0

    def __call__(self, module: nn.Module, name: str, parameter: Any) -> None:
        self._weights.note(parameter)
        if type(parameter) is not nn.Parameter or not torch_internals.is_recording():
            return
        with torch_private.without_function_modes():
            if parameter.is_meta or parameter.layout != torch.strided or not parameter.is_floating_point():
                return
            self._real_bytes += parameter.nbytes
            if self._real_bytes > REAL_WEIGHT_BYTES:
                with self._log.placing(CPU):
                    torch_internals.replace_content(parameter, parameter.to(META))
