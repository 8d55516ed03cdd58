"""What tensor, pipeline and expert parallelism leave on one GPU."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from dryfit._base.errors import WorkloadError
from dryfit._serving.model.served_model import Attention, Experts, Layer, Projection, ServedModel, State
from dryfit._serving.replica import Replica
from dryfit._transform.editing import ceil_div

_VOCABULARY_MULTIPLE = 64


def check_divides(model: ServedModel, replica: Replica) -> None:
    """Refuse degrees of parallelism that the engine would refuse."""
    tensor, expert = replica.tensor, replica.expert
    if replica.pipeline > len(model.layers):
        raise WorkloadError(
            f"pipeline={replica.pipeline} exceeds the {len(model.layers)} layers of {model.name}. Use fewer stages."
        )
    if tensor % expert:
        raise WorkloadError(
            f"expert={expert} does not divide tensor={tensor}. Experts share the GPUs of tensor parallelism, "
            f"so use --parallel tensor={expert},expert={expert}."
        )
    if expert > 1 and not any(layer.experts for layer in model.layers):
        raise WorkloadError(f"{model.name} has no experts. Leave expert={expert} out of --parallel.")
    if problem := next(_uneven_parts(model, tensor, expert), None):
        even = (degree for degree in range(tensor - 1, 0, -1) if not any(_uneven_parts(model, degree, 1)))
        raise WorkloadError(f"{problem} of {model.name}. Use tensor={next(even, 1)}, with pipeline stages if need be.")


def stages(model: ServedModel, replica: Replica) -> list[tuple[Layer, ...]]:
    """Return the undivided layers of each pipeline stage. The engines differ in which stages get those left over."""
    count = replica.pipeline
    each, left_over = divmod(len(model.layers), count)
    first_longer = {"vllm": count - 1 - left_over, "sglang": count - left_over, "trtllm": 0}[replica.engine.name]
    lengths = (each + (0 <= stage - first_longer < left_over) for stage in range(count))
    return [model.layers[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def local_layer(layer: Layer, replica: Replica) -> Layer:
    """Return the layer at one rank's sizes. `other_params` stay whole, as do the experts that each token chooses."""
    tensor = replica.tensor
    if tensor == 1:
        return layer._replace(all_reduces=0)
    return layer._replace(
        projections=tuple(_local_projection(projection, layer.attention, tensor) for projection in layer.projections),
        elementwise=tuple(
            kernel._replace(elements=ceil_div(kernel.elements, tensor)) if kernel.is_split else kernel
            for kernel in layer.elementwise
        ),
        attention=layer.attention and _local_attention(layer.attention, tensor),
        experts=layer.experts and _local_experts(layer.experts, replica),
        state=layer.state and _local_state(layer.state, tensor),
    )


def local_head(model: ServedModel, replica: Replica) -> Projection:
    """Return one rank's share of the head, whose vocabulary the engines pad."""
    padded = ceil_div(model.head.outputs, _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    return model.head._replace(outputs=ceil_div(padded, replica.tensor))


def _uneven_parts(model: ServedModel, tensor: int, expert: int) -> Iterator[str]:
    for layer in dict.fromkeys(model.layers):
        if attention := layer.attention:
            if attention.heads % tensor:
                yield f"tensor={tensor} does not divide the {attention.heads} attention heads"
            if attention.kv_heads % tensor and tensor % attention.kv_heads:
                yield f"tensor={tensor} can neither divide nor copy the {attention.kv_heads} key-value heads"
        if experts := layer.experts:
            if expert > experts.total:
                yield f"expert={expert} is more than the {experts.total} experts"
            if experts.down_inputs % (tensor // expert):
                yield f"tensor={tensor} does not divide the experts' width, {experts.down_inputs},"
        for projection in layer.projections:
            if projection.split == "inputs" and projection.inputs % tensor:
                yield f"tensor={tensor} does not divide the {projection.part} layers' width, {projection.inputs},"


def _local_projection(projection: Projection, attention: Attention | None, tensor: int) -> Projection:
    if projection.split == "none":
        return projection
    if projection.split == "inputs":
        return projection._replace(inputs=ceil_div(projection.inputs, tensor))
    kv_outputs = ceil_div(projection.kv_outputs, min(tensor, attention.kv_heads) if attention else tensor)
    others = ceil_div(projection.outputs - projection.kv_outputs, tensor)
    return projection._replace(outputs=others + kv_outputs, kv_outputs=kv_outputs)


def _local_attention(attention: Attention, tensor: int) -> Attention:
    """A latent cache and a sparse layer's indexer are whole on every rank."""
    return attention._replace(heads=ceil_div(attention.heads, tensor), kv_heads=ceil_div(attention.kv_heads, tensor))


def _local_experts(experts: Experts, replica: Replica) -> Experts:
    slices = replica.tensor // replica.expert
    return experts._replace(
        total=ceil_div(experts.total, replica.expert),
        up_outputs=ceil_div(experts.up_outputs, slices),
        down_inputs=ceil_div(experts.down_inputs, slices),
    )


def _local_state(state: State, tensor: int) -> State:
    return state._replace(
        recurrent_elements=ceil_div(state.recurrent_elements, tensor),
        convolution_elements=ceil_div(state.convolution_elements, tensor),
        channels=ceil_div(state.channels, tensor),
        scan_flops=ceil_div(state.scan_flops, tensor),
    )
