"""What the bounds need to know of one rank's pass, read from its folded trace with each repeated block counted once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dryfit._estimate.timing.hand_set import COMPUTE_FLOORS
from dryfit._estimate.timing.products import multiplied_dtype
from dryfit._ir.flops import matrix_flops
from dryfit._ir.folding import Fold, folds_of, module_multiples, whole_op_count
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import BACKWARD_PHASES, EXIT, GENERATION_PHASES, NO_CALL, ROLLOUT_PHASES, Kernel, Trace
from dryfit._transform.fusion import fuse
from dryfit._transform.generation import as_generated

_FLOORS = {"matmul": COMPUTE_FLOORS["matmul"], "convolution": COMPUTE_FLOORS["depthwise"]}


class PassBytes(NamedTuple):
    """Bytes that a pass holds besides the weights and their gradients. The allocator's waste is not included."""

    peak: float
    kept: float  # for backward, or as the key-value cache
    block_kept: float  # the part of `kept` that one of the identical blocks holds
    largest: float  # one storage
    handed_on: float  # from one block to the next


class Blocks(NamedTuple):
    """The whole model's blocks, which are the units of sharding and of most pipeline cuts."""

    total: int
    identical: int  # in the longest list that was folded; a period of several blocks counts as one
    weight_share: float  # of one of those
    largest_weight_bytes: int
    root_weight_bytes: int  # of all that lies outside them


@dataclass(frozen=True, eq=False)
class PassSummary:
    """One rank's pass. `runs` says how often the whole model runs each kernel: before backward, and in it."""

    trace: Trace
    runs: dict[Kernel, list[float]]
    nbytes: PassBytes
    blocks: Blocks
    whole_ops: int
    whole_modules: int
    decoding_runs: dict[Kernel, float]  # of GRPO's generation after the prompt, in a step of this one micro-batch

    @cached_property
    def least_product_flops(self) -> float:
        """The FLOPs of products with weights, which no choice of kernels changes, less the most that any can save."""
        flops = 0.0
        for kernel, runs in self.runs.items():
            floor = 0 if "bmm" in kernel.name else _FLOORS.get(kind_of(kernel), 0)
            if floor and multiplied_dtype(kernel, kernel.inputs[0].dtype) == self.trace.workload.compute_dtype:
                flops += floor * sum(runs) * (matrix_flops(kernel) or 0)
        return flops


