"""Finds the loss among a model's outputs, as in (logits, loss) or {"logits": ..., "total_loss": ...}."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from dryfit._capture.nested import plain_tensors


def losses_among(output: Any, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the losses among the output's tensors, and the other tensors that training must still start from.

    A loss is a scalar, or is named as one. It may be only a penalty, as in (reconstruction, commitment_loss). So any
    output that leads to weights which no loss reaches is trained on too.
    """
    named = {id(tensor) for tensor in _named_losses(output)}
    losses = [tensor for tensor in tensors if tensor.grad_fn and (tensor.shape in ((), (1,)) or id(tensor) in named)]
    if not losses:
        return [], tensors
    if len(tensors) == 1:
        return losses, []
    upstream = _upstream_nodes(losses)
    totals = [loss for loss in losses if loss.grad_fn not in upstream]  # and not the terms that they add up
    others = (tensor for tensor in tensors if tensor.grad_fn and not any(tensor is loss for loss in losses))
    return totals, [
        tensor for tensor in others if any(hasattr(node, "variable") for node in _upstream_nodes([tensor]) - upstream)
    ]


def _named_losses(output: Any) -> list[Tensor]:
    fields = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", None) or output
    if isinstance(output, Mapping):
        fields = output
    if isinstance(fields, list | tuple):
        return [tensor for item in fields if not isinstance(item, Tensor) for tensor in _named_losses(item)]
    items = fields.items() if isinstance(fields, Mapping) else ()
    return [tensor for name, value in items if "loss" in str(name).lower() for tensor in plain_tensors(value)]


def _upstream_nodes(tensors: Iterable[Tensor]) -> set[Any]:
    """Return the autograd nodes that backward would run after these tensors' own."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    found: set[Any] = set()
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return found
