"""Chooses each model's quantizer, and finds what becomes of every weight."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from dryfit._base.errors import first_problem
from dryfit._ir.module_tree import frozen_parts
from dryfit._ir.quantization_facts import STATED_IN, Pretrained, lacking_formats, pretrained_models, stored_whole
from dryfit._ir.trace import Trace
from dryfit._transform.quantizers.bitsandbytes import BitsAndBytes
from dryfit._transform.quantizers.compressed_tensors import CompressedTensors
from dryfit._transform.quantizers.grouped import Awq, Gptq
from dryfit._transform.quantizers.layers import Layer, layers_of, without_adapters
from dryfit._transform.quantizers.modelopt import ModelOpt
from dryfit._transform.quantizers.narrow_floats import BlockFp8, FbgemmFp8, Mxfp4
from dryfit._transform.quantizers.patterns import BadPattern, Matcher
from dryfit._transform.quantizers.quantizer import Loading, Quantizer
from dryfit._transform.quantizers.scheme import Scheme
from dryfit._transform.weight_products import WeightUses
from dryfit._workload.habits.passes import PassHabits

QUANTIZERS: dict[str, type[Quantizer]] = {
    "bitsandbytes": BitsAndBytes,
    "gptq": Gptq,
    "awq": Awq,
    **dict.fromkeys(("fp8", "mxfp8"), BlockFp8),
    "fbgemm_fp8": FbgemmFp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), ModelOpt),
}
# The quantization_config that each value of --quant stands for.
_SETTINGS: dict[str, dict[str, Any]] = {
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4-double": {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "fp8": {"quant_method": "fp8"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
_CALIBRATED = ("gptq", "awq")  # these are never made while loading


class Conversion(NamedTuple):
    """What one quantizer does to one model."""

    quantizer: Quantizer
    loading: Loading
    chosen: dict[int, tuple[Layer, Scheme]]  # by parameter
    why_expanded: str | None


def conversions_of(trace: Trace, uses: WeightUses) -> tuple[list[Conversion], list[str]]:
    """Return a conversion for each quantized model in the trace, and warnings of the settings that were not used."""
    conversions, warnings = list[Conversion](), list[str]()
    for model, layers in _layers_by_model(trace):
        quant = None if model.name in frozen_parts(trace) else trace.workload.quant
        if model.is_converted:
            warnings.append(
                f"The model was loaded with {model.method} before dryfit saw it, so only its tensors are counted, "
                "without any scales or copies that its kernels keep. Pass its folder or id for the whole figure"
            )
            continue
        own = model.quantization or {}
        is_own = bool(own) and (quant is None or _is_same_method(model, quant))
        if own and quant and not is_own:
            warnings.append(
                f"The checkpoint is quantized with {model.method} already, and transformers cannot convert it: "
                f"--quant {quant} is estimated for the unquantized model"
            )
        if not (is_own or quant):
            continue
        settings = own if is_own else _SETTINGS[str(quant)]
        method = str(model.method if is_own else settings["quant_method"])
        if method not in QUANTIZERS:
            warnings.append(_not_modelled(own, method))
            continue
        loading = Loading(
            model,
            layers,
            _default_skips(model, layers, uses),
            is_prequantized=is_own or quant in _CALIBRATED,
            is_training=trace.workload.mode == "train",
            lacking_formats=lacking_formats(trace),
            matcher=Matcher(),
            splits_experts=PassHabits.of(trace.workload).quantized_experts,
        )
        try:
            quantizer = QUANTIZERS[method].model_validate(settings)
            conversions.append(_converted(trace, quantizer, loading, stored_whole(trace) if is_own else ()))
        except (ValidationError, BadPattern) as error:
            cause = first_problem(error) if isinstance(error, ValidationError) else error
            warnings.append(_not_modelled(own, f"{method}; {cause}"))
    return conversions, warnings


def _not_modelled(settings: dict[str, Any], description: str) -> str:
    place = f" in {settings[STATED_IN]}" if STATED_IN in settings else ""
    return f"The checkpoint's quantization{place} ({description}) is not modelled: weights are full size"


def _is_same_method(model: Pretrained, quant: str) -> bool:
    """Whether --quant only repeats what the checkpoint is. The checkpoint's own settings then hold."""
    asked, own = _SETTINGS[quant], model.quantization or {}
    is_as_wide = bool(asked.get("load_in_4bit")) == bool(own.get("load_in_4bit"))
    return model.method == asked["quant_method"] and is_as_wide


def _layers_by_model(trace: Trace) -> Iterator[tuple[Pretrained, list[Layer]]]:
    """Yield each pretrained model with its layers, and then the rest as one more."""
    rest = list(layers_of(trace))
    for model in (*pretrained_models(trace), Pretrained()):
        prefix = f"{without_adapters(model.name)}." if model.name else ""
        inside = [layer for layer in rest if layer.name.startswith(prefix)]
        rest = [layer for layer in rest if not layer.name.startswith(prefix)]
        if inside:
            yield model, [layer._replace(name=layer.name.removeprefix(prefix)) for layer in inside]


def _default_skips(model: Pretrained, layers: list[Layer], uses: WeightUses) -> tuple[str, ...]:
    """Return what the library would skip or, where none was asked, the heads that the ops show."""
    if model.default_skips is not None:
        return tuple(map(without_adapters, model.default_skips))
    return tuple(f"{layer.name}$" for layer in layers if layer.parameter in uses.heads)


def _converted(trace: Trace, quantizer: Quantizer, loading: Loading, whole: Container[str]) -> Conversion:
    """Convert what the settings say, except the modules that the checkpoint holds `whole` all the same."""
    choices = [(layer, scheme) for layer, scheme in quantizer.choices(loading) if layer.name not in whole]
    owners = Counter(layer.parameter for layer in loading.layers)
    owners.subtract(layer.parameter for layer, _ in choices)  # a weight stays whole if any module needs it so
    keeps_trainable = trace.has_adapters or loading.is_training
    chosen = {
        layer.parameter: (layer, scheme)
        for layer, scheme in choices
        if not owners[layer.parameter]
        and not (keeps_trainable and trace.parameters[layer.parameter].spec.requires_grad)
    }
    return Conversion(quantizer, loading, chosen, quantizer.why_expanded(loading))
