"""The deployment that is emitted, with everything that its files are made from."""

import math
from pathlib import Path
from typing import NamedTuple

from dryfit._commands.plan.emit.clouds import CANNOT_OPEN_PORTS
from dryfit._commands.plan.emit.sky_file import cloud_of
from dryfit._commands.serve.launch.source import Source, Weights, weights_for
from dryfit._commands.serve.result import Deployment
from dryfit._hardware.prices import Offer
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

ENGINE_PORT = 8000  # of a machine's first replica; the others take the next ones
GATEWAY_PORT = 8080
_USUAL_MACHINE_GPUS = 8


class Site(NamedTuple):
    """`load` is one replica's share. `offer` is None where the card has no price."""

    folder: Path
    deployment: Deployment
    source: Source
    model: ServedModel
    replica: Replica
    load: Load
    offer: Offer | None

    @property
    def weights(self) -> Weights:
        return weights_for(self.source, self.model, self.replica)

    @property
    def nodes(self) -> int:
        """The machines of one replica."""
        return math.ceil(self.replica.gpus / self._machine_gpus)

    @property
    def replicas_per_machine(self) -> int:
        return min(max(self._machine_gpus // self.replica.gpus, 1), self.deployment.replicas)

    @property
    def gpus_per_node(self) -> int:
        return self.replicas_per_machine * math.ceil(self.replica.gpus / self.nodes)

    @property
    def clusters(self) -> int:
        """How many times the task is launched. SkyServe calls each a replica."""
        return math.ceil(self.deployment.replicas / self.replicas_per_machine)

    @property
    def cloud(self) -> str | None:
        return cloud_of(self.offer, self.gpus_per_node, self.nodes)

    @property
    def needs_image(self) -> bool:
        """Whether the user must bring the engine, since PyPI has builds for CUDA only."""
        return self.replica.gpu.vendor == "amd"

    @property
    def has_gateway(self) -> bool:
        return self.deployment.replicas > 1

    @property
    def is_service(self) -> bool:
        """Whether SkyServe runs it, which must reach the machines through an open port."""
        return self.has_gateway and self.cloud not in CANNOT_OPEN_PORTS

    @property
    def _machine_gpus(self) -> int:
        return self.offer.gpus if self.offer else _USUAL_MACHINE_GPUS
