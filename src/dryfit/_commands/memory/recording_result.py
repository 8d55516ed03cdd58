"""The result of measuring memory in a real run."""

from collections.abc import Sequence
from typing import Literal

from dryfit._results.base import Record, Result
from dryfit._results.machine import Machine

Event = Literal["module", "peak", "boundary"]


class Sample(Record):
    """Memory at one moment. `event` is "module" after a leaf module, "peak" at the maximum, and else "boundary"."""

    step: int
    phase: str
    module: str
    event: Event
    allocated_bytes: int
    reserved_bytes: int


class Recording(Result):
    """The measured memory of a run. On the CPU, allocated and reserved are both the bytes of the live tensors."""

    format: Literal["dryfit-recording"] = "dryfit-recording"
    machine: Machine
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    steps: int
    step_end_bytes: list[int]
    growth_bytes_per_step: int
    timeline: list[Sample]


def module_samples(timeline: Sequence[Sample]) -> list[int]:
    """Return the allocated bytes that hooks on the leaf modules would log."""
    return [sample.allocated_bytes for sample in timeline if sample.event == "module"]
