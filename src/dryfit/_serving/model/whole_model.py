"""Reads a generation's trace as a served model: its layers, its embeddings and head, and what is only loaded."""

from collections.abc import Collection, Sequence

from dryfit._ir.decoder_facts import Decoder
from dryfit._ir.flops import factor_positions, product_of
from dryfit._ir.folding import NotFoldable, module_multiples, repeats_of
from dryfit._ir.quantization_facts import Pretrained, pretrained_models
from dryfit._ir.trace import Op, Parameter, Trace
from dryfit._serving.model.blocks import Block, decode_step
from dryfit._serving.model.dataflow import looks_up
from dryfit._serving.model.layer import LayerReader
from dryfit._serving.model.reach import with_reach
from dryfit._serving.model.served_model import Layer, Projection, ServedModel
from dryfit._serving.model.unreadable import Unreadable

_Product = tuple[Op, Parameter]


def model_in(trace: Trace, decoder: Decoder) -> ServedModel:
    """Return the model that this trace generated with. A folded trace that hides anything raises NotFoldable."""
    before, blocks, after = decode_step(trace)
    weights = {parameter.storage: parameter for parameter in trace.parameters}
    lookups = [op for op in trace.ops if op.phase == "first_decode" and looks_up(op) and op.reads[0] in weights]
    if not (lookups and (closing := _products(after, weights))):
        raise Unreadable("it does not turn tokens into scores for the next token")
    if lookups[0].kernel.inputs[1].numel != trace.workload.micro_batch:
        raise Unreadable("it decodes more than one token in a step, for want of a cache or in a beam search")
    head_op, head_weight = closing.pop()
    head = _projection(head_op, head_weight)._replace(part="head", split="outputs")
    head = head._replace(names=(trace.module_name(head_op) or head.names[0],))
    # Engines divide a table of tokens among the ranks. One of positions is far shorter, and stays whole.
    tables = [weights[op.reads[0]] for op in lookups]
    embeddings = {table for table in tables if table is tables[0] or 2 * table.spec.shape[0] > head.outputs}

    hidden_size = decoder.hidden_size or trace.calls[blocks[0].decode[0].call].input_shapes[0][-1]
    dtype = tables[0].spec.dtype if decoder.states_dtype or tables[0].spec.dtype != "float32" else "bfloat16"
    context_tokens = decoder.scaled_context_tokens or _context_tokens(trace)
    reader = LayerReader(trace, hidden_size, decoder.recurrent_dtype or dtype, {*embeddings, head_weight})
    by_block = _unfolded(trace, blocks, [reader.read(block) for block in blocks])
    layers, warnings = with_reach(by_block, decoder, context_tokens)
    opening = _unsplit(_products(before, weights), reader.counted)
    layers[0] = layers[0]._replace(projections=(*opening, *layers[0].projections))
    layers[-1] = layers[-1]._replace(projections=(*layers[-1].projections, *_unsplit(closing, reader.counted)))

    read = {weights[storage] for op in trace.ops if op.phase == "first_decode" for storage in op.reads & weights.keys()}
    rest = set(trace.parameters) - reader.counted
    checkpoint = next((part for part in pretrained_models(trace) if part.quantization), Pretrained())
    return ServedModel(
        name=trace.workload.model,
        model_type=decoder.model_type,
        layers=_sharing_equals(layers),
        hidden_size=hidden_size,
        head=head,
        embedding_params=_params(trace, embeddings),
        is_tied=head_weight in embeddings,
        other_params=_params(trace, rest & read),
        tower_params=_params(trace, rest - read),
        context_tokens=context_tokens,
        dtype=dtype,
        quantization=checkpoint.quantization or {},
        renamed=checkpoint.renamed,
        warnings=tuple(warnings),
    )


def _products(ops: Sequence[Op], weights: dict[int, Parameter]) -> list[_Product]:
    weights, products = dict(weights), []
    for op in ops:
        if positions := factor_positions(op.kernel):
            products += [(op, weights[op.reads[at]]) for at in positions if op.reads[at] in weights][-1:]
        elif op.kernel.name == "aten._to_copy" and op.reads[0] in weights:
            weights[op.writes[0]] = weights[op.reads[0]]
    return products


def _projection(op: Op, weight: Parameter) -> Projection:
    inputs = product_of(op.kernel).k
    return Projection("mlp", inputs, weight.spec.numel // inputs, "none", names=(weight.name.removesuffix(".weight"),))


def _unsplit(products: Sequence[_Product], counted: set[Parameter]) -> list[Projection]:
    """Return products outside the layers, such as one that widens the embeddings, and count their weights."""
    projections = []
    for op, weight in products:
        projections.append(_projection(op, weight)._replace(shares_weight=weight in counted))
        counted.add(weight)
    return projections


def _unfolded(trace: Trace, blocks: Sequence[Block], by_block: list[list[Layer]]) -> list[list[Layer]]:
    """Put back the blocks that a folded trace leaves out."""
    names = [trace.modules[block.module].name for block in blocks]
    repeat = next((each for each in repeats_of(trace) if any(name.startswith(each.prefix) for name in names)), None)
    if repeat is None:
        return by_block
    end = repeat.start + repeat.period
    nameless = [list(map(_nameless, layers)) for layers in by_block]
    is_one_list = names == [f"{repeat.prefix}{index}" for index in range(len(names))]
    if not is_one_list or nameless[repeat.start : end] != nameless[end : end + repeat.period]:
        raise NotFoldable
    return by_block[:end] + by_block[repeat.start : end] * repeat.copies + by_block[end:]


def _nameless(layer: Layer) -> Layer:
    return layer._replace(projections=tuple(projection._replace(names=()) for projection in layer.projections))


def _sharing_equals(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    first: dict[Layer, Layer] = {}
    return tuple(first.setdefault(_nameless(layer), layer) for layer in layers)


def _params(trace: Trace, weights: Collection[Parameter]) -> int:
    """Count these weights, with their copies in the blocks that a folded trace leaves out."""
    multiples = zip(trace.modules, module_multiples(trace), strict=True)
    copies = {trace.parameters[number]: multiple for module, multiple in multiples for number in module.parameters}
    return sum(weight.spec.numel * copies.get(weight, 1) for weight in weights)


def _context_tokens(trace: Trace) -> int | None:
    tokens = trace.facts.get("context_length")
    return tokens if isinstance(tokens, int) and tokens > 0 else None
