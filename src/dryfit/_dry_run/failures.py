"""Tells a script's own exception from a limit of dryfit's, and prints its traceback as Python would have."""

import re
import sys
import traceback
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._capture.askers import is_users_file
from dryfit._capture.log import TooManyOps

_OWN_FOLDER = str(Path(__file__).parents[1])
_NEEDS_A_REAL_GPU = re.compile(
    r"\bmeta\b|NVIDIA driver|not compiled with CUDA|No CUDA GPUs|CUDA (error|driver)|libcuda|active drivers|"
    r"Cannot access (storage|data pointer)|must be a CUDA tensor|Sparse(Csr)?Meta|NestedTensorMeta|"
    r"does not support dense gradients|layout set as Sparse",
    re.IGNORECASE,
)
# dryfit checks these itself, as the GPU would.
_CHECKS = ("check_lookup", "_convolution", "_grouped_mm", "resolved", "refuse_mixed_devices", "check_flash_operands")


def is_limit(error: BaseException) -> bool:
    """Return whether the script would not have raised this on a real GPU."""
    if isinstance(error, DryfitError | TooManyOps):
        return True
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "_containment" not in frame.filename]
    if not frames or frames[-1].name in _CHECKS:
        return False
    is_raised_by_user = is_users_file(frames[-1].filename) and re.search(r"\b(raise|assert)\b", frames[-1].line or "")
    if not is_raised_by_user and _NEEDS_A_REAL_GPU.search(str(error)):
        return True
    # Where dryfit only passed a call on to torch, the complaint is torch's own.
    passes_on = re.search(r"\b(func|op|kernel|engine|real|parse_to|to)\(", frames[-1].line or "")
    return frames[-1].filename.startswith(_OWN_FOLDER) and not passes_on


def print_traceback(error: BaseException, *, with_dryfits_frames: bool) -> None:
    report = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = report
    while part and not with_dryfits_frames:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith((_OWN_FOLDER, "<frozen runpy"))]
        part = part.__cause__ or part.__context__
    print("".join(report.format()), end="", file=sys.__stderr__, flush=True)
