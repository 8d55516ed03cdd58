"""Starts all that a rank needs, and says afterwards how the script used its GPUs."""

from collections.abc import Iterator
from typing import Any

from dryfit._capture.askers import Pretence
from dryfit._dry_run.ranks.collectives import Collectives
from dryfit._dry_run.ranks.data_parallel import DataParallel
from dryfit._dry_run.ranks.dtensors import DTensors
from dryfit._dry_run.ranks.fsdp import Fsdp
from dryfit._dry_run.ranks.groups import Groups
from dryfit._dry_run.ranks.launchers import Launchers
from dryfit._dry_run.ranks.links import Links
from dryfit._dry_run.ranks.streams import Streams
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.script_recorder import ScriptRecorder
from dryfit._ir.script_record import ScriptJob
from dryfit._ir.trace import Parameter
from dryfit._workload.mesh import Mesh


class Rank:
    def __init__(self, job: ScriptJob, log: ScriptLog, pretence: Pretence) -> None:
        self._job, self._log = job, log
        self._streams = Streams(log)
        self._links = Links(log, self._streams)
        self._collectives = Collectives(log, self._links)
        self._groups = Groups(job, self._collectives)
        self._launchers = Launchers(job, pretence)
        self._fsdp = Fsdp(log)
        self._dtensors = DTensors(log)
        self._data_parallel = DataParallel(self._links)

    def start(self) -> None:
        for part in (self._streams, self._launchers, self._groups, self._fsdp, self._dtensors, self._data_parallel):
            part.start()
        ScriptRecorder.handlers.update(
            dict.fromkeys(Collectives.NAMESPACES, self._collectives), fsdp=self._fsdp.run_copy
        )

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
