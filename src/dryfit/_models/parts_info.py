"""The schema of info.json, which describes a model that was cut into parts."""

import math
from collections import defaultdict
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, model_validator

MAX_PARTS = 100_000
_Size = Annotated[NonNegativeInt, Field(lt=2**63)]


class PartsInfo(BaseModel):
    """The shapes, FLOPs, times and parameter counts of a model's parts.

    `shapes` has the input and then each part's main output, with 0 for a variable length.

    `flops` are counted as fvcore does: multiply-adds of linear and convolution layers plus 5 for each normalised
    element, without attention's products. `times` are seconds. `params` counts a tied weight in each part that uses it.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    shapes: list[Annotated[list[_Size], Field(max_length=16)]]
    flops: Annotated[
        list[Annotated[NonNegativeInt | NonNegativeFloat, Field(lt=1e30)]], Field(min_length=1, max_length=MAX_PARTS)
    ]
    times: list[Annotated[NonNegativeFloat, Field(lt=1e9)]]
    params: list[_Size]

    @model_validator(mode="after")
    def _one_entry_for_each_part(self) -> Self:
        counts = len(self.shapes) - 1, len(self.times), len(self.params)
        if set(counts) != {len(self.flops)}:
            raise ValueError(
                f"{len(self.flops)} parts need as many times and params, and one shape more; there are "
                f"{len(self.times)}, {len(self.params)} and {len(self.shapes)}"
            )
        return self


_NOISY_RATIO = 2


def noise_warnings(info: PartsInfo) -> list[str]:
    """Warn if parts with equal work and output have very different times."""
    alike: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for part, flops in enumerate(info.flops):
        alike[flops, info.params[part], *info.shapes[part + 1]].append(part)
    pairs = [
        (min(parts, key=info.times.__getitem__), max(parts, key=info.times.__getitem__)) for parts in alike.values()
    ]
    ratio, fast, slow = max((info.times[slow] / (info.times[fast] or math.inf), fast, slow) for fast, slow in pairs)
    if ratio < _NOISY_RATIO:
        return []
    return [
        f"Parts {fast} and {slow} do equal work, but their times differ {ratio:.3g}-fold, so the times are noisy. "
        "Split by flops, or measure again with `dryfit split --export`"
    ]
