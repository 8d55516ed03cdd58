"""The ranges around a deployment's figures, and the warnings that explain an unusually wide one."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dryfit._serving.engines import VLLM_V1
from dryfit._serving.formats import checkpoint_quant
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.timing.constants import stored_fit
from dryfit._serving.timing.links import GPUS_PER_NODE

_WIDER = "so the ranges are wider"


class Spreads(NamedTuple):
    """The factors from each figure to either end of its range."""

    ttft: float
    tpot: float
    throughput: float
    warnings: tuple[str, ...] = ()


def kind_of(model: ServedModel) -> str:
    """Mixtures are less certain: no config says how their routing is skewed, or whether their kernels are tuned."""
    return "mixture" if any(layer.experts for layer in model.layers) else "dense"


def active_params(model: ServedModel) -> int:
    """Return the weights that one token is multiplied by."""
    total = model.head.inputs * model.head.outputs
    for layer, count in Counter(model.layers).items():
        total += count * sum(projection.inputs * projection.outputs for projection in layer.projections)
        if experts := layer.experts:
            total += count * experts.chosen * experts.inputs * (experts.up_outputs + experts.down_inputs)
    return total


def _unmeasured(model: ServedModel, replica: Replica) -> Iterator[tuple[float, str]]:
    """Yield a further width, with its warning, for each way in which a deployment is unlike the measured ones.

    Widths are natural logarithms. These are judgements, since there is nothing to fit them to.
    """
    measured, gpu, quant = stored_fit()["measured"], replica.gpu, replica.quant or checkpoint_quant(model)
    if gpu.vendor == "amd":
        yield 0.2 if gpu.fp8_tflops else 0.4, f"Of AMD's cards only the MI300X was measured, in few runs, {_WIDER}"
    elif gpu.capability not in measured["capabilities"] or gpu.watts < measured["least_watts"]:
        has_flash_attention = (gpu.capability or 0) >= 80
        yield 0.15 if has_flash_attention else 0.35, f"No engine was measured on a card like the {gpu.name}, {_WIDER}"
    if replica.tensor > GPUS_PER_NODE:
        yield 0.45, "Tensor parallelism crosses the network, which differs from cluster to cluster and was not measured"
    elif replica.tensor > 1 and not gpu.link_gbs:
        yield 0.2 if replica.tensor == 2 else 0.4, "The cards talk over PCIe, where hosts differ severalfold"
    if replica.pipeline > 1:
        yield 0.2, f"Few pipelines were measured, {_WIDER}"
    if quant and quant not in measured["formats"]:
        yield 0.15, f"No run in {quant} was measured, {_WIDER}"
    if replica.dtype == "float32":
        yield 0.3, f"No run in fp32 was measured, {_WIDER}"
    if any(layer.state and layer.state.chunk_tokens == 1 for layer in model.layers):
        yield 0.35, f"No model with a scan like this one's was measured, {_WIDER}"
    if active_params(model) < 0.8 * measured["least_active_params"]:
        yield 0.25, "No model this small was measured. Its speed depends on the host's CPU, so the ranges are wider"
    if replica.engine.name == "vllm" and replica.engine.version < VLLM_V1:
        yield 0.3, f"No release as old as {replica.engine.title} was measured, {_WIDER}"


def spreads_with(widths: Mapping[str, Mapping[str, float]], model: ServedModel, replica: Replica) -> Spreads:
    further = {warning: width for width, warning in _unmeasured(model, replica)}
    usual = widths[kind_of(model)]
    ttft, tpot, throughput = (math.exp(math.hypot(usual[name], *further.values())) for name in Spreads._fields[:3])
    return Spreads(ttft, tpot, throughput, tuple(further))


def spreads(model: ServedModel, replica: Replica) -> Spreads:
    return spreads_with(stored_fit()["widths"], model, replica)
