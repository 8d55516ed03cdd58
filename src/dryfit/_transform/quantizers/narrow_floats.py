"""transformers' own formats of narrow floats: fp8 in blocks, FBGEMM's fp8 in rows, and MXFP4."""

from collections.abc import Iterator
from typing import Literal

from pydantic import PositiveInt

from dryfit._transform.quantizers.quantizer import Choices, Loading, Names, Quantizer
from dryfit._transform.quantizers.scheme import WHOLE, Scheme

_ASKED_TO_EXPAND = "Its quantization_config sets dequantize"


class BlockFp8(Quantizer):
    """The one method that transformers applies to any model's stacked experts."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    scale_fmt: str | None = None
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    modules_to_not_convert: Names = None
    ignored_layers: Names = None
    modules_to_convert: Names = None  # embeddings
    dequantize: bool | None = None

    @property
    def name(self) -> str:
        return "fp8"

    def choices(self, loading: Loading) -> Choices:
        block, scale_bits = self.weight_block_size or (WHOLE, WHOLE), 8 if self.scale_fmt == "ue8m0" else 32
        scheme = Scheme(8, "fp8", block, scale_bits)
        of_experts = Scheme(4, "fp8", (1, 32), scale_bits) if self.expert_dtype == "fp4" else scheme
        stated = self.ignored_layers if self.modules_to_not_convert is None else self.modules_to_not_convert
        skips = loading.skips(stated)
        for layer in loading.layers:
            has_partial_block = any(size % side for size, side in zip(layer.shape[-2:], block, strict=True))
            if layer.name in skips or (has_partial_block and not loading.is_prequantized):
                continue
            if layer.family == "experts":
                yield layer, of_experts
            elif layer.family == "linear" or (layer.family == "linear subclass" and "GroupedLinear" in layer.kind):
                yield layer, scheme
            elif layer.kind == "Embedding" and layer.name.endswith(self.modules_to_convert or ()):
                yield layer, Scheme(8, "fp8", (WHOLE, WHOLE), 32)

    def why_expanded(self, loading: Loading) -> str | None:
        if "fp8" in loading.lacking_formats:
            return "This GPU has no fp8 units, so transformers expands the checkpoint as it loads"
        return _ASKED_TO_EXPAND if self.dequantize else None

    def assumptions(self, loading: Loading) -> Iterator[str]:
        if loading.is_prequantized:
            yield "The GPU has fp8 units; on one without them, transformers expands the checkpoint as it loads"


class FbgemmFp8(Quantizer):
    modules_to_not_convert: Names = None

    @property
    def name(self) -> str:
        return "fbgemm_fp8"

    def choices(self, loading: Loading) -> Choices:
        skips = loading.skips(self.modules_to_not_convert)
        for layer in loading.layers:
            is_replaced = layer.family in ("linear", "linear subclass") or layer.kind == "Llama4TextExperts"
            if is_replaced and layer.name not in skips:
                yield layer, Scheme(8, "fp8", scale_bits=32)

    def why_expanded(self, loading: Loading) -> str | None:
        if "fbgemm_fp8" in loading.lacking_formats:
            return "transformers refuses fbgemm_fp8 on GPUs before the H100, so this needs the unquantized checkpoint"
        if loading.is_training:
            return "transformers cannot train through fbgemm_fp8, so this needs the unquantized checkpoint"
        return None


class Mxfp4(Quantizer):
    """transformers has MXFP4 kernels for gpt-oss's experts alone."""

    modules_to_not_convert: Names = None
    dequantize: bool | None = None

    @property
    def name(self) -> str:
        return "mxfp4"

    def choices(self, loading: Loading) -> Choices:
        skips = loading.skips(self.modules_to_not_convert)
        for layer in loading.layers:
            if layer.family == "experts" and layer.kind == "GptOssExperts" and layer.name not in skips:
                yield layer, Scheme(4, "fused", 32, 8)

    def why_expanded(self, loading: Loading) -> str | None:
        if loading.is_training:
            return "transformers cannot train through MXFP4, so load it with Mxfp4Config(dequantize=True)"
        if "mxfp4" in loading.lacking_formats:
            return "This GPU has no MXFP4 kernels, so transformers expands the checkpoint as it loads"
        return _ASKED_TO_EXPAND if self.dequantize else None

    def assumptions(self, loading: Loading) -> Iterator[str]:
        yield "The packages kernels and triton are installed; without them, transformers expands MXFP4 as it loads"
