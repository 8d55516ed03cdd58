"""The memory that an engine needs besides its weights and its cache.

The tensors follow from the model's sizes and the engine's code. The constants in MiB are read from vLLM's start-up
reports, and benchmarks/serving_capacity.py says how well they carry over to other models.
"""

from typing import NamedTuple

from dryfit._estimate.allocator import MIB
from dryfit._estimate.scratch import context_bytes
from dryfit._ir.trace import ITEM_BYTES
from dryfit._serving.capacity.stage import Stage
from dryfit._serving.engines import VLLM_V1, graph_tokens, prefill_graphs, step_limits
from dryfit._serving.formats import index_bytes_per_token
from dryfit._serving.model.served_model import Experts, Layer, ServedModel
from dryfit._serving.replica import Replica
from dryfit._workload.mesh import Mesh


class Overheads(NamedTuple):
    """What was fitted to the reports, in MiB."""

    workspace: float = 50  # cuBLAS's workspace, and the step's small tensors
    kernels: float = 72  # code that CUDA loads on first use
    hopper_kernels: float = 185  # more of it on Hopper and later data-center cards, in the stage that samples
    nvlink_buffers: float = 1900  # that NCCL and the fused all-reduces take on first use
    graph_node: float = 0.29  # for each layer in each captured size
    graph_token: float = 1.0  # the graphs' shared pool, for each token of the largest


FITTED = Overheads()

# No report gives these, so they are round figures on the safe side, in MiB.
_NVLINK_SETUP_MIB, _PCIE_SETUP_MIB = 1400, 250  # NCCL's communicators
_PCIE_BUFFERS_MIB = 300
_TOWER_MIB = 1536  # encoding the most images that a step may hold
_FLASHINFER_MIB = 394

_LIVE_HIDDEN_STATES = 3.5  # the residual, its normed copy, a branch's output, and part of the next
_EXPERT_LAYER_NODES = 1.5  # routing and sorting add kernels to a layer's graph
_LATENT_PREFILL_TOKENS = 65_536  # the most cached tokens that latent attention expands at once
_INDEX_BUFFER_CONTEXTS = 40
_SORTED_BYTES_PER_LOGIT, _STREAMED_BYTES_PER_LOGIT = 36, 12  # besides the logits themselves
_VLLM_STREAMED_SAMPLER = (0, 17)
_VLLM_KEEPS_WORKSPACE = (0, 12)
_VLLM_TUNES_EMBEDDING = (0, 13)


class WorkingMemory(NamedTuple):
    """One GPU's needs, in bytes."""

    setup_bytes: int  # the CUDA context and NCCL, which are there before the engine first looks
    non_torch_bytes: int
    kept_bytes: int  # tensors that stay from step to step
    transient_bytes: int  # the most that one step holds besides
    graph_bytes: int
    backend_bytes: int  # the attention kernels' workspace, which is made after the profile run

    @property
    def peak_bytes(self) -> int:
        return self.kept_bytes + self.transient_bytes


def working_memory(model: ServedModel, replica: Replica, stage: Stage, overheads: Overheads = FITTED) -> WorkingMemory:
    """Return the needs of a replica whose settings are all filled in."""
    kept_bytes, transient_bytes = _profile_run(model, replica, stage)
    is_hopper = (replica.gpu.capability or 90) // 10 == 9
    uses_flashinfer = (replica.gpu.capability or 0) // 10 == 10 or (replica.has_fp8_cache and not is_hopper)
    return WorkingMemory(
        setup_bytes=context_bytes(replica.gpu, Mesh(), is_training=False) + _communicator_mib(replica) * MIB,
        non_torch_bytes=round(_non_torch_mib(replica, stage, overheads) * MIB),
        kept_bytes=round(kept_bytes + overheads.workspace * MIB),
        transient_bytes=round(transient_bytes),
        graph_bytes=round(_graph_bytes(model, replica, stage, overheads)),
        backend_bytes=_FLASHINFER_MIB * MIB if uses_flashinfer or replica.engine.name != "vllm" else 0,
    )


def _captured_sizes(largest_tokens: int) -> int:
    """Return how many graphs cover the sizes up to this one: 1, 2, 4, eights, sixteens, and then ever sparser."""
    dense = min(largest_tokens.bit_length(), 3) + min(largest_tokens, 256) // 8
    return dense + max(min(largest_tokens, 1024) - 256, 0) // 16 + max(largest_tokens - 1024, 0) // 256


def _is_large_card(replica: Replica) -> bool:
    return (replica.gpu.capability or 90) // 10 in (9, 10)


def _communicator_mib(replica: Replica) -> int:
    if replica.gpus == 1:
        return 0
    return _NVLINK_SETUP_MIB if replica.gpu.link_gbs and replica.tensor > 1 else _PCIE_SETUP_MIB


def _non_torch_mib(replica: Replica, stage: Stage, overheads: Overheads) -> float:
    kernels = overheads.kernels + overheads.hopper_kernels * (stage.is_last and _is_large_card(replica))
    if replica.tensor == 1:
        return kernels
    return kernels + (overheads.nvlink_buffers if replica.gpu.link_gbs else _PCIE_BUFFERS_MIB)


