"""Turns the scratch layer on in one of the script's processes."""

# Each module is named in full: importing one from the package would import dryfit, which this Python may lack.
from dryfit._containment.downloads import allow_downloads
from dryfit._containment.file_functions import replace_file_functions
from dryfit._containment.native_files import redirect_native_files
from dryfit._containment.operations import Operations
from dryfit._containment.programs import guard_programs
from dryfit._containment.staging import Staging
from dryfit._containment.trackers import switch_off_trackers
from dryfit._containment.uploads import switch_off_uploads


def start(scratch: str) -> None:
    view = Staging(scratch)
    operations = Operations(view)
    replace_file_functions(operations)
    redirect_native_files(view)
    allow_downloads(view)
    guard_programs(operations)
    switch_off_trackers(scratch)
    switch_off_uploads()
