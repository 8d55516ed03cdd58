"""Tensor parallelism as Megatron-LM lays it out: the placements of the weights, from which all others follow.

In each attention or MLP, the last linear layer is row-wise (sharded along the features that it sums over), and the
layers that feed it are column-wise (sharded along their outputs). The token embedding and the output head are sharded
along the vocabulary. The layers are found from the flow of data, and not from their names.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._ir.flops import product_of
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import frozen_parts, repeated_blocks
from dryfit._ir.trace import ENTER, EXIT, FORWARD_PHASES, Kernel, Trace
from dryfit._transform.editing import ceil_div
from dryfit._transform.placements.placement import REPLICATE, Placement, Shard, placement_of
from dryfit._transform.placements.propagation import distribute
from dryfit._transform.placements.token_exchange import TokenExchange
from dryfit._transform.weight_products import WeightUses, weight_uses
from dryfit._workload.mesh import Mesh

# Among the sources of a tensor, which are otherwise the indices of linear layers' ops.
_BLOCK_INPUT, _ATTENTION, _SCAN = -1, -2, -3
_VOCABULARY_TOLERANCE = 0.1  # padding makes one model's tables of tokens differ a little in length
_WHOLE_SCANS = (
    "Each GPU holds the state-space and linear-attention layers whole, with their states. An engine that splits them "
    "by heads needs less"
)
_NO_TOKENS = "--sequence-parallel has no effect: the blocks pass on no batch x tokens x features tensor to split"


class _Heads(NamedTuple):
    """The model's numbers of heads. Zero means that nothing tells."""

    query: int
    key_value: int


class _Sublayer(NamedTuple):
    """An attention or an MLP, by the indices of its linear layers' ops."""

    columns: list[int]
    row: int
    is_attention: bool


def tensor_parallel(trace: Trace, mesh: Mesh) -> Trace:
    """Return the trace of one rank of the mesh's tensor axis."""
    if frozen_parts(trace):
        raise WorkloadError(
            "Tensor parallelism is not modelled for a whole pipeline. Use fsdp, or pass the denoiser's folder."
        )
    tokens = TokenExchange(trace, mesh.group("tensor")) if trace.workload.sequence_parallel else None
    local = distribute(trace, weight_placements(trace, mesh.tensor), mesh.group("tensor"), tokens)
    if tokens and not tokens.has_scattered:
        local = replace(local, warnings=(*local.warnings, _NO_TOKENS))
    hidden = "split by tokens" if tokens and tokens.has_scattered else "whole"
    local = local.assuming(
        f"Tensor parallelism splits attention, MLPs, embeddings and the loss; the hidden state between them is {hidden}"
    )
    return local.assuming(_WHOLE_SCANS) if any(map(_scans, {op.kernel for op in trace.ops})) else local


def weight_placements(trace: Trace, degree: int) -> dict[int, Placement]:
    """Return the placements of the linear layers and embedding tables, by storage."""
    heads, uses = _checked_heads(trace, degree), weight_uses(trace)
    shards: dict[int, Shard] = {}
    for span in _block_spans(trace):
        for sublayer in _sublayers(trace, uses, span):
            for index, shard in _sublayer_shards(trace, uses, sublayer, heads, degree):
                shards.setdefault(uses.products[index].parameter, shard)
    if not shards:
        raise WorkloadError(
            f"{trace.workload.model} has no attention or MLP blocks for tensor parallelism to split. Use ddp or fsdp."
        )
    shards |= dict.fromkeys(_vocabulary_weights(trace, uses), Shard(0, degree))
    shards |= _bias_shards(trace, uses, shards)

    matrices = uses.tables.union(product.parameter for product in uses.products.values())
    placements: dict[int, Placement] = {trace.parameters[number].storage: REPLICATE for number in matrices}
    for number, shard in shards.items():
        _, spec, storage = trace.parameters[number]
        fitted = shard.moved_to(shard.dim, spec.shape[shard.dim])
        placements[storage] = placement_of(spec, (fitted,)) if fitted.parts > 1 else REPLICATE
    return placements


def _checked_heads(trace: Trace, degree: int) -> _Heads:
    """Return the numbers of heads, once it is clear that the ranks can share them evenly."""
    query, key_value = trace.facts.get("attention_heads", 0), trace.facts.get("key_value_heads", 0)
    if not query:
        fused = [kernel for kernel in {op.kernel for op in trace.ops} if kind_of(kernel) == "attention"]
        query, key_value = (math.gcd(*(k.tensor(name).shape[1] for k in fused)) for name in ("query", "key"))

    def misfit(ranks: int) -> str | None:
        if query % ranks:
            return f"{query} attention heads"
        return f"{key_value} key value heads" if key_value % ranks and ranks % key_value else None

    if heads := misfit(degree):
        possible = ", ".join(str(ranks) for ranks in range(1, max(query, key_value) + 1) if not misfit(ranks))
        raise WorkloadError(
            f"Tensor parallelism over {degree} GPUs does not divide the model's {heads}. Use a degree of {possible}."
        )
    return _Heads(query, key_value if query else 0)


