"""Runs a language model with the loss kernel that the workload names, for its mean loss or for each token's."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dryfit._base.errors import WorkloadError
from dryfit._capture.fused import linear_cross_entropy as linear
from dryfit._capture.fused.cross_entropy import Compiled, InPlace, VocabularyParallel, in_upcast_chunks
from dryfit._capture.source import Example
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.pass_dtypes import returns_fp32_outputs
from dryfit._workload.workload import Workload

LossKind = Literal[
    "plain", "vocabulary-parallel", "in-place", "compiled", "upcast", "recomputed", "tiles", "sequence", "liger", "cut"
]
_FROM_WHOLE_LOGITS = ("plain", "vocabulary-parallel", "in-place", "compiled", "upcast")

_NOTES: dict[LossKind, str] = {
    "vocabulary-parallel": "The loss is Megatron's unfused one, which works on the logits in fp32",
    "in-place": "The loss overwrites the logits with their gradient, as Liger's and Transformer Engine's do",
    "compiled": "The loss is compiled, and so holds the logits and their gradient but no fp32 copy",
    "upcast": "The loss is axolotl's chunked one: the logits are whole, and a compiled loss takes them in pieces",
    "tiles": "The loss works on tiles of 4,096 tokens by 32,768 classes, as TRL's does, and every token has a label",
    "sequence": "The head and the loss run forward and backward on one chunk of tokens at a time",
    "liger": "The head and the loss run as Liger's fused linear cross-entropy",
    "cut": "The head and the loss run as cut cross-entropy, timed as if it skipped no block in backward",
}
_NOT_TORCHTITANS = (
    "torchtitan 0.2 has no chunked loss, so this is TRL's. That of torchtitan 0.4 holds more on long sequences, and "
    "--habit chunked_kind=sequence predicts it"
)
_UNTRAINED_ADAPTER = "The loss kernel reads only the head's own weight, so the head's adapter is never trained"


def loss_kind(workload: Workload) -> LossKind:
    """Return the implementation that --loss-kernel means under the workload's habits."""
    habits, kernel = PassHabits.of(workload), workload.running_loss_kernel
    if kernel == "chunked":
        return habits.chunked_kind
    if kernel == "fused-linear":
        return "cut" if habits.cut_cross_entropy else "liger"
    if kernel == "in-place" or kernel == "compiled":
        return kernel
    return "vocabulary-parallel" if habits.layers in ("megatron", "nanotron") else "plain"


def output_head(model: Any) -> Any:
    """Return the layer that gives a language model's logits, or None."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def kernel_loss(model: Any, example: Example, workload: Workload, *, is_per_token: bool = False) -> Tensor:
    """Run forward, and return the mean cross-entropy with any auxiliary loss of routers.

    With `is_per_token` it is each token's, which needs a kernel that leaves its gradient to backward.
    """
    kind, head = loss_kind(workload), output_head(model)
    if not isinstance(getattr(head, "weight", None), Tensor):
        raise _refusal(workload, "a transformers language model with an output head")
    if kind in _NOTES:
        example.assumptions.append(_NOTES[kind])
    if kind == "tiles" and workload.trainer == "torchtitan" and _NOT_TORCHTITANS not in example.warnings:
        example.warnings.append(_NOT_TORCHTITANS)
    kwargs = {name: value for name, value in example.kwargs.items() if name != "labels"}

    def forward() -> Any:
        return model(*example.args, **kwargs)

    if kind in _FROM_WHOLE_LOGITS:
        output = forward()
        logits = output["logits"] if isinstance(output, Mapping) else output[0]
        losses = _from_logits(logits, kind, workload)
        if returns_fp32_outputs(workload):
            logits.float()  # accelerate's copy, which lives until the outputs are dropped
    else:
        output, losses = _through_head(
            head, forward, lambda states: _from_states(states, head, kind, workload, example)
        )
        if losses is None:
            raise _refusal(workload, "a model that calls its output head as a module")
    if is_per_token:
        return losses
    auxiliary = output.get("aux_loss") if isinstance(output, Mapping) else None
    return losses.mean() + auxiliary if isinstance(auxiliary, Tensor) else losses.mean()


def _refusal(workload: Workload, needed: str) -> WorkloadError:
    return WorkloadError(f"The {workload.running_loss_kernel} loss needs {needed}. Use --loss-kernel plain.")


def _labels_for(per_token: Tensor) -> Tensor:
    return per_token.new_zeros(per_token.shape[:-1], dtype=torch.int64)


def _from_logits(logits: Tensor, kind: LossKind, workload: Workload) -> Tensor:
    habits, labels = PassHabits.of(workload), _labels_for(logits)
    if kind == "upcast":
        return in_upcast_chunks(logits, labels, habits.loss_chunks)
    rows, targets = logits.flatten(0, -2), labels.flatten()
    if kind == "plain":
        return cross_entropy(rows.float(), targets, reduction="none").view_as(labels)
    if kind == "in-place" and habits.layers == "transformers":  # Liger replaces only what follows the model's upcast
        rows = rows.float()
    if kind == "vocabulary-parallel":
        losses: Tensor = VocabularyParallel.apply(rows, targets, habits.layers == "nanotron")
    else:
        losses = (InPlace if kind == "in-place" else Compiled).apply(rows, targets)
    return losses.view_as(labels)


def _through_head(head: Any, forward: Callable[[], Any], loss: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    """Return the model's output and the loss, which is computed in the head's call, where FSDP has its weight whole.

    The model goes on with the logits of no tokens, so that capping or scaling them costs nothing, as in the kernels.
    """
    found = []

    def fused(states: Tensor) -> Tensor:
        found.append(loss(states))
        return states.new_empty(*states.shape[:-2], 0, len(head.weight))

    with patch.object(head, "forward", fused):
        output = forward()
    return output, found.pop() if found else None


def _from_states(states: Tensor, head: Any, kind: LossKind, workload: Workload, example: Example) -> Tensor:
    rows, labels = states.flatten(0, -2), _labels_for(states)
    operands = (rows, head.weight, getattr(head, "bias", None), labels.flatten())
    if hasattr(head, "lora_A") and _UNTRAINED_ADAPTER not in example.warnings:
        example.warnings.append(_UNTRAINED_ADAPTER)
    if kind in ("liger", "sequence"):
        chunk_tokens = linear.liger_chunk_tokens(len(rows), head.weight)
        if kind == "sequence":
            chunk_tokens = math.ceil(len(rows) / PassHabits.of(workload).loss_chunks)
        chunk_loss = linear.overwriting if kind == "liger" else linear.in_fp32
        total: Tensor = linear.GradientsInForward.apply(*operands, chunk_tokens, chunk_loss)
        return total
    if kind == "tiles":  # TRL picks the tokens that have labels, which copies them
        operands = (rows.clone(), *operands[1:])
    losses: Tensor = linear.InTiles.apply(*operands, linear.TRL_TILE if kind == "tiles" else linear.CUT_TILE)
    return losses.view_as(labels)
