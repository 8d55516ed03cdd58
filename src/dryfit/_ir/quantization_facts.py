"""What capture learns from a model's library for the quantization rewrite, which runs without that library."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from dryfit._base.errors import DryfitError, first_problem
from dryfit._ir.trace import Trace

STATED_IN = "stated_in"  # names the side file, in settings that config.json knows nothing of
PRETRAINED_FACT = "pretrained_models"
SUBCLASSES_FACT = "subclasses"  # the torch class, Linear or Embedding, that each kind of module derives from
STORED_WHOLE_FACT = "stored_whole"  # the modules that a quantized checkpoint's headers show to be unquantized
WIDE_OUTPUTS_FACT = "wide_outputs"  # linear layers answered in fp32 under autocast, as bitsandbytes' do
_LACKING_FORMATS_FACT = "lacking_formats"  # of the workload's GPU; it is set anew for each prediction
_FIRST_RELEASE_FACT = "quantization"


class Pretrained(BaseModel, defer_build=True):
    """A part of the traced model that one call of `from_pretrained` would load. Its patterns start from `name`."""

    name: str = ""
    quantization: dict[str, Any] | None = None  # what its checkpoint states
    is_converted: bool = False  # a quantizer had replaced its layers before it was traced
    is_unpacked: bool = False  # bitsandbytes had, and plain layers under its classes' names were traced for them
    default_skips: tuple[str, ...] | None = None  # None if no library was asked
    skips_by_prefix: bool = False  # an older transformers skips every module whose name begins with an entry
    kept_in_fp32: tuple[str, ...] = ()
    renamed: dict[str, str] = {}  # the model's name for each of the checkpoint's, where they differ
    unstacked_by: dict[str, tuple[str, ...]] = {}  # the methods that load a kind of experts as linear layers

    @property
    def method(self) -> str | None:
        """The name of the method that the checkpoint is quantized with, if it is."""
        if not self.quantization:
            return None
        if self.quantization.get("load_in_4bit") or self.quantization.get("load_in_8bit"):
            return "bitsandbytes"
        return str(self.quantization.get("quant_method") or "an unnamed method").lower()


_PRETRAINED = TypeAdapter(list[Pretrained], config={"defer_build": True})


def pretrained_models(trace: Trace) -> list[Pretrained]:
    """Return the parts that a library loads. A trace of the first release knows only what the checkpoint states."""
    stated = trace.facts.get(_FIRST_RELEASE_FACT)
    try:
        return _PRETRAINED.validate_python(trace.facts.get(PRETRAINED_FACT, [{"quantization": stated}]))
    except ValidationError as error:
        raise DryfitError(
            f"The trace's facts are damaged ({first_problem(error)}). Make it again with `dryfit trace`."
        ) from error


def checkpoint_method(trace: Trace) -> str | None:
    """Return the method by which the checkpoint itself is quantized, if it is."""
    return next((model.method for model in pretrained_models(trace) if model.method), None)


def lacking_formats(trace: Trace) -> tuple[str, ...]:
    return _names_in(trace, _LACKING_FORMATS_FACT)


def stored_whole(trace: Trace) -> frozenset[str]:
    return frozenset(_names_in(trace, STORED_WHOLE_FACT))


def _names_in(trace: Trace, fact: str) -> tuple[str, ...]:
    noted = trace.facts.get(fact)
    return tuple(map(str, noted)) if isinstance(noted, list | tuple) else ()


def with_lacking_formats(trace: Trace, formats: tuple[str, ...]) -> Trace:
    """Return the trace as it is loaded on a GPU that lacks these formats. Only a quantized checkpoint cares."""
    if checkpoint_method(trace) is None:
        return trace
    return replace(trace, facts={**trace.facts, _LACKING_FORMATS_FACT: list(formats)})
