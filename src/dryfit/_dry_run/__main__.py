"""The process of a dry run. Its one argument is the folder that holds the job, and receives the record."""

import sys
from pathlib import Path

from dryfit._dry_run.child import run_job

run_job(Path(sys.argv[1]))
