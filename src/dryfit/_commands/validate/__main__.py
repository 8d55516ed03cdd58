"""The process that runs the suite. `validate` starts it with the folder that holds the job."""

import sys
from pathlib import Path

from dryfit._commands.validate.runner import run_suite

run_suite(Path(sys.argv[1]))
