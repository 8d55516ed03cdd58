"""The result of `calibrate`. It keeps the raw times, so that a later release can fit them again."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, field_validator

from dryfit._ir.trace import Kernel
from dryfit._results.base import Answer, Record
from dryfit._results.machine import Machine

LOCAL = "local"


class Probe(Record):
    """One microbenchmark: its median time, and the kernels in its trace."""

    name: str
    kernels: list[Kernel]
    seconds: PositiveFloat

    @field_validator("kernels")
    @classmethod
    def _have_possible_tensors(cls, kernels: list[Kernel]) -> list[Kernel]:
        if not all(spec.is_possible for kernel in kernels for spec in kernel.inputs + kernel.outputs):
            raise ValueError("a tensor's layout is impossible")
        return kernels


class Calibration(Answer):
    """The kernel times measured on one machine.

    `card` has the fields of a hardware file. `host_op_seconds` is the host's time for one small op. Probes include
    the time to launch their ops, unless they were timed on the GPU's own clock.
    """

    format: Literal["dryfit-calibration"] = "dryfit-calibration"
    machine: Machine
    date: str
    card: dict[str, Any]
    host_op_seconds: NonNegativeFloat
    probes: list[Probe]
    probes_include_host: bool = True

    def __hash__(self) -> int:
        return hash((self.date, self.host_op_seconds))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Calibration) and self.to_dict() == other.to_dict())
