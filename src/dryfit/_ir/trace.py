"""The record of one run. Everything that dryfit reports is computed from it.

Vocabulary:
    kernel   a distinct call: an operator with its operands' layouts and its scalar arguments
    op       one execution of a kernel, on particular storages
    storage  one allocation, on the GPU or the host; tensors are views of storages
    module   a place in the model's tree; a reused module has one entry for each place
    call     one call of a module

And for pipelines:
    cut      a place where the forward pass may be divided: the start of a module's call
    piece    the ops between two neighbouring cuts that are on offer, with their backward ops
    chunk    the run of pieces between two cuts that were chosen
    stage    what one GPU runs: one chunk, or several under the interleaved schedule
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from dryfit._workload.objectives import rollout_of
from dryfit._workload.sharding_policy import MemoryDevice
from dryfit._workload.workload import Workload

# DPO and GRPO also run forward without gradients: the reference, and the policy scoring its own completions.
Phase = Literal[
    "forward", "recompute", "backward", "optimizer", "prefill", "first_decode", "last_decode", "reference", "scoring"
]
Role = Literal[
    "weight", "buffer", "input", "activation", "gradient", "optimizer", "cache", "temporary", "reference", "vllm"
]
# What torch itself says of an operator. A marker is a point in time and does no work.
Trait = Literal["marker", "view", "pointwise", "reduction", "other"]
# Ops on one stream run in order. An op waits for those on other streams that wrote what it reads.
Stream = Literal["compute", "communication", "transfer"]  # the last copies to and from the host

GENERATION_PHASES = ("prefill", "first_decode", "last_decode")
ROLLOUT_PHASES = (*GENERATION_PHASES, "scoring", "reference")  # what GRPO runs once for several micro-batches
FORWARD_PHASES = ("forward", *ROLLOUT_PHASES)
BACKWARD_PHASES = ("recompute", "backward")

ADAPTER_FACT = "adapter"  # the peft type of a MODEL that is a saved adapter
UNTIED_FACT = "untied"  # the weights that the config class ties, and the checkpoint holds apart

HOST = -1  # stands for any small tensor in host memory whose size is not tracked, such as a scalar
NO_CALL = -1  # work outside the model: the loss, the optimizer
NO_NODE = -1

ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"), 1),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "complex32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}


class TensorSpec(NamedTuple):
    """A tensor's layout, without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    requires_grad: bool = False

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: str, requires_grad: bool = False) -> "TensorSpec":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype, requires_grad)

    @classmethod
    def flat(cls, nbytes: int) -> "TensorSpec":
        return cls((nbytes,), (1,), "uint8")

    @property
    def is_possible(self) -> bool:
        is_sized = min(self.shape, default=0) >= 0 and math.prod(filter(None, self.shape)) < 2**63
        return is_sized and len(self.shape) == len(self.strides) and self.dtype in ITEM_BYTES

    @property
    def innermost_axis(self) -> int:
        """The axis with the smallest stride, as a negative index."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return min(axes, key=self.strides.__getitem__, default=len(self.shape) - 1) - len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        """The bytes that the tensor covers: a broadcast axis counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.item_bytes


