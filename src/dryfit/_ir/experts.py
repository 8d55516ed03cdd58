"""Tells which parameters are a mixture's routed experts, and so which ranks hold a parameter."""

import re

from dryfit._ir.trace import Parameter
from dryfit._workload.mesh import Holders, Mesh

# transformers stacks a layer's experts in the parameters of a module with this name, which peft may have wrapped.
_STACKED = re.compile(r"(^|\.)experts(\.base_layer|\.mlp)*\.\w+$")


def is_expert_stack(parameter: Parameter) -> bool:
    """Return whether a parameter holds one slice for each routed expert. Shared experts and routers do not."""
    return _STACKED.search(parameter.name) is not None


def holders_of(parameter: Parameter, mesh: Mesh) -> Holders:
    """Return the ranks that have this parameter in common. They sum its gradient, and may shard its state."""
    return mesh.holders(of_experts=mesh.expert > 1 and is_expert_stack(parameter))
