"""Reads a checkpoint's quantization_config for what each part of a served model is stored as."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from pydantic import ValidationError

from dryfit._base.errors import WorkloadError, first_problem
from dryfit._ir.quantization_facts import Pretrained
from dryfit._serving.model.served_model import Layer, Part, ServedModel
from dryfit._serving.replica import Quant
from dryfit._transform.quantizers.conversion import QUANTIZERS
from dryfit._transform.quantizers.layers import Layer as Matrix
from dryfit._transform.quantizers.patterns import BadPattern, Matcher
from dryfit._transform.quantizers.quantizer import Loading
from dryfit._transform.quantizers.scheme import WHOLE, Scheme

WeightPart = Part | Literal["experts"]
WEIGHT_PARTS: tuple[WeightPart, ...] = (*get_args(Part), "experts")

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LISTS_EACH_EXPERT = ("gptq", "awq", "fbgemm_fp8")  # as a linear layer
_INSTEAD = "Serve the unquantized checkpoint, with --quant to price a format that dryfit knows."


class Stored(NamedTuple):
    """How one part's weights are stored."""

    quant: Quant
    bits: float  # of a quantized weight, with its share of the scales and zero points
    share: float = 1  # of the part's weights, as the rest are left whole
    is_weight_only: bool = False  # the kernels expand it, even on a card with units for the format
    block_inputs: int = 1  # that share a scale, and that tensor parallelism cannot part
    params: int = 0


def stored_parts(model: ServedModel) -> Mapping[WeightPart, Stored]:
    """Return the parts that the checkpoint quantizes. Routers and the head are taken as whole."""
    if not model.quantization:
        return {}
    return _stored_parts(model.layers, json.dumps([dict(model.quantization), dict(model.renamed)], default=str))


def quantizes_cache(model: ServedModel, engine: str) -> bool:
    """Whether the checkpoint states an 8-bit cache in a way that this engine follows unasked."""
    settings = model.quantization
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    is_fp8 = str(scheme).upper() == "FP8"
    if isinstance(scheme, Mapping):
        is_fp8 = (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
    return is_fp8 and (engine == "vllm" or str(settings.get("quant_method")).startswith("modelopt"))


@lru_cache(maxsize=8)
def _stored_parts(layers: tuple[Layer, ...], settings_json: str) -> dict[WeightPart, Stored]:
    settings, renamed = json.loads(settings_json)
    pretrained = Pretrained(quantization=settings, renamed=renamed)
    method = str(pretrained.method)
    if method not in QUANTIZERS or method == "bitsandbytes":  # whose kernels are far slower than those modelled
        raise WorkloadError(f"dryfit does not model serving a checkpoint quantized with {method}. {_INSTEAD}")
    settings.setdefault("weight_block_size", None)  # the engines then read one scale for each tensor
    parts = dict(_matrices(layers, lists_each_expert=method in _LISTS_EACH_EXPERT))
    loading = Loading(pretrained, list(parts), (), True, False, (), Matcher())
    try:
        schemes = dict(QUANTIZERS[method].model_validate(settings).choices(loading))
    except (ValidationError, BadPattern) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise WorkloadError(f"The checkpoint's {method} settings cannot be used ({cause}). {_INSTEAD}") from error
    stored = {}
    for part in dict.fromkeys(parts.values()):
        matrices = [matrix for matrix in parts if parts[matrix] == part]
        if chosen := {matrix: schemes[matrix] for matrix in matrices if matrix in schemes}:
            stored[part] = _summary(chosen, sum(map(_params, matrices)), settings)
    return stored


def _matrices(layers: tuple[Layer, ...], *, lists_each_expert: bool) -> Iterator[tuple[Matrix, WeightPart]]:
    """Yield each weight under its name in the checkpoint, so that the settings' patterns find it."""
    for number, layer in enumerate(layers):
        block = f"model.layers.{number}.mlp"
        for index, projection in enumerate(layer.projections):
            names = [_LAYER_NUMBER.sub(str(number), name, count=1) for name in projection.names]
            names = names or [f"model.layers.{number}.{projection.part}.{index}"]
            if projection.part == "router":
                block = names[0].rpartition(".")[0]
                continue
            shape = (projection.outputs // len(names), projection.inputs)
            yield from ((Matrix(name, "Linear", "linear", shape, number, index), projection.part) for name in names)
        if experts := layer.experts:
            up, down = (experts.up_outputs, experts.inputs), (experts.inputs, experts.down_inputs)
            for name, sides in (("up_proj", up), ("down_proj", down)):
                # This kind is the one stack that the MXFP4 rules know, and the engines take any.
                stack = Matrix(f"{block}.experts", "GptOssExperts", "experts", (experts.total, *sides), number, -1)
                linear = stack._replace(name=f"{stack.name}.0.{name}", kind="Linear", family="linear")
                yield linear if lists_each_expert else stack, "experts"


def _params(matrix: Matrix) -> int:
    return math.prod(matrix.shape)


def _summary(chosen: Mapping[Matrix, Scheme], part_params: int, settings: Mapping[str, Any]) -> Stored:
    params = Counter[Scheme]()
    for matrix, scheme in chosen.items():
        params[scheme] += _params(matrix)
    commonest = params.most_common(1)[0][0]
    block_inputs = commonest.block[1] if isinstance(commonest.block, tuple) else WHOLE
    quant = _quant(commonest, settings)
    return Stored(
        quant,
        bits=8 * sum(scheme.nbytes(matrix.shape) for matrix, scheme in chosen.items()) / params.total(),
        share=params.total() / part_params,
        is_weight_only=not _rounds_inputs(commonest, quant, settings),
        block_inputs=1 if block_inputs == WHOLE else block_inputs,
        params=params.total(),
    )


def _groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []


def _quant(scheme: Scheme, settings: Mapping[str, Any]) -> Quant:
    if scheme.code_bits == 8:
        types = [codes.get("type") for group in _groups(settings) if isinstance(codes := group.get("weights"), Mapping)]
        is_float = scheme.method == "fp8" or "float" in types or "FP8" in str(settings.get("quant_algo")).upper()
        return "fp8" if is_float else "int8"
    if scheme.code_bits != 4:
        raise WorkloadError(f"dryfit does not model serving weights of {scheme.code_bits:g} bits. {_INSTEAD}")
    if scheme.scale_bits == 8 or scheme.method == "fp8":
        return "nvfp4" if scheme.block == (1, 16) else "mxfp4"
    return "int4"


def _rounds_inputs(scheme: Scheme, quant: Quant, settings: Mapping[str, Any]) -> bool:
    if settings.get("quant_method") == "compressed-tensors":
        return any(group.get("input_activations") for group in _groups(settings))
    is_fp4 = quant in ("nvfp4", "mxfp4") and "A16" not in str(settings.get("quant_algo")).upper()
    return is_fp4 or scheme.method in ("fp8", "int8")