def _block_spans(trace: Trace) -> Iterator[range]:
    """Yield the ops of each block's first call."""
    blocks, start = set(repeated_blocks(trace.modules)), 0
    for index, op in enumerate(trace.ops):
        if op.kernel.trait == "marker" and op.phase in FORWARD_PHASES and trace.module_of(op) in blocks:
            if op.kernel is ENTER:
                start = index
            elif op.kernel is EXIT and trace.ops[start].reads:
                blocks.remove(trace.module_of(op))
                yield range(start, index)


def _sublayers(trace: Trace, uses: WeightUses, span: range) -> Iterator[_Sublayer]:
    """Yield a block's attentions and MLPs. Each ends in a linear layer that only other linear layers lead up to."""
    sources, low_rank = _sources_of_linear_layers(trace, uses, span)

    def widens(index: int) -> bool:
        product = product_of(trace.ops[index].kernel)
        return product.n > product.k

    columns: set[int] = set()
    rows: set[int] = set()
    whole = low_rank | _layers_around_scans(sources)
    for row in reversed(sources):
        feeders = sources[row] - {_ATTENTION, _SCAN}
        if row in columns or row in whole or not feeders or _BLOCK_INPUT in feeders or not rows.isdisjoint(feeders):
            continue
        # A layer that another one turns into heads, or widens again, makes a latent, which every rank needs whole.
        is_attention = _ATTENTION in sources[row]
        latents = {source for feeder in feeders if is_attention or widens(feeder) for source in sources[feeder]}
        if own := sorted(feeders - latents):
            rows.add(row)
            columns.update(own)
            whole.update(other for other in sources if (sources[other] & latents) - {_BLOCK_INPUT})  # an indexer
            yield _Sublayer(own, row, is_attention)


def _layers_around_scans(sources: dict[int, frozenset[int]]) -> set[int]:
    """Return the linear layers that read a scan, and those before it that read other linear layers.

    None of them ends a sublayer, so the scan and its state are whole on every rank, as in transformers' own plans.
    """
    found = {row for row in sources if sources[row] & {_SCAN, _ATTENTION, _BLOCK_INPUT} == {_SCAN}}
    return found | {feeder for row in found for feeder in sources[row]}


def _sources_of_linear_layers(
    trace: Trace, uses: WeightUses, span: range
) -> tuple[dict[int, frozenset[int]], set[int]]:
    """Return the nearest linear layers that each one's input comes from, and the second halves of low-rank pairs.

    Such a half widens what another layer made with nothing but a cast in between, as in LoRA. An MLP has an activation.
    """
    of_storage: dict[int, frozenset[int]] = {trace.ops[span.start].reads[0]: frozenset({_BLOCK_INPUT})}
    unchanged_outputs: set[int] = set()
    sources, low_rank = {}, set()
    for index in span:
        op = trace.ops[index]
        if op.kernel.trait in ("marker", "view"):
            continue
        if product := uses.products.get(index):
            activation, shape = op.reads[product.activation_position], product_of(op.kernel)
            sources[index] = of_storage.get(activation, frozenset())
            if activation in unchanged_outputs and shape.n > shape.k:
                low_rank.add(index)
            found, is_unchanged = frozenset({index}), True
        else:
            found = frozenset({_ATTENTION} if _attends(op.kernel) else {_SCAN} if _scans(op.kernel) else ())
            for storage, spec in zip(op.reads, op.kernel.inputs, strict=True):
                if storage in of_storage and (spec.is_float or "complex" in spec.dtype):
                    found |= of_storage[storage]
            is_unchanged = op.kernel.name in ("aten._to_copy", "aten.clone") and op.reads[0] in unchanged_outputs
        for storage in op.writes:
            of_storage[storage] = found
            (unchanged_outputs.add if is_unchanged else unchanged_outputs.discard)(storage)
    return sources, low_rank


def _scans(kernel: Kernel) -> bool:
    return kind_of(kernel) == "scan"


def _attends(kernel: Kernel) -> bool:
    kind = kind_of(kernel)
    return kind == "attention" or (kind == "softmax" and len(kernel.inputs[0].shape) > 2)


