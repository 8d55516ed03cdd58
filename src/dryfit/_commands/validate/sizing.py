"""Chooses the size of a check for a card, by dryfit's own predictions."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from dryfit._commands.memory.largest import largest_fitting
from dryfit._commands.validate.predicting import Predicted, SizePredictor
from dryfit._commands.validate.suite import CheckSpec, Size
from dryfit._estimate.memory import Footprint
from dryfit._hardware.gpus import Gpu

_ROOM_SHARE = 0.6  # so that a check can be far above its prediction and still be measured
_STEP_SECONDS = 0.5
_MAX_FILLING_BATCH = 1024

Predict = Callable[[Size], Predicted]


def sized(spec: CheckSpec, gpu: Gpu, free_bytes: int) -> Predicted | None:
    """Return the prediction of the size to run, or None if even the smallest has no room."""
    choose = filling_size if spec.fills_card else comfortable_size
    predicted = choose(spec.sizes_on(gpu), SizePredictor(gpu), free_bytes)
    if predicted is not None and not spec.compares_capacity:
        predicted.claims.pop("capacity_bytes", None)
    if predicted is not None and spec.fills_card:
        del predicted.claims["step_seconds"]  # a step this large is too slow to repeat
    return predicted


def comfortable_size(sizes: Sequence[Size], predict: Predict, free_bytes: int) -> Predicted | None:
    """Return the largest size that leaves plenty of memory and has a short step. The smallest may be slow."""
    index = len(sizes) - 1
    while True:
        predicted = predict(sizes[index])
        footprint, step = predicted.footprint, predicted.claims.get("step_seconds")
        too_large = footprint.peak_reserved_bytes / (_ROOM_SHARE * min(free_bytes, footprint.capacity_bytes))
        too_slow = step.predicted / _STEP_SECONDS if step and index else 0
        if (excess := max(too_large, too_slow)) <= 1:
            return predicted
        if index == 0:
            return None
        index = max(index - math.ceil(math.log2(excess)), 0)  # the sizes between would be too much as well


def filling_size(sizes: Sequence[Size], predict: Predict, free_bytes: int) -> Predicted | None:
    """Return the largest model at the largest batch of which dryfit says "fits", with no warning about the margin."""
    for size in reversed(sizes):
        if predicted := _at_largest_batch(size, predict, free_bytes):
            return predicted
    return None


def _at_largest_batch(size: Size, predict: Predict, free_bytes: int) -> Predicted | None:
    @cache
    def at(batch: int) -> Predicted:
        return predict(Size(size.model, {**size.options, "batch": batch}))

    def within_margin(batch: int) -> Footprint:
        footprint = at(batch).footprint
        room = int(min(free_bytes, footprint.capacity_bytes) * (1 - at(batch).error_share))
        fits = footprint.peak_reserved_bytes <= room and not footprint.needs_retries
        return footprint._replace(fits=fits, capacity_bytes=room)

    batch = largest_fitting(within_margin, _MAX_FILLING_BATCH)
    return at(batch) if batch else None
