"""Puts fused kernels in the place of a model's norms, rotary embeddings, gated activations and adapters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn

from dryfit._capture.fused import activations, adapters, experts, norms, rotary
from dryfit._capture.fused.losses import output_head
from dryfit._capture.fused.masks import without_dense_masks
from dryfit._capture.fused.padded_experts import padded_expert_replacements
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.option import in_words
from dryfit._workload.pass_dtypes import fuses_adapters
from dryfit._workload.workload import Workload

_NORMS, _ROTARY, _ACTIVATIONS = "norms", "rotary embeddings", "gated activations"
_ADAPTERS = "The adapters run as axolotl's fused LoRA kernels (--habit fused_lora=false gives peft's layers)"

_WINDOW = "Sliding windows need no mask, and are timed as full causal attention, which is slower"


class FusedLayers:
    """The fused kernels of one recording, which remembers those that ran."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._habits = workload, PassHabits.of(workload)
        parts = (self._habits.fused_norms, self._habits.fused_rotary, self._habits.fused_activations)
        names = zip((_NORMS, _ROTARY, _ACTIVATIONS), parts, strict=True)
        self._asked = [name for name, is_on in names if is_on and workload.fused_kernels]
        batching = BatchingHabits.of(workload)
        takes_no_mask = self._habits.layers != "transformers" or batching.varlen_attention
        self._has_flash_attention = takes_no_mask and not batching.padding_mask
        self._used: set[str] = set()
        self._plain_norms: set[str] = set()

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[None]:
        """Patch a stand-in of the model. Call it before recording starts, since it tries modules on real numbers."""
        with ExitStack() as stack:
            for owner, name, replacement in list(self._replacements(model)):
                stack.enter_context(patch.object(owner, name, replacement))
            if self._has_flash_attention:
                stack.enter_context(without_dense_masks(partial(self._used.add, _WINDOW)))
            yield

    @property
    def found_nothing(self) -> bool:
        """Whether --fused-kernels was asked for, and changed nothing."""
        return self._workload.fused_kernels and self._used.isdisjoint(self._asked)

    def assumptions(self) -> Iterator[str]:
        if fused := [name for name in self._asked if name in self._used]:
            missing = [name for name in self._asked if name not in self._used]
            rest = f"; no {' or '.join(missing)} of a kind that they cover were found" if missing else ""
            yield f"Fused kernels run the {in_words(fused)}{rest}"
        if self._plain_norms and _NORMS in self._asked:
            yield f"No fused norm computes what {in_words(sorted(self._plain_norms))} does, so that runs as it is"
        yield from (note for note in (_ADAPTERS, _WINDOW) if note in self._used)

    def _replacements(self, model: nn.Module) -> Iterator[tuple[Any, str, Any]]:
        """Yield what to replace: an object, the name of its attribute, and the new value."""
        # torchtitan's models use torch's own norms, and Megatron's those of Transformer Engine.
        if _NORMS in self._asked or self._habits.layers != "transformers":
            yield from self._norms(model)
        if _ROTARY in self._asked:
            for file, name in rotary.rotary_functions(model):
                yield file, name, rotary.fused_rotary(getattr(file, name), partial(self._used.add, _ROTARY))
        if self._habits.layers == "megatron":
            yield from experts.expert_replacements()
        elif self._habits.layers == "torchtitan":
            yield from padded_expert_replacements()
        adapted: set[nn.Module] = set()
        if fuses_adapters(self._workload):
            adapted = set(filter(adapters.has_plain_adapter, model.modules())) - {output_head(model)}
            yield from ((layer, "forward", adapters.fused_adapter(layer)) for layer in adapted)
            self._used |= {_ADAPTERS} if adapted else set()
        if _ACTIVATIONS in self._asked or adapted:
            for mlp in filter(activations.is_gated, model.modules()):
                if _ACTIVATIONS in self._asked or len(adapted.intersection(mlp.children())) == 3:
                    for each in activations.activations_in(mlp):
                        yield each, "forward", activations.deferred(each.forward, partial(self._used.add, _ACTIVATIONS))

    def _norms(self, model: nn.Module) -> Iterator[tuple[Any, str, Any]]:
        kinds: dict[tuple[type, int], norms.NormKind | None] = {}
        for module in model.modules():
            kind = None
            if norms.may_be_norm(module):
                key = type(module), len(module.get_parameter("weight"))
                kind = kinds[key] = kinds[key] if key in kinds else norms.norm_kind(module)
            if kind:
                self._used.add(_NORMS)
                yield module, "forward", norms.fused_norm(module, kind)
            elif "Norm" in type(module).__name__:
                self._plain_norms.add(type(module).__name__)
