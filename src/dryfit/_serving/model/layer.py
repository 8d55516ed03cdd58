"""Reads the calls of a decoder's blocks as the layers that an engine runs."""

from collections.abc import Collection, Iterable, Sequence

from dryfit._ir.module_tree import parameters_under
from dryfit._ir.trace import Op, Parameter, Trace
from dryfit._serving.model.attention import appends_of, attention_of, mark_attention
from dryfit._serving.model.blocks import Block, by_attention
from dryfit._serving.model.dataflow import Dataflow
from dryfit._serving.model.elementwise import fused_elementwise
from dryfit._serving.model.experts import experts_of
from dryfit._serving.model.projections import Placements, fused_projections
from dryfit._serving.model.served_model import Attention, Layer
from dryfit._serving.model.state import fixed_caches, mark_scans, state_of
from dryfit._serving.model.unreadable import Unreadable


class LayerReader:
    """Reads a trace's blocks in their order. A weight belongs to the first that has it, unless it is `counted`."""

    def __init__(self, trace: Trace, hidden_size: int, recurrent_dtype: str, counted: Collection[Parameter]) -> None:
        self._trace, self._hidden_size, self._recurrent_dtype = trace, hidden_size, recurrent_dtype
        self._held = parameters_under(trace.modules)
        self._attention_by_cache: dict[int, Attention] = {}
        self.counted = set(counted)

    def read(self, block: Block) -> list[Layer]:
        """Return the block as one layer, or as one for each of its attention modules."""
        first, *others = (self._layer(ops, block.prefill) for ops in by_attention(self._trace, block))
        rest = self._count(self._trace.parameters[number] for number in self._held[block.module])
        return [first._replace(other_params=first.other_params + rest), *others]

    def _layer(self, ops: Sequence[Op], prefill: Sequence[Op]) -> Layer:
        flow = Dataflow(self._trace, ops, self._hidden_size)
        mark_attention(flow)
        appends = appends_of(flow)
        attention, experts = attention_of(flow, appends, self._attention_by_cache), experts_of(flow)
        caches = fixed_caches(flow, appends, self._attention_by_cache)
        mark_scans(flow, caches)
        if attention:
            self._attention_by_cache |= {storage: attention for each in appends for storage in each.node.op.allocates}
        places = Placements(flow, experts)
        layer = Layer(
            projections=fused_projections(flow, places, attention, self.counted),
            elementwise=fused_elementwise(flow, places),
            all_reduces=places.all_reduces(),
            attention=attention,
            experts=experts,
            state=state_of(flow, caches, prefill, self._recurrent_dtype),
        )
        if self._count(node.weight for node in flow.nodes if node.weight) != layer.params:
            raise Unreadable(f"{flow.module_name(flow.nodes[0])} runs with another layer's experts")
        return layer

    def _count(self, weights: Iterable[Parameter]) -> int:
        new = set(weights) - self.counted
        self.counted |= new
        return sum(weight.spec.numel for weight in new)
