"""How a quantized matrix is stored, and how a product with it runs."""

import math
from typing import Literal, NamedTuple

from dryfit._transform.editing import ceil_div

WHOLE = 2**62  # a block's side that spans any matrix


class Scheme(NamedTuple):
    """A way to store weights: a code for each, and a scale for each block of them.

    `method` is how a forward product runs. Backward always expands the weight first.
    """

    code_bits: float
    method: Literal["expand", "fused", "int8", "fp8"]
    block: tuple[int, int] | int = (1, WHOLE)  # outputs by inputs, or a run of the flattened matrix
    scale_bits: float = 0  # for each block, with its zero point
    input_bits: int = 0  # for each input: GPTQ's index of its group, or AWQ's scale
    unsharded: Literal["nothing", "scales", "all"] = "nothing"  # FSDP shards parameters, and not what lies beside them

    def code_bytes(self, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * self.code_bits / 8)

    def scale_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the bytes of all but the codes. The shape ends in the outputs and the inputs."""
        *stacked, outputs, inputs = shape
        if isinstance(self.block, int):
            blocks = ceil_div(outputs * inputs, self.block)
        else:
            blocks = ceil_div(outputs, self.block[0]) * ceil_div(inputs, self.block[1])
        return math.prod(stacked) * math.ceil((blocks * self.scale_bits + inputs * self.input_bits) / 8)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return self.code_bytes(shape) + self.scale_bytes(shape)

    def unsharded_bytes(self, shape: tuple[int, ...]) -> int:
        return {"nothing": 0, "scales": self.scale_bytes(shape), "all": self.nbytes(shape)}[self.unsharded]


def groups_of(size: int | None) -> tuple[int, int]:
    """Return the block of so many inputs of one output. Configs write -1 or null for all of them."""
    return 1, size if size and size > 0 else WHOLE
