"""Lists the weights that a quantizer might convert, under the names that they have as it loads the model."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dryfit._ir.quantization_facts import SUBCLASSES_FACT
from dryfit._ir.trace import Trace

Family = Literal["linear", "linear subclass", "conv1d", "embedding", "experts", "other"]

_FAMILIES: dict[str, Family] = {"Linear": "linear", "Conv1D": "conv1d", "Embedding": "embedding"}
_SUBCLASS_FAMILIES: dict[str, Family] = {"Linear": "linear subclass", "Embedding": "embedding"}
# peft comes after the quantizer. It moves what it wraps one level down, and its own layers are never converted.
_WRAPPED = re.compile(r"\.(base_layer|original_module)\b")
_ADDED = re.compile(r"\.(\w+_[AB]|modules_to_save|lora_\w+)\.\w+(\..*)?$")


class Layer(NamedTuple):
    """A matrix, or a stack of them, in one module. A tied weight is a layer of each module that holds it."""

    name: str  # of the module
    kind: str
    family: Family  # conv1d is transformers' transposed linear layer, and experts are stacked in one parameter
    shape: tuple[int, ...]  # ends in the outputs and the inputs
    module: int
    parameter: int


def layers_of(trace: Trace) -> Iterator[Layer]:
    noted = trace.facts.get(SUBCLASSES_FACT)
    subclasses = noted if isinstance(noted, dict) else {}
    for index, module in enumerate(trace.modules):
        if is_adapter(module.name):
            continue
        name = without_adapters(module.name)
        family = _FAMILIES.get(module.kind) or _SUBCLASS_FAMILIES.get(str(subclasses.get(module.kind)))
        for position, number in enumerate(module.parameters):
            shape = trace.parameters[number].spec.shape
            is_weight = module.tensor_names[position : position + 1] in ((), ("weight",))
            if len(shape) == 2 and family and is_weight:
                yield Layer(name, module.kind, family, shape[::-1] if family == "conv1d" else shape, index, number)
            elif len(shape) == 3 and name.endswith(".experts"):
                yield Layer(name, module.kind, "experts", shape, index, number)
            elif len(shape) > 1:
                yield Layer(name, module.kind, "other", shape, index, number)


def is_adapter(name: str) -> bool:
    """Return whether peft added this module."""
    return _ADDED.search(name) is not None


def without_adapters(name: str) -> str:
    """Return the name that a module had before peft wrapped it. One that peft added gets its wrapper's."""
    return _WRAPPED.sub("", _ADDED.sub("", name))
