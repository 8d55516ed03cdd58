"""Decides which images and audio a sample of a language model holds, from the options and the room in its sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dryfit._base.errors import ModelError, SequenceTooShort, WorkloadError
from dryfit._capture.media.features import Features
from dryfit._capture.media.images import MAX_SIDE, USUAL_SIDE, own_side
from dryfit._capture.media.sequence import Modality, Span, least_length
from dryfit._capture.media.sounds import USUAL_SECONDS
from dryfit._capture.media.towers import Towers, UnknownForm
from dryfit._capture.source import Example
from dryfit._workload.workload import Workload

_LEAST_DEFAULT_SIDE = 224
_OPTIONS: dict[Modality, str] = {"image": "images", "audio": "audio"}


@dataclass
class Prompt:
    """The images and audio of one sample."""

    features: list[Features] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


class _Size(NamedTuple):
    """A sample's images or audio at one size, with the options that ask for just that."""

    features: Features
    items: int
    options: dict[str, Any]
    in_words: str


def prompt_for(model: Any, towers: Towers, workload: Workload, example: Example) -> Prompt:
    """Return what the options ask for. A tower that they do not mention gets an input too, if --seq has room."""
    if workload.image and workload.images == 0:
        raise WorkloadError("--images 0 leaves no image for --image to size. Drop one of them.")
    prompt = Prompt()
    is_asked = {"image": bool(workload.image or workload.images), "audio": bool(workload.audio)}
    for modality in sorted(filter(towers.takes, _OPTIONS), key=lambda modality: not is_asked[modality]):
        option = _OPTIONS[modality]
        if getattr(workload, option) == 0:
            if towers.needs(modality):
                raise WorkloadError(f"{workload.model} cannot run on text alone. Drop --{option} 0.")
            example.resolved[option] = 0
            continue
        try:
            _add(prompt, modality, model, towers, workload, example)
        except (UnknownForm, SequenceTooShort) as error:
            if not is_asked[modality] and not towers.needs(modality):
                example.warnings.append(f"The input has no {modality}. {error.args[0]}")
            elif isinstance(error, UnknownForm):
                advice = f"Try another --{modality}, or pass the inputs from a factory; --debug shows the traceback"
                raise ModelError(f"{error}. {advice}.") from error
            else:
                raise
    return prompt


def _add(prompt: Prompt, modality: Modality, model: Any, towers: Towers, workload: Workload, example: Example) -> None:
    for size in _sizes(modality, model, towers, workload):
        features, resolved = size.features, size.options
        spans = [*prompt.spans, *[Span(modality, features.tokens // size.items)] * size.items]
        least = least_length(spans)
        if workload.seq is None or workload.seq >= least:
            break
    else:
        tokens = f"{features.tokens:,} tokens of {size.in_words}"
        if not towers.needs(modality) or getattr(workload, modality):
            raise SequenceTooShort(f"--seq counts the {tokens}, so it must be at least {least:,}", least)
        example.warnings.append(f"--seq {workload.seq} has no room for all {tokens}, so some are dropped")
        resolved = {}
    prompt.features.append(features)
    prompt.spans = spans
    example.resolved |= resolved
    place = f"as {features.tokens:,} of its tokens" if features.tokens else "beside its tokens"
    way_out = "" if towers.needs(modality) else f"; --{_OPTIONS[modality]} 0 leaves that out"
    example.assumptions += [f"Each sample has {size.in_words}, {place}{way_out}", *features.assumptions]
    example.warnings += features.warnings


def _sizes(modality: Modality, model: Any, towers: Towers, workload: Workload) -> Iterator[_Size]:
    """Yield the size that was asked for, or else the default and ever smaller ones."""
    if modality == "audio":
        seconds = workload.audio or USUAL_SECONDS
        yield _Size(towers.audio(seconds), 1, {"audio": float(seconds)}, f"{seconds:g} s of audio")
        return
    count, side = workload.images or 1, workload.image or min(own_side(model) or USUAL_SIDE, MAX_SIDE)
    tokens = None
    while (features := towers.images(side, count)).tokens != tokens:  # a tower of a fixed size gains nothing
        in_words = f"{'an image' if count == 1 else f'{count} images'} of {side}×{side}"
        yield _Size(features, count, {"image": side, "images": count}, in_words)
        side, tokens = side // 2, features.tokens
        if workload.image or side < _LEAST_DEFAULT_SIDE:
            return
