"""Decides whose code is told that it runs on a GPU."""

import sys
import sysconfig
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

from dryfit._hardware.gpus import Gpu

# dryfit stands in for these libraries' CUDA paths itself, and they rely on seeing the meta device.
_KNOWN_LIBRARIES = frozenset({"dryfit", "torch", "transformers", "peft", "accelerate", "diffusers", "torchvision"})
_LIBRARY_FOLDERS = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))
# These only pass a question on, as a transformers model's `device` property does.
_GO_BETWEENS = ("__torch_function__", "device", "<genexpr>")


@cache
def is_users_file(filename: str) -> bool:
    """Return whether a source file belongs to the user, and not to Python, an installed package or dryfit."""
    path = Path(filename)
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    folders = (*_LIBRARY_FOLDERS, Path(__file__).parents[1])
    return not (is_installed or filename.startswith("<frozen") or any(map(path.is_relative_to, folders)))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@dataclass
class Pretence:
    """The GPU that a model's own code is told of, and what that code has asked."""

    gpu: Gpu
    count: int = 1
    was_asked: bool = False
    was_asked_which: bool = False  # about the card's name, capability or size

    def convinces(self, frame: FrameType) -> bool:
        """Return whether the code in this frame is told that tensors are on the GPU."""
        while frame.f_back and frame.f_code.co_name in _GO_BETWEENS and package_of(frame) in _KNOWN_LIBRARIES:
            frame = frame.f_back
        is_told = package_of(frame) not in _KNOWN_LIBRARIES
        self.was_asked |= is_told
        return is_told

    def offers_cuda(self, frame: FrameType) -> bool:
        """Return whether `torch.cuda` answers for the GPU in this frame.

        An installed package that is being imported hears the truth, or it would load its CUDA libraries.
        """
        caller: FrameType | None = frame
        while caller and not is_users_file(caller.f_code.co_filename) and package_of(caller) != "dryfit":
            if caller.f_code.co_name == "<module>":
                return False
            caller = caller.f_back
        return self.convinces(frame)

    def allocated_bytes(self) -> tuple[int, int]:
        """Return the bytes that the code is told are allocated now, and at the peak."""
        return 0, 0


PRETENCE: ContextVar[Pretence | None] = ContextVar("pretence", default=None)


def forget_users_modules(known: set[str]) -> None:
    """Unload the user's modules that are not in `known`, since their globals may now name a GPU that is not there."""
    for name in sys.modules.keys() - known:
        filename = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
        if isinstance(filename, str) and filename.endswith(".py") and is_users_file(filename):
            del sys.modules[name]
