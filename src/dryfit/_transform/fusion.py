"""Models torch.compile: each run of ops between two matrix kernels becomes one kernel, with no intermediates."""

from collections import Counter
from dataclasses import replace
from typing import Any

from dryfit._ir.kinds import has_costly_math
from dryfit._ir.trace import HOST, Kernel, Op, Phase, TensorSpec, Trace
from dryfit._ir.work import Work, work_by_kernel
from dryfit._transform.compiling.layouts import with_chosen_layout
from dryfit._transform.compiling.regions import EAGER, compiles_blocks_only, graphs_of_modules, is_fusable


def fuse(trace: Trace) -> Trace:
    """Return the fused trace. It is for timing only, since it no longer says when storages are allocated and freed."""
    work = work_by_kernel(trace)
    # What counts is the last use and not the end of life: eager variables hold on to what a compiled graph drops.
    last_read = {s: index for index, op in enumerate(trace.ops) if work[op.kernel].kind != "free" for s in op.reads}
    kernels: dict[tuple[Any, ...], Kernel] = {}
    ops: list[Op] = []
    run: list[Op] = []

    def end_run(index: int) -> None:
        if run:
            nbytes, arguments = _bytes_moved(run, work, last_read, index), _features(run, work)
            key = (nbytes, *arguments.values())
            if key not in kernels:
                kernels[key] = Kernel("dryfit.fused", (TensorSpec.flat(nbytes),), ("traffic",), (), arguments)
            ops.append(run[-1].beside(kernels[key]))
            run.clear()

    graphs = graphs_of_modules(trace) if compiles_blocks_only(trace) else None
    for index, op in enumerate(trace.ops):
        fuses = is_fusable(op.kernel) and (graphs is None or graphs[trace.module_of(op)] != EAGER)
        if (work[op.kernel].kind != "free" and not fuses) or (run and _graph_of(op) != _graph_of(run[-1])):
            end_run(index)
        if fuses:
            run.append(op)
        elif op.kernel.trait != "view":
            ops.append(op)
    end_run(len(trace.ops))
    return replace(trace, ops=with_chosen_layout(ops, trace.workload.mode == "train"))


def _graph_of(op: Op) -> Phase:
    """A recomputation is part of the backward graph."""
    return "backward" if op.phase == "recompute" else op.phase


def _bytes_moved(run: list[Op], work: dict[Kernel, Work], last_read: dict[int, int], end: int) -> int:
    """Return the bytes that a run reads from outside and writes for later. Batch and group norms read twice."""
    read: dict[int, int] = {}
    written: dict[int, int] = {}
    reread = 0
    for op in run:
        kind, moved = work[op.kernel].kind, work[op.kernel].bytes_moved
        for storage, spec in zip(op.reads, op.kernel.inputs if kind != "fill" else (), strict=False):
            if storage != HOST and storage not in written:
                read[storage] = max(read.get(storage, 0), min(spec.nbytes, moved))
        written.update(zip(op.writes, (spec.nbytes for spec in op.kernel.outputs), strict=False))
        normalizes_batch = "batch_norm" in op.kernel.name and op.kernel.arguments.get("training", True)
        if normalizes_batch or "group_norm" in op.kernel.name:
            reread += op.kernel.inputs[0].nbytes
    kept = (nbytes for storage, nbytes in written.items() if last_read.get(storage, -1) >= end)
    return sum(read.values()) + (sum(kept) or next(reversed(written.values()), 0)) + reread


def _features(run: list[Op], work: dict[Kernel, Work]) -> dict[str, int]:
    """Return what the time model knows of a fused kernel."""
    sizable = max(work[op.kernel].bytes_moved for op in run) / 16  # ops on a few parameters do not shape the kernel
    kernels = [op.kernel for op in run if work[op.kernel].bytes_moved >= sizable]
    main = [work[kernel] for kernel in kernels]
    outputs = [spec for kernel in kernels for spec in kernel.outputs[:1]]
    kinds: Counter[str] = Counter(part.kind for part in main)
    return {
        "ops": len(main),
        "elements": sum(part.elementwise_flops for part in main),
        "unfused_bytes": sum(part.bytes_moved for part in main),
        "costly_ops": sum(map(has_costly_math, kernels)),
        "batch_norms": sum("batch_norm" in kernel.name for kernel in kernels),
        "cats": sum(kernel.name == "aten.cat" for kernel in kernels),
        "transposes": sum(map(_transposes, kernels)),
        "output_sizes": len({spec.numel for spec in outputs}),  # Inductor gives each a kernel, or a reduction's loop
        "has_odd_rows": any(spec.shape[-1] % 4 for spec in outputs if spec.shape),
        "reductions": kinds["reduction"],
        "norms": kinds["norm"],
        "softmaxes": kinds["softmax"],
        "poolings": kinds["pooling"],
        "copies": kinds["copy"],
        "gathers": kinds["gather"],
    }


def _transposes(kernel: Kernel) -> bool:
    """Return whether an op's whole operands lie along different axes in memory."""
    shapes = [spec.shape for spec in kernel.outputs[:1]]
    return len({spec.innermost_axis for spec in kernel.inputs + kernel.outputs if spec.shape in shapes}) > 1
