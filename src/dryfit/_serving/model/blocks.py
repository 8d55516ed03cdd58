"""Finds the decoder's blocks among the ops of a generation."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from dryfit._ir.folding import NotFoldable, repeats_of
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import ENTER, EXIT, HOST, Op, Phase, Trace
from dryfit._serving.model.unreadable import Unreadable


class Block(NamedTuple):
    """One call of one of the decoder's numbered modules."""

    module: int
    decode: Sequence[Op]
    prefill: Sequence[Op]


class DecodeStep(NamedTuple):
    before: list[Op]  # outside the blocks, up to the last of them
    blocks: list[Block]
    after: list[Op]


def decode_step(trace: Trace) -> DecodeStep:
    parents = {module.parent for module in trace.modules}

    def is_block(module: int) -> bool:
        return module in parents and trace.modules[module].name.rpartition(".")[2].isdigit()

    def ops_of(phase: Phase) -> list[Op]:
        return [op for op in trace.ops if op.phase == phase]

    decode, prefill = ops_of("first_decode"), ops_of("prefill")
    if not (spans := _calls(trace, decode, is_block)):
        raise Unreadable("it has no list of layers")
    gap_starts = (0, *(span.stop for span in spans))
    before = [op for start, span in zip(gap_starts, spans, strict=False) for op in decode[start : span.start]]
    after = decode[spans[-1].stop :]
    for op in (*before, *after):
        if kind_of(op.kernel) in ("attention", "scan", "rnn", "convolution"):
            raise Unreadable(f"{trace.module_name(op)} runs {op.kernel.name} outside the model's layers")
    prefills = {trace.module_of(prefill[span.start]): prefill[span] for span in _calls(trace, prefill, is_block)}
    modules = [trace.module_of(decode[span.start]) for span in spans]
    blocks = [
        Block(module, decode[span], prefills.get(module, ())) for module, span in zip(modules, spans, strict=True)
    ]
    _check_caches_are_read(trace, blocks)
    return DecodeStep(before, blocks, after)


def _check_caches_are_read(trace: Trace, blocks: Sequence[Block]) -> None:
    """A cache that the prompt fills and the decode step ignores would be missing from the layers."""
    read = {storage for block in blocks for op in block.decode for storage in op.reads}
    freed = {storage for op in trace.ops if op.phase == "prefill" for storage in op.frees}
    for op in (op for block in blocks for op in block.prefill):
        for storage, spec in zip(op.writes, op.kernel.outputs, strict=False):
            is_filled = storage != HOST and trace.storages[storage].role == "cache" and spec.is_float and spec.numel > 1
            if is_filled and storage not in read and storage not in freed:
                if repeats_of(trace):  # some models ask their last layer whether there is a state
                    raise NotFoldable
                raise Unreadable(f"{trace.module_name(op)} fills a cache that it does not read as it decodes")


def by_attention(trace: Trace, block: Block) -> list[Sequence[Op]]:
    """Divide a block with several attention modules, each with its own cache, so that each part has one."""
    ops = block.decode
    children = _calls(trace, ops, lambda module: module != block.module)
    starts = [span.start for span in children if _attends_to_own_cache(trace, ops[span])]
    return [ops[start:stop] for start, stop in pairwise((0, *starts[1:], len(ops)))]


def _attends_to_own_cache(trace: Trace, ops: Sequence[Op]) -> bool:
    attends = any(kind_of(op.kernel) in ("attention", "softmax") for op in ops)
    return attends and any(trace.storages[storage].role == "cache" for op in ops for storage in op.allocates)


def _calls(trace: Trace, ops: Sequence[Op], is_wanted: Callable[[int], bool]) -> list[slice]:
    """Return where the outermost calls of the wanted modules lie among these ops."""
    spans, start = [], None
    for index, op in enumerate(ops):
        if start is None and op.kernel.name == ENTER.name and is_wanted(trace.module_of(op)):
            start = index
        elif start is not None and op.kernel.name == EXIT.name and op.call == ops[start].call:
            spans.append(slice(start, index + 1))
            start = None
    return spans
