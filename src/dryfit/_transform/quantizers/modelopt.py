"""NVIDIA's ModelOpt, which only serving engines load. They keep it packed, experts included."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, field_validator

from dryfit._transform.quantizers.layers import Layer
from dryfit._transform.quantizers.patterns import tails
from dryfit._transform.quantizers.quantizer import Choices, Loading, Names, Quantizer
from dryfit._transform.quantizers.scheme import WHOLE, Scheme, groups_of

_NVFP4, _MXFP4 = Scheme(4, "fused", (1, 16), 8), Scheme(4, "fused", (1, 32), 8)
_SCHEMES = {
    "FP8": Scheme(8, "fp8", (WHOLE, WHOLE), 32),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(8, "fp8", scale_bits=32),
    "FP8_PB_WO": Scheme(8, "fused", (128, 128), 32),
    "MXFP8": Scheme(8, "fp8", (1, 32), 8),
    "W8A16": Scheme(8, "fused", scale_bits=32),
    "W8A8_SQ_PER_CHANNEL": Scheme(8, "int8", scale_bits=32, input_bits=16),
    **dict.fromkeys(("W4A16_AWQ", "INT4_AWQ", "W4A8_AWQ"), Scheme(4, "fused", (1, 128), 32, input_bits=16)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), _NVFP4),
    "NVFP4_AWQ": _NVFP4._replace(input_bits=16),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), _MXFP4),
}
_MIXED = "MIXED_PRECISION"
_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")


class _Algorithm(BaseModel, defer_build=True):
    quant_algo: str | None  # None if only the key-value cache is quantized
    group_size: int | None = None

    @field_validator("quant_algo")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name and name.upper() not in (*_SCHEMES, _MIXED):
            raise ValueError(f"{name} is unknown")
        return name and name.upper()

    def scheme(self, loading: Loading) -> Scheme | None:
        scheme = _SCHEMES.get(self.quant_algo or "")
        if scheme and self.group_size and scheme.code_bits == 4:
            scheme = scheme._replace(block=groups_of(self.group_size))
        if scheme and scheme.method == "fp8" and "fp8" in loading.lacking_formats:
            scheme = scheme._replace(method="fused")  # engines then multiply in 16 bits
        return scheme


class ModelOpt(_Algorithm, Quantizer):
    """The settings have one set of names in hf_quant_config.json, and another in config.json."""

    exclude_modules: Names = None
    ignore: Names = None
    quantized_layers: dict[str, _Algorithm] | None = None
    kv_cache: Any = Field(default=None, validation_alias=AliasChoices("kv_cache_quant_algo", "kv_cache_scheme"))

    @property
    def name(self) -> str:
        return f"ModelOpt {self.quant_algo}" if self.quant_algo else "ModelOpt"

    def choices(self, loading: Loading) -> Choices:
        entries = set(loading.with_renamed([*(self.exclude_modules or ()), *(self.ignore or ())]))
        excluded = {_ONE_EXPERT.sub("", entry) for entry in entries}  # a stack is packed only if all of it is
        wildcards = [fnmatch.translate(entry) for entry in excluded if "*" in entry]
        by_layer: dict[str, list[_Algorithm]] = {}
        for entry, algorithm in (self.quantized_layers or {}).items():
            for name in loading.with_renamed([entry]):
                by_layer.setdefault(_ONE_EXPERT.sub("", name), []).append(algorithm)
        skips = loading.skips(None)

        def is_excluded(layer: Layer) -> bool:
            has_match = any(loading.matcher.starts(pattern, layer.name) for pattern in wildcards)
            return has_match or layer.name in skips or not excluded.isdisjoint(tails(layer.name))

        for layer in loading.layers:
            if layer.family in ("linear", "linear subclass", "conv1d", "experts"):
                algorithms = by_layer.get(layer.name) or ([] if is_excluded(layer) else [self])
                schemes = [algorithm.scheme(loading) for algorithm in algorithms]
                if schemes and all(schemes):
                    yield layer, max(filter(None, schemes), key=lambda scheme: scheme.nbytes(layer.shape))

    def why_expanded(self, loading: Loading) -> str | None:
        if loading.is_training:
            return "transformers cannot load a ModelOpt checkpoint, so training needs the unquantized one"
        return None

    def assumptions(self, loading: Loading) -> Iterator[str]:
        yield "The weights stay packed, as in vLLM, SGLang and TensorRT-LLM; transformers cannot load ModelOpt's"
        if self.kv_cache:
            yield "The key-value cache keeps the model's dtype; an engine that follows the checkpoint needs less"
