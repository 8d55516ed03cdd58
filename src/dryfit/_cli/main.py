"""The entry point. It imports little before it can catch Ctrl-C."""

import gc
import io
import sys

from dryfit._base.collector import collector_paused
from dryfit._base.exit_status import INTERRUPTED


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks the charts' characters
    try:
        with collector_paused():
            from dryfit._cli.app import run

            gc.freeze()  # what imports make lives to the end, so no collection need walk it

        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # Python would walk every object several times as it exits
