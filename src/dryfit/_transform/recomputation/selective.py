"""Selective checkpointing by op, as torch.utils.checkpoint runs it under a policy.

Capture checkpoints every block. An op whose output the policy keeps then does not run again in the recomputation.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby

from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import ENTER, NO_CALL, Op, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.lifetimes import with_lifetimes, without_work
from dryfit._transform.recomputation.modules import recompute_modules
from dryfit._transform.weight_products import is_router
from dryfit._workload.habits.recomputation import RecomputationHabits, SelectivePolicy

_KEPT_COLLECTIVES = ("dryfit.reduce_scatter", "dryfit.all_to_all")
_KEPT = {
    "products": "attention, matrix products and convolutions",
    "alternate-products": "attention, reduce-scatters, all-to-alls and every other matrix product",
    "attention": "fused attention",
}


def recompute_selectively(trace: Trace) -> Trace:
    """Apply --recompute selective."""
    if trace.workload.recompute != "selective":
        return trace
    habits = RecomputationHabits.of(trace.workload)
    if habits.selective_policy == "modules":
        return recompute_modules(trace, habits.recompute_modules.split(","))
    return _keep_outputs(trace, habits.selective_policy)


def _keep_outputs(trace: Trace, policy: SelectivePolicy) -> Trace:
    ops, blocks = trace.ops, blocks_of_modules(trace)
    skipped: dict[int, int] = {}  # the forward op for each op that is not recomputed
    unclaimed: dict[int, int] = {}  # the first op of the recomputation, for each output that it stops short of
    for forward, again in _visits(trace, blocks):
        recomputed = dict(_numbered(ops, again))
        kept = set(_kept_ops(trace, forward, policy))
        for key, index in _numbered(ops, forward):
            if index in kept and key in recomputed:
                skipped[recomputed[key]] = index
            elif index in kept:
                unclaimed |= dict.fromkeys(ops[index].allocates, again[0])
    if not skipped and not unclaimed:
        warning = f"The blocks have no {_KEPT[policy]} to keep, so --recompute selective recomputes all of them"
        return replace(trace, warnings=(*trace.warnings, warning))
    names = {
        new: old
        for again, first in skipped.items()
        for new, old in zip(ops[again].allocates, ops[first].allocates, strict=True)
    }
    result: list[Op] = []
    places = []
    for index, op in enumerate(ops):
        result += without_work(renamed(op, names)) if index in skipped else [renamed(op, names)]
        places.append(len(result) - 1)
    # The policy's cache lives as long as the block's checkpoint does.
    ends = {storage: places[_end_of_block(trace, blocks, start)] for storage, start in unclaimed.items()}
    return with_lifetimes(Edit(trace), result, needed_until=ends).assuming(
        f"Each block keeps its input and the outputs of {_KEPT[policy]}, and recomputes the rest"
    )


def _visits(trace: Trace, blocks: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the ops that a policy could keep for each call of a block: in forward, and in its recomputation."""
    kernels = {op.kernel for op in trace.ops}
    costly = {k for k in kernels if kind_of(k) in ("matmul", "convolution", "attention") or k.name in _KEPT_COLLECTIVES}
    calls: defaultdict[int, list[list[int]]] = defaultdict(list)
    later = []
    for index, op in enumerate(trace.ops):
        if (op.kernel is ENTER or op.kernel in costly) and (block := blocks[trace.module_of(op)]) != ROOT:
            if op.kernel is ENTER:
                if op.phase == "forward" and trace.module_of(op) == block:
                    calls[block].append([])
            elif op.phase != "forward":
                later.append((op.phase, block, index))
            elif calls[block]:
                calls[block][-1].append(index)
    for (phase, block), run in groupby(later, lambda place: place[:2]):
        if phase == "recompute" and calls[block]:
            yield calls[block].pop(), [index for _, _, index in run]


def _numbered(ops: list[Op], indices: list[int]) -> Iterator[tuple[Hashable, int]]:
    """Yield each op with a key that its repetition shares."""
    seen: Counter[Hashable] = Counter()
    for index in indices:
        op = ops[index]
        kind = (op.kernel.name, tuple(spec.shape for spec in op.kernel.outputs), len(op.allocates))
        seen[kind] += 1
        yield (kind, seen[kind]), index


def _kept_ops(trace: Trace, indices: list[int], policy: SelectivePolicy) -> Iterator[int]:
    products = 0
    for index in indices:
        op = trace.ops[index]
        if not op.allocates:
            continue
        if kind_of(op.kernel) == "attention":
            yield index
        elif op.kernel.name in _KEPT_COLLECTIVES:
            if policy == "alternate-products":
                yield index
        elif policy == "products":
            yield index
        # torchtitan lists only aten.mm: a product with a bias, a batched one and the experts' are recomputed.
        elif policy == "alternate-products" and op.kernel.name == "aten.mm" and not is_router(trace.module_name(op)):
            products += 1
            if products % 2:
                yield index


def _end_of_block(trace: Trace, blocks: list[int], start: int) -> int:
    """Return the last op of the block's backward that op `start` belongs to."""
    block, end = blocks[trace.module_of(trace.ops[start])], start
    for index in range(start, len(trace.ops)):
        op = trace.ops[index]
        if op.call == NO_CALL or blocks[trace.module_of(op)] != block:
            break
        end = index
    return end
