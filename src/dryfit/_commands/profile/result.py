"""The result of `profile`."""

from typing import Literal

from pydantic import Field

from dryfit._results.base import Record, Result

MAX_DEPTH = 10_000


class WorkCounts(Record):
    """The work of a layer or an operator. Shares are of the model's total, from 0 to 1. `seconds` needs a GPU."""

    calls: int
    forward_flops: int
    backward_flops: int
    elementwise_flops: int
    bytes_moved: int
    flops_share: float
    bytes_share: float
    seconds: float | None = None


class Layer(WorkCounts):
    """A module with everything under it. The `own_` figures leave out the layers listed under it, so they add up."""

    name: str
    kind: str
    depth: int = Field(ge=0, le=MAX_DEPTH)
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    params: int
    params_share: float
    shares_params: bool
    own_forward_flops: int
    own_backward_flops: int


class OperatorCost(WorkCounts):
    name: str
    kind: str


class Profile(Result):
    format: Literal["dryfit-profile"] = "dryfit-profile"
    params: int
    trainable_params: int
    active_params: int
    param_bytes: int
    forward_flops: int
    backward_flops: int
    elementwise_flops: int
    bytes_moved: int
    flop_convention: str
    uncounted_ops: dict[str, int]
    layers: list[Layer]
    operators: list[OperatorCost]
