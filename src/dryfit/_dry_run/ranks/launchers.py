"""Runs this rank in place of the processes that torchrun or the script itself would start."""

import inspect
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._capture.askers import Pretence
from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks.targets import joins_a_group
from dryfit._ir.script_record import ScriptJob

_RANK_NAMES = ("rank", "global_rank", "local_rank", "gpu", "gpu_id", "device_id")
_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class Launchers:
    def __init__(self, job: ScriptJob, pretence: Pretence) -> None:
        self._job, self._pretence = job, pretence
        self._started: Counter[Any] = Counter()

    def start(self) -> None:
        job = self._job
        self._pretence.count = min(job.gpus, job.gpus_per_node)
        if job.torchrun:
            self._set_environment(job.gpus, self._pretence.count)
        spawning = sys.modules["torch.multiprocessing.spawn"]
        replace(spawning, "start_processes", self._start_processes)
        replace(BaseProcess, "start", self._start_process)
        when_imported("torch.distributed.launcher.api", lambda api: replace(api, "launch_agent", self._launch_agent))
        for package in _LIGHTNING:
            when_imported(f"{package}.strategies.launchers.subprocess_script", self._patch_lightning)

    def _set_environment(self, world_size: int, per_node: int) -> None:
        rank = self._own_rank(world_size)
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
            "LOCAL_RANK": rank % per_node,
            "LOCAL_WORLD_SIZE": per_node,
            "GROUP_RANK": rank // per_node,
            "GROUP_WORLD_SIZE": -(-world_size // per_node),
            "ROLE_NAME": "default",
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "none",
            **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        }
        os.environ.update({name: str(value) for name, value in variables.items()})

    def _own_rank(self, world_size: int) -> int:
        if self._job.rank >= world_size:
            raise ModelError(f"It starts {world_size} processes, so there is no --rank {self._job.rank}")
        return self._job.rank

    def _start_processes(
        self, _: Any, fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, *__: Any, **___: Any
    ) -> Any:
        is_one_node = self._job.gpus <= self._job.gpus_per_node
        _run_inline(fn, self._own_rank(nprocs) if is_one_node else self._job.rank % nprocs, *args)
        return None if join else SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])

    def _start_process(self, start: Callable[[Any], None], process: Any) -> None:
        """Start a process, unless it is a rank. Then run it here if it is the chosen one, and else skip it."""
        target = process._target or type(process).run
        if not joins_a_group(target if process._target else type(process)):
            start(process)
            return
        rank = _rank_among(target, process._args, process._kwargs)
        self._started[target] += 1
        if (self._started[target] - 1 if rank is None else rank) == self._job.rank:
            _run_inline(process.run)
        process._popen = _Ended()

    def _launch_agent(self, _: Any, config: Any, entrypoint: Any, args: list[Any], **__: Any) -> dict[int, Any]:
        """Stand in for torchrun's agent, which `-m torch.distributed.run` and `accelerate launch` start."""
        self._set_environment(config.max_nodes * config.nproc_per_node, config.nproc_per_node)
        self._pretence.count = max(self._pretence.count, config.nproc_per_node)
        if callable(entrypoint):
            return {self._job.rank: entrypoint(*args)}
        if args[:1] != ["-u"]:
            raise ModelError(f"torchrun starts {entrypoint}, which is not a Python script")
        words = [word.replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in args[1:]]
        is_module = words[0] == "-m"
        sys.argv[:] = words[is_module:]
        if is_module:
            _KEPT.append(runpy.run_module(words[1], run_name="__main__", alter_sys=True))
        else:
            sys.path.insert(0, str(Path(words[0]).resolve().parent))
            _KEPT.append(runpy.run_path(words[0], run_name="__main__"))
        return {}

    def _patch_lightning(self, module: Any) -> None:
        """Keep Lightning from running the script again for each other rank."""

        def launch(_: Any, launcher: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            kwargs.pop("trainer", None)
            if not launcher.cluster_environment.creates_processes_externally:
                self._set_environment(launcher.num_processes * launcher.num_nodes, launcher.num_processes)
            return function(*args, **kwargs)

        replace(module._SubprocessScriptLauncher, "launch", launch)


_KEPT: list[object] = []  # a script's globals, whose models are counted when it has ended


class _Ended:
    """What a Process knows of a child that has ended well."""

    pid, sentinel, returncode = 0, -1, 0
    poll = wait = terminate = kill = close = staticmethod(lambda *_: 0)


def _run_inline(function: Callable[..., Any], *args: Any) -> None:
    try:
        function(*args)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise


def _rank_among(target: Any, args: Any, kwargs: Any) -> int | None:
    named = dict(zip(inspect.signature(target).parameters, args, strict=False)) | kwargs
    return next((named[name] for name in _RANK_NAMES if type(named.get(name)) is int), None)
