"""Reads a generation's trace as a served model: finds its layers, its head and what is only loaded."""

from collections.abc import Sequence

from dryfit._ir.decoder_facts import Decoder, Window
from dryfit._ir.flops import factor_positions, product_of
from dryfit._ir.folding import NotFoldable, Repeat, module_multiples, repeats_of
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import parameters_under
from dryfit._ir.quantization_facts import Pretrained, pretrained_models
from dryfit._ir.trace import ENTER, EXIT, Op, Parameter, Phase, Trace
from dryfit._serving.model.layer import Block, LayerReader
from dryfit._serving.model.served_model import Layer, Projection, ServedModel
from dryfit._serving.model.unreadable import Unreadable


def model_in(trace: Trace, decoder: Decoder) -> ServedModel:
    """Return the model that this trace generated with. A folded trace that hides anything raises NotFoldable."""
    blocks, before, after = _blocks(trace)
    weights = {parameter.storage: parameter for parameter in trace.parameters}
    tables = list(dict.fromkeys(weights[op.reads[0]] for op in before if _looks_up(op) and op.reads[0] in weights))
    *closing, (head_op, head) = _weight_products(after, weights) or [(None, None)]
    if head_op is None or head is None or not tables:
        raise Unreadable("it does not turn tokens into scores for the next token")
    sizes = product_of(head_op.kernel)
    if _decoded_tokens(trace, before) != 1:
        raise Unreadable("it keeps no cache, or decodes several sequences for a prompt")
    hidden_size = trace.calls[blocks[0].decode[0].call].input_shapes[0][-1]
    dtype = head.spec.dtype if decoder.states_dtype or head.spec.dtype != "float32" else "bfloat16"

    reader, held = LayerReader(trace, decoder, hidden_size, dtype), parameters_under(trace.modules)
    layers = [reader.read(block, [trace.parameters[number] for number in held[block.module]]) for block in blocks]
    layers = _with_windows(_unfolded(trace, blocks, layers), decoder.windows)
    opening = _weight_products(before, weights)
    layers[0] = layers[0]._replace(projections=(*_unsplit(opening, reader.counted), *layers[0].projections))
    layers[-1] = layers[-1]._replace(projections=(*layers[-1].projections, *_unsplit(closing, reader.counted)))

    embeddings = {table for table in tables if 2 * table.spec.shape[0] > sizes.n or table in (tables[0], head)}
    embeddings -= reader.counted
    read = {weights[storage] for op in (*before, *after) for storage in op.reads if storage in weights}
    rest = set(trace.parameters) - reader.counted - embeddings - {head}
    checkpoint = next((part for part in pretrained_models(trace) if part.quantization), Pretrained())
    return ServedModel(
        name=trace.workload.model,
        model_type=decoder.model_type,
        layers=_sharing_equals(layers),
        hidden_size=hidden_size,
        head=Projection("head", sizes.k, head.spec.numel // sizes.k, "outputs", names=(trace.module_name(head_op),)),
        embedding_params=sum(table.spec.numel for table in embeddings),
        is_tied=head in embeddings,
        other_params=_params(trace, rest & read),
        tower_params=_params(trace, rest - read),
        context_tokens=decoder.scaled_context_tokens or _context_tokens(trace),
        dtype=dtype,
        quantization=checkpoint.quantization or {},
        renamed=checkpoint.renamed,
    )


def _blocks(trace: Trace) -> tuple[list[Block], list[Op], list[Op]]:
    """Return the decode step's blocks, and its other ops: those up to the last block, and those after it."""
    calls, before, after = _numbered_calls(trace, "first_decode")
    if not calls:
        raise Unreadable("it has no list of layers")
    for op in (*before, *after):
        if kind_of(op.kernel) in ("attention", "scan", "rnn", "convolution"):
            raise Unreadable(f"{trace.module_name(op)} runs {op.kernel.name} outside the model's layers")
    prefills = {trace.module_of(ops[0]): ops for ops in _numbered_calls(trace, "prefill")[0]}
    modules = [trace.module_of(ops[0]) for ops in calls]
    return (
        [Block(module, ops, prefills.get(module, ())) for module, ops in zip(modules, calls, strict=True)],
        before,
        after,
    )


def _numbered_calls(trace: Trace, phase: Phase) -> tuple[list[list[Op]], list[Op], list[Op]]:
    """Divide a phase's ops among the outermost calls of numbered modules that have modules inside."""
    parents = {module.parent for module in trace.modules}
    calls: list[list[Op]] = []
    before: list[Op] = []
    after: list[Op] = []
    is_inside = False
    for op in (op for op in trace.ops if op.phase == phase):
        is_entry = not is_inside and op.kernel.name == ENTER.name and trace.module_of(op) in parents
        if is_entry and trace.module_name(op).rpartition(".")[2].isdigit():
            calls.append([])
            before, after, is_inside = before + after, [], True
        (calls[-1] if is_inside else after).append(op)
        if is_inside and op.kernel.name == EXIT.name and op.call == calls[-1][0].call:
            is_inside = False
    return calls, before, after


def _looks_up(op: Op) -> bool:
    return op.kernel.name == "aten.embedding"


def _decoded_tokens(trace: Trace, ops: Sequence[Op]) -> float:
    return next(op.kernel.inputs[1].numel for op in ops if _looks_up(op)) / trace.workload.micro_batch


def _weight_products(ops: Sequence[Op], weights: dict[int, Parameter]) -> list[tuple[Op, Parameter]]:
    weights, products = dict(weights), []
    for op in ops:
        if positions := factor_positions(op.kernel):
            products += [(op, weights[op.reads[at]]) for at in positions if op.reads[at] in weights][-1:]
        elif op.kernel.name == "aten._to_copy" and op.reads[0] in weights:
            weights[op.writes[0]] = weights[op.reads[0]]
    return products


def _unsplit(products: Sequence[tuple[Op, Parameter]], counted: set[Parameter]) -> list[Projection]:
    """Return products outside the layers, such as one that widens the embeddings. Every rank runs them whole."""
    projections = []
    for op, weight in products:
        inputs, names = product_of(op.kernel).k, (weight.name.removesuffix(".weight"),)
        projections.append(Projection("mlp", inputs, weight.spec.numel // inputs, "none", 0, names, weight in counted))
        counted.add(weight)
    return projections


def _unfolded(trace: Trace, blocks: Sequence[Block], layers: list[Layer]) -> list[Layer]:
    names = [trace.modules[block.module].name for block in blocks]
    repeats = [repeat for repeat in repeats_of(trace) if any(name.startswith(repeat.prefix) for name in names)]
    if not repeats:
        return layers
    repeat: Repeat = repeats[0]
    end = repeat.start + repeat.period
    template, follower = layers[repeat.start : end], layers[end : end + repeat.period]
    is_one_list = names == [f"{repeat.prefix}{index}" for index in range(len(names))]
    if not is_one_list or list(map(_nameless, template)) != list(map(_nameless, follower)):
        raise NotFoldable
    return layers[:end] + template * repeat.copies + layers[end:]


def _with_windows(layers: list[Layer], windows: Sequence[Window | None]) -> list[Layer]:
    if len(windows) != len(layers):  # to take every layer as full errs on the safe side
        return layers
    return [
        layer._replace(attention=layer.attention._replace(window_tokens=window.tokens, is_chunked=window.is_chunked))
        if layer.attention and window
        else layer
        for layer, window in zip(layers, windows, strict=True)
    ]


def _nameless(layer: Layer) -> Layer:
    return layer._replace(projections=tuple(projection._replace(names=()) for projection in layer.projections))


def _sharing_equals(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    first: dict[Layer, Layer] = {}
    return tuple(first.setdefault(_nameless(layer), layer) for layer in layers)


def _params(trace: Trace, weights: set[Parameter]) -> int:
    """Count these weights, with their copies in the blocks that a folded trace leaves out."""
    multiples = zip(trace.modules, module_multiples(trace), strict=True)
    copies = {trace.parameters[number]: multiple for module, multiple in multiples for number in module.parameters}
    return sum(weight.spec.numel * copies.get(weight, 1) for weight in weights)


def _context_tokens(trace: Trace) -> int | None:
    tokens = trace.facts.get("context_length")
    return tokens if isinstance(tokens, int) and tokens > 0 else None