def summary_of_pass(trace: Trace) -> PassSummary:
    """Summarize a pass after its rewrites. It raises NotFoldable if the trace is folded and its blocks differ."""
    multiples, whole_ops = module_multiples(trace), whole_op_count(trace)
    decoding_runs: defaultdict[Kernel, float] = defaultdict(float)
    if trace.workload.objective == "grpo":  # its rollout depends on --accumulate, and meets no activations
        folds_of(trace)  # which must repeat in the rollout too
        for op in as_generated(trace, [op for op in trace.ops if op.phase in GENERATION_PHASES[1:]]):
            decoding_runs[op.kernel] += multiples[trace.module_of(op)] * trace.repeats(op.phase)
        trace = replace(trace, ops=[op for op in trace.ops if op.phase not in ROLLOUT_PHASES])
    folds = folds_of(trace)
    runs: defaultdict[Kernel, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for op in (fuse(trace) if trace.workload.compile else trace).ops:
        runs[op.kernel][op.phase in BACKWARD_PHASES] += multiples[trace.module_of(op)] * trace.repeats(op.phase)
    units, longest = blocks_of_modules(trace), max(folds, key=lambda fold: fold.repeat.copies, default=None)
    unit_bytes: Counter[int] = Counter()
    holders = {number: units[index] for index, module in enumerate(trace.modules) for number in module.parameters}
    for number, unit in holders.items():
        unit_bytes[unit] += trace.storages[trace.parameters[number].storage].nbytes
    root_bytes = unit_bytes.pop(ROOT, 0)
    blocks = Blocks(
        total=sum(multiples[unit] for unit in unit_bytes),
        identical=longest.repeat.copies + 2 if longest else 0,
        weight_share=_weight_share(longest, multiples) if longest else 0.0,
        largest_weight_bytes=max(unit_bytes.values(), default=0),
        root_weight_bytes=root_bytes,
    )
    nbytes = _bytes_of(trace, folds, longest, units)
    return PassSummary(trace, dict(runs), nbytes, blocks, whole_ops, sum(multiples), dict(decoding_runs))


def _bytes_of(trace: Trace, folds: Sequence[Fold], longest: Fold | None, units: list[int]) -> PassBytes:
    """Follow the live bytes. They are exact wherever no copy is at work, so only those places count for the peak."""
    sizes = [0 if storage.role in ("weight", "gradient") else storage.gpu_bytes for storage in trace.storages]
    partners: dict[int, tuple[int, int]] = {}  # while a storage and its partner are alive, so are so many copies
    for fold in folds:
        for own, other in fold.own_storages.items():
            partners[own], partners[other] = (other, fold.repeat.copies), (own, fold.repeat.copies)
    among_copies = {index for fold in folds for sweep in fold.sweeps for index in sweep.both}
    live: set[int] = set()

    def with_copies(storage: int) -> int:
        partner, copies = partners.get(storage, (storage, 0))
        return sizes[storage] * (1 + copies) if partner in live else sizes[storage]

    live_bytes = peak_bytes = handed_on_bytes = 0
    kept: set[int] | None = None
    for storage in trace.resident:
        live_bytes += with_copies(storage)
        live.add(storage)
    for index, op in enumerate(trace.ops):
        if kept is None and op.phase in BACKWARD_PHASES:
            kept = live.difference(trace.resident)
        for storage in op.allocates:
            live_bytes += 0 if storage in live else with_copies(storage)
            live.add(storage)
        if index not in among_copies:
            peak_bytes = max(peak_bytes, live_bytes)
        if op.kernel is EXIT and op.call != NO_CALL and units[module := trace.module_of(op)] == module:
            if module != ROOT and op.reads and op.reads[0] >= 0:
                handed_on_bytes = handed_on_bytes or sizes[op.reads[0]]
            elif module == ROOT and trace.workload.mode == "generate":
                kept = {storage for storage in live if trace.storages[storage].role == "cache"}
        for storage in live.intersection(op.frees):
            live.remove(storage)
            live_bytes -= with_copies(storage)

    kept = kept or set()
    repeated = [{own for own, other in fold.own_storages.items() if own in kept and other in kept} for fold in folds]
    block_bytes = [sum(sizes[storage] for storage in own) for own in repeated]
    copies_bytes = sum(fold.repeat.copies * nbytes for fold, nbytes in zip(folds, block_bytes, strict=True))
    return PassBytes(
        peak=peak_bytes,
        kept=sum(sizes[storage] for storage in kept) + copies_bytes,
        block_kept=block_bytes[folds.index(longest)] if longest else 0,
        largest=max((sizes[storage] for op in trace.ops for storage in op.allocates), default=0),
        handed_on=handed_on_bytes,
    )


def _weight_share(fold: Fold, multiples: list[int]) -> float:
    """Return the template's share of the stored weights, or of the trained ones if that is smaller."""
    trace = fold.trace
    owners = {number: index for index, module in enumerate(trace.modules) for number in module.parameters}
    shares = []
    for counted in (list(owners), [number for number in owners if trace.parameters[number].spec.requires_grad]):
        sizes = [(owners[number], trace.storages[trace.parameters[number].storage].nbytes) for number in counted]
        if total := sum(nbytes * multiples[owner] for owner, nbytes in sizes):
            shares.append(sum(nbytes for owner, nbytes in sizes if owner in fold.template_modules) / total)
    return min(shares, default=0.0)
