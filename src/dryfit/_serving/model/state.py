"""Reads what a layer keeps for a request whatever its length: a scan's state, and a convolution's last inputs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Kernel, Op, TensorSpec
from dryfit._serving.model.attention import Append
from dryfit._serving.model.dataflow import Dataflow, Node, having, operands
from dryfit._serving.model.served_model import State
from dryfit._serving.model.unreadable import Unreadable


def fixed_caches(flow: Dataflow, appends: Sequence[Append], shared: Collection[int]) -> dict[int, TensorSpec]:
    """Return the cache tensors that the step finds, other than attention's and an indexer's."""
    indexing = [each for node in having("index", flow.nodes) for each in node.with_upstream()]
    explained = {*shared, *flow.cache_reads([*indexing, *(append.node for append in appends)])}
    explained |= {storage for node in flow.nodes for storage in node.op.allocates}
    caches = {storage: spec for storage, spec in flow.cache_reads(flow.nodes).items() if storage not in explained}
    storages = flow.trace.storages
    for node in flow.nodes:
        old_bytes = sum(storages[storage].nbytes for storage in node.op.reads if storage in caches)
        new_bytes = sum(storages[storage].nbytes for storage in node.op.allocates if flow.is_cache(storage))
        if 0 < old_bytes < new_bytes and not _slides(node, flow.trace.workload.seq):
            raise Unreadable(f"{flow.module_name(node)} has a cache that grows, and that attention does not read")
    return caches


def mark_scans(flow: Dataflow, caches: Collection[int]) -> None:
    """Give their role to the products with a state, in a layer that runs its recurrence as plain ops."""
    for node in having("mixing", flow.nodes):
        if not flow.caches_multiplied(node).keys().isdisjoint(caches):
            node.role = "scan"
    for node in having("mixing", flow.nodes):
        if flow.caches_multiplied(node) and not having("index", node.upstream()):
            raise Unreadable(f"{flow.module_name(node)} multiplies by its cache in a way that no engine's kernel does")


def _slides(node: Node, prompt_tokens: int | None) -> bool:
    """Return whether this op adds the token to a convolution's last inputs, whose last axis counts the tokens."""
    old, new = node.op.kernel.inputs[0].shape, node.op.kernel.outputs[0].shape
    return old[:-1] == new[:-1] and old[-1] != prompt_tokens


def state_of(flow: Dataflow, caches: dict[int, TensorSpec], prefill: Sequence[Op], dtype: str) -> State | None:
    if not caches:
        return None
    recurrent, convolution_elements, channels = dict(caches), 0, 0
    for node in having("convolution", flow.nodes):
        for storage in flow.cache_reads(node.with_upstream()):
            if spec := recurrent.pop(storage, None):
                own_channels = spec.numel // spec.shape[-1] // flow.batch
                channels += own_channels
                convolution_elements += own_channels * _earlier_tokens(flow, node, spec)
    scans = having("scan", flow.nodes)
    channels += max((min(spec.numel for spec in node.op.kernel.outputs) for node in scans), default=0) // flow.batch
    recurrent_elements = sum(spec.numel for spec in recurrent.values()) // flow.batch
    dtype = "float32" if any(map(_decays_by_channel, scans)) else dtype
    return State(recurrent_elements, dtype, convolution_elements, channels, *_scan_work(flow, scans, prefill))


def _earlier_tokens(flow: Dataflow, convolution: Node, state: TensorSpec) -> int:
    """transformers keeps the kernel's whole width, where engines leave out the current token."""
    widths = [spec.shape[-1] for storage, spec in operands(convolution.op) if storage in flow.weights]
    return state.shape[-1] - (state.shape[-1] in widths)


def _decays_by_channel(scan: Node) -> bool:
    """Return whether this is Kimi's delta rule, whose state engines keep in float32."""
    kernel = scan.op.kernel
    return "g" in kernel.input_names and len(kernel.tensor("g").shape) == 4


def _scan_work(flow: Dataflow, scans: Sequence[Node], prefill: Sequence[Op]) -> tuple[int, int]:
    """Return the FLOPs for a token of a prompt, and the size of the chunks that a prompt is scanned in."""
    kernels = [op.kernel for op in prefill if kind_of(op.kernel) == "scan" and "conv" not in op.kernel.name]
    if not kernels:
        return sum(matrix_flops(node.op.kernel) or 0 for node in scans) // flow.batch, 1
    chunk_tokens = kernels[0].arguments.get("chunk_size", 1)
    tokens = math.ceil((flow.trace.workload.seq or 1) / chunk_tokens) * chunk_tokens
    return sum(matrix_flops(_padded(kernel, tokens)) or 0 for kernel in kernels) // (flow.batch * tokens), chunk_tokens


def _padded(scan: Kernel, tokens: int) -> Kernel:
    """Fill the last block of lightning attention, as the other scans fill their last chunk."""
    if "block_attention" not in scan.name:
        return scan
    batch, heads, _, head_size = (query := scan.tensor("query")).shape
    return replace(scan, inputs=(query._replace(shape=(batch, heads, tokens, head_size)),), input_names=("query",))
