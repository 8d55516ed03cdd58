"""Emulates CUDA's autocast on meta tensors, which torch's autocast ignores.

Whether it is on, and to which dtype, is torch's own CUDA autocast state. So a model's autocast blocks and a
checkpoint's recomputation work as they do on a GPU, once "meta" is read as "cuda".
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.operators import by_name, tensors_of
from dryfit._capture.torch_private import OpOverload
from dryfit._capture.transformers_support import model_files_with

# CUDA's policy for each op. A test holds these lists against torch's registrations.
LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul
    einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
    scaled_dot_product_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    linalg_matrix_sqrth upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
"""
FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_cast_weights: dict[Tensor, Tensor] = {}  # kept until the outermost autocast block ends, as torch keeps them


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    if not is_weight or torch_private.is_view(value) or not torch.is_autocast_cache_enabled():
        return value.to(dtype)
    if value not in _cast_weights:
        with torch.enable_grad():  # a later use may need the gradient, even if this one does not
            _cast_weights[value] = value.to(dtype)
    return _cast_weights[value]


def cast_for_matmul(values: Any) -> Any:
    return _cast(values, torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else values


def _in_lower_precision(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op(*cast_for_matmul(args[::-1])[::-1], **kwargs)  # torch's build evaluates arguments from the right


def _in_float32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op(*_cast(args, torch.float32), **kwargs)


def _with_float32_result(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    named = by_name(op, args, kwargs)
    if _is_eligible(args[0]) and named["dtype"] is None:
        return op(**named | {"dtype": torch.float32})
    return op(*args, **kwargs)


def _in_widest(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    has_float32 = any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_of(args))
    return op(*_cast(args, torch.float32 if has_float32 else torch.get_autocast_dtype("cuda")), **kwargs)


def _apply(policy: Callable[..., Any], op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return policy(op, *args, **kwargs) if torch.is_autocast_enabled("cuda") else op(*args, **kwargs)


for _names, _policy in (
    (LOWER_PRECISION, _in_lower_precision),
    (FLOAT32, _in_float32),
    (FLOAT32_RESULT, _with_float32_result),
    (WIDEST, _in_widest),
):
    for _name in _names.split():
        if torch_private.has_cuda_autocast(f"aten::{_name}"):  # older releases lack a few ops, or leave them uncast
            _packet, _, _overload = _name.partition(".")
            _op = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
            torch_private.AUTOCAST_LAYER.register(_op, partial(_apply, _policy, _op))


def _meta_as(device_type: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_type") == "meta":
            kwargs["device_type"] = device_type
        return function(*(device_type if isinstance(arg, str) and arg == "meta" else arg for arg in args), **kwargs)

    return call


@contextmanager
def meta_sharing_autocast_with(device_type: str) -> Iterator[None]:
    """Give the meta device another's autocast settings. torch raises when it is asked for the meta device's own."""
    by_device: list[tuple[Any, str]] = [(torch.autocast, "__init__"), (torch.amp, "is_autocast_available")]
    by_device += [(torch, "is_autocast_enabled"), (torch, "get_autocast_dtype")]
    with ExitStack() as stack:
        for owner, name in by_device:
            stack.enter_context(patch.object(owner, name, _meta_as(device_type, getattr(owner, name))))
        yield


@contextmanager
def cuda_autocast_on_meta() -> Iterator[None]:
    """Make `torch.autocast` work on meta tensors without a GPU. The dispatch layer is on only in its blocks."""
    enter, leave, clear = torch.autocast.__enter__, torch.autocast.__exit__, torch.clear_autocast_cache
    layers: list[Any] = []

    def enter_block(block: Any) -> Any:
        layers.append(torch_private.AUTOCAST_LAYER.on())
        layers[-1].__enter__()
        return enter(block)

    def leave_block(block: Any, *exception: Any) -> Any:
        layers.pop().__exit__(None, None, None)
        return leave(block, *exception)

    def clear_cache() -> None:
        _cast_weights.clear()
        clear()

    replacements: list[tuple[Any, str, Any]] = [
        (torch.autocast, "__enter__", enter_block),
        (torch.autocast, "__exit__", leave_block),
        (torch, "clear_autocast_cache", clear_cache),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ]
    with meta_sharing_autocast_with("cuda"), ExitStack() as stack:
        stack.callback(_cast_weights.clear)
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


@contextmanager
def transformers_autocast_on_meta(model: torch.nn.Module) -> Iterator[None]:
    """Make transformers' `maybe_autocast` work on meta tensors. Each model file holds its own reference to it."""
    with ExitStack() as stack:
        for file in model_files_with("maybe_autocast", model.modules()):
            stack.enter_context(patch.object(file, "maybe_autocast", _meta_as("cuda", file.maybe_autocast)))
        yield
