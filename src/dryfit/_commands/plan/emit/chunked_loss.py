"""Decides whether the emitted job can compute a model's loss in chunks."""

from dryfit._ir.trace import EXIT, Trace

_SHIFT = "aten.constant_pad_nd"  # transformers pads the labels, and then drops the first, to predict the next token
_CROSS_ENTROPY = {"aten._log_softmax", "aten.nll_loss_forward"}
_COPIES = {"aten._to_copy", "aten.clone"}


def supports_chunked_loss(trace: Trace) -> bool:
    """Return whether the loss is next-token cross-entropy on a linear head's output, and nothing more.

    `trace` is of the plain loss. Capped or scaled logits and auxiliary losses show as further ops after the head.
    """
    forward = [op for op in trace.ops if op.phase == "forward"]
    exits = [index for index, op in enumerate(forward) if op.kernel.name == EXIT.name and trace.module_of(op) != 0]
    if not exits or "transformers" not in trace.versions:
        return False
    head = trace.modules[trace.module_of(forward[exits[-1]])]
    after_head = {op.kernel.name for op in forward[exits[-1] :] if op.kernel.trait not in ("view", "marker")}
    return head.kind == "Linear" and after_head - _COPIES == {_SHIFT, *_CROSS_ENTROPY}
