"""Questions about a model's tree of modules."""

from collections import Counter
from collections.abc import Sequence

from dryfit._ir.trace import Module, Trace

FROZEN_PARTS_FACT = "frozen_parts"


def children_of(modules: Sequence[Module]) -> list[list[int]]:
    children: list[list[int]] = [[] for _ in modules]
    for index, module in enumerate(modules[1:], start=1):
        children[module.parent].append(index)
    return children


def parameters_under(modules: Sequence[Module]) -> list[set[int]]:
    """Return, for each module, the distinct parameters that it and its descendants hold."""
    held = [set(module.parameters) for module in modules]
    for index in range(len(modules) - 1, 0, -1):
        held[modules[index].parent] |= held[index]
    return held


def repeated_blocks(modules: Sequence[Module]) -> list[int]:
    """Return the model's blocks, which are what people checkpoint and shard: transformer layers, residual blocks.

    A block is a composite module with parameters that is one of several numbered siblings of its class. A stage,
    which keeps nearly all its parameters in blocks of its own, is not one.
    """
    children = children_of(modules)
    held = parameters_under(modules)

    def is_numbered(index: int) -> bool:
        return modules[index].name[-1:].isdigit()

    candidates = [index for index in range(1, len(modules)) if children[index] and held[index] and is_numbered(index)]
    siblings = Counter((modules[index].parent, modules[index].kind) for index in candidates)
    repeated = {index for index in candidates if siblings[modules[index].parent, modules[index].kind] > 1}
    repeated_kinds = {modules[index].kind for index in repeated} - {"Sequential", "ModuleList"}
    repeated |= {index for index in candidates if modules[index].kind in repeated_kinds}

    def blocks_in(index: int) -> list[int]:
        inner = [block for child in children[index] for block in blocks_in(child)]
        if index not in repeated or modules[index].kind == "ModuleList":
            return inner
        # Experts are numbered too, but they sit deeper than a stage's blocks do.
        direct = [block for block in inner if index in (modules[block].parent, modules[modules[block].parent].parent)]
        is_stage = sum(len(held[block]) for block in direct) >= 0.75 * len(held[index])
        return inner if is_stage else [index]

    return blocks_in(0)


def frozen_parts(trace: Trace) -> list[str]:
    """Return the names of a diffusion pipeline's models that run beside its denoiser."""
    names = trace.facts.get(FROZEN_PARTS_FACT)
    return list(map(str, names)) if isinstance(names, list) else []  # a saved trace's facts are unchecked


def in_frozen_parts(trace: Trace) -> set[int]:
    """Return the parameters of those models, which neither FSDP nor --quant touches."""
    parts = frozen_parts(trace)
    return {n for n, own in enumerate(trace.parameters) if own.name.partition(".")[0] in parts} if parts else set()


ROOT = 0  # the unit of all that lies outside the blocks


def blocks_of_modules(trace: Trace) -> list[int]:
    """Return, for each module, the block that it lies in, or else the root."""
    blocks, enclosing = set(repeated_blocks(trace.modules)), [ROOT]
    for index, module in enumerate(trace.modules[1:], start=1):
        enclosing.append(index if index in blocks else enclosing[module.parent])
    return enclosing
