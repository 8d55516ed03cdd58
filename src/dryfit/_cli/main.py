"""The entry point. It imports little before it can catch Ctrl-C."""

import io
import sys

from dryfit._base.exit_status import INTERRUPTED


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks the charts' characters
    try:
        from dryfit._cli.app import run

        sys.exit(run())
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
