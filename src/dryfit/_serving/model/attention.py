"""Reads a layer's attention from its kernel, or from the products around its softmax, and from how its cache grows."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dryfit._ir.flops import product_of
from dryfit._ir.kinds import kind_of
from dryfit._serving.model.dataflow import Dataflow, Node, having
from dryfit._serving.model.served_model import Attention
from dryfit._serving.model.unreadable import Unreadable


class _Sizes(NamedTuple):
    heads: int
    key_size: int
    value_size: int
    context_tokens: int


class Append(NamedTuple):
    """An op that makes a cache tensor one token longer."""

    node: Node
    elements: int


def mark_attention(flow: Dataflow) -> None:
    """Give their roles to the two products of attention that is not fused, and to an indexer's product."""
    for scores in having("mixing", flow.nodes):
        if scores.role != "mixing" or not flow.caches_multiplied(scores):
            continue
        after = flow.in_order(scores.downstream())
        softmax = next((node for node in after if kind_of(node.op.kernel) == "softmax"), None)
        weighted = having("mixing", flow.in_order(softmax.downstream())) if softmax else []
        choices = having("choice", after)
        if choices and (not weighted or weighted[0] in choices[0].upstream()):
            scores.role = "index"
        elif weighted:
            scores.role = weighted[0].role = "attention"


def appends_of(flow: Dataflow) -> list[Append]:
    """Return the ops that add the token to the keys and values, or to what those are made of."""
    lengths = {sizes.context_tokens for sizes in _all_sizes(flow)}
    appends = []
    for node in flow.nodes:
        old = next(iter(flow.cache_reads([node]).values()), None)
        if old and any(map(flow.is_cache, node.op.allocates)) and not _serves_only_indexer(node):
            new = node.op.kernel.outputs[0]
            if any(size == was + 1 and size in lengths for size, was in zip(new.shape, old.shape, strict=False)):
                appends.append(Append(node, (new.numel - old.numel) // flow.batch))
    return appends


def _serves_only_indexer(node: Node) -> bool:
    roles = {each.role for each in node.downstream()}
    return "index" in roles and "attention" not in roles


def _all_sizes(flow: Dataflow) -> list[_Sizes]:
    found, nodes = [], iter(having("attention", flow.nodes))
    for node in nodes:
        kernel = node.op.kernel
        if kind_of(kernel) == "attention":
            query, key, value = (kernel.tensor(name).shape for name in ("query", "key", "value"))
            found.append(_Sizes(query[1] * query[2], query[3], value[3], key[2]))
        else:
            scores, values = product_of(kernel), product_of(next(nodes).op.kernel)
            found.append(_Sizes(scores.count * scores.m // flow.batch, scores.k, values.n, scores.n))
    return found


def attention_of(flow: Dataflow, appends: Sequence[Append], earlier: Mapping[int, Attention]) -> Attention | None:
    """Return the layer's attention, as yet without its window. `earlier` holds other layers', by their caches."""
    if not (all_sizes := _all_sizes(flow)):
        return None
    cores = having("attention", flow.nodes)
    place = flow.module_name(cores[0])
    if len(all_sizes) > 1:
        raise Unreadable(f"{place} attends more than once, which no engine's kernel does")
    sizes = all_sizes[0]
    attention = Attention(sizes.heads, 1, sizes.key_size, sizes.value_size)
    if not appends:
        before = (each for core in cores for node in (core, *core.upstream()) for each in node.with_upstream())
        owner = next((earlier[storage] for storage in flow.cache_reads(before) if storage in earlier), None)
        if owner is None:
            raise Unreadable(f"{place} has a compressed or fixed cache, which does not grow by one entry for a token")
        attention = owner._replace(heads=sizes.heads, index_heads=0, index_size=0, shares_cache=True)
    elif expansion := _expansion(flow, appends, sizes):
        attention = _as_latent(attention, expansion, sum(append.elements for append in appends))
    else:
        cached = sum(append.elements for append in appends)
        kv_heads, rest = divmod(cached, sizes.key_size + sizes.value_size)
        if rest or not kv_heads or sizes.heads % kv_heads:
            raise Unreadable(f"{place} caches {cached:,} numbers for a token, which are no whole keys and values")
        attention = attention._replace(kv_heads=kv_heads)
    return _with_indexer(attention, flow, sizes.context_tokens)


def _expansion(flow: Dataflow, appends: Sequence[Append], sizes: _Sizes) -> Node | None:
    """Return the product that makes all heads' keys and values of a small vector, which another product made."""
    stream = flow.stream()
    after = [node for append in appends for node in having("projection", append.node.downstream())]
    before = [node for append in appends for node in having("projection", append.node.upstream())]
    for node in (*after, *(node for node in before if stream.isdisjoint(node.sources) and not node.reads_input)):
        if product_of(node.op.kernel).n > sizes.heads * sizes.value_size:
            return node
    return None


def _as_latent(attention: Attention, expansion: Node, cached: int) -> Attention:
    product, head_size = product_of(expansion.op.kernel), attention.key_size + attention.value_size
    # An older transformers caches the expanded keys and values, where engines keep what they were made of.
    is_expanded = cached == attention.heads * head_size
    rotary_size = head_size - product.n // attention.heads if is_expanded else cached - product.k
    return attention._replace(latent_size=product.k + rotary_size, rotary_size=rotary_size)


def _with_indexer(attention: Attention, flow: Dataflow, context_tokens: int) -> Attention:
    if not (indexers := having("index", flow.nodes)):
        return attention
    scores = product_of(indexers[0].op.kernel)
    # An indexer that pools several tokens in one key stores and reads what a narrower key for each token would.
    pooled_tokens = math.ceil(context_tokens / scores.n)
    heads = scores.count * scores.m // flow.batch
    return attention._replace(index_heads=heads, index_size=math.ceil(scores.k / pooled_tokens))
