"""A weight as the runtime sees it, and the checkpoint's tensors that make it up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dryfit._transform.cache_families import Kind


class WeightPart(NamedTuple):
    """One checkpoint tensor within a weight."""

    name: str
    shape: tuple[int, ...]  # as the runtime sees it


@dataclass(frozen=True)
class Weight:
    name: str
    kind: Kind
    parts: tuple[WeightPart, ...]
    transposed_parts: bool = False  # the checkpoint holds them as [K, N]
    dtype: str | None = None  # only for what is no float, and is stored as it is

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0].shape
        return (sum(part.shape[0] for part in self.parts), *first[1:]) if first else ()


def count_params(weights: list[Weight]) -> int:
    """Count the parameters, with a tied head counted once."""
    return sum(math.prod(part.shape) for part in {part for weight in weights for part in weight.parts})


def first_difference(some: list[Weight], others: list[Weight]) -> str | None:
    """Return the name of a weight whose shape or dtype differs between the two lists, or None."""
    first, second = ({(weight.name, weight.shape, weight.dtype) for weight in weights} for weights in (some, others))
    return min((name for name, _, _ in first ^ second), default=None)
