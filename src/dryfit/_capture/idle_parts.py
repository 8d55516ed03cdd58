"""Names the parts of a model that have parameters and never ran, since a figure without their work may be too low."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dryfit._capture.assumptions import Assumed
from dryfit._capture.diffusion.step import AUTOENCODERS
from dryfit._ir.folding import NotFoldable, unfolded
from dryfit._ir.module_tree import children_of, frozen_parts, parameters_under
from dryfit._ir.trace import Trace
from dryfit._workload.option import in_words

_MAX_NAMED_PARTS = 12
_LEAST_LOOSE_SHARE = 0.01  # of all parameters. A module that ran may well leave a mask token or a scale unused


def with_idle_parts_named(trace: Trace) -> Trace:
    """Return the trace, with a warning if some of its parameters were never used."""
    parts = dict(_idle_parts(trace))
    with suppress(NotFoldable):  # such a trace is not used
        parts = parts and dict(_idle_parts(unfolded(trace)))
    if not parts:
        return trace
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for name in parts:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    sizes = Counter(
        {names[0] if len(names) == 1 else key: sum(map(parts.__getitem__, names)) for key, names in alike.items()}
    )
    named = [f"{name} ({size:,} parameters)" for name, size in sizes.most_common(_MAX_NAMED_PARTS)]
    named += [f"{len(sizes) - len(named)} smaller parts"] if len(sizes) > len(named) else []
    lacking = "work, gradients or optimizer state" if trace.workload.mode == "train" else "work"
    warning = f"{in_words(named)} never ran on these inputs: the weights are counted, with no {lacking}"
    return replace(trace, warnings=(*trace.warnings, warning))


def _idle_parts(trace: Trace) -> Iterator[tuple[str, int]]:
    """Yield the topmost modules that never ran, and large unused parameters of the others, with their sizes."""
    read = {storage for op in trace.ops if op.kernel.trait not in ("marker", "view") for storage in op.reads}
    unread = {number for number, each in enumerate(trace.parameters) if each.storage not in read and each.spec.numel}
    if not unread:
        return
    modules, has_run = trace.modules, _modules_that_ran(trace, unread)
    children, held = children_of(modules), parameters_under(modules)
    is_routed = any(note.startswith(Assumed.ROUTING.value) for note in trace.assumptions)
    autoencoders = set(frozen_parts(trace)).intersection(AUTOENCODERS)
    total = sum(parameter.spec.numel for parameter in trace.parameters)
    for index, module in enumerate(modules):
        if has_run[index]:
            for number in unread.intersection(module.parameters):
                if (size := trace.parameters[number].spec.numel) >= _LEAST_LOOSE_SHARE * total:
                    yield trace.parameters[number].name, size
        elif has_run[module.parent] and (own := held[index] & unread):
            unread -= own  # a module in two places is named once
            has_twin = any(has_run[other] and modules[other].kind == module.kind for other in children[module.parent])
            may_be_picked = "expert" in module.name.lower() or (is_routed and module.name[-1].isdigit())
            is_replaced = module.name.endswith(".original_module")  # peft runs the copy that it trains
            is_other_half = modules[module.parent].name in autoencoders  # a step only encodes, or only decodes
            if not ((has_twin and may_be_picked) or is_replaced or is_other_half):
                yield module.name, sum(trace.parameters[number].spec.numel for number in own)


def _modules_that_ran(trace: Trace, unread: set[int]) -> list[bool]:
    """A module ran if it or one inside it was called, or if a parameter that it alone holds was read."""
    owners = Counter(number for module in trace.modules for number in module.parameters)
    ran = {0, *(call.module for call in trace.calls)}
    for index, module in enumerate(trace.modules):
        if any(owners[number] == 1 and number not in unread for number in module.parameters):
            ran.add(index)
    ran = {ancestor for index in ran for ancestor in trace.lineage(index)}
    return [index in ran for index in range(len(trace.modules))]
