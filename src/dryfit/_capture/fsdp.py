"""What FSDP makes of a live model: which modules it shards together, and which tensors it casts to 16 bits."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.module_calls import ModelTree
from dryfit._capture.transformers_support import is_transformers_model, without_peft
from dryfit._ir.module_tree import repeated_blocks
from dryfit._ir.sharding_units import EMBEDDING_FACT, HEAD_FACT, has_running_statistics
from dryfit._ir.trace import BACKWARD_PHASES, Trace


def blocks_of(tree: ModelTree) -> list[nn.Module]:
    return list(dict.fromkeys(tree.instances[block] for block in repeated_blocks(tree.modules)))


def batch_norms_of(tree: ModelTree) -> list[nn.Module]:
    places = zip(tree.modules[1:], tree.instances[1:], strict=True)
    return list(dict.fromkeys(instance for module, instance in places if has_running_statistics(module)))


def end_units(tree: ModelTree) -> dict[str, list[nn.Module]]:
    """Return the embedding's unit and the head's, by their facts, as accelerate's `fsdp2_prepare_model` makes them.

    A unit that would share a weight with the rest of the model is left out, since torch refuses it.
    """
    model = without_peft(tree.instances[0]) if tree.instances else None
    if model is None or not is_transformers_model(model):
        return {}
    embedding = head = None
    with suppress(NotImplementedError, AttributeError):
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    base = getattr(model, model.base_model_prefix, None) if model.base_model_prefix else model
    norms = [child for child in base.children() if "Norm" in type(child).__name__] if base is not None else []
    weight = getattr(embedding, "weight", None)
    if weight is not None and weight is getattr(head, "weight", None):
        wanted = {HEAD_FACT: [*norms[-1:], embedding, head]}
    else:
        wanted = {EMBEDDING_FACT: [embedding], HEAD_FACT: [*norms[-1:], head]}
    units = {fact: [module for module in modules if isinstance(module, nn.Module)] for fact, modules in wanted.items()}
    return {fact: modules for fact, modules in units.items() if _owns_its_weights(tree, _places(tree, modules))}


def unit_facts(tree: ModelTree, trace: Trace) -> dict[str, list[str]]:
    """Return the names of the end units' modules. A unit whose weights other modules compute with stays in the root."""
    facts = {}
    for fact, modules in end_units(tree).items():
        inside = _places(tree, modules)
        weights = {trace.parameters[number].storage for place in inside for number in tree.modules[place].parameters}
        uses = (op for op in trace.ops if not weights.isdisjoint(op.reads) and op.kernel.trait != "marker")
        if all(op.phase in BACKWARD_PHASES or trace.module_of(op) in inside for op in uses):
            facts[fact] = [tree.modules[place].name for place in sorted(inside) if tree.instances[place] in modules]
    return facts


def _places(tree: ModelTree, modules: Iterable[nn.Module]) -> set[int]:
    """Return the tree's entries for these modules and all that they contain."""
    contained = {id(inner) for module in modules for inner in module.modules()}
    return {place for place, instance in enumerate(tree.instances) if id(instance) in contained}


def _owns_its_weights(tree: ModelTree, inside: set[int]) -> bool:
    own = {number for place in inside for number in tree.modules[place].parameters}
    others = (module for place, module in enumerate(tree.modules) if place not in inside)
    return bool(own) and all(own.isdisjoint(module.parameters) for module in others)


def kinds_in_fp32(model: nn.Module) -> list[str]:
    """Return "trained" and "frozen" if the model has matrices of that kind in fp32, which their shards then keep."""
    wide = (parameter for parameter in model.parameters() if parameter.dtype == torch.float32 and parameter.ndim > 1)
    return sorted({"trained" if parameter.requires_grad else "frozen" for parameter in wide})


def cast_as_gathered(model: nn.Module, dtype: torch.dtype) -> None:
    """Make a stand-in run as under FSDP's mixed precision, which casts the weights and each unit's inputs.

    Buffers keep their dtype, and so do the weights of batch norms.
    """
    tree = ModelTree(model)
    batch_norms = batch_norms_of(tree)
    kept = {id(parameter) for norm in batch_norms for parameter in norm.parameters(recurse=False)}
    for parameter in model.parameters():
        if parameter.is_floating_point() and id(parameter) not in kept:
            parameter.data = parameter.data.to(dtype)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor

    def cast_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return torch_private.map_as_fsdp_does(cast, (args, kwargs))

    ends = [module for modules in end_units(tree).values() for module in modules if module not in batch_norms]
    for module in (model, *blocks_of(tree), *ends):
        module.register_forward_pre_hook(cast_inputs, prepend=True, with_kwargs=True)
