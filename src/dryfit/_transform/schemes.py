"""The quantization schemes of PyTorch's libraries, by name or from a checkpoint's config."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError


class Scheme(NamedTuple):
    """A way to store weights. `method` is how a forward product runs. Backward always expands the weight first."""

    name: str
    bits: float  # for each weight, with its share of the scales
    method: Literal["expand", "fused", "int8", "fp8"]
    kept: tuple[str, ...] = ()  # modules that stay as they are

    def keeps(self, parameter_name: str) -> bool:
        """Whether a parameter stays unquantized.

        Configs give a name, a name with *, or "re:" and a pattern, of which only .* and $ are understood.
        """
        names = (kept.removeprefix("re:").replace(".*", "*").rstrip("$") for kept in self.kept)
        patterns = (".*".join(map(re.escape, name.split("*"))) for name in names)
        return any(re.search(rf"(^|\.){pattern}\.", parameter_name) for pattern in patterns)


SCHEMES = {
    "nf4": Scheme("nf4", 4 + 32 / 64, "expand"),  # bitsandbytes' default: an fp32 scale for each 64 weights
    "int8": Scheme("int8", 8, "int8"),
    "fp8": Scheme("fp8", 8, "fp8"),
}


class _Codes(BaseModel):
    bits: int | None = Field(default=None, ge=1, le=16, validation_alias=AliasChoices("bits", "num_bits"))
    group_size: int | None = None  # -1 or null for a whole row


class _Group(BaseModel):
    weights: _Codes | None = None


class _Config(_Codes):
    """The fields of transformers' `quantization_config` that dryfit reads."""

    quant_method: str | None = None
    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    bnb_4bit_use_double_quant: bool | None = None
    config_groups: dict[str, _Group] | None = None
    modules_to_not_convert: tuple[str, ...] | None = None
    llm_int8_skip_modules: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None


def scheme_of_checkpoint(stated: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme that a checkpoint's config states, or None if it is not modelled or not understood."""
    try:
        config = _Config.model_validate(stated)
    except ValidationError:
        return None
    method, scheme = (config.quant_method or "bitsandbytes").lower(), None
    if method == "bitsandbytes" and config.load_in_4bit:
        scale_bits = 8 / 64 + 32 / (64 * 256) if config.bnb_4bit_use_double_quant else 32 / 64
        scheme = Scheme("nf4", 4 + scale_bits, "expand")
    elif method == "bitsandbytes" and config.load_in_8bit:
        scheme = SCHEMES["int8"]
    elif method in ("fp8", "fbgemm_fp8"):
        scheme = SCHEMES["fp8"]
    elif method == "mxfp4":
        scheme = Scheme(method, 4 + 8 / 32, "fused")
    elif method in ("gptq", "awq", "compressed-tensors"):
        codes = next(iter(config.config_groups.values())).weights if config.config_groups else config
        if codes and codes.bits:  # each group has a 16-bit scale and a zero point
            group = codes.group_size or -1
            scheme = Scheme(method, codes.bits + ((16 + codes.bits) / group if group > 0 else 0), "fused")
    kept = config.modules_to_not_convert or config.llm_int8_skip_modules or config.ignore or ()
    return scheme and scheme._replace(kept=kept)
