"""Starts Python programs as forks of one server, which spares each of them the import of torch and transformers."""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
from pathlib import Path

import pytest

PRELOADED = [
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.run"),
    *("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "transformers.models.llama.modeling_llama"),
    *("accelerate.commands.accelerate_cli", "dryfit._capture.tracer", "dryfit._commands.bench.launching", "pytest"),
]
FORKED_RANKS = {"PET_RUN_PATH": "1", "PET_START_METHOD": "fork"}  # torchrun's --run-path and --start-method


def start_server(datasets_cache):
    """The libraries read these variables as they are imported, so a fork cannot change them."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(datasets_cache))
        multiprocessing.forkserver.ensure_running()


class Forked:
    """A running script, with the methods of Popen that tests use. All that it prints goes to `log`."""

    def __init__(self, arguments, log, *, cwd=".", env=None):
        Path(log).write_text("")
        settings = [str(part) for part in arguments], log, Path(cwd).resolve(), dict(env or os.environ)
        self._process = multiprocessing.get_context("forkserver").Process(target=_run, args=settings)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise TimeoutError(f"Process {self.pid} still runs after {timeout} s")
        return self.returncode


def _run(arguments, log, cwd, environment):
    gc.freeze()  # or a collection would copy every page of the server's
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment | FORKED_RANKS)
    sys.path.insert(0, str(cwd))  # for the neighbours of a script that torchrun runs
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
