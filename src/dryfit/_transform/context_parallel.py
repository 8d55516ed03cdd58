"""Context parallelism: each rank runs the model on its share of the tokens, and only attention meets the others.

The trace is captured at one rank's length, so every other op has its right size already. This adds the rest of the
attention, with the exchanges and the buffers of torch's ring attention, Transformer Engine's, or DeepSpeed Ulysses.
"""

from dataclasses import replace
from functools import lru_cache

from dryfit._base.errors import WorkloadError
from dryfit._ir.collectives import CollectiveName, collective
from dryfit._ir.context_share import local_length
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import LIFETIME, Kernel, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit, copy_kernel, operands_of
from dryfit._transform.unfused_context import attends_unfused, widen_scores
from dryfit._workload.habits.splitting import ContextExchange, SplittingHabits
from dryfit._workload.mesh import Group, Mesh

_ALONG_TOKENS = {"scan": "a scan", "rnn": "a recurrent layer", "convolution": "a convolution"}
_WINDOWED_SHARE = 0.25  # a causal mask leaves half of the scores; one that leaves fewer than this is a window
_EXCHANGES: dict[ContextExchange, str] = {
    "ring": "passes keys and values round a ring while it attends",
    "gather": "gathers all keys and values while it attends to its own",
    "all-to-all": "trades tokens for heads by all-to-all around attention",
}


def context_parallel(trace: Trace, mesh: Mesh) -> Trace:
    """Return the pass of one rank of the mesh's context axis, given the pass over that rank's tokens alone."""
    _check_layers(trace)
    length, group, edit, ops = local_length(trace.workload), mesh.group("context"), Edit(trace), list(trace.ops)
    kernels = {op.kernel for op in ops}
    fused = {k for k in kernels if kind_of(k) == "attention" and k.tensor("query").shape[2] == length}
    unfused = {kernel for kernel in kernels if attends_unfused(kernel, length)}
    if not fused and not unfused:
        raise WorkloadError(
            f"{trace.workload.model} has no attention over its --seq tokens for context parallelism to split. "
            "Use ddp or fsdp."
        )
    asked = SplittingHabits.of(trace.workload).context_exchange
    has_heads = all(kernel.tensor("query").shape[1] % group.ranks == 0 for kernel in fused)
    exchange = "ring" if asked == "all-to-all" and not has_heads else asked
    attention = _Attention(edit, ops, group)
    for index, op in enumerate(trace.ops):
        if op.kernel in fused:
            if exchange == "all-to-all":
                attention.trade_for_heads(index)
            else:
                attention.visit_blocks(index, is_ring=exchange == "ring")
    notes = [f"Each of {group.ranks} ranks has {length:,} tokens of a sample, balanced under a causal mask"]
    if fused:
        notes.append(f"Context parallelism {_EXCHANGES[exchange]} (--habit context_exchange)")
    if exchange != asked:
        notes.append(f"All-to-all needs a rank's attention heads to divide by {group.ranks}, so a ring is taken")
    if any("attn_bias" in kernel.input_names for kernel in fused):
        notes.append("Attention with a mask tensor is timed over the whole sequence, though a kernel may skip some")
    if unfused:
        widen_scores(edit, unfused, length, group)
        notes.append("Attention is not fused here, so each rank gathers the keys and values and keeps all its scores")
    return edit.finish(ops).assuming(*notes)


def _check_layers(trace: Trace) -> None:
    """Refuse a model in whose blocks something other than attention carries state from token to token."""
    blocks = blocks_of_modules(trace)
    for op in {op.kernel: op for op in reversed(trace.ops) if blocks[trace.module_of(op)] != ROOT}.values():
        if layer := _ALONG_TOKENS.get(kind_of(op.kernel)):
            raise WorkloadError(
                f"{trace.module_name(op)} runs {layer} along the tokens, and context parallelism splits only "
                "attention. Use fsdp with --checkpointing, or tensor with --sequence-parallel."
            )


