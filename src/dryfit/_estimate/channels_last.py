"""Recognizes the channels-last layout from a tensor's strides."""

import math

from dryfit._ir.trace import TensorSpec


def is_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) > 3 and spec.strides[1] == 1 and spec.shape[1] > 1 and math.prod(spec.shape[2:]) > 1
