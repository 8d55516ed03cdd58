"""FLOPs of matrix work: 2 x the multiply-adds of products, convolutions, attention and RNNs."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dryfit._base.errors import DryfitError, summarize
from dryfit._ir.scans import SCAN_FLOPS
from dryfit._ir.trace import Kernel, TensorSpec

CONVENTION = (
    "FLOPs are 2 x the multiply-adds of matrix products, convolutions, attention (in full, even when causal) and RNNs"
)

FlopRule = Callable[[Kernel], int]


class Product(NamedTuple):
    """`count` products of an m x k by a k x n matrix."""

    count: int  # type: ignore[assignment]
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * math.prod(self)


# Where each product op keeps its two factors.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), (0, 1)),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), (1, 2)),
}


def factor_positions(kernel: Kernel) -> tuple[int, int] | None:
    """Return the positions of the two inputs that are multiplied, or None for an op that is no plain product."""
    return _FACTORS.get(kernel.name.removeprefix("aten.").removesuffix("_"))


def product_of(kernel: Kernel) -> Product:
    """Return a product's sizes. Unequal groups are taken as equal, which is exact only where they divide evenly."""
    left, right = (kernel.inputs[position].shape for position in factor_positions(kernel) or (0, 1))
    m, k, n = left[-2] if len(left) > 1 else 1, left[-1], right[-1] if len(right) > 1 else 1
    if "offs" not in kernel.input_names:
        return Product(math.prod(left[:-2]), m, n, k)
    groups = kernel.tensor("offs").numel
    if len(left) == len(right):
        return Product(groups, m, n, math.ceil(k / groups))
    ragged = m if len(left) == 2 else n
    used = max(min(groups, ragged), 1)
    rows = math.ceil(ragged / used)
    return Product(used, rows, n, k) if len(left) == 2 else Product(used, m, rows, k)


def _product(kernel: Kernel) -> int:
    if "offs" not in kernel.input_names:
        return product_of(kernel).flops
    left, right = kernel.inputs[:2]
    return 2 * left.shape[-2] * left.shape[-1] * right.shape[-1]  # each row meets one group, however they are cut


def _convolution_pass(image: TensorSpec, weight: TensorSpec, output: TensorSpec, transposed: bool) -> int:
    positions = image if transposed else output
    return 2 * positions.shape[0] * math.prod(positions.shape[2:]) * weight.numel


def _convolution(kernel: Kernel) -> int:
    image, weight = kernel.inputs[:2]
    return _convolution_pass(image, weight, kernel.outputs[0], kernel.arguments.get("transposed", False))


def _convolution_backward(kernel: Kernel) -> int:
    gradient, image, weight = kernel.inputs[:3]
    passes: int = sum(kernel.arguments.get("output_mask", (True, True))[:2])
    return passes * _convolution_pass(image, weight, gradient, kernel.arguments.get("transposed", False))


def _attention(kernel: Kernel, score_products: int, value_products: int) -> int:
    query, key, value = (kernel.tensor(name).shape for name in ("query", "key", "value"))
    pairs: int = kernel.arguments.get("pairs", query[-2] * key[-2])  # packed sequences attend only within themselves
    return 2 * math.prod(query[:-2]) * pairs * (score_products * query[-1] + value_products * value[-1])


def rnn_matrices(kernel: Kernel) -> list[TensorSpec]:
    operands = zip(kernel.input_names, kernel.inputs, strict=True)
    return [spec for name, spec in operands if name == "weight" and len(spec.shape) == 2]


def _rnn(kernel: Kernel) -> int:
    steps = math.prod(kernel.tensor("input").shape[:-1])
    return 2 * steps * sum(matrix.numel for matrix in rnn_matrices(kernel))


def _rnn_backward(kernel: Kernel) -> int:
    wants_input, _, _, wants_weights = kernel.arguments["output_mask"]
    steps, directions = math.prod(kernel.tensor("input").shape[:-1]), 2 if kernel.arguments["bidirectional"] else 1
    unwanted = 0 if wants_input else 2 * steps * directions * rnn_matrices(kernel)[0].numel
    return _rnn(kernel) * (2 if wants_weights else 1) - unwanted


def _trilinear(kernel: Kernel) -> int:
    """Count nn.Bilinear or a gradient of it: one product over all four axes, then a sum over the output's three."""
    sizes = [1] * (len(kernel.inputs[0].shape) + len(kernel.arguments["expand1"]))
    for spec, added in zip(kernel.inputs, ("expand1", "expand2", "expand3"), strict=True):
        own_axes = (axis for axis in range(len(sizes)) if axis not in kernel.arguments[added])
        for axis, size in zip(own_axes, spec.shape, strict=True):
            sizes[axis] = size
    return 2 * math.prod(sizes)


def _solve_triangular(kernel: Kernel) -> int:
    return kernel.outputs[0].numel * kernel.inputs[0].shape[-1]  # half of a full product


_RULES: dict[str, FlopRule] = {
    **{f"aten.{name}{suffix}": _product for name in _FACTORS for suffix in ("", "_")},
    **dict.fromkeys(("aten.convolution", "aten._convolution", "torchvision.deform_conv2d"), _convolution),
    **dict.fromkeys(("aten.convolution_backward", "torchvision._deform_conv2d_backward"), _convolution_backward),
    "aten.conv_tbc": lambda kernel: 2 * math.prod(kernel.outputs[0].shape[:2]) * kernel.inputs[1].numel,
    **dict.fromkeys(("aten.addr", "aten.addr_"), lambda kernel: 2 * kernel.outputs[0].numel),
    "aten._euclidean_dist": lambda kernel: 2 * kernel.outputs[0].numel * kernel.inputs[0].shape[-1],
    "aten._trilinear": _trilinear,
    "aten.linalg_solve_triangular": _solve_triangular,
    "aten._cudnn_rnn": _rnn,
    "aten._cudnn_rnn_backward": _rnn_backward,
    **{f"dryfit.{name}": rule for name, rule in SCAN_FLOPS.items()},
}
for _name in ("dryfit.block", *(f"aten._scaled_dot_product_{backend}" for backend in ("flash", "efficient", "cudnn"))):
    _RULES[f"{_name}_attention"] = lambda kernel: _attention(kernel, 1, 1)
    # Fused attention keeps no scores, so backward computes them again before its four products.
    _RULES[f"{_name}_attention_backward"] = lambda kernel: _attention(kernel, 3, 2)

USER_RULES: dict[str, FlopRule] = {}


def matrix_flops(kernel: Kernel) -> int | None:
    """Return the FLOPs of a kernel's matrix work, or None if no rule counts it."""
    if kernel.name in USER_RULES:
        try:
            return int(USER_RULES[kernel.name](kernel))
        except Exception as error:
            raise DryfitError(f"The FLOP rule for {kernel.name} failed ({summarize(error)}). Mend it.") from error
    rule = _RULES.get(kernel.name)
    return None if rule is None else rule(kernel)