def _sublayer_shards(
    trace: Trace, uses: WeightUses, sublayer: _Sublayer, heads: _Heads, degree: int
) -> Iterator[tuple[int, Shard]]:
    """Yield each linear layer's op with the shard of its weight."""
    yield sublayer.row, Shard(_weight_dim(trace, uses, sublayer.row, is_summed=True), degree)
    inner_width = product_of(trace.ops[sublayer.row].kernel).k
    for column in sublayer.columns:
        shard = Shard(_weight_dim(trace, uses, column, is_summed=False), degree)
        width = trace.parameters[uses.products[column].parameter].spec.shape[shard.dim]
        is_key_or_value = sublayer.is_attention and width < inner_width
        head_size = _head_size(trace, range(column, sublayer.row), width) if is_key_or_value else None
        if head_size and degree > width // head_size != 2 * heads.key_value:  # twice as many are a fused pair
            shard = shard._replace(inner=head_size)
        elif sublayer.is_attention and 0 < heads.key_value < degree and inner_width % heads.query == 0:
            shard = _with_whole_heads(shard, width, heads, inner_width // heads.query)
        elif (
            width > inner_width
            and width % inner_width == 0
            and _is_unstacked(trace, range(column, sublayer.row), width, inner_width)
        ):
            shard = shard._replace(outer=width // inner_width)
        yield column, shard


def _head_size(trace: Trace, span: range, width: int) -> int | None:
    """Return the size of the heads into which these ops first divide `width` features. It may differ by layer."""
    for op in trace.ops[span.start : span.stop]:
        if op.kernel.trait == "view" and len(op.kernel.outputs) == 1:
            before, after = op.kernel.inputs[0].shape, op.kernel.outputs[0].shape
            if len(before) == 3 and before[-1] == width and after[:-2] == before[:-1]:
                return after[-1]
    return None


def _is_unstacked(trace: Trace, span: range, width: int, inner_width: int) -> bool:
    """Whether these ops view `width` features as several projections in a row, each of which is sharded by itself."""
    views = (op.kernel for op in trace.ops[span.start : span.stop] if op.kernel.trait == "view")
    return any(
        (width // inner_width, inner_width) in zip(spec.shape, spec.strides, strict=True)
        for view in views
        if view.inputs[0].shape[-1:] == (width,)
        for spec in view.outputs
    )


def _weight_dim(trace: Trace, uses: WeightUses, index: int, *, is_summed: bool) -> int:
    """Return the dimension of a linear layer's parameter that the product sums over, or that its output keeps."""
    product = uses.products[index]
    operand, weight = trace.ops[index].kernel.inputs[product.weight_position], trace.parameters[product.parameter].spec
    is_right_factor = product.weight_position > product.activation_position
    dim = max(-2 if is_summed == is_right_factor else -1, -len(operand.shape))
    return max(
        range(len(weight.shape)),
        key=lambda own: (weight.strides[own] == operand.strides[dim], weight.shape[own] == operand.shape[dim]),
    )


def _with_whole_heads(shard: Shard, width: int, heads: _Heads, head_size: int) -> Shard:
    """Return a projection's shard when there are fewer key/value heads than ranks: each rank keeps a whole one."""
    fused_heads = heads.query + 2 * heads.key_value
    if width == heads.key_value * head_size:
        return shard._replace(inner=head_size)
    for fused, own in ((fused_heads, heads.query // shard.parts + 2), (2 * heads.key_value, 2)):
        if width == fused * head_size and fused != heads.query:
            return shard._replace(inner=head_size, extra_units=own - ceil_div(fused, shard.parts))
    return shard


def _vocabulary_weights(trace: Trace, uses: WeightUses) -> list[int]:
    """Return the token embeddings and the output head. Tables of positions and token types stay whole."""
    rows = {number: trace.parameters[number].spec.shape[0] for number in uses.tables | uses.heads}
    vocabulary = max((rows[number] for number in uses.heads or uses.tables), default=0)
    return [number for number in rows if math.isclose(rows[number], vocabulary, rel_tol=_VOCABULARY_TOLERANCE)]


def _bias_shards(trace: Trace, uses: WeightUses, shards: dict[int, Shard]) -> dict[int, Shard]:
    """Return the shards of the column-wise layers' biases, which torch names after their weights."""
    numbers = {parameter.name: number for number, parameter in enumerate(trace.parameters)}
    biases = {}
    for index, product in uses.products.items():
        name, shard = trace.parameters[product.parameter].name, shards.get(product.parameter)
        bias = numbers.pop(name.removesuffix("weight") + "bias", None) or numbers.pop(f"{name}_bias", None)
        if bias is not None and shard and shard.dim == _weight_dim(trace, uses, index, is_summed=False):
            biases[bias] = shard._replace(dim=len(trace.parameters[bias].spec.shape) - 1)
    return biases
