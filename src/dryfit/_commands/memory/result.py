"""The result of `memory`."""

from typing import Literal

from pydantic import Field

from dryfit._commands.memory.recording_result import Recording, Sample
from dryfit._results.base import Record, Result
from dryfit._results.config_edit import ConfigEdit


class Contents(Record):
    """Allocated bytes by what they hold. They add up to the allocated figure.

    `weights` includes buffers, `activations` the inputs, and `gradients` DDP's buckets. `temporaries` includes library
    workspaces and what the allocator rounds up. `cache` is generation's, `reference_model` the frozen weights of DPO
    and GRPO, and `vllm` the share of the GPU that a colocated vLLM takes.
    """

    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    cache: int
    temporaries: int
    reference_model: int = 0
    vllm: int = 0


class Breakdown(Contents):
    """Bytes at the peak. With `fragmentation` they add up to the reserved peak; `context` lies outside it."""

    fragmentation: int
    context: int


class TimelinePoint(Sample):
    contents: Contents


class LiveTensor(Record):
    bytes: int
    role: str
    module: str
    op: str | None
    shape: list[int] | None
    dtype: str | None


class ModuleWeights(Record):
    """The bytes that one GPU keeps of a top-level submodule's weights. A tied weight counts in its first owner."""

    module: str
    trained_bytes: int
    frozen_bytes: int


class Remedy(Record):
    """One change that saves memory, with its own full prediction. `saved_bytes` is of the allocated peak.

    With a trainer's config, `change` and `edits` are in the file's keys. `relative_speed` compares samples a second
    with those of the workload as asked.
    """

    change: str
    flags: list[str]
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    saved_bytes: int
    fits: bool
    changes_result: bool
    adds_gpus: bool = False
    edits: list[ConfigEdit] = Field(default_factory=list)
    host_bytes: int = 0
    relative_speed: float | None = None


class Memory(Result):
    format: Literal["dryfit-memory"] = "dryfit-memory"
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_phase: str
    peak_module: str
    fits: bool | None
    headroom_bytes: int | None
    capacity_bytes: int | None
    host_bytes: int = 0  # that one machine needs, where something is offloaded
    convolution_scratch_bytes: int = 0  # that cuDNN may add to the peaks
    max_batch: int | None = None
    max_seq: int | None = None
    steps: int
    expandable_segments: bool
    breakdown: Breakdown
    weights_by_module: list[ModuleWeights] = Field(default_factory=list)
    largest_tensors: list[LiveTensor]
    remedies: list[Remedy]
    timeline: list[TimelinePoint]
    measured: Recording | None = None
