"""Cuts a model's exported graph into a chain of parts that pass only tensors to each other."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.distributed.pipelining import pipe_split

from dryfit._base.errors import ModelError, summarize
from dryfit._capture import torch_private
from dryfit._capture.nested import copy_with_tensors, tensors_outside_caches
from dryfit._capture.transformers_support import is_transformers_model, without_peft

NO_LIMIT = 2**40


class FlatModel(nn.Module):
    """A wrapper that takes and returns flat tuples of tensors, and turns off the key-value cache."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        inner = without_peft(model)
        if is_transformers_model(inner) and "use_cache" in inspect.signature(inner.forward).parameters:
            kwargs = kwargs | {"use_cache": False}
        self._call = [args, kwargs]  # in a list, which nn.Module leaves alone

    def example(self) -> tuple[Tensor, ...]:
        return tuple(tensors_outside_caches(self._call))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = {id(old): new for old, new in zip(self.example(), inputs, strict=True)}
        args, kwargs = copy_with_tensors(self._call, lambda tensor: given[id(tensor)])
        return tuple(tensors_outside_caches(self.model(*args, **kwargs)))


class GraphPart(NamedTuple):
    """One part of the graph. `inputs` and `outputs` are fake tensors, with symbolic sizes where they may vary."""

    module: fx.GraphModule
    inputs: list[Tensor]
    outputs: list[Tensor]
    limits: Mapping[str, range] = {}  # the values that each symbol may take


