"""Sorts operators into kinds of work."""

import re
from functools import cache
from typing import Literal

from dryfit._ir.collectives import COLLECTIVE_NAMES
from dryfit._ir.scans import SCAN_FLOPS
from dryfit._ir.trace import Kernel

Kind = Literal[
    "matmul",
    "convolution",
    "attention",
    "rnn",
    "scan",
    "norm",
    "softmax",
    "pooling",
    "reduction",
    "elementwise",
    "copy",
    "fill",
    "gather",
    "scatter",
    "sort",
    "optimizer",
    "communication",
    "offload",
    "sync",
    "free",
    "unknown",
]

# Matched in order against the whole name, without its namespace and without the underscore of an in-place op.
_PATTERNS: dict[Kind, str] = {
    "free": r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?|set|lift_fresh|_assert_\w+|is_same_size"
    r"|_linalg_check_errors|_record_function_\w+|_has_compatible_shallow_copy_type|record_stream",
    "sync": r"_local_scalar_dense|equal|allclose|synchronize|empty_cache",
    "matmul": r"(add|b|baddb|addb)?mm|(add)?mv|addr|v?dot|_addmm_activation|_(scaled|int|grouped|scaled_grouped)_mm"
    r"|_trilinear|_euclidean_dist|linalg_solve_triangular",
    "convolution": r"_?convolution(_backward)?|conv_tbc|_?deform_conv2d(_backward)?",
    "attention": r"(_scaled_dot_product_(flash|efficient|cudnn)|block)_attention(_backward)?",
    "rnn": r"_cudnn_rnn(_backward)?",
    "scan": "|".join(SCAN_FLOPS),
    "norm": r"\w*(batch|layer|group|rms|weight)_norm\w*",
    "softmax": r"_(log_|safe_|masked_)?softmax(_backward(_data)?)?|(_ctc_loss|cross_entropy)(_backward)?",
    "pooling": r"\w*(pool[123]d|upsample_|grid_sampler_|roi_align|roi_pool|im2col|col2im|unfold_backward)\w*",
    "fill": r"(new_)?(zeros|ones|full)(_like)?|zero|fill|arange|linspace|logspace|eye|scalar_tensor"
    r"|rand(n|int|perm)?(_like)?|normal|uniform|bernoulli|exponential|tri[lu]_indices|\w+_window|nll_loss(2d)?_backward",
    "copy": r"_to_copy|clone|copy|cat|stack|repeat|roll|flip|\w*pad(_nd|[123]d)(_backward)?|pixel_(un)?shuffle"
    r"|(native_)?channel_shuffle|(slice|select|diagonal|as_strided)_(backward|scatter)|\w+_copy(?<!index_copy)|tri[lu]"
    r"|diag_embed|block_diag|_pack_padded_sequence|rot90|(de)?quantize",
    "gather": r"embedding|_embedding_bag(_forward_only)?|(_unsafe_)?index|index_select|gather|take|masked_select"
    r"|nll_loss(2d)?_forward|repeat_interleave|searchsorted|bucketize",
    "scatter": r"_?(unsafe_)?index_(put|put_impl|add|copy|fill|reduce)|scatter(_add|_reduce)?|put|masked_scatter"
    r"(_backward)?|embedding_(dense_backward|renorm)|_embedding_bag_(dense_)?backward|bincount|histc",
    "sort": r"sort|topk|kthvalue|median|mode|multinomial|_?unique\w*|nonzero(_static)?|isin|nms",
    "reduction": r"cum(sum|prod|max|min)|logcumsumexp|trace|\w+_loss(_forward)?|binary_cross_entropy(_with_logits)?"
    r"|_fft_\w+|_cdist_(forward|backward)|_pdist_(forward|backward)|renorm|count_nonzero|max|min|_is_(all|any)_true"
    r"|_nested_tensor_from_mask_left_aligned",
    "elementwise": r"native_dropout(_backward)?|masked_fill|where|floor_divide|polar|complex|linalg_cross|_prelu_kernel"
    r"(_backward)?|_thnn_fused_\w+|\w+_loss_backward|binary_cross_entropy_backward|_foreach_\w+|__i?(and|or|xor)_"
    r"|(hardswish|hardsigmoid|hardtanh|leaky_relu|elu|celu|gelu|glu|mish|silu|softplus|threshold|log_sigmoid|rrelu_with"
    r"_noise|hardshrink|softshrink|relu|abs|eq|ne|gt|ge|lt|le)(_forward|_backward)?|fake_quantize\w+|fused"
    r"|(gated_activation|rotary)(_backward)?",
    "optimizer": r"optimizer_\w+",
    "communication": "|".join(COLLECTIVE_NAMES),
    "offload": r"to_host|to_gpu|cpu_work",
}
_DATA_DEPENDENT_SIZES = ("aten.nonzero", "aten.masked_select", "aten.bincount", "aten._unique2", "torchvision.nms")
_COSTLY_MATH = re.compile(r"gelu|silu|mish|tanh$|sigmoid|exp|erf|log|pow|sin|cos|softplus|elu")
_NAMESPACES = ("aten", "torchvision", "profiler", "dryfit")


def kind_of(kernel: Kernel) -> Kind:
    if kernel.trait in ("marker", "view"):
        return "free"
    kind = _kind_by_name(kernel.name)
    if kind == "unknown" and kernel.trait != "other":
        return "elementwise" if kernel.trait == "pointwise" else "reduction"
    return kind


def has_costly_math(kernel: Kernel) -> bool:
    """Return whether the op computes a transcendental function, which takes many instructions for each element."""
    return bool(_COSTLY_MATH.search(kernel.name)) and "relu" not in kernel.name


def waits_for_gpu(kernel: Kernel) -> bool:
    """Return whether the host cannot go on until the kernel has run, because it needs a value or a size from it."""
    return kernel.name in _DATA_DEPENDENT_SIZES or _kind_by_name(kernel.name) == "sync"


@cache
def _kind_by_name(name: str) -> Kind:
    namespace, _, operator = name.partition(".")
    if namespace in _NAMESPACES:
        for kind, pattern in _PATTERNS.items():
            if re.fullmatch(pattern, operator.removesuffix("_")):
                return kind
    return "unknown"
