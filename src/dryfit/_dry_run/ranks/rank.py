"""Starts all that a rank needs, and says afterwards how the script used its GPUs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from dryfit._capture.askers import Pretence
from dryfit._dry_run.ranks.collectives import Collectives
from dryfit._dry_run.ranks.data_parallel import DataParallel
from dryfit._dry_run.ranks.ddp import follow_ddp
from dryfit._dry_run.ranks.differences import branch_on_rank
from dryfit._dry_run.ranks.dtensors import DTensors
from dryfit._dry_run.ranks.fsdp import Fsdp
from dryfit._dry_run.ranks.groups import Groups
from dryfit._dry_run.ranks.launchers import Launchers
from dryfit._dry_run.ranks.links import Links
from dryfit._dry_run.ranks.messages import Messages
from dryfit._dry_run.ranks.streams import Streams
from dryfit._dry_run.script_calls import ScriptCalls
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.script_recorder import ScriptRecorder
from dryfit._ir.script_record import Line, ScriptJob
from dryfit._ir.trace import Parameter
from dryfit._workload.mesh import Mesh


class Rank:
    def __init__(self, job: ScriptJob, log: ScriptLog, pretence: Pretence, calls: ScriptCalls) -> None:
        self._job, self._log = job, log
        self._streams = Streams(log)
        self._links = Links(log, self._streams)
        self._collectives = Collectives(log, self._links)
        self._groups = Groups(job, self._collectives)
        self._launchers = Launchers(job, pretence)
        self._fsdp = Fsdp(log, calls)
        self._dtensors = DTensors(log)
        self._data_parallel = DataParallel(self._links)
        self._messages = Messages(job)
        self._branch: Line | None = None

    def start(self, model_hooks: list[Callable[[nn.Module], None]]) -> None:
        parts = (self._streams, self._launchers, self._groups, self._messages, self._fsdp, self._dtensors)
        for part in (*parts, self._data_parallel):
            part.start()
        follow_ddp(self._log)
        ScriptRecorder.handlers |= dict.fromkeys(Collectives.NAMESPACES, self._collectives)
        ScriptRecorder.handlers["fsdp"] = self._fsdp.run_copy
        model_hooks.append(self._look_for_branch)
        nn.modules.module.register_module_parameter_registration_hook(self._look_for_branch)

    def _look_for_branch(self, *_: Any) -> None:
        if self._job.gpus > 1 and not self._branch:
            self._branch = branch_on_rank(self._log.lines)

    @property
    def missed_a_message(self) -> bool:
        """Whether the script lacks an object from another rank, and so may fail through no fault of its own."""
        return bool(self._messages.silent_ranks)

    def cluster(self) -> dict[str, Any]:
        """Return the workload's options that describe the GPUs."""
        mesh, job = self.mesh(), self._job
        return {
            "parallel": mesh.spelled(),
            "gpus": mesh.gpus,
            "gpus_per_node": job.gpus_per_node,
            "network": job.network,
        }

    def assumptions(self) -> Iterator[str]:
        if self._groups.world_size > 1:
            yield f"Only rank {self._job.rank} ran. The others are taken to hold the same values, and to keep pace"
        if self._data_parallel.gpus > 1:
            yield "The figures are for device 0, which nn.DataParallel fills the most"

    def mesh(self) -> Mesh:
        """Return the mesh that is nearest to what the script did. Each of its axes has a communicator."""
        if self._groups.world_size == 1:
            return Mesh(replicate=self._data_parallel.gpus, in_one_process=True)
        left, degrees = self._groups.world_size, []
        for degree in (self._fsdp.degree, self._dtensors.degree):
            degrees.append(1 if left % degree else degree)
            left //= degrees[-1]
        shard, tensor = degrees
        pipeline = left if self._collectives.peers else 1
        return Mesh(left // pipeline, shard, tensor, "fsdp" if shard > 1 else None, pipeline=pipeline)

    def count_params(self, parameters: list[tuple[Parameter, int]]) -> tuple[int, int]:
        """Return the whole model's parameters, and the trained ones, from those that are on this GPU."""
        whole = [(parameter, count) for parameter, count in parameters if parameter.storage not in self._fsdp.storages]
        return (
            self._fsdp.params + sum(count for _, count in whole),
            self._fsdp.trainable_params + sum(count for parameter, count in whole if parameter.spec.requires_grad),
        )

    def warnings(self) -> Iterator[str]:
        job, gpus = self._job, self.mesh().gpus
        if len(self._log.gpu_indices) > 1:
            yield f"The script puts tensors on {len(self._log.gpu_indices)} GPUs, and all are counted as on one"
        elif gpus == 1 < job.gpus and not job.torchrun:
            yield f"The script uses one of the {job.gpus} GPUs. If it is started by torchrun, add --torchrun"
        elif gpus != job.gpus:
            yield f"The script uses {gpus} of the GPUs, and --gpus is {job.gpus}. The figures are for {gpus}"
        others = f"This is rank {job.rank}; --rank runs another"
        if self._collectives.peers:
            yield f"Ranks send each other tensors, as a pipeline's do, so they differ. {others}"
            yield "The step's time leaves out waiting for other ranks, such as a pipeline's bubble"
        elif self._branch and self._groups.world_size > 1:
            place = f"{Path(self._branch.file).name}:{self._branch.number}"
            yield f"{place} builds or runs a model on some ranks only. {others}"
        for rank in sorted(self._messages.silent_ranks):
            yield f"An object from rank {rank} could not be had, so the script went on with its own placeholder"
        if self._fsdp.offloads:
            yield (
                "FSDP offloads to the CPU. The step's time leaves out the copies over PCIe and the CPU's optimizer, "
                "which can take most of it; `dryfit speed --offload weights` counts them"
            )
