"""Builds one rank's loop from a captured pass: zero_grad, forward and backward for each micro-batch, step."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from dryfit._ir.program import Part, Program
from dryfit._ir.sharding_units import LOADING_FACT
from dryfit._ir.trace import LIFETIME, Op, Trace
from dryfit._transform.activation_offload import offload_activations
from dryfit._transform.compiling.compiled import compiled
from dryfit._transform.editing import Edit
from dryfit._transform.fp8 import in_fp8
from dryfit._transform.fsdp.gathered_pass import gathered_pass
from dryfit._transform.fusion import fuse
from dryfit._transform.loops.loop import Loop
from dryfit._transform.loops.torch_loop import TorchLoop, on_one_rank
from dryfit._transform.quantize import quantize
from dryfit._transform.recomputation.selective import recompute_selectively
from dryfit._transform.splitting import split_layers
from dryfit._workload.deepspeed import runs_deepspeed
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Workload

InFlight = Callable[[Edit, list[Op], list[Op]], list[Part]]  # given the first pass, and the pass that accumulates


def program_of(captured: Trace, *, fusing: bool = False) -> Program:
    """Return the whole model's program, even in a pipeline. `fusing` applies --compile, for the time model only."""
    return loop_of(as_stored(captured), fusing=fusing)


def as_stored(captured: Trace) -> Trace:
    """Apply the rewrites that work within a layer, and so come before any cut into stages."""
    local = recompute_selectively(split_layers(captured))
    # Each rank quantizes its own slices, so the scales and the scratch tensors have a slice's size.
    return offload_activations(quantize(compiled(in_fp8(local))))


def loop_of(trace: Trace, *, fusing: bool = False, in_flight: InFlight | None = None) -> Program:
    """Wrap a pass in the loop that runs it. A pipeline stage gives `in_flight`, which orders its micro-batches."""
    if trace.workload.objective != "sft":
        from dryfit._transform.objectives import objective_loop

        return objective_loop(trace, _loop_of, fusing=fusing)
    return _loop_of(trace, fusing, in_flight)


def _loop_of(trace: Trace, fusing: bool, in_flight: InFlight | None = None) -> Program:
    mesh, fusing = mesh_of(trace.workload), fusing and trace.workload.compile
    if trace.workload.mode == "train":
        trace = _loaded_whole(trace) if mesh.sharding == "zero3" else trace
        return _training_program(_loop_class(trace.workload, mesh)(trace, mesh, fusing=fusing), in_flight)
    trace = gathered_pass(trace, mesh).trace if mesh.sharding == "fsdp" else on_one_rank(trace, mesh)
    trace = fuse(trace) if fusing else trace
    return Program(trace, mesh, [Part(trace.ops)], [Part(trace.ops)])


def _loaded_whole(trace: Trace) -> Trace:
    """transformers builds no quantized model under ZeRO-3's partitioning, so each GPU first holds all of it."""
    if not (trace.workload.uses_bitsandbytes and trace.workload.trainer in BUILT_ON_TRAINER):
        return trace
    nbytes = sum(trace.storages[storage].nbytes for storage in trace.resident)
    return replace(trace, facts={**trace.facts, LOADING_FACT: nbytes})


def _loop_class(workload: Workload, mesh: Mesh) -> type[Loop]:
    """A loop is imported only when it runs, so that a command starts quickly."""
    if runs_deepspeed(workload):
        from dryfit._transform.loops.deepspeed.stage_1_and_2 import Stage1And2
        from dryfit._transform.loops.deepspeed.stage_3 import Stage3

        return Stage3 if mesh.policy.parameters.is_sharded else Stage1And2
    if mesh.policy.parameters.is_sharded:
        from dryfit._transform.loops.fsdp import FsdpLoop

        return FsdpLoop
    if workload.trainer == "megatron" and not (mesh.policy.gradients.is_sharded or mesh.in_one_process):
        from dryfit._transform.loops.megatron import MegatronLoop
        from dryfit._transform.loops.nanotron import NanotronLoop

        return NanotronLoop if SplittingHabits.of(workload).megatron_variant == "nanotron" else MegatronLoop
    return TorchLoop


def has_even_update(workload: Workload) -> bool:
    """Return whether the update's temporaries are in proportion to all the weights, and not to the largest."""
    return workload.mode == "train" and workload.optimizer not in ("adafactor", "muon") and not runs_deepspeed(workload)


def _training_program(loop: Loop, in_flight: InFlight | None) -> Program:
    count, micro_batch = loop.workload.accumulate, cache(loop.micro_batch)

    @cache
    def passes(is_fresh: bool) -> list[Part]:
        """Return a step's micro-batches. Those of a fresh step begin without gradients."""
        first = micro_batch(is_first=is_fresh, is_last=count == 1 and in_flight is None)
        if in_flight is not None:
            return in_flight(loop.edit, first, micro_batch(is_first=False, is_last=False) if count > 1 else first)
        middle = [Part(micro_batch(is_first=False, is_last=False), count - 2)] if count > 2 else []
        return [Part(first), *middle, *([Part(micro_batch(is_first=False, is_last=True))] if count > 1 else [])]

    fresh, later, update = passes(True), passes(not loop.keeps_gradients), loop.update()
    first_step = [*fresh, Part([Op(LIFETIME, "optimizer", allocates=update.state), *update.ops] if update.ops else [])]
    if start := loop.start():
        first_step.insert(0, Part(start))
    later_step = [Part(loop.zero_grad()), *later, Part(update.ops)]
    trace = replace(
        loop.trace,
        storages=loop.edit.storages,
        labels=loop.edit.labels,
        resident=tuple(loop.resident),
        warnings=(*loop.trace.warnings, *loop.warnings),
    )
    return Program(trace.assuming(*loop.assumptions), loop.mesh, first_step, later_step)
