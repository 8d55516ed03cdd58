"""Under context parallelism a trace holds one rank's share of the tokens, while its workload names them all."""

from dataclasses import replace

from dryfit._base.errors import WorkloadError
from dryfit._ir.trace import Trace
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

CONTEXT_RANKS_FACT = "context_ranks"
_TOO_LONG = "tokens are more than the model's context of"  # capture warns so of the share, and not of the sample


def local_length(workload: Workload) -> int:
    """Return the tokens of a sample that one rank has. Trainers pad a sample so that the shares are equal."""
    if workload.mode == "generate":
        raise WorkloadError("Context parallelism is not modelled for generation. Use tensor, which splits the cache.")
    if not workload.seq:
        raise WorkloadError(f"Context parallelism splits tokens, and {workload.model} has no --seq. Use ddp or fsdp.")
    return -(-workload.seq // mesh_of(workload).context)


def as_share_of(trace: Trace, whole: Workload) -> Trace:
    """Return a trace that was captured at one rank's length, as that rank's part of the whole workload."""
    workload = trace.workload.model_copy(update={"seq": whole.seq, "parallel": whole.parallel, "gpus": whole.gpus})
    warnings = tuple(warning for warning in trace.warnings if _TOO_LONG not in warning)
    if (trained := trace.facts.get("context_length")) and trained < (whole.seq or 0):
        warnings += (f"{whole.seq} {_TOO_LONG} {trained}",)
    facts = {**trace.facts, CONTEXT_RANKS_FACT: mesh_of(whole).context}
    return replace(trace, workload=workload, warnings=warnings, facts=facts)


def check_share(trace: Trace) -> None:
    """Refuse a saved trace whose ops are those of another share of the tokens."""
    traced, asked = trace.facts.get(CONTEXT_RANKS_FACT, 1), mesh_of(trace.workload).context
    if traced != asked:
        raise WorkloadError(
            f"The trace was made with context={traced}, and context={asked} changes its length. "
            "Pass the model itself, or trace it again with that --parallel."
        )
