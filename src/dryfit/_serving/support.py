"""Refuses what a card or an engine cannot run, by name and with the next step."""

from collections.abc import Iterator

from dryfit._base.errors import WorkloadError
from dryfit._serving.checkpoint import WEIGHT_PARTS, Stored, WeightPart
from dryfit._serving.engines import VLLM_EXTENSIBLE_CACHE
from dryfit._serving.formats import reads_fp8_cache, stored_as
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import EngineName, Quant, Replica
from dryfit._serving.sharding import check_divides, local_layer

# The least compute capability with kernels for each format.
_LEAST_CAPABILITY: dict[EngineName, dict[Quant, int]] = {
    "vllm": {"fp8": 75, "int8": 75, "int4": 60, "mxfp4": 80, "nvfp4": 75},
    "sglang": {"fp8": 80, "int8": 75, "int4": 75, "mxfp4": 80, "nvfp4": 100},
    "trtllm": {"fp8": 89, "int8": 80, "int4": 80, "mxfp4": 90, "nvfp4": 100},
}
_FIRST_RELEASE: dict[tuple[EngineName, Quant], tuple[int, int]] = {
    ("vllm", "mxfp4"): (0, 10),
    ("vllm", "nvfp4"): (0, 8),
    ("sglang", "mxfp4"): (0, 4),
    ("sglang", "nvfp4"): (0, 4),
    ("trtllm", "mxfp4"): (1, 0),
    ("trtllm", "nvfp4"): (0, 17),
}
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM's own list


def check_runs(model: ServedModel, replica: Replica) -> None:
    """Raise if the engine could not run this model on this card, however much memory it had."""
    check_divides(model, replica)
    for problems in (_card_problems, _dtype_problems, _weight_problems, _attention_problems):
        if problem := next(problems(model, replica), None):
            raise WorkloadError(problem)


def _capability(number: int) -> str:
    return f"compute capability {number // 10}.{number % 10}"


def _card_problems(_: ServedModel, replica: Replica) -> Iterator[str]:
    gpu, engine = replica.gpu, replica.engine
    if gpu.device != "cuda":
        yield f"dryfit models serving engines on GPUs only, and not on the {gpu.name}. Pick one from `dryfit hardware`."
    if gpu.capability is None:
        if engine.name == "trtllm":
            yield f"TensorRT-LLM runs on NVIDIA's GPUs only, and not on the {gpu.name}. Use --engine vllm."
        if engine.name == "sglang" and not gpu.fp8_tflops:
            yield f"SGLang's builds for AMD start at the MI300X, and leave out the {gpu.name}. Use --engine vllm."
        return
    least = {"vllm": 75 if engine.version >= (0, 20) else 70, "sglang": 75, "trtllm": 80}[engine.name]
    if gpu.capability < least:
        older = ", or --engine vllm --engine-version 0.19" if gpu.capability >= 70 else ""
        yield f"{engine.title} needs {_capability(least)}, which the {gpu.name} lacks. Use a newer GPU{older}."


def _dtype_problems(model: ServedModel, replica: Replica) -> Iterator[str]:
    gpu, engine = replica.gpu, replica.engine
    if replica.dtype == "bfloat16" and not gpu.bf16_tflops:
        yield f"The {gpu.name} has no bf16 units. Use --precision fp16, or a newer GPU."
    if replica.dtype == "float16" and engine.name == "vllm" and model.model_type in _OVERFLOW_IN_FP16:
        yield f"vLLM refuses {model.model_type} models in fp16, where they overflow. Use --precision bf16 or fp32."
    if replica.dtype == "float32" and (engine.name != "vllm" or replica.quant or replica.has_fp8_cache):
        yield "dryfit models fp32 serving only on vLLM, with nothing quantized. Use --precision bf16."
    if replica.has_fp8_cache and not reads_fp8_cache(model, replica):
        yield f"{engine.title} cannot read an fp8 cache of {model.name} on the {gpu.name}. Leave --kv-dtype out."


def _weight_problems(model: ServedModel, replica: Replica) -> Iterator[str]:
    gpu, engine = replica.gpu, replica.engine
    for part in WEIGHT_PARTS:
        if (stored := stored_as(part, model, replica)) is None:
            continue
        quant, least = stored.quant, _LEAST_CAPABILITY[engine.name][stored.quant]
        if engine.version < (first := _FIRST_RELEASE.get((engine.name, quant), (0, 0))):
            yield f"{engine.title} cannot load {quant} weights. Use {engine._replace(version=first).title} or later."
        if gpu.capability is None:
            if quant == "nvfp4" or (quant in ("fp8", "mxfp4") and not gpu.fp8_tflops):
                yield f"{engine.title} has no {quant} kernels for the {gpu.name}. Use --quant int4, or another GPU."
        elif gpu.capability < least:
            yield (
                f"{engine.title} needs {_capability(least)} for {quant} weights, which the {gpu.name} lacks. "
                "Use --quant int4, or a newer GPU."
            )
        elif quant == "int8" and not stored.is_weight_only and gpu.capability >= 100:
            yield f"dryfit knows no int8 kernels of {engine.title} for the {gpu.name}. Use --quant fp8."
        yield from _parted_blocks(part, stored, model, replica)


def _parted_blocks(part: WeightPart, stored: Stored, model: ServedModel, replica: Replica) -> Iterator[str]:
    """The engines regroup the scales of 4-bit experts, and the newest vLLM those of all experts, but no others."""
    is_new_vllm = replica.engine.name == "vllm" and replica.engine.version >= VLLM_EXTENSIBLE_CACHE
    if replica.tensor == 1 or stored.block_inputs == 1 or (part == "experts" and is_new_vllm):
        return
    for layer in (local_layer(layer, replica) for layer in dict.fromkeys(model.layers)):
        widths = [each.inputs for each in layer.projections if each.part == part and each.split == "inputs"]
        if layer.experts and (part, stored.quant) == ("experts", "fp8") and replica.expert < replica.tensor:
            widths.append(layer.experts.down_inputs)
        for width in widths:
            if width % stored.block_inputs and stored.share > 0.5:
                instead = f"expert={replica.tensor} too" if part == "experts" else "a smaller degree"
                yield (
                    f"tensor={replica.tensor} leaves {width} inputs of the {part} weights on a GPU, which parts the "
                    f"checkpoint's {stored.quant} blocks of {stored.block_inputs}. Use {instead}."
                )


def _attention_problems(model: ServedModel, replica: Replica) -> Iterator[str]:
    gpu, engine = replica.gpu, replica.engine
    capability = gpu.capability or (90 if gpu.fp8_tflops else 80)  # AMD's cards are as able as these
    attentions = dict.fromkeys(layer.attention for layer in model.layers if layer.attention)
    if not attentions and engine.name != "vllm":
        yield f"{model.name} has no attention, and dryfit does not model that on {engine.title}. Use --engine vllm."
    if replica.pipeline > 1 and any(each.shares_weight for layer in model.layers for each in layer.projections):
        yield f"Layers of {model.name} share their weights, so it has no pipeline stages. Use tensor ranks."
    for attention in attentions:
        if attention.selected_tokens and capability < 90:
            yield f"{engine.title} has no sparse attention kernels for the {gpu.name}. Use an H100 or a newer GPU."
        if attention.latent_size and engine.name == "trtllm" and capability < 90:
            yield f"{engine.title} has no latent attention kernels for the {gpu.name}. Use --engine vllm."
        if attention.shares_cache and replica.pipeline > 1:
            yield f"Layers of {model.name} read each other's cache, so it has no pipeline stages. Use tensor ranks."
