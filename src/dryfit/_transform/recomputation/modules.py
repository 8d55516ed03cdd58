"""Megatron's selective recomputation: named parts of each block run again in backward, and the rest is kept."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT, blocks_of_modules, children_of
from dryfit._ir.trace import ENTER, EXIT, Op, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.lifetimes import last_uses, with_lifetimes

# Megatron frees these parts' outputs too, although the next layer has saved them, and refills them in backward.
_WITHOUT_OUTPUT = ("layernorm", "moe_act", "mla_up_proj")
_MLP_NAMES = ("mlp", "feed_forward", "ffn")
_UP_PROJECTIONS = ("q_b_proj", "kv_b_proj")


class _Part(NamedTuple):
    name: str
    ops: range


def recompute_modules(trace: Trace, names: Sequence[str]) -> Trace:
    """Recompute the parts that Megatron's `recompute_modules` names."""
    finder = _PartFinder(trace)
    parts = [_Part(name, ops) for name in names for ops in finder.parts_named(name)]
    found = {part.name for part in parts}
    warnings = [
        f"The model has no {name} for --recompute selective to recompute" for name in names if name not in found
    ]
    trace = replace(trace, warnings=(*trace.warnings, *warnings))
    if not parts:
        return trace
    recomputed = ", ".join(name for name in names if name in found)
    return _recompute(trace, _outermost(parts)).assuming(f"Each block recomputes its {recomputed}, and keeps the rest")


def _outermost(parts: list[_Part]) -> list[_Part]:
    result: list[_Part] = []
    for part in sorted(parts, key=lambda part: (part.ops.start, -len(part.ops))):
        if not result or part.ops.start >= result[-1].ops.stop:
            result.append(part)
    return result


def _recompute(trace: Trace, parts: list[_Part]) -> Trace:
    edit, ops = Edit(trace), trace.ops
    last_in_forward = last_uses([op for op in ops if op.phase == "forward"])
    dropped = {
        storage: part
        for part in parts
        for index in part.ops
        for storage in ops[index].allocates
        if part.name in _WITHOUT_OUTPUT or last_in_forward[storage] < part.ops.stop
    }
    names: dict[int, int] = {}
    shortened = set(dropped)
    result: list[Op] = []

    def refill(op: Op, running: _Part | None = None) -> None:
        """Run again the parts whose dropped tensors this op reads."""
        for storage in op.reads:
            if (part := dropped.get(storage)) and part is not running and storage not in names:
                work = [ops[index] for index in part.ops if ops[index].kernel.trait != "marker" or ops[index].allocates]
                for each in work:
                    refill(each, part)
                own = {s: edit.copy_of(s) for each in work for s in each.allocates}
                names.update({old: new for old, new in own.items() if old in dropped})
                shortened.update(own.values())
                result.extend(replace(renamed(renamed(each, own), names), phase="recompute", frees=()) for each in work)

    for op in ops:
        if op.phase != "forward":
            refill(op)
        result.append(renamed(op, names))
    return with_lifetimes(edit, result, shortened)


class _PartFinder:
    """Finds the forward ops that Megatron's names stand for, in a model that has other names."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._blocks, self._children = trace, blocks_of_modules(trace), children_of(trace.modules)
        self._calls: dict[int, range] = {}  # those inside blocks
        self._own_ops: defaultdict[int, list[int]] = defaultdict(list)  # by call
        starts = {}
        for index, op in enumerate(trace.ops):
            if op.phase == "forward" and self._blocks[trace.module_of(op)] != ROOT:
                if op.kernel is ENTER:
                    starts[op.call] = index
                elif op.kernel is EXIT:
                    self._calls[op.call] = range(starts[op.call], index)
                else:
                    self._own_ops[op.call].append(index)

    def parts_named(self, name: str) -> Iterator[range]:
        match name:
            case "core_attn":
                yield from filter(None, map(self._core_attention, self._calls))
            case "mla_up_proj":
                yield from self._up_projections()
            case "moe_act":
                for ops in self._calls_of(lambda module: self._own_name(module) == "experts"):
                    products = [index for index in ops if kind_of(self._trace.ops[index].kernel) == "matmul"]
                    if len(products) > 1:
                        yield range(products[-2] + 1, products[-1])
            case "mlp":
                yield from self._calls_of(lambda m: self._own_name(m) in _MLP_NAMES and not self._has_experts(m))
            case "moe":
                yield from self._calls_of(self._has_experts)
            case "shared_experts":
                yield from self._calls_of(lambda m: self._own_name(m) in ("shared_expert", "shared_experts"))
            case "layernorm":
                modules = self._trace.modules
                yield from self._calls_of(lambda m: "Norm" in modules[m].kind and modules[m].parent == self._blocks[m])

    def _calls_of(self, is_wanted: Callable[[int], bool]) -> list[range]:
        return [ops for call, ops in self._calls.items() if is_wanted(self._trace.calls[call].module)]

    def _own_name(self, module: int) -> str:
        return self._trace.modules[module].name.rpartition(".")[2]

    def _has_experts(self, module: int) -> bool:
        return any(self._own_name(child) == "experts" for child in self._children[module])

    def _core_attention(self, call: int) -> range:
        """Return a call's fused attention, or its softmax with the two batched products around it."""
        kernels = {index: self._trace.ops[index].kernel for index in self._own_ops[call]}
        found = [index for index, kernel in kernels.items() if kind_of(kernel) == "attention"]
        if not found and any(kind_of(kernel) == "softmax" for kernel in kernels.values()):
            found = [index for index, kernel in kernels.items() if kernel.name in ("aten.bmm", "aten.baddbmm")]
        return range(found[0], found[-1] + 1) if found else range(0)

    def _up_projections(self) -> Iterator[range]:
        """Yield the ops from latent attention's first up projection to its core."""
        starts = [ops.start for ops in self._calls_of(lambda module: self._own_name(module) in _UP_PROJECTIONS)]
        for call, ops in self._calls.items() if starts else ():
            if (core := self._core_attention(call)) and (inside := [start for start in starts if start in ops]):
                yield range(min(inside), core.start)
