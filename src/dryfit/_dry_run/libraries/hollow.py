"""Makes the tensors that stand for weights, which have a shape and no content."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dryfit._capture.scans.recording import blank
from dryfit._capture.values import cell_of
from dryfit._dry_run.script_log import CPU

WEIGHTS_NOTE = "Pretrained weights were not read, so whatever the script computes from them is a stand-in"


def hollow_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor that claims to be on the CPU."""
    tensor = blank(*shape, dtype=dtype)
    cell_of(tensor).device = CPU
    return tensor
