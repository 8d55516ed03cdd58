"""bitsandbytes: 4-bit floats in blocks of 64, and LLM.int8()."""

from typing import Self

from pydantic import model_validator

from dryfit._transform.quantizers.quantizer import Choices, Loading, Names, Quantizer
from dryfit._transform.quantizers.scheme import Scheme

_BLOCK = 64
_DOUBLE_SCALE_BITS = 8 + 32 / 256  # the scales are 8-bit codes themselves, in blocks of 256


class BitsAndBytes(Quantizer):
    """The storage dtype only packs the codes into other words, and nf4 and fp4 differ only in their 16 values."""

    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    bnb_4bit_quant_type: str | None = None
    bnb_4bit_use_double_quant: bool | None = None
    llm_int8_skip_modules: Names = None
    llm_int8_has_fp16_weight: bool | None = None

    @model_validator(mode="after")
    def _has_a_width(self) -> Self:
        if not (self.load_in_4bit or self.load_in_8bit):
            raise ValueError("neither load_in_4bit nor load_in_8bit is set")
        return self

    @property
    def name(self) -> str:
        return (self.bnb_4bit_quant_type or "fp4") if self.load_in_4bit else "int8"

    def choices(self, loading: Loading) -> Choices:
        wide = Scheme(8, "int8", scale_bits=32, unsharded="scales")
        scale_bits = _DOUBLE_SCALE_BITS if self.bnb_4bit_use_double_quant else 32
        narrow = Scheme(4, "expand", _BLOCK, scale_bits, unsharded="scales")
        by_kind = {"Linear4bit": narrow, "Linear8bitLt": wide} if loading.model.is_unpacked else {}
        if by_kind and loading.is_prequantized:  # and not converted anew by --quant
            yield from ((layer, by_kind[layer.kind]) for layer in loading.layers if layer.kind in by_kind)
            return
        skips = loading.skips(self.llm_int8_skip_modules)
        for layer in loading.layers:
            is_replaced = layer.family in ("linear", "conv1d") or loading.unstacks(layer, "bitsandbytes")
            is_replaced |= loading.splits_experts and layer.family == "experts"
            if (is_replaced or layer.kind in by_kind) and layer.name not in skips:
                yield layer, narrow if self.load_in_4bit else wide

    def why_expanded(self, loading: Loading) -> str | None:
        if self.llm_int8_has_fp16_weight and not self.load_in_4bit:
            return "llm_int8_has_fp16_weight keeps the weights in 16 bits"
        return None
