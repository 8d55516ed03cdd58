"""GPTQ and AWQ: integers with a 16-bit scale and a zero point for each group of inputs."""

from pydantic import AliasChoices, BaseModel, Field

from dryfit._transform.quantizers.layers import Layer
from dryfit._transform.quantizers.patterns import SkipList, tails
from dryfit._transform.quantizers.quantizer import Bits, Choices, Loading, Names, Quantizer
from dryfit._transform.quantizers.scheme import Scheme, groups_of

# Where optimum's GPTQ looks for a language model's blocks, in its order.
_BLOCK_LISTS = (
    "transformer.h",
    "model.decoder.layers",
    "gpt_neox.layers",
    "model.layers",
    "model.language_model.layers",
    "h",
    "decoder.layers",
    "layers",
)
_BITS = AliasChoices("bits", "w_bit", "wbits")
_GROUP_SIZE = AliasChoices("group_size", "q_group_size")


class _Override(BaseModel, defer_build=True):
    bits: Bits | None = None
    group_size: int | None = None


class Gptq(Quantizer):
    """optimum converts the layers inside the blocks. `dynamic` and `lm_head` are GPTQModel's settings."""

    bits: Bits = Field(validation_alias=_BITS)
    group_size: int | None = Field(default=128, validation_alias=_GROUP_SIZE)
    block_name_to_quantize: str | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = Field(
        default=None, validation_alias=AliasChoices("modules_in_block_to_quantize", "inside_layer_modules")
    )
    modules_to_not_convert: Names = Field(
        default=None, validation_alias=AliasChoices("modules_to_not_convert", "ignore")
    )
    dynamic: dict[str, _Override | None] | None = None
    lm_head: bool | None = None

    @property
    def name(self) -> str:
        return "gptq"

    def choices(self, loading: Loading) -> Choices:
        groups = self.modules_in_block_to_quantize or [""]
        endings = tuple(name for group in groups for name in ([group] if isinstance(group, str) else group))
        in_blocks = _layers_in_blocks(loading, self.block_name_to_quantize)
        skips = SkipList(loading.with_renamed(self.modules_to_not_convert or ()), loading.matcher)
        for layer in loading.layers:
            is_head = self.lm_head and layer.name.rpartition(".")[2] == "lm_head"
            is_named = is_head or (layer in in_blocks and layer.name.endswith(endings))
            is_replaced = is_named and layer.family in ("linear", "conv1d") and not _is_skipped(layer, skips)
            if is_replaced and (own := self._override(layer, loading)):
                scheme = _grouped(own.bits or self.bits, own.group_size or self.group_size, loading)
                yield layer, scheme._replace(input_bits=32)

    def _override(self, layer: Layer, loading: Loading) -> _Override | None:
        """Return the layer's own settings, or None if it is excluded. Exclusions go first, and then the first match."""
        rules = sorted((self.dynamic or {}).items(), key=lambda rule: not rule[0].startswith("-:"))
        for pattern, override in rules:
            if loading.matcher.starts(pattern.removeprefix("-:").removeprefix("+:"), layer.name):
                return None if pattern.startswith("-:") else override or _Override()
        return _Override()


class Awq(Quantizer):
    bits: Bits = Field(default=4, validation_alias=_BITS)
    group_size: int | None = Field(default=128, validation_alias=_GROUP_SIZE)
    modules_to_not_convert: Names = None

    @property
    def name(self) -> str:
        return "awq"

    def choices(self, loading: Loading) -> Choices:
        skips = loading.skips(None)
        stated = SkipList(loading.with_renamed(self.modules_to_not_convert or ()), loading.matcher)
        # With no checkpoint to say which towers were left, only the blocks that AWQ's tools calibrate are counted on.
        candidates = set(loading.layers) if loading.model.method == "awq" else _layers_in_blocks(loading, None)
        for layer in loading.layers:
            is_replaced = layer.family in ("linear", "linear subclass") or loading.unstacks(layer, "awq")
            if is_replaced and layer in candidates and layer.name not in skips and not _is_skipped(layer, stated):
                yield layer, _grouped(self.bits, self.group_size, loading)


def _grouped(bits: int, group_size: int | None, loading: Loading) -> Scheme:
    """The kernels that can be trained through expand the weight. All of them hold it in buffers."""
    return Scheme(bits, "expand" if loading.is_training else "fused", groups_of(group_size), 16 + bits, unsharded="all")


def _is_skipped(layer: Layer, skips: SkipList) -> bool:
    """The tools that write these checkpoints find a name at any depth, so "visual" stands for model.visual."""
    return any(tail in skips for tail in tails(layer.name))


def _layers_in_blocks(loading: Loading, stated: str | None) -> set[Layer]:
    """Return the layers in the language model's blocks or, in a model that has no such list, all but its head."""
    for name in (*loading.with_renamed([stated] if stated else []), *_BLOCK_LISTS):
        if inside := {layer for layer in loading.layers if layer.name.startswith(f"{name}.")}:
            return inside
    skips = loading.skips(None)
    return {layer for layer in loading.layers if layer.name not in skips}
