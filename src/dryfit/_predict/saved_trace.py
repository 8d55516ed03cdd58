"""Checks that a saved trace holds the ops that a workload would run."""

from dataclasses import replace

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import Gpu
from dryfit._ir.sharding_units import GATHERED_DTYPE_FACT
from dryfit._ir.trace import Trace
from dryfit._predict.traces import holds_for
from dryfit._workload.mesh import gathers_in_16_bits
from dryfit._workload.objectives import rollout_shape
from dryfit._workload.option import flag
from dryfit._workload.pass_dtypes import dependence_on_later_stages, is_cast_by_deepspeed
from dryfit._workload.workload import CAPTURE_FIELDS, Workload

_NO_AUTOCAST_WARNING = (
    "An earlier dryfit made this trace without the autocast that FSDP keeps on, so its memory may be low. "
    "Trace the model again"
)


def checked_saved_trace(trace: Trace, workload: Workload, gpu: Gpu) -> Trace:
    """Return a saved trace if it holds the ops that this workload would run on this GPU."""
    again = "Pass the model itself, or trace it again with that flag."
    for name in CAPTURE_FIELDS:
        saved, asked = getattr(trace.workload, name), getattr(workload, name)
        if asked != saved and name not in unused_options(trace):
            made = f"with {flag(name)} {saved}" if saved and saved is not True else f"with{'' if saved else 'out'} it"
            raise WorkloadError(f"{flag(name)} would change the trace, which was made {made}. {again}")
    if rollout_shape(workload) != rollout_shape(trace.workload):
        raise WorkloadError(f"GRPO generates for all micro-batches at once, so --accumulate changes the trace. {again}")
    if gathers_in_16_bits(workload) != gathers_in_16_bits(trace.workload):
        raise WorkloadError(
            f"Under FSDP, {workload.precision} runs other ops, so --parallel changes the trace. {again}"
        )
    if dependence_on_later_stages(workload) != dependence_on_later_stages(trace.workload):
        raise WorkloadError(
            f"Under a trainer, --quant and DeepSpeed decide a pass's dtypes, and so change the trace. {again}"
        )
    if gathers_in_16_bits(workload) and GATHERED_DTYPE_FACT not in trace.facts:
        trace = replace(trace, warnings=tuple(dict.fromkeys([*trace.warnings, _NO_AUTOCAST_WARNING])))
    if workload.gpu is None or holds_for(trace.kernel_choice, gpu):
        return trace
    if gpu.kernel_family not in trace.kernel_choice.alike_on:
        raise WorkloadError(f"--gpu {gpu.id} would run other kernels than this trace holds. {again}")
    warning = f"The trace was made for another card; the {gpu.name} may pick other fused kernels, of like cost"
    return replace(trace, warnings=(*trace.warnings, warning))


def unused_options(trace: Trace) -> list[str]:
    """Return the options that capture was given, and found nothing to apply to. A saved trace's facts are unchecked."""
    noted = trace.facts.get("unused_options")
    return [name for name in CAPTURE_FIELDS if name in noted] if isinstance(noted, list) else []


def fixed_options(saved: Workload) -> set[str]:
    """Return the options that a search must keep as a saved trace has them."""
    of_mesh = ("gpus", "parallel") if gathers_in_16_bits(saved) or is_cast_by_deepspeed(saved) else ()
    return {*CAPTURE_FIELDS, *of_mesh, *(["accumulate"] if saved.objective == "grpo" else [])}
