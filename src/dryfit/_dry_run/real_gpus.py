"""Hides the machine's own GPUs from a dry run, so that it takes the same course with them as without."""

import os
from unittest.mock import patch

import torch


def hide_real_gpus() -> None:
    """Start CUDA's runtime with no device, which lasts as long as the process. The script's variables stay its own.

    Libraries such as bitsandbytes and Triton hear the truth about the GPU, so that they leave CUDA alone.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # with it, torch would ask the driver anew each time
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1"):
        torch.cuda.is_available()
