"""Reads one call of a block as the layer that an engine runs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dryfit._ir.decoder_facts import Decoder
from dryfit._ir.trace import Op, Parameter, Trace
from dryfit._serving.model.attention import appends_of, attention_of, mark_attention
from dryfit._serving.model.dataflow import Dataflow
from dryfit._serving.model.elementwise import fused_elementwise
from dryfit._serving.model.experts import experts_of
from dryfit._serving.model.projections import Placements, fused_projections
from dryfit._serving.model.served_model import Layer
from dryfit._serving.model.state import fixed_caches, mark_scans, state_of


class Block(NamedTuple):
    """One call of one of the decoder's numbered modules."""

    module: int
    decode: Sequence[Op]
    prefill: Sequence[Op]


class LayerReader:
    """Reads a trace's blocks in their order. A weight belongs to the first layer that has it."""

    def __init__(self, trace: Trace, decoder: Decoder, hidden_size: int, dtype: str) -> None:
        self._trace, self._decoder, self._hidden_size = trace, decoder, hidden_size
        self._recurrent_dtype = decoder.recurrent_dtype or dtype
        self.counted: set[Parameter] = set()

    def read(self, block: Block, held: Collection[Parameter]) -> Layer:
        flow = Dataflow(self._trace, block.decode, self._hidden_size)
        mark_attention(flow)
        appends = appends_of(flow)
        caches = fixed_caches(flow, appends)
        mark_scans(flow, caches)
        attention, experts = attention_of(flow, appends, self._decoder), experts_of(flow)
        places = Placements(flow, experts)
        layer = Layer(
            projections=fused_projections(flow, places, attention, self.counted),
            elementwise=fused_elementwise(flow, places),
            all_reduces=places.all_reduces(),
            attention=attention,
            experts=experts,
            state=state_of(flow, caches, block.prefill, self._recurrent_dtype),
        )
        own = {*held, *(node.weight for node in flow.nodes if node.weight)} - self.counted
        self.counted |= own
        return layer._replace(other_params=sum(weight.spec.numel for weight in own) - layer.params)
