"""Builds one rank's loop from a captured pass: zero_grad, forward and backward for each micro-batch, step."""

from collections.abc import Callable
from dataclasses import replace

from dryfit._ir.collectives import collective
from dryfit._ir.program import Part, Program
from dryfit._ir.trace import LIFETIME, Kernel, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit, gradients_of, renamed
from dryfit._transform.fusion import fuse
from dryfit._transform.optimizer import optimizer_ops
from dryfit._transform.quantize import quantize
from dryfit._transform.replication import Buckets, data_parallel, uses_ddp
from dryfit._transform.sharding import shard, shard_numel
from dryfit._transform.tensor_parallel import tensor_parallel
from dryfit._workload.mesh import Mesh, mesh_of

InFlight = Callable[[Edit, list[Op], list[Op]], list[Part]]  # given the first pass, and the pass that accumulates


def program_of(captured: Trace, *, fusing: bool = False) -> Program:
    """Return the whole model's program, even in a pipeline. `fusing` applies --compile, for the time model only."""
    return loop_of(as_stored(captured), fusing=fusing)


def as_stored(captured: Trace) -> Trace:
    """Apply tensor parallelism and quantization, which work within layers and so come before any cut into stages."""
    mesh = mesh_of(captured.workload)
    # Each rank quantizes its own slices, so the scales and the scratch tensors have a slice's size.
    return quantize(tensor_parallel(captured, mesh) if mesh.tensor > 1 else captured)


def loop_of(trace: Trace, *, fusing: bool = False, in_flight: InFlight | None = None) -> Program:
    """Wrap a pass in the loop that runs it. A pipeline stage gives `in_flight`, which orders its micro-batches."""
    mesh = mesh_of(trace.workload)
    if mesh.policy.gradients.is_sharded:
        trace = shard(trace, mesh)
    elif mesh.in_one_process:
        trace = data_parallel(trace, mesh)
    if fusing and trace.workload.compile:
        trace = fuse(trace)
    if trace.workload.mode != "train":
        return Program(trace, mesh, [Part(trace.ops)], [Part(trace.ops)])
    return _training_program(trace, mesh, in_flight)


def _training_program(trace: Trace, mesh: Mesh, in_flight: InFlight | None) -> Program:
    workload, edit = trace.workload, Edit(trace)
    ready = gradients_of(trace.ops)
    gradients = tuple({gradient: None for _, gradient in ready.values()})
    needs_accumulation = workload.accumulate > 1 or workload.keep_grads
    accumulating = _accumulating(edit, ready) if needs_accumulation else trace.ops
    buckets = Buckets(edit, mesh) if uses_ddp(mesh) else None

    def micro_batches(first: list[Op]) -> list[Part]:
        """Return a step's passes. DDP reduces only in the last one, as it does under no_sync."""
        if in_flight is not None:
            return in_flight(edit, first, accumulating)
        last = first if workload.accumulate == 1 else accumulating
        earlier = [Part(first), Part(accumulating, workload.accumulate - 2)] if workload.accumulate > 1 else []
        return [*(part for part in earlier if part.repeats), Part(buckets.synchronized(last) if buckets else last)]

    trained = [parameter for parameter in trace.parameters if parameter.storage in ready]
    updated = trained
    if mesh.policy.optimizer_state.is_sharded and not mesh.policy.parameters.is_sharded:  # or they are shards already
        updated = [p._replace(spec=TensorSpec.dense((shard_numel(p.spec, mesh.shard),), p.spec.dtype)) for p in trained]
    making_state, update = optimizer_ops(edit, updated, workload)
    if mesh.policy.gather == "after_update" and update:
        trained_bytes = sum(parameter.spec.nbytes for parameter in trained)
        update.append(Op(collective("all_gather", trained_bytes, mesh.group("shard")), "optimizer"))

    fresh = micro_batches(trace.ops)
    if workload.keep_grads:
        zeroed = TensorSpec.flat(sum(edit.storages[gradient].nbytes for gradient in gradients))
        later = [Part([Op(Kernel("aten.zero_", outputs=(zeroed,)), "forward")]), *micro_batches(accumulating)]
    else:
        later = [Part([Op(LIFETIME, "forward", frees=gradients)]), *fresh]
    warnings = trace.warnings + (buckets.warnings if buckets else ())
    resident = trace.resident + (buckets.storages if buckets else ())
    return Program(
        replace(trace, storages=edit.storages, labels=edit.labels, resident=resident, warnings=warnings),
        mesh,
        first_step=[*fresh, Part(making_state + update)],
        later_step=[*later, Part(update)],
    )


def _accumulating(edit: Edit, ready: dict[int, tuple[int, int]]) -> list[Op]:
    """Return the pass for when gradients exist already: each new one is added to the old, and freed."""
    last_ready = {gradient: index for index, gradient in ready.values()}
    fresh = {}
    additions: dict[int, Kernel] = {}
    for gradient, index in last_ready.items():
        nbytes, _, stream, device, _ = edit.storages[gradient]
        fresh[gradient] = edit.new_storage(nbytes, "temporary", stream, device)
        flat = TensorSpec.flat(nbytes)
        add = additions.setdefault(
            nbytes, Kernel("aten.add_", (flat, flat), ("self", "other"), (flat,), {}, "pointwise")
        )
        operands = (gradient, fresh[gradient])
        edit.after[index].append(edit.trace.ops[index].beside(add, reads=operands, frees=operands[1:]))
    return edit.spliced(renamed(op, fresh) for op in edit.trace.ops)
