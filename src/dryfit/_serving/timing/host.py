"""The host's part in a step: which steps replay a CUDA graph, what launches cost, and what the GPU waits for."""

from typing import NamedTuple

from dryfit._base.rounding import rounded_up
from dryfit._serving.engines import TRTLLM_PYTORCH, VLLM_V1, graph_tokens, traits_of
from dryfit._serving.model.served_model import Layer
from dryfit._serving.replica import Replica
from dryfit._serving.timing.constants import Constants

_VLLM_WHOLE_GRAPHS = (0, 11)  # before it, the rewritten engine replayed pieces in decodes too
# The host's work, with the Python around it, in launches of a plain kernel. These are judgements.
_ATTENTION_LAUNCHES, _LATENT_LAUNCHES, _INDEXER_LAUNCHES, _SCAN_LAUNCHES, _EXPERT_LAUNCHES = 4, 10, 15, 32, 20
# No run measures these versions, so their factors on the host's work are judgements. vLLM's first engine scheduled,
# sampled and detokenized in one loop, and until 0.6 served HTTP there too.
_OLD_VLLM_FACTORS = (((0, 6), 4.5), (VLLM_V1, 2.5))
_COMPILED_RUNTIME_SHARE = 0.2  # TensorRT-LLM launched a built engine from C++ until 1.0


class Host(NamedTuple):
    step_seconds: float
    request_seconds: float
    launch_seconds: float  # of one plain kernel
    is_overlapped: bool  # the next step is prepared while this one runs
    whole_graph_tokens: int  # a step that only decodes replays one graph, up to this size
    piecewise_graph_tokens: int  # any step replays the pieces between its attention kernels, up to this size


def host_of(replica: Replica, constants: Constants) -> Host:
    name, version = replica.engine
    step = constants["step_seconds"]
    request, launch = constants[f"{name}_request_seconds"], constants[f"{name}_launch_seconds"]
    if name == "vllm":
        factor = next((factor for before, factor in _OLD_VLLM_FACTORS if version < before), 1.0)
        step, request = step * factor**0.5, request * factor
    elif name == "trtllm" and version < TRTLLM_PYTORCH:
        step, request, launch = (seconds * _COMPILED_RUNTIME_SHARE for seconds in (step, request, launch))
    return Host(step, request, launch, traits_of(replica.engine).overlaps_scheduling, *_graph_tokens(replica))


def _graph_tokens(replica: Replica) -> tuple[int, int]:
    (name, version), largest = replica.engine, graph_tokens(replica)
    if name != "vllm" or version < VLLM_V1:
        return largest, 0
    is_whole = version >= _VLLM_WHOLE_GRAPHS or replica.gpu.vendor == "amd"  # AMD's builds had them earlier
    return largest if is_whole else 0, largest


def padded_tokens(tokens: int) -> int:
    """Return the size of the graph that a step replays: 1, 2, 4, then eights, and above 256 sixteens."""
    if tokens <= 4:
        return 4 if tokens == 3 else tokens
    return rounded_up(tokens, 8 if tokens <= 256 else 16)


def launches_of(layer: Layer, quantized_inputs: int) -> tuple[float, float]:
    """Return the host's work for a layer, in launches of a plain kernel: without a graph, and with piecewise ones."""
    between_pieces = _SCAN_LAUNCHES if layer.state else 0.0
    if attention := layer.attention:
        between_pieces += _ATTENTION_LAUNCHES + _LATENT_LAUNCHES * bool(attention.latent_size)
        between_pieces += _INDEXER_LAUNCHES * bool(attention.index_heads)
    within_pieces = len(layer.projections) + len(layer.elementwise) + quantized_inputs
    within_pieces += 2 * layer.all_reduces
    experts = _EXPERT_LAUNCHES if layer.experts else 0.0
    return between_pieces + within_pieces + experts, between_pieces + bool(between_pieces)