@dataclass(frozen=True, eq=False, slots=True)
class Kernel:
    """An operator with its operands' layouts. Equal calls share one object, so costs are computed once."""

    name: str
    inputs: tuple[TensorSpec, ...] = ()
    input_names: tuple[str, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    trait: Trait = "other"

    def tensor(self, name: str) -> TensorSpec:
        """Return the operand that the operator's schema calls `name`."""
        return self.inputs[self.input_names.index(name)]

    @property
    def signature(self) -> tuple[Any, ...]:
        """A value that is equal for equal calls, even if they come from different traces."""
        return self.name, self.inputs, self.outputs, repr(self.arguments)


ENTER = Kernel("dryfit.enter", trait="marker")  # a module's call begins
EXIT = Kernel("dryfit.exit", trait="marker")
GRADIENT_READY = Kernel("dryfit.gradient_ready", trait="marker")  # reads the weight, writes its gradient
EMPTY_CACHE = Kernel("dryfit.empty_cache")  # the allocator gives its free segments back
LIFETIME = Kernel("dryfit.lifetime", trait="marker")  # only allocates or frees


@dataclass(slots=True)
class Op:
    """One execution of a kernel. The storages in `allocates` are made before it, and those in `frees` die after it."""

    kernel: Kernel
    phase: Phase
    call: int = NO_CALL
    reads: tuple[int, ...] = ()  # the storage of each input
    writes: tuple[int, ...] = ()  # the storage of each output
    allocates: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()
    node: int = NO_NODE  # the autograd node, which a forward op shares with its backward ops
    stream: Stream = "compute"

    def copy(self) -> "Op":
        return self.running(self.kernel)

    def running(self, kernel: Kernel) -> "Op":
        """Return a copy of this op that runs another kernel."""
        return Op(
            kernel, self.phase, self.call, self.reads, self.writes, self.allocates, self.frees, self.node, self.stream
        )

    def beside(
        self,
        kernel: Kernel,
        *,
        reads: tuple[int, ...] = (),
        writes: tuple[int, ...] = (),
        allocates: tuple[int, ...] = (),
        frees: tuple[int, ...] = (),
        stream: Stream = "compute",
    ) -> "Op":
        """Return a new op in the same phase and module call."""
        return Op(kernel, self.phase, self.call, reads, writes, allocates, frees, NO_NODE, stream)


class Storage(NamedTuple):
    nbytes: int
    role: Role
    stream: int = 0  # the allocator keeps free blocks apart by stream
    device: MemoryDevice = "gpu"
    unsharded_bytes: int = 0  # the part of a quantized weight that is no parameter, which FSDP leaves on every rank

    @property
    def gpu_bytes(self) -> int:
        return self.nbytes if self.device == "gpu" else 0


class Parameter(NamedTuple):
    """One distinct parameter. Tied weights are one parameter that several modules list."""

    name: str
    spec: TensorSpec
    storage: int


class Label(NamedTuple):
    """What a storage is of, where no op or parameter says so: a gathered weight, a gradient's shard, a moment."""

    name: str  # of a parameter or a module
    spec: TensorSpec | None = None


class Module(NamedTuple):
    """A place in the model's tree. Parents are listed first; the root's name is empty and its parent is -1."""

    name: str
    kind: str
    parent: int
    parameters: tuple[int, ...]
    tensor_names: tuple[str, ...] = ()  # of its own parameters, in their order, and then of its buffers


class Call(NamedTuple):
    module: int
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]


class KernelChoice(NamedTuple):
    """The GPUs that would run the kernels that a trace records."""

    family: str
    same_on: tuple[str, ...]  # families that pick the very same kernels
    alike_on: tuple[str, ...]  # families that differ at most in which fused attention kernel they pick
    bandwidth_gbs: float | None = None  # set when a choice depended on the card's memory bandwidth


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    workload: Workload
    ops: list[Op]
    storages: list[Storage]
    resident: tuple[int, ...]  # storages alive before the first op
    parameters: list[Parameter]
    modules: list[Module]
    calls: list[Call]
    kernel_choice: KernelChoice
    facts: Mapping[str, Any]  # what the model's config says: attention heads, context length, quantization
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    versions: Mapping[str, str]
    labels: Mapping[int, Label] = field(default_factory=dict)  # of the storages that rewrites add; never saved

    def __repr__(self) -> str:
        return f"<Trace of {self.workload.model}: {len(self.ops):,} ops>"

    def module_of(self, op: Op) -> int:
        """Return the module that ran the op, or the root for work outside the model."""
        return 0 if op.call == NO_CALL else self.calls[op.call].module

    def module_name(self, op: Op) -> str:
        return self.modules[self.module_of(op)].name

    def repeats(self, phase: Phase) -> float:
        """Return how often an op of this phase runs for one micro-batch.

        Of a generation's decode steps the first and the last are traced. Work grows linearly with the cache, so each
        stands for half of them. GRPO's micro-batches share the generation and the scoring that serve them.
        """
        if phase not in ROLLOUT_PHASES:
            return 1
        runs: float = 1
        if phase in ("first_decode", "last_decode"):
            decode_steps = (self.workload.new_tokens or 1) - 1
            runs = decode_steps if decode_steps == 1 else decode_steps / 2
        if self.workload.objective != "grpo":
            return runs
        rollout = rollout_of(self.workload)
        return runs / (rollout.period if phase in GENERATION_PHASES else rollout.iterations)

    @property
    def has_adapters(self) -> bool:
        """Whether peft added adapters, for --lora or as MODEL saved them."""
        return bool(self.workload.lora) or ADAPTER_FACT in self.facts

    def assuming(self, *assumptions: str) -> "Trace":
        return replace(self, assumptions=self.assumptions + assumptions)

    def lineage(self, module: int) -> Iterator[int]:
        """Yield the module, its parent, and so on up to the root."""
        while module >= 0:
            yield module
            module = self.modules[module].parent
