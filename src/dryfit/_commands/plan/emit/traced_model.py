"""Reads from a trace, which may be folded, what the emitted job must know of the model."""

from dryfit._ir.trace import EXIT, GRADIENT_READY, Module, Trace
from dryfit._workload.lora_targets import ALL_LINEAR, target_modules

LABEL_SHIFT = "aten.constant_pad_nd"  # transformers pads the labels and drops the first, to predict the next token


def last_module_and_loss(trace: Trace) -> tuple[Module, set[str]]:
    """Return the last module that the model calls, and the names of the ops that forward computes after it."""
    forward = [op for op in trace.ops if op.phase == "forward"]
    exits = [index for index, op in enumerate(forward) if op.kernel.name == EXIT.name and trace.module_of(op) != 0]
    if not exits:
        return trace.modules[0], set()
    after = {op.kernel.name for op in forward[exits[-1] :] if op.kernel.trait not in ("view", "marker")}
    return trace.modules[trace.module_of(forward[exits[-1]])], after


def predicts_next_token(trace: Trace) -> bool:
    """Return whether the model is a language model that shifts its own labels, given a trace of the plain loss."""
    return trace.workload.seq is not None and (
        trace.modules[0].kind.endswith("LMHeadModel") or LABEL_SHIFT in last_module_and_loss(trace)[1]
    )


def takes_tokens_as_labels(trace: Trace) -> bool:
    """Return whether a row of tokens can serve as both input and label, as it does in a smoke run."""
    tasks = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
    return bool(trace.workload.seq) and not trace.workload.image and trace.modules[0].kind.endswith(tasks)


def has_unused_parameters(trace: Trace) -> bool:
    used = {op.reads[0] for op in trace.ops if op.kernel.name == GRADIENT_READY.name}
    return any(parameter.spec.requires_grad and parameter.storage not in used for parameter in trace.parameters)


def lora_targets(trace: Trace) -> str | list[str]:
    """Return the targets that give peft the adapters that were traced."""
    if trace.workload.lora_targets or not trace.workload.lora:
        targets = target_modules(trace.workload.lora_targets)
        return [targets] if targets == ALL_LINEAR else targets
    adapted = [trace.modules[module.parent] for module in trace.modules if module.name.endswith(".lora_A")]
    if any(module.kind == "ParamWrapper" for module in adapted):  # fused experts, which no module's name selects
        return [ALL_LINEAR]
    return sorted({module.name.rpartition(".")[2] for module in adapted})
