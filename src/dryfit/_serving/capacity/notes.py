"""What a reader must know to trust a replica's capacity."""

from collections.abc import Iterator, Sequence

from dryfit._report.units import size
from dryfit._serving.capacity.stage import Stage
from dryfit._serving.engines import VLLM_CHARGES_GRAPHS, release_warnings
from dryfit._serving.formats import uses_own_checkpoint, weight_format
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica

_PART_NAMES = {"attention": "attention", "state": "state-space layers", "mlp": "dense MLPs"}
_FOREIGN_TO_TRTLLM = ("awq", "gptq", "compressed-tensors", "fbgemm_fp8")


def assumptions_of(model: ServedModel, replica: Replica, stages: Sequence[Stage]) -> Iterator[str]:
    engine = replica.engine
    if not uses_own_checkpoint(model, replica):
        parts = {projection.part for stage in stages for layer in stage.kinds for projection in layer.projections}
        whole = [part for part in sorted(parts & _PART_NAMES.keys()) if not weight_format(part, model, replica).quant]
        names = ", ".join(["embeddings", *(_PART_NAMES[part] for part in whole), *["routers"] * ("router" in parts)])
        yield f"The {replica.quant} checkpoint leaves its {names} and head unquantized, as most do"
    if engine.name != "vllm" or engine.version >= VLLM_CHARGES_GRAPHS:
        yield f"The cache follows {engine.title}'s own rule, with working memory as measured on vLLM 0.19"
    if model.tower_params:
        yield "The image or audio encoder is loaded and profiled too, and its activations are a round guess"


def warnings_of(
    model: ServedModel, replica: Replica, slack_bytes: int, spare_bytes: int, doubt_bytes: int
) -> Iterator[str]:
    """The replica's settings are all filled in. The bytes are those of a `Fit`."""
    engine, settings = replica.engine, replica.settings
    yield from release_warnings(engine)
    if 0 <= slack_bytes < doubt_bytes:
        yield (
            f"{engine.title} may not start on the {replica.gpu.name}: its cache has only {size(slack_bytes)} more "
            f"than it needs, and the estimate may be off by {size(doubt_bytes)}"
        )
    if slack_bytes >= 0 > spare_bytes:
        yield (
            f"{engine.title} may run out of memory on the {replica.gpu.name}: its fraction leaves about "
            f"{size(-spare_bytes)} too little for what lies outside it. Lower --memory-fraction"
        )
    if model.context_tokens and (settings.max_model_len or 0) > model.context_tokens:
        yield (
            f"{engine.title} runs {settings.max_model_len:,} tokens, but the config of {model.name} stops at "
            f"{model.context_tokens:,}, so longer answers may be nonsense"
        )
    method = model.quantization.get("quant_method")
    if engine.name == "trtllm" and method in _FOREIGN_TO_TRTLLM and uses_own_checkpoint(model, replica):
        yield f"{engine.title} is made for ModelOpt's checkpoints, and may not load this one of {method}"
    if engine.name == "vllm" and 1 < replica.expert < replica.tensor:
        yield f"vLLM spreads experts over all tensor ranks or none, so no flag gives expert={replica.expert}"
