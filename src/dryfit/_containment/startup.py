"""Turns the scratch layer on in one of the script's processes."""

from dryfit._containment import downloads, file_functions, native_files, programs, trackers, uploads
from dryfit._containment.operations import Operations
from dryfit._containment.staging import Staging


def start(scratch: str) -> None:
    view = Staging(scratch)
    operations = Operations(view)
    file_functions.install(operations)
    native_files.install(view)
    downloads.install(view)
    programs.install(operations)
    trackers.install(scratch)
    uploads.install()
