"""Delivers the Python objects that this rank receives from another, by dry-running that one too.

Every rank that runs leaves what it sends in a shared folder. A rank runs at most once, and for one step, so a message
that it did not get as far as sending is taken to repeat its last.
"""

import inspect
import os
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks.patching import unrecorded
from dryfit._ir.script_record import JOB_FILE, ScriptJob


class Messages:
    def __init__(self, job: ScriptJob) -> None:
        self.silent_ranks: set[int] = set()  # whose objects could not be had
        self._job, self._folder = job, Path(job.mailbox)
        self._environment, self._working_folder = dict(os.environ), Path.cwd()
        self._counts: Counter[str] = Counter()  # by channel

    def start(self) -> None:
        for name, deliver in (
            ("send_object_list", self._send),
            ("recv_object_list", self._receive),
            ("broadcast_object_list", self._broadcast),
            ("scatter_object_list", self._scatter),
        ):
            replace(c10d, name, _by_name(deliver))
        when_imported("torch.distributed.pipelining", _patch_pipelining)
        when_imported("torch.distributed.checkpoint.utils", _patch_checkpoints)

    def _send(self, object_list: list[Any], **call: Any) -> None:
        self._leave(f"{dist.get_rank()}-to-{_peer(call, 'dst')}", list(object_list))

    def _receive(self, object_list: list[Any], **call: Any) -> int:
        sender = _peer(call, "src")
        object_list[:] = self._take(sender, f"{sender}-to-{dist.get_rank()}") or object_list
        return sender

    def _broadcast(self, object_list: list[Any], **call: Any) -> None:
        sender = _peer(call, "src")
        if sender == dist.get_rank():
            self._leave(f"{sender}-to-all", list(object_list))
        else:
            object_list[:] = self._take(sender, f"{sender}-to-all") or object_list

    def _scatter(self, scatter_object_output_list: list[Any], **call: Any) -> None:
        objects = list(call.get("scatter_object_input_list") or ())
        self._broadcast(objects, **call)
        if objects:
            scatter_object_output_list[0] = objects[dist.get_rank(call.get("group"))]

    def _leave(self, channel: str, objects: list[Any]) -> None:
        self._counts[channel] += 1
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"{channel}-{self._counts[channel]}").write_bytes(pickle.dumps(objects))

    def _take(self, sender: int, channel: str) -> list[Any] | None:
        self._counts[channel] += 1
        self._run_rank(sender)
        for number in range(self._counts[channel], 0, -1):
            if (message := self._folder / f"{channel}-{number}").exists():
                objects: list[Any] = pickle.loads(message.read_bytes())  # the script's own, as torch would load it
                return objects
        self.silent_ranks.add(sender)
        return None

    def _run_rank(self, rank: int) -> None:
        (self._folder / str(self._job.rank)).mkdir(parents=True, exist_ok=True)
        if not (folder := self._folder / str(rank)).exists():
            folder.mkdir()
            job = self._job.model_copy(update={"rank": rank, "steps": 1, "through_epoch": False})
            (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
            output = None if job.debug else subprocess.DEVNULL
            command = [sys.executable, "-P", "-u", "-m", "dryfit._dry_run", str(folder)]
            subprocess.run(
                command, env=self._environment, cwd=self._working_folder, stdout=output, stderr=output, check=False
            )


def _by_name(deliver: Callable[..., Any]) -> Callable[..., Any]:
    def run(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(real).bind(*args, **kwargs).arguments
        return None if call.get("group") == dist.GroupMember.NON_GROUP_MEMBER else deliver(**call)

    return run


def _peer(call: dict[str, Any], role: str) -> int:
    """Return the global rank that a call names as `src` or `dst`, or else the group's first."""
    if call.get(role) is not None:
        return int(call[role])
    return dist.get_process_group_ranks(call.get("group"))[call.get(f"group_{role}") or 0]


def _patch_pipelining(package: Any) -> None:
    """Answer for the next stage, whose gradients have the shapes of this stage's outputs."""
    module = package.stage

    def receive(real: Callable[..., Any], stage: Any, sender: int) -> Any:
        if sender < stage.stage_index:
            return real(stage, sender)
        return module._StageBackwardMeta(backward_metas=module._derive_grad_metas(stage._stage_meta.outputs))

    replace(package.Pipe, "from_tracing", unrecorded)
    if hasattr(module.PipelineStage, "_recv_meta"):  # earlier releases send nothing back
        replace(module.PipelineStage, "_recv_meta", receive)


def _patch_checkpoints(module: Any) -> None:
    """Make a distributed checkpoint save and load this rank's shards without asking the others for their plans."""

    def initialize(real: Callable[..., Any], wrapper: Any, group: Any, *_: Any, **__: Any) -> None:
        real(wrapper, group, False, 0)

    replace(module._DistWrapper, "__init__", initialize)
