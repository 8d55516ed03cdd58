"""Reads a layer's attention from its kernel, or from the products around its softmax, and from how its cache grows."""

from typing import NamedTuple

from dryfit._ir.decoder_facts import Decoder
from dryfit._ir.flops import product_of
from dryfit._ir.kinds import kind_of
from dryfit._serving.model.dataflow import Dataflow, Node, having, operands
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
    """Give their roles to the products of attention that is not fused, and of an indexer."""
    for scores in having("mixing", flow.nodes):
        if scores.role != "mixing" or not _reads_cache(scores):
            continue
        after = scores.downstream()
        softmax = next((node for node in flow.nodes if node in after and kind_of(node.op.kernel) == "softmax"), None)
        weighted = [node for node in flow.nodes if softmax and node in softmax.downstream() and node.role == "mixing"]
        if weighted and _reads_cache(weighted[0]) and weighted[0] not in _before_choice(flow, after):
            scores.role = weighted[0].role = "attention"
        elif scores in _before_choice(flow, after):
            scores.role = "index"


def _reads_cache(node: Node) -> bool:
    return any(each.reads_cache for each in (node, *node.upstream()))


def _before_choice(flow: Dataflow, nodes: list[Node]) -> list[Node]:
    """Return what leads to the first top-k among these ops, if that picks tokens."""
    choice = next((node for node in flow.nodes if node.role == "choice" and node in nodes), None)
    return choice.upstream() if choice else []


def appends_of(flow: Dataflow) -> list[Append]:
    """Return the ops that add the token to a cache which attention or an indexer reads."""
    lengths = {sizes.context_tokens for sizes in _all_sizes(flow)}
    appends = []
    for node in flow.nodes:
        old = [spec for storage, spec in operands(node.op) if flow.is_cache(storage) and spec.is_float]
        if old and any(map(flow.is_cache, node.op.allocates)):
            new = node.op.kernel.outputs[0]
            grown = [size for size, was in zip(new.shape, old[0].shape, strict=False) if size == was + 1]
            if grown and grown[0] in lengths:
                appends.append(Append(node, (new.numel - old[0].numel) // flow.batch))
    return appends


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


def attention_of(flow: Dataflow, appends: list[Append], decoder: Decoder) -> Attention | None:
    """Return the layer's attention, as yet without its window."""
    if not (all_sizes := _all_sizes(flow)):
        return None
    place = flow.module_name(having("attention", flow.nodes)[0])
    if len(set(all_sizes)) > 1:
        raise Unreadable(f"{place} attends in several ways at once")
    heads, key_size, value_size, _ = all_sizes[0]
    own = [append for append in appends if not having("index", append.node.downstream())]
    cached = sum(append.elements for append in own)
    # Attention that runs twice on one cache, as differential attention does, is one kernel with wider values.
    attention = _with_indexer(Attention(heads, 1, key_size, value_size), flow, decoder)
    if latent := _latent_projection(flow, own):
        rank = product_of(latent.op.kernel).k
        if cached < heads * (key_size + value_size):
            return attention._replace(latent_size=cached, rotary_size=cached - rank)
        # An older transformers caches the expanded keys and values, where engines keep what they were made of.
        rotary_size = key_size + value_size - product_of(latent.op.kernel).n // heads
        return attention._replace(latent_size=rank + rotary_size, rotary_size=rotary_size)
    if not own:
        return attention._replace(kv_heads=_shared_heads(flow, place), shares_cache=True)
    kv_heads, rest = divmod(cached, key_size + value_size)
    if rest or not kv_heads or heads % kv_heads:
        raise Unreadable(f"{place} caches {cached:,} numbers for a token, which are no whole keys and values")
    return attention._replace(kv_heads=kv_heads)


def _latent_projection(flow: Dataflow, appends: list[Append]) -> Node | None:
    """Return the product that expands a small vector, which another product made, to all heads' keys and values."""
    for append in appends:
        for node in having("projection", append.node.downstream()):
            return node
    for append in appends:
        for node in having("projection", append.node.upstream()):
            is_second = having("projection", node.upstream()) and flow.stream().isdisjoint(node.sources)
            if is_second and product_of(node.op.kernel).k < flow.hidden_size:
                return node
    return None


def _shared_heads(flow: Dataflow, place: str) -> int:
    """Return the heads of the earlier layer's cache that this one reads."""
    first = having("attention", flow.nodes)[0]
    for node in (*first.upstream(), first):
        for storage, spec in operands(node.op):
            if flow.is_cache(storage) and len(spec.shape) >= 4:
                return spec.shape[1]
    raise Unreadable(f"{place} keeps no cache that grows by a token at a time")


def _with_indexer(attention: Attention, flow: Dataflow, decoder: Decoder) -> Attention:
    if indexers := having("index", flow.nodes):
        if decoder.selected_tokens is None:
            raise Unreadable(f"{flow.module_name(indexers[0])} picks tokens, and the config does not say how many")
        scores = product_of(indexers[0].op.kernel)
        attention = attention._replace(index_heads=scores.count * scores.m // flow.batch, index_size=scores.k)
    # A layer without an indexer reads the tokens that an earlier one picked.
    return attention._replace(selected_tokens=decoder.selected_tokens)
