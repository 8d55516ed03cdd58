"""Makes every process group a fake one that opens no socket, under the name of the backend that was asked for."""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BarrierOptions, FakeProcessGroup, HashStore
from torch.distributed import distributed_c10d as c10d

from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks.collectives import Collectives
from dryfit._ir.script_record import ScriptJob

_COMMUNICATING = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")


class Groups:
    def __init__(self, job: ScriptJob, collectives: Collectives) -> None:
        self.world_size = 1
        self._job, self._collectives = job, collectives

    def start(self) -> None:
        dist.Backend.register_backend("fake", _fake_backend, extended_api=True, devices=["cpu", "cuda"])
        replace(c10d, "rendezvous", self._rendezvous)
        replace(c10d, "_new_process_group_helper", self._new_group)
        replace(c10d, "split_group", _split_group)
        replace(c10d, "is_nccl_available", lambda *_: True)
        replace(c10d, "_get_pg_default_device", _default_device)
        replace(dist.ProcessGroup, "barrier", _barrier)
        for name in vars(dist.ProcessGroup).copy():
            if name.startswith(_COMMUNICATING):
                replace(dist.ProcessGroup, name, self._collectives.with_waiting)
        vars(dist).update(TCPStore=_LocalStore, FileStore=_LocalStore)
        vars(torch._C).update(_get_accelerator=lambda: torch.device("cuda"))

    def _rendezvous(self, _: Any, url: str, rank: int = -1, world_size: int = -1, **__: Any) -> Iterator[Any]:
        """Meet no one. The numbers come from the call, the address or the environment, as they do in torch."""
        asked = dict(part.partition("=")[::2] for part in url.partition("?")[2].split("&"))
        numbers = []
        for name, given in (("rank", rank), ("world_size", world_size)):
            number = given if given != -1 else asked.get(name, os.environ.get(name.upper()))
            if number is None:
                raise ValueError(f"{name.upper()} is not set. If the script is started by torchrun, add --torchrun")
            numbers.append(int(number))
        yield _LocalStore(), *numbers

    def _new_group(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(real).bind(*args, **kwargs).arguments
        asked = named["backend"] if named["backend"] != "undefined" else "nccl"
        if named["group_size"] < 0:  # MPI, which would know
            named |= {"group_size": self._job.gpus, "group_rank": self._job.rank}
        group, store = real(**named | {"backend": "fake", "backend_options": None, "device_id": None})
        if store is not None:
            self.world_size = max(self.world_size, group.size())
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
        return group, store


def _fake_backend(group: Any, _: Any) -> Any:
    return FakeProcessGroup._create_internal(group.group_rank, group.group_size)


def _barrier(barrier: Callable[..., Any], group: Any, *_: Any, **__: Any) -> Any:
    """Drop the options, since torch would make a tensor on the GPU that they name."""
    options = BarrierOptions()
    options.device = torch.device("cpu")
    return barrier(group, opts=options)


def _default_device(_: Any, group: Any = None) -> torch.device:
    return torch.device("cpu" if "cpu" in dist.get_backend_config(group) else "cuda")


def _split_group(_: Any, parent_pg: Any = None, split_ranks: Any = (), *__: Any, **___: Any) -> Any:
    members = dist.get_process_group_ranks(parent_pg)
    own = next((ranks for ranks in split_ranks if dist.get_rank(parent_pg) in ranks), None)
    return dist.GroupMember.NON_GROUP_MEMBER if own is None else dist.new_group([members[rank] for rank in own])


class _LocalStore(HashStore):
    """A store that only this process uses, and so never waits for another."""

    host, port = "localhost", 29500

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def wait(self, *_: Any) -> None:
        return None