class _Attention:
    """Rewrites fused attention kernels, forward and backward."""

    def __init__(self, edit: Edit, ops: list[Op], group: Group) -> None:
        self._edit, self._ops, self._group = edit, ops, group
        self._backward_of_output = {
            op.reads[op.kernel.input_names.index("out")]: index
            for index, op in enumerate(ops)
            if "out" in op.kernel.input_names and kind_of(op.kernel) == "attention"
        }

    def trade_for_heads(self, index: int) -> None:
        """Make a kernel attend over the whole sequence with this rank's share of the heads."""
        edit, op, ranks = self._edit, self._ops[index], self._group.ranks
        kernel, is_backward = _by_heads(op.kernel, ranks), op.kernel.name.endswith("backward")
        self._ops[index] = op.running(kernel)
        for storage, spec, own in zip(op.reads + op.writes, operands_of(kernel), operands_of(op.kernel), strict=True):
            if spec.nbytes > own.nbytes:  # a key/value head that several ranks need is repeated for each
                edit.resize(storage, max(edit.storages[storage].nbytes, spec.nbytes))
        operands = [kernel.tensor(name).nbytes for name in ("query", "key", "value")]
        output = [kernel.tensor("out").nbytes if is_backward else kernel.outputs[0].nbytes]
        for sizes, place in zip(
            (output, operands) if is_backward else (operands, output), (edit.before, edit.after), strict=True
        ):
            buffers = self._buffers(*sizes)
            place[index].append(op.beside(LIFETIME, allocates=buffers))
            for nbytes in sizes:  # each is put in the order of the ranks, and exchanged
                place[index] += [op.beside(_copy(nbytes)), op.beside(collective("all_to_all", nbytes, self._group))]
            place[index].append(op.beside(LIFETIME, frees=buffers))
        # Attention saves its output by heads, and the projection after it saves the same by tokens.
        if not is_backward and (backward := self._backward_of_output.get(op.writes[0])) is not None:
            saved = (edit.new_storage(output[0], "activation"),)
            edit.before[index].append(op.beside(LIFETIME, allocates=saved))
            edit.after[backward].append(self._ops[backward].beside(LIFETIME, frees=saved))

    def visit_blocks(self, index: int, *, is_ring: bool) -> None:
        """Make a kernel attend to the other ranks' keys after its own, one rank's at a time, and add up in fp32."""
        edit, op, ranks = self._edit, self._ops[index], self._group.ranks
        kernel, is_backward = op.kernel, op.kernel.name.endswith("backward")
        pair_bytes = _dense_bytes(kernel.tensor("key")) + _dense_bytes(kernel.tensor("value"))
        results = kernel.outputs[: 3 if is_backward else 1]
        elements = sum(spec.numel for spec in results)
        sent, received, sums, block = self._buffers(
            pair_bytes, pair_bytes * (1 if is_ring else ranks), 4 * elements, sum(map(_dense_bytes, results))
        )
        # Backward also passes the sums for keys and values round a ring, whichever way those came.
        passed_bytes = 4 * (elements - results[0].numel)
        passed = self._buffers(passed_bytes, passed_bytes) if is_backward else ()

        def sending(name: CollectiveName, nbytes: int, buffer: int) -> Op:
            return op.beside(collective(name, nbytes, self._group), writes=(buffer,), stream="communication")

        shift = sending("send_receive", pair_bytes, received)
        edit.before[index] += [
            op.beside(_copy(pair_bytes), allocates=(sent, received, sums, block, *passed)),
            shift if is_ring else sending("all_gather", pair_bytes * ranks, received),
        ]
        other_block, merge = _other_block(kernel), _merge(elements, results[0].dtype)
        steps = []
        for step in range(1, ranks):
            steps.append(op.beside(LIFETIME, reads=(received,)))
            if is_ring and step < ranks - 1:
                steps.append(shift.copy())
            if passed:
                steps.append(sending("send_receive", passed_bytes, passed[0]))
            if other_block is not None:
                steps += [op.beside(other_block), op.beside(merge, reads=passed[:1])]
        if passed:
            steps.append(op.beside(collective("send_receive", passed_bytes, self._group)))
        # What the kernel frees must outlast the other blocks.
        self._ops[index] = replace(op, frees=())
        edit.after[index] += [*steps, op.beside(LIFETIME, frees=(sent, received, sums, block, *passed, *op.frees))]

    def _buffers(self, *sizes: int) -> tuple[int, ...]:
        return tuple(self._edit.new_storage(nbytes, "temporary") for nbytes in sizes)


def _dense_bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.item_bytes


def _visited_share(kernel: Kernel) -> float:
    """Return the share of one rank's own scores that a kernel computes."""
    pairs = kernel.tensor("query").shape[2] * kernel.tensor("key").shape[2]
    share: float = kernel.arguments.get("visited_share", 1) * kernel.arguments.get("pairs", pairs) / pairs
    return share * (0.5 if kernel.arguments.get("is_causal") else 1)


@lru_cache(maxsize=256)
def _other_block(kernel: Kernel) -> Kernel | None:
    """Return the kernel for another rank's keys, or None if a window or short documents leave nearly none in sight."""
    share = _visited_share(kernel)
    if share < _WINDOWED_SHARE:
        return None
    arguments = {name: value for name, value in kernel.arguments.items() if name != "pairs"}
    return replace(kernel, arguments=arguments | {"is_causal": False, "visited_share": max(share, 0.5)})


@lru_cache(maxsize=256)
def _by_heads(kernel: Kernel, ranks: int) -> Kernel:
    """Return the kernel with `ranks` times the tokens, and as many times fewer heads."""

    def traded(name: str, spec: TensorSpec) -> TensorSpec:
        if len(spec.shape) < 3 or name == "attn_bias":
            return spec
        batch, heads, length, *features = spec.shape
        return TensorSpec.dense((batch, -(-heads // ranks), length * ranks, *features), spec.dtype, spec.requires_grad)

    arguments, is_windowed = dict(kernel.arguments), _visited_share(kernel) < _WINDOWED_SHARE
    if "pairs" in arguments:
        arguments["pairs"] *= ranks**2
    if is_windowed:
        arguments["visited_share"] = arguments.get("visited_share", 1) / ranks
    inputs = tuple(map(traded, kernel.input_names, kernel.inputs))
    return replace(
        kernel, inputs=inputs, outputs=tuple(traded("", spec) for spec in kernel.outputs), arguments=arguments
    )


_copy = lru_cache(maxsize=256)(copy_kernel)


@lru_cache(maxsize=256)
def _merge(elements: int, dtype: str) -> Kernel:
    total, block = TensorSpec.dense((elements,), "float32"), TensorSpec.dense((elements,), dtype)
    return Kernel("aten.add_", (total, block), ("self", "other"), (total,), {}, "pointwise")
