"""What FSDP1 fails to free when a reentrant checkpoint is around its units, as in older releases of transformers."""

import math

from dryfit._ir.trace import BACKWARD_PHASES, ITEM_BYTES, LIFETIME, Label, Trace
from dryfit._transform.editing import Edit
from dryfit._transform.fsdp.shards import Shards
from dryfit._transform.fsdp.visits import Visit


def may_hold_inputs(trace: Trace, shards: Shards) -> bool:
    """Return whether it matters to a pass which of the checkpoint and the unit wraps the other."""
    return shards.is_first_version and trace.workload.checkpointing and trace.has_adapters


def hold_inputs(edit: Edit, shards: Shards, visits: list[Visit]) -> None:
    """Keep the input of each block that has frozen weights, and its gradient, until backward ends.

    FSDP1 hooks the input to know when to free such weights. A reentrant checkpoint makes that input a leaf, which has
    its own gradient, and the hook holds it.
    """
    trace, held = edit.trace, list[int]()
    shapes = {call.module: call.input_shapes[0] for call in trace.calls if call.input_shapes}
    for unit, first, last, _ in visits:
        has_frozen = not all(shard.whole.spec.requires_grad for shard in shards.by_unit[unit])
        if has_frozen and trace.ops[first].phase in BACKWARD_PHASES and unit in shapes:
            nbytes = math.prod(shapes[unit]) * ITEM_BYTES[trace.workload.compute_dtype]
            pair = (edit.new_storage(nbytes, "activation"), edit.new_storage(nbytes, "activation"))
            edit.labels |= dict.fromkeys(pair, Label(trace.modules[unit].name))
            edit.after[last].append(trace.ops[last].beside(LIFETIME, allocates=pair))
            held += pair
    edit.after[len(trace.ops) - 1].append(trace.ops[-1].beside(LIFETIME, frees=tuple(held)))
