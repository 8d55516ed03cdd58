"""compressed-tensors, which transformers loads packed and expands for good in the first forward call."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from pydantic import BaseModel, PositiveInt

from dryfit._transform.quantizers.layers import Layer
from dryfit._transform.quantizers.quantizer import Bits, Choices, Loading, Names, Quantizer
from dryfit._transform.quantizers.scheme import WHOLE, Scheme, groups_of

_TORCH_CLASSES = {"linear": "Linear", "linear subclass": "Linear", "experts": "Linear", "embedding": "Embedding"}


class _Codes(BaseModel, defer_build=True):
    num_bits: Bits = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def is_fp8(self) -> bool:
        return (self.type, self.num_bits) == ("float", 8)

    @property
    def scheme(self) -> Scheme:
        is_per_tensor = self.strategy == "tensor" or not (self.strategy or self.group_size)
        block = self.block_structure or ((WHOLE, WHOLE) if is_per_tensor else groups_of(self.group_size))
        scale_bits = 8 if self.type == "float" and self.group_size in (16, 32) else 16  # NVFP4's and MX's are bytes
        return Scheme(self.num_bits, "fused", block, scale_bits + (0 if self.symmetric else self.num_bits))


class _Group(BaseModel, defer_build=True):
    targets: tuple[str, ...] = ("Linear",)
    weights: _Codes | None = None
    input_activations: Any = None


class CompressedTensors(Quantizer):
    keeps_scales_when_expanded: ClassVar[bool] = True

    config_groups: dict[str, _Group] | None = None
    ignore: Names = None
    kv_cache_scheme: Any = None
    dequantize: bool | None = None
    use_optimized_inference: bool | None = None

    @property
    def name(self) -> str:
        return "compressed-tensors"

    def choices(self, loading: Loading) -> Choices:
        groups = {target: group for group in (self.config_groups or {}).values() for target in group.targets}
        targets, ignored = _Targets(groups, loading), _Targets(loading.with_renamed(self.ignore or ()), loading)
        has_kernels, skips = self._has_kernels(loading), loading.skips(None)
        for layer in loading.layers:
            if layer.family not in _TORCH_CLASSES or ignored.best_for(layer):
                continue
            target = targets.best_for(layer)
            codes = groups[target].weights if target else None
            if codes and not has_kernels:
                yield layer, codes.scheme
            elif codes and codes.is_fp8 and layer.family.startswith("linear") and layer.name not in skips:
                yield layer, Scheme(8, "fp8", scale_bits=32)

    def why_expanded(self, loading: Loading) -> str | None:
        if self._has_kernels(loading):
            return None
        return "transformers expands a compressed-tensors checkpoint in its first forward call, for good"

    def assumptions(self, loading: Loading) -> Iterator[str]:
        rounds_inputs = any(group.input_activations for group in (self.config_groups or {}).values())
        if rounds_inputs and not self._has_kernels(loading):
            yield "compressed-tensors rounds each layer's input, whose time and short-lived copies are not counted"
        if self.kv_cache_scheme:
            yield "The key-value cache keeps the model's dtype: under transformers, kv_cache_scheme only rounds it"

    def _has_kernels(self, loading: Loading) -> bool:
        """Whether the fp8 linear layers stay packed, as they do only when that is asked for."""
        has_fp8 = any(group.weights and group.weights.is_fp8 for group in (self.config_groups or {}).values())
        can_run = not (self.dequantize or loading.is_training or "fp8" in loading.lacking_formats)
        return bool(self.use_optimized_inference) and has_fp8 and can_run


class _Targets:
    """A list of names, of "re:" and a pattern, and of classes. That is also their order of precedence."""

    def __init__(self, entries: Iterable[str], loading: Loading) -> None:
        self._entries, self._matcher = set(entries), loading.matcher
        self._patterns = sorted(entry for entry in self._entries if entry.startswith("re:"))

    def best_for(self, layer: Layer) -> str | None:
        # The checkpoint has a linear layer for each expert.
        name = f"{layer.name}.0.down_proj" if layer.family == "experts" else layer.name
        if name in self._entries:
            return name
        patterns = (entry for entry in self._patterns if self._matcher.starts(entry.removeprefix("re:"), name))
        classes = self._entries & {layer.kind, _TORCH_CLASSES[layer.family]}
        return next(patterns, None) or min(classes, default=None)
