"""What all quantization methods have in common."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import BaseModel, Field

from dryfit._ir.quantization_facts import Pretrained
from dryfit._transform.quantizers.layers import Layer
from dryfit._transform.quantizers.patterns import Matcher, SkipList
from dryfit._transform.quantizers.scheme import Scheme

Bits = Annotated[int, Field(ge=1, le=16)]
Names = tuple[str, ...] | None
Choices = Iterator[tuple[Layer, Scheme]]


class Loading(NamedTuple):
    """One model as it is loaded. Its layers are named from the model's own root."""

    model: Pretrained
    layers: list[Layer]
    default_skips: tuple[str, ...]  # the head, tied weights and the last module
    is_prequantized: bool  # or else the weights are quantized as they are loaded
    is_training: bool
    lacking_formats: tuple[str, ...]
    matcher: Matcher
    splits_experts: bool = False  # into one linear layer each, whatever the checkpoint

    def with_renamed(self, entries: Sequence[str]) -> list[str]:
        """Return a setting's entries, and what they become when transformers renames the checkpoint's modules."""
        return [*entries, *filter(None, map(self.model.renamed.get, entries))]

    def skips(self, stated: Names, *, adds_defaults: bool = False) -> SkipList:
        """Return what is left unconverted. As in transformers, a stated list takes the place of the default one."""
        defaults = self.default_skips if stated is None or adds_defaults else ()
        entries = (*defaults, *self.with_renamed(stated or ()), *self.model.kept_in_fp32)
        return SkipList(entries, self.matcher, by_prefix=self.model.skips_by_prefix)

    def unstacks(self, layer: Layer, method: str) -> bool:
        """Whether transformers loads these experts as one linear layer each, for a checkpoint of this method."""
        return self.is_prequantized and method in self.model.unstacked_by.get(layer.kind, ())


class Quantizer(BaseModel, defer_build=True):
    """One method's settings, under the names that its `quantization_config` has."""

    keeps_scales_when_expanded: ClassVar[bool] = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    def choices(self, loading: Loading) -> Choices:
        """Yield the layers that are quantized, each with its scheme."""
        raise NotImplementedError

    def why_expanded(self, loading: Loading) -> str | None:
        """Return why the chosen layers run at full size after all, if they do."""
        return None

    def assumptions(self, loading: Loading) -> Iterator[str]:
        yield from ()
