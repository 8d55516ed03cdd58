"""Makes the scratch layer for one dry run, and throws it away."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dryfit._containment.changes import FileChange, cache_folders, find_changes
from dryfit._containment.termination import unwinding_on_termination
from dryfit._containment.view import View

# It waits for a line from us. If we die instead, it gives the supervisor time to end the script first.
_CLEAR_AWAY = 'read -r line || sleep 2; chmod -R u+rwx "$0"; rm -rf "$0"'


class ScratchLayer:
    """What the parent needs: the child's environment, a folder that both can use, and what the child did."""

    def __init__(self, scratch: Path) -> None:
        for name in ("top", "origins", "hidden", "startup", "private", "tmp"):
            (scratch / name).mkdir()
        package = Path(__file__).parent
        shutil.copyfile(package / "sitecustomize.py", scratch / "startup/sitecustomize.py")
        (scratch / "startup/package").symlink_to(package)
        self._skipped = scratch / "skipped"
        self._skipped.touch()
        self._view = View(str(scratch))
        Path(self._view.note("origins", self._view.root.existing())).symlink_to("/")

        self.private_folder = scratch / "private"
        self.environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch / "startup"), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",  # a process that is killed flushes nothing
            "TMPDIR": str(scratch / "tmp"),
        }

    def changes(self) -> list[FileChange]:
        """Return what the script would have done to the user's files, in the order of their paths."""
        return find_changes(self._view, cache_folders(self.environment))

    def skipped_commands(self) -> list[str]:
        """Return the commands that were not run, each once, in the order in which the script first tried them."""
        return list(dict.fromkeys(self._skipped.read_text("utf-8", "replace").split("\0")[:-1]))


@contextmanager
def scratch_layer() -> Iterator[ScratchLayer]:
    """Yield a new layer. Another process removes it, so that this happens even if we are killed."""
    with unwinding_on_termination():
        scratch = Path(tempfile.mkdtemp(prefix="dryfit-")).resolve()
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAR_AWAY, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])},
            start_new_session=True,
        )
        try:
            yield ScratchLayer(scratch)
        finally:
            cleaner.communicate(b"\n")
