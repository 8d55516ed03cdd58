"""The matrix products inside fused kernels."""

import torch
from torch import Tensor

from dryfit._capture.scans.recording import record


def product_dtype(operand: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else operand.dtype


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product to `total` in place. That may be in fp32 when the factors are not, as only CUDA allows."""
    record("aten.addmm_", {"self": total, "mat1": left, "mat2": right}, [total])
