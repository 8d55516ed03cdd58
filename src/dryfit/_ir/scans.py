"""The ops that stand for fused scan kernels, and their FLOPs.

A forward op counts the matrix products of transformers' PyTorch version, so that FLOPs do not depend on the kernel.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from dryfit._ir.trace import Kernel

KERNEL_PACKAGES_FACT = "kernel_packages"


def kernel_packages(facts: Mapping[str, Any]) -> list[str]:
    """Return the packages whose kernels a trace assumes."""
    names = facts.get(KERNEL_PACKAGES_FACT)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _padded(kernel: Kernel, tokens: int) -> tuple[int, int]:
    """Return the size of a chunk, and the tokens rounded up to whole chunks."""
    chunk: int = kernel.arguments["chunk_size"]
    return chunk, math.ceil(tokens / chunk) * chunk


def _causal_conv(kernel: Kernel) -> int:
    (batch, _, tokens), weight = kernel.tensor("x").shape, kernel.tensor("weight")
    return 2 * batch * (tokens + weight.shape[-1] - 1) * weight.numel


def _causal_conv_step(kernel: Kernel) -> int:
    (batch, _, tokens), weight = kernel.tensor("x").shape, kernel.tensor("weight")
    return 2 * batch * (tokens + kernel.tensor("state").shape[-1] - weight.shape[-1] + 1) * weight.numel


def _selective_scan(kernel: Kernel) -> int:
    return 2 * kernel.tensor("x").numel * kernel.tensor("A").shape[-1]


def _ssd_states(kernel: Kernel) -> int:
    """Count what each chunk adds to the state, and a 2 x 2 product that joins that to the state before."""
    batch, tokens, heads, head_size = kernel.tensor("x").shape
    chunk, padded = _padded(kernel, tokens)
    return 2 * batch * heads * head_size * kernel.tensor("B").shape[-1] * (padded + 4 * padded // chunk)


def _ssd_output(kernel: Kernel) -> int:
    (batch, tokens, heads, head_size), state_size = kernel.tensor("x").shape, kernel.tensor("B").shape[-1]
    chunk, padded = _padded(kernel, tokens)
    return 2 * batch * padded * heads * (chunk * (state_size + head_size) + head_size * state_size)


def _delta_rule(kernel: Kernel) -> int:
    (batch, tokens, heads, value_size), key_size = kernel.tensor("value").shape, kernel.tensor("key").shape[-1]
    chunk, padded = _padded(kernel, tokens)
    if len(kernel.tensor("g").shape) == 4:  # Kimi's scores are no products, and its triangle is inverted
        within_chunk = 2 * key_size + 4 * value_size
    else:
        within_chunk = 5 * key_size + 3 * value_size
    return batch * padded * heads * (chunk * within_chunk + 6 * key_size * value_size)


def _mlstm(kernel: Kernel) -> int:
    (*rows, key_size), value_size = kernel.tensor("key").shape, kernel.tensor("value").shape[-1]
    chunk: int = kernel.arguments["chunk_size"]
    return 2 * math.prod(rows) * (chunk * (key_size + value_size) + 2 * key_size * value_size + key_size)


def _block_attention(kernel: Kernel) -> int:
    batch, heads, tokens, head_size = kernel.tensor("query").shape
    block: int = kernel.arguments["chunk_size"]
    blocks, rest = divmod(tokens, block)
    return 4 * batch * heads * head_size * (blocks * block**2 + rest**2 + tokens * head_size)


def _no_products(_: Kernel) -> int:
    return 0


def _times(factor: int, rule: Callable[[Kernel], int]) -> Callable[[Kernel], int]:
    return lambda kernel: factor * rule(kernel)


# With how many times that backward does: two for the gradients, and one more if it computes forward's again.
_DIFFERENTIABLE = {
    "causal_conv": (_causal_conv, 2),
    "selective_scan": (_selective_scan, 3),
    "ssd_states": (_ssd_states, 2),
    "ssd_output": (_ssd_output, 2),
    "delta_rule": (_delta_rule, 3),
    "mlstm": (_mlstm, 3),
    "wkv": (_no_products, 0),
    "recurrence_loop": (_no_products, 0),
    "block_attention_loop": (_block_attention, 2),
}
SCAN_FLOPS: dict[str, Callable[[Kernel], int]] = {
    **{name: rule for name, (rule, _) in _DIFFERENTIABLE.items()},
    **{f"{name}_backward": _times(factor, rule) for name, (rule, factor) in _DIFFERENTIABLE.items()},
    "causal_conv_step": _causal_conv_step,
    "selective_scan_step": _selective_scan,
    "delta_rule_step": _no_products,
}
