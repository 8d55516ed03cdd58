"""Computes a language model's cross-entropy a chunk of tokens at a time, so that all the logits never exist at once."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

CHUNK_TOKENS = 1024
IGNORED = -100


def use_chunked_loss(model: Any, chunk_tokens: int = CHUNK_TOKENS) -> None:
    """Make the model's head return the loss whenever the model is given labels. The loss and gradients stay the same.

    All chunks run within one call of the head, so FSDP gathers its weight once, and DDP sees an ordinary forward.
    """
    head, batch = model.get_output_embeddings(), {}
    logits_of = head.forward

    def remember_labels(_model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        batch.update(labels=kwargs.get("labels"), count=kwargs.get("num_items_in_batch"))

    def chunk_loss(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits_of(states).float(), targets, ignore_index=IGNORED, reduction="sum")

    def loss_or_logits(states: torch.Tensor) -> torch.Tensor:
        if (labels := batch.pop("labels", None)) is None:
            return logits_of(states)
        targets = pad(labels[..., 1:], (0, 1), value=IGNORED).flatten()
        chunks = zip(states.flatten(0, -2).split(chunk_tokens), targets.split(chunk_tokens), strict=True)
        total = sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks)
        # Trainer counts the tokens of the whole step, over all micro-batches and GPUs.
        return total / ((targets != IGNORED).sum() if batch["count"] is None else batch["count"])

    model.register_forward_pre_hook(remember_labels, with_kwargs=True)
    head.forward = loss_or_logits
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    language_model.loss_function = lambda logits, *_args, **_kwargs: logits
