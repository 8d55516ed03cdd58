"""The lengths of a batch of padded sentences."""

import re

import numpy as np

from dryfit._base.errors import WorkloadError

SHAPES = ("fixed", "uniform", "geometric")


def sentence_lengths(distribution: str, null_fraction: float, batch: int, padded: int) -> tuple[int, ...]:
    """Return lengths at evenly spaced quantiles, so that even a small batch has the requested mean."""
    mean, quantiles = max((1 - null_fraction) * padded, 1), (np.arange(batch) + 0.5) / batch
    if distribution == "fixed":
        lengths = np.full(batch, mean)
    elif distribution == "uniform":
        lengths = mean + (2 * quantiles - 1) * min(mean - 0.5, padded + 0.5 - mean)
    elif distribution == "geometric":  # the longest are cut to the padded length, so the mean may fall short
        lengths = 1 - (mean - 1) * np.log1p(-quantiles)
    else:
        numbers = [int(number) for number in re.findall(r"\d{1,9}", distribution)]
        if (
            not re.fullmatch(r"\d{1,9}(-\d{1,9}|(,\d{1,9})*)", distribution)
            or not 1 <= min(numbers) <= max(numbers) <= padded
        ):
            raise WorkloadError(
                f"--lengths cannot be {distribution!r}. Use {', '.join(SHAPES)}, a range such as 1-{padded}, "
                f"or a list of lengths from 1 to --seq, which is {padded}."
            )
        spread = min(numbers) - 0.5 + quantiles * (max(numbers) - min(numbers) + 1)
        lengths = spread if "-" in distribution else np.resize(numbers, batch)
    return tuple(np.random.default_rng(0).permutation(lengths.round().clip(1, padded).astype(int)).tolist())
