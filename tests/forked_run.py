"""Dry-runs a script in a fork of this process, which spares each test the import of torch. Files are not guarded."""

import os
import sys
import textwrap
import traceback
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  (every optimizer imports it)

import dryfit
from dryfit._commands.run import launch
from dryfit._containment.process import Ending
from dryfit._dry_run.child import run_job

HEADER = "import torch, torch.nn as nn, torch.nn.functional as F\n"


def run_in_fork(command, environment, limit_seconds):
    if (child := os.fork()) == 0:
        try:
            os.dup2(2, 1)
            sys.stdout = sys.stderr = sys.__stderr__
            run_job(Path(command[-1]))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return Ending(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), False)


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """Writes the code after HEADER to train.py, in a new working folder, and dry-runs it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "run_to_end", run_in_fork)

    def run(code, **options):
        Path("train.py").write_text(HEADER + textwrap.dedent(code))
        return dryfit.run("train.py", **{"gpu": "l4"} | options)

    return run
