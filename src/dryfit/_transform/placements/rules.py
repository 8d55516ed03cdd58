"""For each operator, the dimensions along which its work can be divided.

A rule labels the operands' dimensions as einsum does: a matrix product is (m, k), (k, n) -> (m, n). Dimensions with
the same label are sharded together, and a sharded label that an output lacks makes that output a partial sum. A
dimension labelled None must be whole.
"""

import re
from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import NamedTuple

from dryfit._ir.flops import factor_positions
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Kernel, TensorSpec

Label = int | str
Labels = tuple[Label | None, ...]


class Rule(NamedTuple):
    """The labels of each operand. One that takes no part in the work, such as a random seed, has None instead."""

    inputs: Sequence[Labels | None]
    outputs: Sequence[Labels | None]
    addends: tuple[int, ...] = ()  # inputs that may all be partial sums, which makes the output one
    factors: tuple[int, ...] = ()  # inputs of which one may be a partial sum
    row_label: Label | None = None  # if it is sharded, the ranks all-reduce `row_statistics` numbers for each row
    row_statistics: int = 0


_ADDENDS = {
    **dict.fromkeys(("add", "sub"), (0, 1)),
    **dict.fromkeys(("index_add", "index_copy", "scatter_add"), (0, 2)),
    "where": (1, 2),
}
_FACTORS = {
    "mul": (0, 1),
    **dict.fromkeys(("div", "neg", "clone", "_to_copy", "masked_fill", "sum", "mean"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather"), (0,)),
}
# A softmax needs each row's maximum and sum. A cross-entropy's backward knows its row sums from the labels.
_ROW_STATISTICS = {"_softmax": 2, "_safe_softmax": 2, "_log_softmax": 2, "_softmax_backward_data": 1}


def rule_of(kernel: Kernel) -> Rule | None:
    """Return the rule for a kernel, or None for an operator that has none."""
    name = _short_name(kernel)
    make = _rule_by_name(name) or _rule_by_kind(kernel)
    rule = make(kernel) if make and kernel.inputs and kernel.outputs else None
    if rule is None or not _labels_every_dimension(rule, kernel):
        return None
    if not kernel.outputs[0].is_float or kernel.arguments.get("rounding_mode"):
        return rule
    return rule._replace(addends=rule.addends or _ADDENDS.get(name, ()), factors=_FACTORS.get(name, ()))


def replicated_rule(kernel: Kernel) -> Rule:
    """Return the rule that is right for any operator: every rank runs it whole."""
    return _labelled(kernel, _whole)


def makes_any_slice(kernel: Kernel) -> bool:
    """Whether a rank can make any slice of the output by itself, so that the output's reader may place it."""
    return kind_of(kernel) == "fill" or "empty" in kernel.name or kernel.name == "aten.embedding_dense_backward"


def maps_elements(kernel: Kernel) -> bool:
    """Whether each element of the one output comes from the same element of the one input, as in a cast."""
    is_pointwise = kernel.trait == "pointwise" or kernel.name in ("aten._to_copy", "aten.clone")
    return is_pointwise and len(kernel.inputs) == len(kernel.outputs) == 1


def reads_only_shapes(kernel: Kernel) -> bool:
    """Whether the result is the same whatever the inputs hold."""
    return kernel.name.startswith("aten.new_") or kernel.name.endswith("_like")


def _labels_every_dimension(rule: Rule, kernel: Kernel) -> bool:
    """Whether a rule suits this overload of its operator, which may have an `out` tensor or operands of other ranks."""
    if (len(rule.inputs), len(rule.outputs)) != (len(kernel.inputs), len(kernel.outputs)):
        return False
    operands = zip((*rule.inputs, *rule.outputs), kernel.inputs + kernel.outputs, strict=True)
    return all(labels is None or len(labels) == len(spec.shape) for labels, spec in operands)


def _short_name(kernel: Kernel) -> str:
    return kernel.name.removeprefix("aten.").removesuffix("_")


def _labelled(kernel: Kernel, labels_of: Callable[[TensorSpec], Labels | None]) -> Rule:
    return Rule([labels_of(spec) for spec in kernel.inputs], [labels_of(spec) for spec in kernel.outputs])


def _whole(spec: TensorSpec) -> Labels:
    return (None,) * len(spec.shape)


def _from_the_right(spec: TensorSpec) -> Labels:
    return tuple(range(-len(spec.shape), 0))


def _dims_of(kernel: Kernel, rank: int, default: int | None = None) -> set[int]:
    """Return the dimensions that the `dim` or `dims` argument names. Naming none means all."""
    named = kernel.arguments.get("dim", kernel.arguments.get("dims", default))
    dims = [named] if isinstance(named, int) else named or range(rank)
    return {dim % max(rank, 1) for dim in dims}


def _all_but(kernel: Kernel, rank: int, whole_dims: Container[int]) -> Rule:
    """Return a rule that shards operands of this rank alike, except along `whole_dims`. The others are whole."""
    labels = tuple(None if dim in whole_dims else dim for dim in range(rank))
    return _labelled(kernel, lambda spec: labels if len(spec.shape) == rank else _whole(spec))


def _pointwise(kernel: Kernel) -> Rule | None:
    shape = kernel.outputs[0].shape
    for spec in kernel.inputs + kernel.outputs:
        sizes = zip(spec.shape[::-1], shape[::-1], strict=False)
        if spec.numel and (len(spec.shape) > len(shape) or any(own not in (1, size) for own, size in sizes)):
            return None
    return _labelled(kernel, _from_the_right)


def _factory(kernel: Kernel) -> Rule:
    return Rule([None] * len(kernel.inputs), [_whole(spec) for spec in kernel.outputs])


def _reduction(kernel: Kernel) -> Rule:
    rank = len(kernel.inputs[0].shape)
    reduced = _dims_of(kernel, rank)
    kept = tuple(None if dim in reduced else dim for dim in range(rank))
    dropped = tuple(label for label in kept if label is not None)
    source = tuple(range(rank)) if _short_name(kernel) in ("sum", "mean") else kept
    return Rule(
        [source, *map(_whole, kernel.inputs[1:])],
        [kept if len(spec.shape) == rank else dropped for spec in kernel.outputs],
    )


def _along_dims(kernel: Kernel) -> Rule:
    rank = len(kernel.inputs[0].shape)
    return _all_but(kernel, rank, _dims_of(kernel, rank))


def _matrices(kernel: Kernel) -> Rule:
    rank = len(kernel.outputs[0].shape)
    return _all_but(kernel, rank, (rank - 2, rank - 1))


def _joining(kernel: Kernel) -> Rule:
    """Pieces that are joined along a sharded dimension are those of a fused projection: each is sharded by itself."""
    return _all_but(kernel, len(kernel.outputs[0].shape), ())


def _new_dimension(kernel: Kernel) -> Rule:
    rank = len(kernel.outputs[0].shape)
    (added,) = _dims_of(kernel, rank, default=0)
    labels = tuple(dim for dim in range(rank) if dim != added)
    return Rule([labels] * len(kernel.inputs), [(*labels[:added], None, *labels[added:])])


def _resizing(kernel: Kernel) -> Rule:
    """Padding and repeating leave alone the dimensions whose size they keep."""
    before, after = kernel.inputs[0].shape, kernel.outputs[0].shape
    kept = {dim for dim in range(-min(len(before), len(after)), 0) if before[dim] == after[dim]}
    return _labelled(kernel, lambda spec: tuple(dim if dim in kept else None for dim in _from_the_right(spec)))


def _pooling(kernel: Kernel) -> Rule:
    rank = len(kernel.inputs[0].shape)
    return _all_but(kernel, rank, range(min(2, rank - 2), rank))


def _softmax(kernel: Kernel) -> Rule:
    rank = len(kernel.inputs[0].shape)
    statistics = _ROW_STATISTICS.get(_short_name(kernel), 0)
    return _all_but(kernel, rank, ())._replace(row_label=min(_dims_of(kernel, rank)), row_statistics=statistics)


def _layer_norm(kernel: Kernel) -> Rule:
    rank = len(kernel.inputs[0].shape)
    return _all_but(kernel, rank, range(rank - len(kernel.arguments.get("normalized_shape", range(rank))), rank))


def _batch_norm(kernel: Kernel) -> Rule:
    def labels_of(spec: TensorSpec) -> Labels | None:
        if not spec.is_float:
            return None
        return ("channel",) if len(spec.shape) == 1 else (None, "channel", *_whole(spec)[2:])

    return _labelled(kernel, labels_of)


def _product(kernel: Kernel) -> Rule | None:
    positions, output = factor_positions(kernel), kernel.outputs[0]
    if positions is None or any(len(kernel.inputs[position].shape) < 2 for position in positions):
        return None
    ranks = [len(kernel.inputs[position].shape) for position in positions]
    # The groups of a grouped product lie along one dimension, at offsets that only the whole of it can follow.
    ragged = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}.get((ranks[0], ranks[1])) if "offs" in kernel.input_names else None

    def labels(rank: int, *matrix: str) -> Labels:
        batch = None if ragged else "batch"
        return (batch, *(None if label == ragged else label for label in matrix))[-rank:] if rank else ()

    inputs = [_whole(spec) for spec in kernel.inputs]
    if positions[0] == 1:  # what is added to the product
        inputs[0] = labels(len(kernel.inputs[0].shape), "m", "n")
    inputs[positions[0]], inputs[positions[1]] = labels(ranks[0], "m", "k"), labels(ranks[1], "k", "n")
    return Rule(inputs, [labels(len(output.shape), "m", "n")])


def _attention(kernel: Kernel) -> Rule:
    return _labelled(kernel, lambda spec: ("batch", "head", *_whole(spec)[2:]) if len(spec.shape) > 2 else None)


def _convolution(kernel: Kernel) -> Rule:
    image, weight = kernel.tensor("input"), kernel.tensor("weight")
    is_depthwise = kernel.arguments.get("groups") == image.shape[1] and not kernel.arguments.get("transposed")
    channel = "channel" if is_depthwise else None
    of_image, of_weight = ("batch", channel, *_whole(image)[2:]), (channel, *_whole(weight)[1:])
    inputs = [{"weight": of_weight, "bias": (channel,)}.get(name, of_image) for name in kernel.input_names]
    if "output_mask" not in kernel.arguments:
        return Rule(inputs, [of_image])
    gradients: list[Labels] = [of_image, of_weight, (channel,)]
    if len(kernel.outputs) < len(gradients):
        gradients = [own for own, wanted in zip(gradients, kernel.arguments["output_mask"], strict=True) if wanted]
    return Rule(inputs, gradients)


def _causal_convolution(kernel: Kernel) -> Rule:
    by_rank: dict[int, Labels] = {1: ("channel",), 2: ("channel", None), 3: ("batch", "channel", None)}
    return _labelled(kernel, lambda spec: by_rank.get(len(spec.shape)))


def _embedding(kernel: Kernel) -> Rule:
    """A rank looks up the rows that it has and gives zeros for the others, so the vocabulary is summed over."""
    tokens = _from_the_right(kernel.inputs[1])
    return Rule([("vocabulary", "feature"), tokens], [(*tokens, "feature")])


def _embedding_backward(kernel: Kernel) -> Rule:
    tokens = _from_the_right(kernel.inputs[1])
    return Rule([(*tokens, "feature"), tokens], [(None, "feature")])


def _nll_loss(kernel: Kernel) -> Rule:
    scores = (None, "class")[-len(kernel.tensor("self").shape) :]
    named = {"self": scores, "weight": ("class",)}
    inputs = [named.get(name, _whole(spec)) for name, spec in zip(kernel.input_names, kernel.inputs, strict=True)]
    if kernel.name.endswith("backward"):
        return Rule(inputs, [scores])
    return Rule(inputs, [None, None], row_label="class", row_statistics=1)  # one rank has each target's score


def _cross_entropy(kernel: Kernel) -> Rule:
    """A fused loss over a sharded vocabulary all-reduces each row's maximum, its sum and its target's score."""
    rule = _labelled(kernel, lambda spec: ("row", "class") if len(spec.shape) == 2 else ("row",))
    if kernel.name.endswith("backward"):
        return rule
    return rule._replace(outputs=[None, *rule.outputs[1:]], row_label="class", row_statistics=3)


def _indexing(kernel: Kernel) -> Rule | None:
    """A trace does not say which dimensions are indexed, so this finds the first that explain the shapes."""
    source, is_write = kernel.inputs[0], "values" in kernel.input_names
    picked = kernel.tensor("values") if is_write else kernel.outputs[0]
    indices = [spec for name, spec in zip(kernel.input_names, kernel.inputs, strict=True) if name == "indices"]
    indexed = sum(len(spec.shape) if spec.dtype == "bool" else 1 for spec in indices)
    index_rank = max((1 if spec.dtype == "bool" else len(spec.shape) for spec in indices), default=0)
    for first in range(len(source.shape) - indexed + 1):
        before, after = range(first), range(first + indexed, len(source.shape))
        dims = (*before, *[None] * index_rank, *after)
        sizes = zip(dims[::-1], picked.shape[::-1], strict=False)
        fits = all(dim is None or size == source.shape[dim] or (is_write and size == 1) for dim, size in sizes)
        if fits and len(picked.shape) <= len(dims):
            of_source, of_picked = (*before, *[None] * indexed, *after), dims[len(dims) - len(picked.shape) :]
            inputs = [of_source, *map(_whole, indices)]
            if is_write:
                return Rule([*inputs, of_picked], [of_source], addends=(0, len(inputs)))
            return Rule(inputs, [of_picked])
    return None


_MakeRule = Callable[[Kernel], Rule | None]
# Matched against the whole name, without its namespace and without the underscore of an in-place op.
_RULES_BY_NAME: dict[str, _MakeRule] = {
    r"new_(empty|empty_strided|zeros|ones|full)": _factory,
    r"_to_copy|clone|copy|\w+_like|zero|fill|bernoulli|normal|uniform|exponential": _pointwise,
    r"sum|mean|a?max|a?min|arg(max|min)|any|all|prod|(var|std)(_mean)?|logsumexp|linalg_vector_norm": _reduction,
    r"cum(sum|prod|max|min)|logcumsumexp|sort|topk|flip|roll|gather|scatter(_add|_reduce)?|glu(_backward)?"
    r"|index_(select|add|copy|fill)": _along_dims,
    r"tri[lu]|linalg_solve_triangular": _matrices,
    r"cat|slice_backward|slice_scatter": _joining,
    r"stack|select_backward": _new_dimension,
    r"constant_pad_nd|(reflection|replication)_pad[123]d|repeat": _resizing,
    r"\w*(pool[123]d|upsample_)\w*": _pooling,
    r"_(log_|safe_)?softmax(_backward_data)?": _softmax,
    r"(native_layer|_fused_rms)_norm(_backward)?": _layer_norm,
    r"(native|cudnn)_batch_norm(_backward)?": _batch_norm,
    r"convolution(_backward)?": _convolution,
    r"dryfit\.causal_conv(_backward|_step)?": _causal_convolution,
    r"embedding": _embedding,
    r"embedding_dense_backward": _embedding_backward,
    r"nll_loss_(forward|backward)": _nll_loss,
    r"dryfit\.cross_entropy(_backward)?": _cross_entropy,
    r"(_unsafe_)?index(_put)?|_index_put_impl": _indexing,
}
_RULES_BY_KIND: dict[str, _MakeRule] = {"elementwise": _pointwise, "matmul": _product, "attention": _attention}


@cache
def _rule_by_name(name: str) -> _MakeRule | None:
    return next((make for pattern, make in _RULES_BY_NAME.items() if re.fullmatch(pattern, name)), None)


def _rule_by_kind(kernel: Kernel) -> _MakeRule | None:
    return _RULES_BY_KIND.get(kind_of(kernel))
