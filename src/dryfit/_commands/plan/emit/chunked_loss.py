"""Decides whether the emitted job can compute a model's loss in chunks."""

from dryfit._commands.plan.emit.traced_model import LABEL_SHIFT, last_module_and_loss
from dryfit._ir.trace import Trace

_CROSS_ENTROPY = {"aten._log_softmax", "aten.nll_loss_forward"}
_COPIES = {"aten._to_copy", "aten.clone"}


def supports_chunked_loss(trace: Trace) -> bool:
    """Return whether the loss is next-token cross-entropy on a linear head's output, and nothing more.

    `trace` is of the plain loss. Capped or scaled logits and auxiliary losses show as further ops after the head.
    """
    head, loss = last_module_and_loss(trace)
    return (
        "transformers" in trace.versions and head.kind == "Linear" and loss - _COPIES == {LABEL_SHIFT, *_CROSS_ENTROPY}
    )
