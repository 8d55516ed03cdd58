"""Reads what a layer keeps for a request whatever its length: a scan's state, and a convolution's last inputs."""

import math
from collections.abc import Sequence

from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Op, TensorSpec
from dryfit._serving.model.attention import Append
from dryfit._serving.model.dataflow import Dataflow, Node, having, operands
from dryfit._serving.model.served_model import State
from dryfit._serving.model.unreadable import Unreadable


def fixed_caches(flow: Dataflow, appends: Sequence[Append]) -> dict[int, TensorSpec]:
    """Return the cache tensors that the step found and that do not grow, each in its largest view."""
    growing = {storage for append in appends for storage in append.node.op.reads}
    made = {storage for node in flow.nodes for storage in node.op.allocates}
    attended = {storage for node in _reading_shared_cache(flow, appends) for storage in node.op.reads}
    found: dict[int, TensorSpec] = {}
    for node in flow.nodes:
        for storage, spec in operands(node.op):
            is_fixed = flow.is_cache(storage) and storage not in growing | made | attended
            if is_fixed and spec.is_float and spec.shape and spec.nbytes >= found.get(storage, spec).nbytes:
                found[storage] = spec
    return found


def _reading_shared_cache(flow: Dataflow, appends: Sequence[Append]) -> list[Node]:
    attending = [] if appends else having("attention", flow.nodes)
    return [each for node in attending for each in (node, *node.upstream())]


def mark_scans(flow: Dataflow, caches: dict[int, TensorSpec]) -> None:
    """Give their role to the products with a state, in a layer that runs its recurrence as plain ops."""
    for node in having("mixing", flow.nodes):
        touched = {storage for each in (node, *node.upstream()) for storage in each.op.reads}
        if not touched.isdisjoint(caches):
            node.role = "scan"
    for node in having("mixing", flow.nodes):
        if any(each.reads_cache for each in (node, *node.upstream())):
            raise Unreadable(f"{flow.module_name(node)} multiplies by its cache in a way that no engine's kernel does")


def state_of(flow: Dataflow, caches: dict[int, TensorSpec], prefill: Sequence[Op], dtype: str) -> State | None:
    if not caches:
        return None
    kernels = _convolution_kernels(flow)
    convolved = {storage: spec for storage, spec in caches.items() if len(spec.shape) == 3 and spec.shape[1] in kernels}
    recurrent_elements = sum(spec.numel for storage, spec in caches.items() if storage not in convolved) // flow.batch
    # transformers keeps the kernel's whole width, and engines leave out the current token.
    convolution_elements = sum(spec.shape[1] * (kernels[spec.shape[1]] or spec.shape[2]) for spec in convolved.values())
    scans = having("scan", flow.nodes)
    read_and_written = sum(spec.shape[1] for spec in convolved.values()) + sum(_outputs(flow, node) for node in scans)
    scan_flops, chunk_tokens = _scan_work(flow, scans, prefill)
    has_decay_by_channel = any(
        "g" in (kernel := node.op.kernel).input_names and len(kernel.tensor("g").shape) == 4 for node in scans
    )
    dtype = "float32" if has_decay_by_channel else dtype  # the kernel of Kimi's delta rule takes no other
    return State(recurrent_elements, dtype, convolution_elements, read_and_written, scan_flops, chunk_tokens)


def _convolution_kernels(flow: Dataflow) -> dict[int, int]:
    """Return the earlier tokens that each convolution needs, by its channels. With 0, the cache's own length tells."""
    kernels = {}
    for node in having("convolution", flow.nodes):
        for storage, spec in operands(node.op):
            if storage in flow.weights and len(spec.shape) > 1:
                is_dilated = max(node.op.kernel.arguments.get("dilation", [1])) > 1
                kernels[spec.shape[0]] = 0 if is_dilated else spec.shape[-1] - 1
    return kernels


def _outputs(flow: Dataflow, scan: Node) -> int:
    return min(spec.numel for spec in scan.op.kernel.outputs) // flow.batch


def _scan_work(flow: Dataflow, scans: Sequence[Node], prefill: Sequence[Op]) -> tuple[int, int]:
    """Return the FLOPs for a token of a prompt, and the size of the chunks that a prompt is scanned in."""
    kernels = [op.kernel for op in prefill if kind_of(op.kernel) == "scan" and "conv" not in op.kernel.name]
    if not kernels:  # the state is written and read once for each token
        return 2 * sum(matrix_flops(node.op.kernel) or 0 for node in scans) // flow.batch, 1
    chunk_tokens = kernels[0].arguments.get("chunk_size", 1)
    padded_tokens = math.ceil((flow.trace.workload.seq or 1) / chunk_tokens) * chunk_tokens
    return sum(matrix_flops(kernel) or 0 for kernel in kernels) // (flow.batch * padded_tokens), chunk_tokens
