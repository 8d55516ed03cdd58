"""Says what quantization did to a model, and above all what it left at full size."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pydantic import ByteSize

from dryfit._ir.folding import module_multiples
from dryfit._ir.quantization_facts import WIDE_OUTPUTS_FACT
from dryfit._ir.trace import Trace
from dryfit._transform.quantizers.bitsandbytes import BitsAndBytes
from dryfit._transform.quantizers.conversion import Conversion
from dryfit._transform.quantizers.layers import Layer
from dryfit._transform.weight_products import WeightUses
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import gathers_in_16_bits
from dryfit._workload.precision import uniform_precision

_OTHER_LOADERS = "A loader with its own quantized experts, such as vLLM, may need less"
_SPLIT_EXPERTS = "transformers 4 quantized them, and --habit quantized_experts=true gives that case"


class Notes:
    """The assumptions and warnings of a trace's conversions. A folded trace gets those of the whole model."""

    def __init__(self, trace: Trace, uses: WeightUses, conversions: list[Conversion]) -> None:
        self._trace, self._conversions, self._multiples = trace, conversions, module_multiples(trace)
        self._chosen = {number: choice for one in conversions for number, choice in one.chosen.items()}
        layers = {layer.parameter: layer for one in conversions for layer in one.loading.layers}
        self._left = [layer for number, layer in layers.items() if number not in self._chosen]
        self._ends = uses.tables | uses.heads
        self._uses_bitsandbytes = any(isinstance(one.quantizer, BitsAndBytes) for one in conversions)

    def assumptions(self) -> Iterator[str]:
        for quantizer, loading, chosen, why_expanded in self._conversions:
            if chosen and not why_expanded:
                weights = self._weights(layer for layer, _ in chosen.values())
                share = weights / self._weights({layer.parameter: layer for layer in loading.layers}.values())
                bits = 8 * self._packed_bytes(chosen) / (weights or 1)
                yield f"{quantizer.name} stores {share:.0%} of the weights, in {bits:.3g} bits each with their scales"
            if not why_expanded or quantizer.keeps_scales_when_expanded:
                yield from quantizer.assumptions(loading)
        workload = self._trace.workload
        is_upcast = workload.dtypes.parameter == "float32" or PassHabits.of(workload).kbit_upcast
        if self._uses_bitsandbytes and workload.mode == "train" and not is_upcast:
            narrow = (layer for layer in self._left if self._trace.parameters[layer.parameter].spec.item_bytes == 2)
            yield (
                "peft's prepare_model_for_kbit_training is not called. It would upcast the unquantized weights to "
                f"fp32 ({_size(self._whole_bytes(narrow))} more), and activations too; "
                f"--precision amp-{uniform_precision(workload.compute_dtype)} is that recipe"
            )

    def warnings(self) -> Iterator[str]:
        for quantizer, _, chosen, why_expanded in self._conversions:
            if chosen and why_expanded:
                whole, packed = self._whole_bytes(layer for layer, _ in chosen.values()), self._packed_bytes(chosen)
                yield (
                    f"{why_expanded}. The {quantizer.name} weights are counted at full size: "
                    f"{_size(whole)}, against {_size(packed)} packed"
                )
        if self._conversions and not all(one.chosen and one.why_expanded for one in self._conversions):
            yield from self._of_what_is_left(self._conversions[0].quantizer.name)
        workload = self._trace.workload
        has_wide_outputs = self._uses_bitsandbytes and workload.dtypes.autocasts and not gathers_in_16_bits(workload)
        if has_wide_outputs and WIDE_OUTPUTS_FACT not in self._trace.facts:
            yield (
                "Under autocast bitsandbytes' layers answer in fp32, which this trace's do not, so its memory may be "
                "low. Pass the model itself, or trace it again with --quant"
            )

    def _of_what_is_left(self, name: str) -> Iterator[str]:
        frozen = [layer for layer in self._left if not self._is_trained(layer) and layer.parameter not in self._ends]
        matrices = [layer for layer in frozen if layer.family != "embedding"]
        experts = [layer for layer in matrices if layer.family == "experts" or "Expert" in layer.kind]
        converted = self._weights(layer for layer, _ in self._chosen.values())
        if experts and not any(layer.family == "experts" for layer, _ in self._chosen.values()):
            is_tunable = self._uses_bitsandbytes and self._trace.workload.mode == "train"
            share = self._weights(experts) / (converted + self._weights(self._left))
            yield (
                f"{name} leaves experts that are stacked in one parameter unquantized: "
                f"{_size(self._whole_bytes(experts))}, {share:.0%} of the weights. "
                f"{_SPLIT_EXPERTS if is_tunable else _OTHER_LOADERS}"
            )
        elif self._weights(matrices) > converted:
            kinds: Counter[str] = Counter()
            for layer in matrices:
                kinds[layer.kind] += self._weights([layer])
            yield (
                f"{name} leaves most of the model unquantized: {_size(self._whole_bytes(matrices))}, "
                f"chiefly in {kinds.most_common(1)[0][0]} modules, which it skips or cannot convert"
            )
        elif not converted:
            yield f"The model has no linear layer to store in {name}"

    def _is_trained(self, layer: Layer) -> bool:
        return self._trace.workload.mode == "train" and self._trace.parameters[layer.parameter].spec.requires_grad

    def _weights(self, layers: Iterable[Layer]) -> int:
        return sum(self._trace.parameters[one.parameter].spec.numel * self._multiples[one.module] for one in layers)

    def _whole_bytes(self, layers: Iterable[Layer]) -> int:
        return sum(self._trace.parameters[one.parameter].spec.nbytes * self._multiples[one.module] for one in layers)

    def _packed_bytes(self, parameters: Iterable[int]) -> int:
        choices = (self._chosen[number] for number in parameters)
        return sum(scheme.nbytes(layer.shape) * self._multiples[layer.module] for layer, scheme in choices)


def _size(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(separator=" ")
