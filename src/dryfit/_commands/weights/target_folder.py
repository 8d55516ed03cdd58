"""The folder that `pack` or `unpack` writes: when it may be replaced, and whether its disk has room."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.input_files import refuse_folder_with_inputs
from dryfit._report import units


@dataclass(frozen=True)
class ReplacementRule:
    """The conditions under which an existing folder may be replaced.

    `force` replaces a folder only if this command wrote it, nothing was added, and it holds none of the inputs.
    """

    force: bool
    is_own_name: Callable[[str], bool]
    is_own_folder: Callable[[Path], bool]
    inputs: Sequence[object]

    def check(self, target: Path) -> None:
        try:
            names = sorted(path.name for path in target.iterdir())
        except FileNotFoundError:
            return
        except OSError as error:
            raise DryfitError(f"Cannot write to {target}: {error.strerror}. Choose another path.") from error
        if other := next((name for name in names if not self.is_own_name(name) or (target / name).is_dir()), None):
            raise DryfitError(f"{target} holds {other}, which would be lost. Choose a new or empty folder.")
        refuse_folder_with_inputs(target, self.inputs)
        if names and not self.is_own_folder(target):
            raise DryfitError(
                f"{target} holds files that would be lost, and nothing shows that dryfit wrote them, so not even "
                "--force replaces them. Choose a new or empty folder, or remove this one yourself."
            )
        if names and not self.force:
            raise DryfitError(f"{target} is not empty. Add --force to replace what it holds, or choose another folder.")
        if target.resolve() == Path.cwd() or os.path.ismount(target.resolve()):
            raise DryfitError(f"{target} is in use or a mount point, and cannot be replaced. Name a folder inside it.")


def check_room(target: Path, staged: Path, needed_bytes: int) -> None:
    """Raise if the disk on which `target` is staged has too little room."""
    if (free_bytes := shutil.disk_usage(staged).free) < needed_bytes:
        needed, free = units.size(needed_bytes), units.size(free_bytes)
        raise DryfitError(f"{target} needs {needed}, and its disk has {free} free. Make room first.")
