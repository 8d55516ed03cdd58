"""Turns the scratch layer on in one of the script's processes."""

from dryfit._containment import file_functions
from dryfit._containment.operations import Operations
from dryfit._containment.staging import Staging


def start(scratch: str) -> None:
    operations = Operations(Staging(scratch))
    file_functions.install(operations)
