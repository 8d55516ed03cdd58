"""Computes the loss that backward starts from."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from dryfit._base.errors import ModelError, WorkloadError, summarize
from dryfit._capture.assumptions import Assumed
from dryfit._capture.fused.losses import kernel_loss, loss_kind, output_head
from dryfit._capture.nested import tensors_outside_caches
from dryfit._capture.own_losses import losses_among
from dryfit._capture.source import Example
from dryfit._workload.workload import Workload

LOSS_CHUNK_TOKENS = 1024
MAX_LOSS_CHUNKS = 2048  # each adds ops to the trace, which would otherwise grow with the batch
SUMMED_OUTPUTS = "The loss is the sum of the model's outputs; a real loss may need more memory (loss= gives one)"


def forward_to_loss(model: Any, example: Example, workload: Workload, custom: Callable[[Any], Tensor] | None) -> Tensor:
    """Run forward and return the loss. The outputs are freed at once, as in transformers' Trainer."""
    kind = loss_kind(workload)
    # Megatron's is a trainer's idea of the plain loss, so it gives way to any loss that is not a language model's.
    if kind == "plain" or (kind == "vocabulary-parallel" and (custom or output_head(model) is None)):
        loss = loss_of(model(*example.args, **example.kwargs), example, custom)
    elif kind == "recomputed":
        loss = _chunked_loss(model, example)
    elif custom:
        raise WorkloadError("A loss kernel would take the place of loss=. Use --loss-kernel plain.")
    else:
        loss = kernel_loss(model, example, workload)
    if not loss.requires_grad:
        raise ModelError("The loss depends on no parameter that needs a gradient. Unfreeze some, or use --mode infer.")
    return loss


def loss_of(output: Any, example: Example, custom: Callable[[Any], Tensor] | None) -> Tensor:
    """Return the custom loss, else the model's own, else cross-entropy on the labels, else the outputs' sum."""
    if custom is not None:
        try:
            loss = custom(output)
        except Exception as error:
            raise ModelError(
                f"The loss raised {summarize(error)}. It is called with the model's output alone, at any batch."
            ) from error
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ModelError(f"The loss must return one number as a tensor, and it returned {got}. Add .mean().")
        return loss
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, Tensor):
        return own if own.numel() == 1 else own.mean()
    outputs = [tensor for tensor in tensors_outside_caches(output) if tensor.is_floating_point()]
    if not outputs:
        raise ModelError("The model returns no floating-point tensor to train on. Pass loss=, or use --mode infer.")
    classes = example.classes
    if classes is not None and all(scores.dim() > 1 and len(scores) == len(classes) for scores in outputs):
        return reduce(torch.add, (cross_entropy(scores, _per_position(classes, scores)) for scores in outputs))
    losses, others = losses_among(output, outputs)
    if others or not losses:
        example.assumptions.append(SUMMED_OUTPUTS)
    elif len(outputs) > 1:
        example.assumptions.append("The model returns its own loss among its outputs, and is trained on that")
    terms = [loss.mean() if loss.numel() > 1 else loss for loss in losses]
    return reduce(torch.add, chain(terms, (tensor.sum() for tensor in others)))


def _per_position(classes: Tensor, scores: Tensor) -> Tensor:
    return classes if scores.dim() == 2 else classes.new_zeros(len(scores), *scores.shape[2:])


def _chunked_loss(model: Any, example: Example) -> Tensor:
    """Compute a language model's cross-entropy in chunks of tokens, each recomputed in backward.

    The logits of all tokens never exist at once.
    """
    head = output_head(model)
    if head is None:
        raise WorkloadError("--chunked-loss needs a transformers language model with an output head. Drop the flag.")
    kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}
    states: list[Tensor] = []

    def withhold(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states.append(args[0])
        return (args[0][..., :0, :],)

    with head.register_forward_pre_hook(withhold):
        model(*example.args, **kwargs)
    if not states:
        raise WorkloadError("--chunked-loss needs a model that calls its output head as a module. Drop the flag.")
    rows = states.pop().flatten(0, -2)
    labels = rows.new_zeros(len(rows), dtype=torch.int64)

    def chunk_loss(chunk: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(chunk).float(), targets, reduction="sum")

    chunk_tokens = max(LOSS_CHUNK_TOKENS, math.ceil(len(rows) / MAX_LOSS_CHUNKS))
    if chunk_tokens > LOSS_CHUNK_TOKENS:
        example.assumptions.append(Assumed.LARGER_CHUNKS.value)
    chunks = zip(rows.split(chunk_tokens), labels.split(chunk_tokens), strict=True)
    total: Tensor = reduce(torch.add, (checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks))
    return total / len(rows)
