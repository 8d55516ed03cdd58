"""How far each decoded weight lies from the source's."""

import math
from collections.abc import Mapping

import numpy as np

from dryfit._base.errors import ModelError
from dryfit._commands.weights.cache import Cache
from dryfit._commands.weights.decoding import decode
from dryfit._commands.weights.encoding import Adjustment
from dryfit._commands.weights.floats import checked_float32
from dryfit._commands.weights.layout import Layout, lay_out
from dryfit._commands.weights.result import TensorError
from dryfit._commands.weights.source import Source
from dryfit._commands.weights.weight import first_difference


def layout_from(source: Source, cache: Cache, layout: Layout) -> Layout:
    """The cache's layout with the source's parts, since a cache does not say whether its head was a tied one."""
    weights = source.weights(legacy=layout.scheme.legacy)
    if name := first_difference(weights, layout.weights):
        raise ModelError(f"{cache.folder} was not packed from {source.name}: they differ in {name}. Name its source.")
    return lay_out(weights, layout.scheme)


def weight_errors(
    source: Source, cache: Cache, layout: Layout, adjustments: Mapping[str, Adjustment]
) -> tuple[float, list[TensorError]]:
    """The relative error of all weights together, and each one's, worst first. A rewritten head counts as rewritten."""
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
    """Against zeros, any error is a total one."""
    return math.sqrt(error_squares / weight_squares) if weight_squares else float(error_squares > 0)
