"""Adds up the kernels of the layers on one rank, and tabulates them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dryfit._serving.formats import weight_format
from dryfit._serving.model.served_model import Layer, ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.sharding import local_head, local_layer
from dryfit._serving.step import Chunk
from dryfit._serving.timing.card import Card
from dryfit._serving.timing.curves import TOKENS, Curve, Seconds
from dryfit._serving.timing.host import launches_of
from dryfit._serving.timing.kernels import compute_bits
from dryfit._serving.timing.links import all_reduce_seconds, exchange_seconds
from dryfit._serving.timing.products import experts_seconds, projection_seconds
from dryfit._serving.timing.sequences import Reading, SequenceCosts, attention_costs, pairs_within, scan_costs
from dryfit._workload.mesh import Group

_ACTIVATION_BYTES = 2
_SAMPLER_BYTES = 20  # for each logit: a copy to fp32, a softmax and a draw
_SAMPLER_KERNELS = 12  # with those that prepare the next step's input


class Stage(NamedTuple):
    """The costs of one pipeline stage, or of the whole model."""

    by_tokens: Curve  # all that treats each token alike
    by_samples: Curve  # the head and the sampler
    sequences: SequenceCosts
    eager_launches: float
    piecewise_launches: float

    def gpu_seconds(self, tokens: int, decodes: int, context_tokens: float, chunks: Sequence[Chunk]) -> float:
        launch_seconds, decode_seconds, prompt_token_seconds, readings = self.sequences
        seconds = self.by_tokens(tokens) + self.by_samples(decodes + len(chunks))
        if decodes:
            for reach, token_seconds, _, _ in readings:
                decode_seconds += token_seconds * (context_tokens if context_tokens < reach else reach)
            seconds += launch_seconds + decodes * decode_seconds
        if chunks:
            seconds += launch_seconds
        for new, cached in chunks:
            seconds += new * prompt_token_seconds
            for reach, _, pair_seconds, cached_token_seconds in readings:
                pairs = pairs_within(cached + new, reach) - pairs_within(cached, reach)
                seconds += pairs * pair_seconds + min(cached, reach) * cached_token_seconds
        return seconds


def stage_of(layers: Mapping[Layer, int], has_head: bool, model: ServedModel, replica: Replica, card: Card) -> Stage:
    """Tabulate a stage, which has so many of each of these undivided layers."""
    hidden_bytes = model.hidden_size * _ACTIVATION_BYTES
    all_reduce = all_reduce_seconds(hidden_bytes, replica, card)
    neighbours = Group(("pipeline",), min(replica.pipeline, 2), 1)
    by_tokens = all_reduce + exchange_seconds("send_receive", 2 * hidden_bytes // replica.tensor, neighbours, card)
    sequences: Counter[SequenceCosts] = Counter()
    launches = np.zeros(2)
    for whole, count in layers.items():
        layer = local_layer(whole, replica)
        seconds = layer.all_reduces * all_reduce + _elementwise_seconds(layer, card)
        formats = [weight_format(projection.part, model, replica) for projection in layer.projections]
        for projection, weights in zip(layer.projections, formats, strict=True):
            seconds += projection_seconds(projection, weights, card)
        if layer.experts and whole.experts:
            experts = layer.experts._replace(total=whole.experts.total, chosen=whole.experts.chosen)
            seconds += experts_seconds(experts, weight_format("experts", model, replica), replica, card)
        if layer.attention:
            sequences[attention_costs(layer.attention, replica, card)] += count
        if layer.state:
            sequences[scan_costs(layer.state, card)] += count
        quantized_inputs = sum(compute_bits(weights) < 16 for weights in formats)
        launches += count * np.array(launches_of(layer, quantized_inputs))
        by_tokens += count * seconds
    by_samples = _head_seconds(model, replica, card) if has_head else np.zeros_like(TOKENS)
    return Stage(Curve(by_tokens), Curve(by_samples), _summed(sequences), *launches.tolist())


def _elementwise_seconds(layer: Layer, card: Card) -> Seconds:
    token_bytes = sum(kernel.elements for kernel in layer.elementwise) * _ACTIVATION_BYTES
    return len(layer.elementwise) * card.kernel_seconds + TOKENS * token_bytes * card.byte_seconds


def _head_seconds(model: ServedModel, replica: Replica, card: Card) -> Seconds:
    """Only the positions that are sampled pass through the head. Every rank then gathers all of their logits."""
    logits = model.head.outputs
    product = projection_seconds(local_head(model, replica), weight_format("head", model, replica), card)
    gather = exchange_seconds("all_gather", logits * _ACTIVATION_BYTES, Group(("tensor",), replica.tensor, 1), card)
    sampled_bytes = TOKENS * logits * _SAMPLER_BYTES
    return product + gather + _SAMPLER_KERNELS * card.kernel_seconds + sampled_bytes * card.byte_seconds


def _summed(layers: Mapping[SequenceCosts, int]) -> SequenceCosts:
    totals = np.zeros(3)
    by_reach: dict[float, Seconds] = {}
    for costs, count in layers.items():
        totals += count * np.array(costs[:3])
        for reach, *seconds in costs.readings:
            by_reach[reach] = by_reach.get(reach, 0) + count * np.array(seconds)
    launch, decode, prompt_token = totals.tolist()
    readings = tuple(Reading(reach, *seconds.tolist()) for reach, seconds in by_reach.items())
    return SequenceCosts(launch, decode, prompt_token, readings)