def _profile_run(model: ServedModel, replica: Replica, stage: Stage) -> tuple[float, float]:
    """Return the bytes that the largest step keeps, and the most that any of its phases holds besides."""
    tokens, context_tokens = step_limits(replica)[0], replica.settings.max_model_len or 0
    engine, element_bytes = replica.engine, ITEM_BYTES[replica.dtype]
    if engine.name == "vllm" and engine.version < VLLM_V1 and context_tokens <= 32_768:
        tokens = max(tokens, context_tokens)  # it chunked prompts only in longer contexts
    hidden_bytes = tokens * model.hidden_size * element_bytes
    kept = _INDEX_BUFFER_CONTEXTS * context_tokens * _most_index_bytes(stage)
    if _keeps_expert_workspace(replica, stage):
        kept += tokens * element_bytes * max(_expert_elements(layer.experts) for layer in stage.kinds)
    phases = [_forward_bytes(model, replica, stage, tokens)]
    if stage.is_last:
        phases.append(hidden_bytes + _sampler_bytes(model, replica))
    if stage.is_first and engine.name == "vllm" and engine.version >= _VLLM_TUNES_EMBEDDING:
        # The first compilation times its kernels on random inputs, one of which is as large as the embedding.
        phases.append(model.head.inputs * model.head.outputs * element_bytes / replica.tensor)
    if stage.is_first and model.tower_params:
        kept += 2 * hidden_bytes  # the encoders' cached outputs, and the embeddings that they are merged into
        phases.append(_TOWER_MIB * MIB)
    return kept, max(phases)


def _most_index_bytes(stage: Stage) -> int:
    return max((index_bytes_per_token(layer.attention) for layer in stage.kinds if layer.attention), default=0)


def _keeps_expert_workspace(replica: Replica, stage: Stage) -> bool:
    """vLLM's modular expert kernels share one lasting workspace. Those for 4-bit weights allocate in each call."""
    has_workspace = replica.engine.name == "vllm" and replica.engine.version >= _VLLM_KEEPS_WORKSPACE
    return has_workspace and stage.experts_format.quant not in ("int4", "mxfp4")


def _expert_elements(experts: Experts | None) -> int:
    """Two buffers take turns to hold a row for each of a token's experts, even if other ranks have those experts."""
    if experts is None:
        return 0
    return experts.chosen * (max(experts.up_outputs, experts.inputs) + max(experts.down_inputs, experts.inputs))


def _forward_bytes(model: ServedModel, replica: Replica, stage: Stage, tokens: int) -> float:
    counts_experts = not _keeps_expert_workspace(replica, stage)
    widest = max(
        max(_layer_elements(layer, tokens, replica), counts_experts * tokens * _expert_elements(layer.experts))
        for layer in stage.kinds
    )
    return (widest + _LIVE_HIDDEN_STATES * tokens * model.hidden_size) * ITEM_BYTES[replica.dtype]


def _layer_elements(layer: Layer, tokens: int, replica: Replica) -> float:
    """Return the most that one branch holds: the outputs of its products up, and the input of its product down."""
    widths = dict.fromkeys(("attention", "state", "mlp", "router", "head"), 0.0)
    for projection in layer.projections:
        widths[projection.part] += projection.inputs if projection.split == "inputs" else projection.outputs
    if state := layer.state:  # the scan keeps an fp32 state for each chunk
        widths["state"] += state.channels + 2 * state.recurrent_elements / max(state.chunk_tokens, 64)
    elements = {part: tokens * width for part, width in widths.items()}
    if (attention := layer.attention) and attention.latent_size:
        expanded_tokens = min(8 * (replica.settings.max_model_len or 0), _LATENT_PREFILL_TOKENS)
        head_size = attention.key_size - attention.rotary_size + attention.value_size
        elements["attention"] += expanded_tokens * attention.heads * head_size
    return max(elements.values())


def _sampler_bytes(model: ServedModel, replica: Replica) -> int:
    """Every rank gathers all the logits. SGLang profiles nothing, and is held to the batches of its graphs."""
    engine, seqs = replica.engine, step_limits(replica)[1]
    rows = min(seqs, graph_tokens(replica)) if engine.name == "sglang" else seqs
    logit_bytes = ITEM_BYTES[replica.dtype]
    if engine.name == "vllm" and engine.version < _VLLM_STREAMED_SAMPLER:
        return rows * model.head.outputs * (logit_bytes + _SORTED_BYTES_PER_LOGIT)
    if engine.name == "trtllm":  # it profiles greedy requests, so only an fp32 copy is made
        return rows * model.head.outputs * (logit_bytes + 4)
    scratch_bytes = 4 * min(rows, replica.gpu.sms)  # an fp32 row for each multiprocessor
    return model.head.outputs * (rows * (logit_bytes + _STREAMED_BYTES_PER_LOGIT) + scratch_bytes)


def _graph_bytes(model: ServedModel, replica: Replica, stage: Stage, overheads: Overheads) -> float:
    """A size is captured twice by vLLM, whole and in pieces, and a size of prefill only in pieces."""
    largest = graph_tokens(replica)
    layers = sum(_EXPERT_LAYER_NODES if layer.experts else 1 for layer in stage.layers)
    pool_bytes = overheads.graph_token * MIB * min(largest, 512)
    if largest > 512:
        pool_bytes += _forward_bytes(model, replica, stage, largest)
    return pool_bytes + overheads.graph_node * MIB * layers * (_captured_sizes(largest) + prefill_graphs(replica) / 2)
