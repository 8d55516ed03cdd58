"""The cross-entropies that start from whole logits. Each takes rows of logits, and returns a loss for each row."""

from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank, blank_like, record


def score(logits: Tensor, labels: Tensor, *, leaves_gradient: bool = False) -> Tensor:
    """Record the kernel that reduces each row to its loss, and that may then overwrite the row with its gradient."""
    losses = blank(len(logits))
    record("cross_entropy", {"logits": logits, "labels": labels}, [losses, logits if leaves_gradient else None])
    return losses


def differentiate(logits: Tensor, labels: Tensor, into: Tensor) -> Tensor:
    """Record the kernel that writes the logits' gradient, given each row's log-sum-exp."""
    record("cross_entropy_backward", {"logits": logits, "labels": labels}, [into])
    return into


class InPlace(torch.autograd.Function):
    """Liger's and Transformer Engine's: forward overwrites the logits with their gradient, which backward scales."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits.detach())
        return score(logits, labels, leaves_gradient=ctx.needs_input_grad[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.saved_tensors[0].mul_(gradient.unsqueeze(-1)), None


class Compiled(torch.autograd.Function):
    """What inductor makes of an upcast and a cross-entropy: it keeps the logits as they came, and a number a row."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        losses = score(logits, labels)
        ctx.save_for_backward(logits, labels, losses)
        return losses

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        logits, labels, _losses = ctx.saved_tensors
        return differentiate(logits, labels, blank_like(logits)), None


class VocabularyParallel(torch.autograd.Function):
    """Megatron's unfused one: a single fp32 copy, which becomes the softmax and then the gradient.

    nanotron's subtracts each row's maximum into a second copy.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, copies_again: bool) -> Tensor:
        wide = logits.float()
        largest = score(wide, labels).unsqueeze(-1)  # it reduces each row, as the passes for the maximum and sum do
        softmax = (wide - largest if copies_again else wide.sub_(largest)).exp_()
        total = score(softmax, labels)
        ctx.save_for_backward(softmax.div_(total.unsqueeze(-1)))
        return total.log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.saved_tensors[0].mul_(gradient.unsqueeze(-1)), None, None


def in_upcast_chunks(logits: Tensor, labels: Tensor, chunks: int) -> Tensor:
    """Return axolotl's, of batch x tokens x vocabulary: a compiled one for each stretch of the sequences."""
    pieces = zip(logits.chunk(chunks, -2), labels.chunk(chunks, -1), strict=True)
    return torch.cat([Compiled.apply(own.flatten(0, -2), its.flatten()).view_as(its) for own, its in pieces], -1)
