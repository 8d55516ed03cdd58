"""The other ways to read a model's inputs, which are tried when it raises on the first."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dryfit._base.errors import WorkloadError
from dryfit._capture.examples import GivenInputs, parse_input
from dryfit._capture.media.images import processor_side
from dryfit._capture.operators import dtype_name
from dryfit._capture.source import Example, Source
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._workload.consumer import MEDIA_OPTIONS
from dryfit._workload.workload import Workload


def other_readings(source: Source, workload: Workload) -> Iterator[tuple[Source, Workload, list[str]]]:
    """What else the user may have meant, to try before reporting that the model raised."""
    shapes = [parse_input(text) for text in workload.input]
    batches = {shape[0] if len(shape) > 1 else None for shape, _ in shapes}
    if len(batches) == 1 and None not in batches and workload.batch in (None, *batches):
        samples = tuple("x".join(map(str, shape[1:])) + (f":{dtype_name(t)}" if t else "") for shape, t in shapes)
        yield source, workload.replace(batch=batches.pop(), input=samples), ["The first axis of --input is the batch"]
    if isinstance(source.example, GivenInputs) and workload.batch:
        yield replace(source, example=replace(source.example, reading="every axis")), workload, []
        yield replace(source, example=replace(source.example, reading="not squares")), workload, []
    if is_transformers_model(source.model) and workload.mode != "generate":

        def without_cache(workload: Workload) -> Example:
            example = source.example(workload)
            return replace(example, kwargs=example.kwargs | {"use_cache": False})

        note = "The model raises with its key-value cache on, so it runs with use_cache=False"
        yield replace(source, example=without_cache), workload, [note]
    if is_transformers_model(source.model) and not (workload.image or workload.images or workload.audio):
        resolved = source.example(workload).resolved
        if "image" in resolved and "images" not in resolved and (side := processor_side(source.model)):
            note = f"The model raises on a side of {resolved['image']}, so images have its processor's {side}"
            yield source, workload.replace(image=side), [note]
        if "seq" in resolved and (given := MEDIA_OPTIONS & resolved.keys()):
            note = "The input is text alone, since the model raises on images or audio; --images or --audio shows why"
            with suppress(WorkloadError):  # it may not run without them
                source.example(text_alone := workload.replace(**dict.fromkeys(given, 0)))
                yield source, text_alone, [note]
