"""Measures the error of each decoded weight against the source."""

import math
from collections.abc import Mapping

import numpy as np

from dryfit._base.errors import ModelError
from dryfit._commands.weights.cache import WeightCache
from dryfit._commands.weights.decoding import decode
from dryfit._commands.weights.encoding import Adjustment
from dryfit._commands.weights.floats import checked_float32
from dryfit._commands.weights.layout import Layout, lay_out
from dryfit._commands.weights.result import TensorError
from dryfit._commands.weights.source import SourceModel
from dryfit._commands.weights.weight import first_difference


def layout_from(source: SourceModel, cache: WeightCache, layout: Layout) -> Layout:
    """Lay out the source's weights in the cache's scheme, since a cache does not record whether its head was tied."""
    weights = source.weights(legacy=layout.scheme.legacy)
    if name := first_difference(weights, layout.weights):
        raise ModelError(f"{cache.folder} was not packed from {source.name}: they differ in {name}. Name its source.")
    return lay_out(weights, layout.scheme)


def weight_errors(
    source: SourceModel, cache: WeightCache, layout: Layout, adjustments: Mapping[str, Adjustment]
) -> tuple[float, list[TensorError]]:
    """Return the overall relative error, and each weight's, worst first.

    A rewritten head is compared with the source's head rewritten in the same way.
    """
    records, errors, all_squares = cache.tensors(), [], np.zeros(2)
    for stored in layout.stored:
        if stored.weight.dtype is not None:
            continue
        adjust, squares, largest = adjustments.get(stored.weight.name), np.zeros(2), 0.0
        for name, decoded in decode(stored, records, layout.scheme).items():
            tensor = source.tensors[name].as_matrix()
            for first, rows in tensor.windows():
                exact = checked_float32(name, rows, tensor.dtype, "float32")
                exact = adjust(exact) if adjust else exact
                difference = decoded.reshape(tensor.shape)[first : first + len(rows)] - exact
                squares += [np.square(values).sum(dtype=np.float64) for values in (difference, exact)]
                largest = max(largest, float(np.abs(difference).max()))
        errors.append(TensorError(name=stored.weight.name, relative_rmse=_ratio(*squares), max_error=largest))
        all_squares += squares
    return _ratio(*all_squares), sorted(errors, key=lambda error: -error.relative_rmse)


def _ratio(error_squares: float, weight_squares: float) -> float:
    """Return the relative error. Any error against a weight of zeros counts as 1."""
    return math.sqrt(error_squares / weight_squares) if weight_squares else float(error_squares > 0)
