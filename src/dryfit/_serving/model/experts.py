"""Reads a layer's routed experts from the products with their stacked weights."""

from dryfit._ir.flops import matrix_flops, product_of
from dryfit._ir.trace import Parameter
from dryfit._serving.model.dataflow import Dataflow, Node, having
from dryfit._serving.model.served_model import Experts
from dryfit._serving.model.unreadable import Unreadable


def experts_of(flow: Dataflow) -> Experts | None:
    if not (products := having("experts", flow.nodes)):
        return None
    stacks: dict[Parameter, Node] = {node.weight: node for node in products if node.weight}
    *ups, down = stacks
    total, inputs = _total(flow, products[0], down), _inputs(products[0])
    if not ups or any(stack.spec.numel % (total * inputs) for stack in stacks) or len(stacks) > 3:
        raise Unreadable(f"the experts in {flow.module_name(products[0])} are no stack of MLPs")
    up_outputs = sum(stack.spec.numel for stack in ups) // (total * inputs)
    one_expert = Experts(1, 1, inputs, up_outputs, down.spec.numel // (total * inputs))
    chosen = sum(matrix_flops(node.op.kernel) or 0 for node in products) // (2 * one_expert.params * flow.batch)
    # Some models run every expert and zero the others' outputs, which engines do not.
    picked = _picked(flow, products[0])
    chosen = picked if picked and chosen in (0, total) else chosen
    if not 0 < chosen <= total:
        raise Unreadable(f"it is not clear how many experts {flow.module_name(products[0])} runs for a token")
    return one_expert._replace(total=total, chosen=chosen)


def _inputs(product: Node) -> int:
    return product_of(product.op.kernel).k


def _total(flow: Dataflow, first: Node, stack: Parameter) -> int:
    if len(stack.spec.shape) == 3:
        return stack.spec.shape[0]
    routers = [node for choice in _choices(flow, first) for node in having("projection", choice.upstream())]
    if not routers:
        raise Unreadable(f"nothing chooses among the experts in {flow.module_name(first)}")
    return product_of(routers[0].op.kernel).n


def _choices(flow: Dataflow, first: Node) -> list[Node]:
    return [node for node in flow.nodes[: flow.nodes.index(first)] if node.op.kernel.name == "aten.topk"]


def _picked(flow: Dataflow, first: Node) -> int | None:
    choices = _choices(flow, first)
    return choices[-1].op.kernel.outputs[0].shape[-1] if choices else None