def cut_into_parts(
    flat: FlatModel, inputs: tuple[Tensor, ...], cuts: Sequence[str], free_axes: Any = None
) -> list[GraphPart]:
    """Export the model and cut its graph before the named modules. The parts share the model's parameters."""
    with ExitStack() as hooks:
        for name in cuts:
            hooks.enter_context(
                _module(flat.model, name).register_forward_pre_hook(lambda *_: pipe_split(), prepend=True)
            )
        try:
            program = torch.export.export(
                flat,
                inputs,
                dynamic_shapes=free_axes and (free_axes,),
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        except Exception as error:
            raise ModelError(
                f"torch.export cannot capture {type(flat.model).__name__} ({summarize(error)}). "
                "Its forward must not branch on the values in tensors."
            ) from error
    cutter = _Cutter(program.module())
    if cutter.count != len(cuts) + 1:
        raise ModelError(
            f"Only {cutter.count - 1} of the {len(cuts)} cuts are at the top level of the exported graph. "
            "Use --at to cut outside any autocast or no_grad region, and before modules that are called once."
        )
    ranges = {str(symbol): (span.lower, span.upper) for symbol, span in program.range_constraints.items()}
    limits = {  # export gives 2 as the least of any free size, though the graph also holds for 1
        name: range(int(low) if low > 2 else 1, int(min(high, NO_LIMIT)) + 1) for name, (low, high) in ranges.items()
    }
    return [cutter.part(number)._replace(limits=limits) for number in range(cutter.count)]


def _module(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ModelError(f"The split cuts before {name}, which this model lacks. Split this very model.") from error


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _is_check(node: fx.Node) -> bool:
    """Return whether the node only asserts input types or devices. Size assertions guard branches, and stay."""
    return node.op == "call_module" or node.target is torch.ops.aten._assert_tensor_metadata.default


class _Cutter:
    """Assigns an exported graph's nodes to parts, and builds each part's graph."""

    def __init__(self, whole: fx.GraphModule) -> None:
        self._whole = whole
        self._part_of: dict[fx.Node, int] = {}
        self._inputs = [node for node in whole.graph.nodes if node.op == "placeholder"]
        self._outputs = list(torch_private.tree_leaves(whole.graph.output_node().args))
        self._is_learned: dict[fx.Node, bool] = {}
        part = 0
        for node in whole.graph.nodes:
            sources = node.all_input_nodes
            is_weight = node.op == "get_attr" and isinstance(operator.attrgetter(node.target)(whole), nn.Parameter)
            self._is_learned[node] = is_weight or (_is_tensor(node) and any(self._is_learned[s] for s in sources))
            if node.target is torch.ops.pippy._pipe_split.default:
                part += 1
            elif node.op in ("placeholder", "call_function") and not _is_check(node):
                self._part_of[node] = self._part_of[sources[0]] if node.target is operator.getitem else part
        self.count = part + 1
        self._work: list[list[fx.Node]] = [[] for _ in range(self.count)]  # arithmetic on sizes is redone where needed
        for node, part in self._part_of.items():
            if node.op != "placeholder" and (not _is_number(node) or _sizes_behind(node) == {node}):
                self._work[part].append(node)
        self._crossing = [self._inputs, *self._find_crossing(), self._outputs]

    def _find_crossing(self) -> list[list[fx.Node]]:
        """Return the values that cross each cut. A size is left out if a crossing tensor has it as an axis."""
        crossing: list[list[fx.Node]] = []
        needed, order = set(self._outputs), {node: index for index, node in enumerate(self._part_of)}
        for cut in range(self.count - 1, 0, -1):
            needed.update(source for node in self._work[cut] for source in node.all_input_nodes)
            sizes = {size for node in needed if _is_number(node) for size in _sizes_behind(node)}
            needed.update(s for size in sizes if self._part_of[size] >= cut for s in size.all_input_nodes)
            tensors = [node for node in needed if _is_tensor(node) and self._part_of.get(node, cut) < cut]
            sizes = {size for size in sizes if self._part_of[size] < cut}
            needed = {*tensors, *(size for size in sizes if _axis_with(size, tensors) is None)}
            # The main tensor is the newest that weights have worked on.
            crossing.append(sorted(needed, key=lambda node: (not self._is_learned[node], -order[node])))
        return crossing[::-1]

    def part(self, number: int) -> GraphPart:
        graph, received = fx.Graph(), self._crossing[number]
        values = {node: graph.placeholder(f"input_{place}") for place, node in enumerate(received)}
        changes_tensors = any(torch_private.mutates(node.target) for node in self._work[number])
        for node in received:
            if not _is_tensor(node):  # a number travels as the length of an empty tensor
                values[node] = graph.call_function(torch.ops.aten.sym_size.int, (values[node], 0))
            elif changes_tensors and number:  # autograd forbids changing a received tensor in place
                values[node] = graph.call_function(torch.ops.aten.clone.default, (values[node],))

        def value(node: fx.Node) -> fx.Node:
            if node not in values:
                axis = _axis_with(node, received) if self._part_of.get(node, number) < number else None
                if axis is None:
                    values[node] = graph.node_copy(node, value)
                    values[node].meta = {}
                else:
                    values[node] = graph.call_function(torch.ops.aten.sym_size.int, (values[axis[0]], axis[1]))
            return values[node]

        def sent(node: fx.Node) -> fx.Node:
            if _is_tensor(node):
                return graph.call_function(torch.ops.aten.contiguous.default, (value(node),))
            return graph.call_function(torch.ops.aten.zeros.default, ([value(node), 0],))

        for node in self._work[number]:
            value(node)
        graph.output(tuple(map(sent, self._crossing[number + 1])))
        inputs, outputs = ([node.meta["val"] for node in nodes] for nodes in self._crossing[number : number + 2])
        return GraphPart(fx.GraphModule(self._whole, graph), inputs, outputs)


def _axis_with(size: fx.Node, tensors: Sequence[fx.Node]) -> tuple[fx.Node, int] | None:
    """Return a tensor and an axis whose length is this symbolic size, or None."""
    wanted = size.meta.get("val")
    if not isinstance(wanted, torch.SymInt):
        return None
    axes = (
        (node, axis, length)
        for node in tensors
        if _is_tensor(node)
        for axis, length in enumerate(node.meta["val"].shape)
    )
    return next(((node, axis) for node, axis, length in axes if str(length) == str(wanted)), None)


def _sizes_behind(number: fx.Node) -> set[fx.Node]:
    """Return the nodes that read a tensor's size or value and feed this number."""
    if not all(map(_is_number, number.all_input_nodes)):
        return {number}
    return {size for source in number.all_input_nodes for size in _sizes_behind(source)}
