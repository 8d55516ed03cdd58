"""The job that is emitted: the plan's best set-up, with everything that its files are made from."""

import math
from typing import NamedTuple

from dryfit._commands.plan.emit.request import EmitRequest
from dryfit._commands.plan.emit.traced_model import takes_tokens_as_labels
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._ir.trace import Trace
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.workload import Workload


class EmittedJob(NamedTuple):
    """`id` is new for each job, so that none resumes from another's checkpoints in a bucket that they share."""

    id: str
    request: EmitRequest
    plan: Plan
    workload: Workload
    trace: Trace
    offer: Offer | None
    output: str = "output"  # the folder of the results, on the machine

    @property
    def set_up(self) -> SetUp:
        return self.plan.plans[0]

    @property
    def gpu(self) -> Gpu:
        return self.request.gpu_of(self.workload)

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.workload)

    @property
    def uses_fsdp(self) -> bool:
        return self.mesh.policy.parameters.is_sharded

    @property
    def uses_deepspeed(self) -> bool:
        return self.mesh.policy.gather == "after_update"

    @property
    def nodes(self) -> int:
        return math.ceil(self.workload.gpus / self.workload.gpus_per_node)

    @property
    def gpus_per_node(self) -> int:
        return self.workload.gpus // self.nodes

    @property
    def global_batch(self) -> int:
        return self.workload.micro_batch * self.workload.accumulate * self.mesh.replicas

    @property
    def steps(self) -> int | None:
        """The planned steps, or None if the job's size was not given."""
        return self.set_up.steps

    @property
    def step_seconds(self) -> float:
        samples_per_row = self.plan.lengths.samples_per_row if self.plan.lengths else 1
        return self.global_batch * samples_per_row / self.set_up.samples_per_second

    @property
    def is_on_own_machine(self) -> bool:
        """Whether it is to start where it is written. Where the card is for rent, sky.yaml still rents it."""
        return self.offer is None or (self.plan.is_on_own_machine and self.nodes == 1 and not self.offer.is_spot)

    @property
    def has_own_program(self) -> bool:
        """Whether train.py runs it, and not a trainer from its config."""
        return self.workload.trainer == "plain"

    @property
    def needs_users_code(self) -> bool:
        """Whether train.py cannot build the model or its inputs until the user has edited it."""
        return self.request.spec.kind != "config" or not (self.request.data or takes_tokens_as_labels(self.trace))

    @property
    def is_smoke_run(self) -> bool:
        return self.has_own_program and self.request.data is None and not self.needs_users_code
