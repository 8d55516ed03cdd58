"""Breaks a model's weights down by top-level submodule, and by whether they are trained."""

from collections import Counter

from dryfit._commands.memory.result import ModuleWeights
from dryfit._ir.module_tree import ROOT, children_of, parameters_under
from dryfit._ir.trace import Trace


def weights_by_module(trace: Trace) -> list[ModuleWeights]:
    """Return the weights that stay on the GPU, in the model's order. Buffers and FSDP's whole copies are left out."""
    held, resident = parameters_under(trace.modules), set(trace.resident)
    owners: dict[int, str] = {}
    for module in _top_level(trace, ROOT, children_of(trace.modules), held):
        owners = dict.fromkeys(held[module], trace.modules[module].name) | owners
    sizes: Counter[tuple[str, bool]] = Counter()
    for number, parameter in enumerate(trace.parameters):
        if parameter.storage in resident:
            resident.remove(parameter.storage)
            is_trained = trace.workload.mode == "train" and parameter.spec.requires_grad
            sizes[owners.get(number, ""), is_trained] += trace.storages[parameter.storage].gpu_bytes
    return [
        ModuleWeights(module=name, trained_bytes=sizes[name, True], frozen_bytes=sizes[name, False])
        for name in dict.fromkeys(name for name, _ in sizes)
    ]


def _top_level(trace: Trace, parent: int, children: list[list[int]], held: list[set[int]]) -> list[int]:
    """Return a module's children. One that only wraps the others, as LlamaModel does under its head, is opened."""
    found = []
    weighty = [child for child in children[parent] if held[child]]
    family = trace.modules[parent].kind.partition("For")[0].removesuffix("LMHeadModel")
    for child in weighty:
        kind = trace.modules[child].kind
        is_wrapper = kind == f"{family}Model" or (len(weighty) == 1 and kind not in ("ModuleList", "Sequential"))
        inner = _top_level(trace, child, children, held) if is_wrapper and not trace.modules[child].parameters else []
        found += inner or [child]
    return found
