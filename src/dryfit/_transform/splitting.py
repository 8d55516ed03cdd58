"""Applies the kinds of parallelism that split a layer's work among ranks."""

from dryfit._ir.context_share import check_share
from dryfit._ir.trace import Trace
from dryfit._transform.context_parallel import context_parallel
from dryfit._transform.expert_parallel import expert_parallel
from dryfit._transform.tensor_parallel import tensor_parallel
from dryfit._workload.mesh import mesh_of


def split_layers(trace: Trace) -> Trace:
    """Return one rank's pass. Tensor parallelism comes first, since it decides the heads and widths of the others."""
    mesh = mesh_of(trace.workload)
    check_share(trace)
    if mesh.tensor > 1:
        trace = tensor_parallel(trace, mesh)
    if mesh.context > 1:
        trace = context_parallel(trace, mesh)
    return expert_parallel(trace, mesh) if mesh.expert > 1 else trace
