"""Checks each operator's rule with numbers: running the op on slices must give what running it whole gives."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from dryfit._capture.operators import kernel_of, tensors_of
from dryfit._transform.placements.rules import rule_of

aten = torch.ops.aten
GENERATOR = torch.Generator().manual_seed(0)


def x(*shape):
    return torch.randn(shape, generator=GENERATOR, dtype=torch.float64)


def index(*shape):
    return torch.randint(4, shape, generator=GENERATOR)


CALLS = [
    (aten.mm.default, x(4, 6), x(6, 8)),
    (aten.bmm.default, x(2, 4, 6), x(2, 6, 8)),
    (aten.addmm.default, torch.zeros(8).double(), x(4, 6), x(6, 8)),  # a real bias is added on one rank only
    (aten.baddbmm.default, torch.zeros(2, 1, 8).double(), x(2, 4, 6), x(2, 6, 8)),
    (aten.add.Tensor, x(2, 4, 6), x(4, 1)),
    (aten.sub.Tensor, x(4, 6), x(6)),
    (aten.mul.Tensor, x(4, 6), x(4, 1)),
    (aten.div.Tensor, x(4, 6), x(6)),
    (aten.neg.default, x(4, 6)),
    (aten.gelu.default, x(4, 6)),
    (aten.where.self, x(4, 1) > 0, x(4, 6), x(6)),
    (aten.sum.dim_IntList, x(2, 4, 6), [1]),
    (aten.sum.dim_IntList, x(2, 4, 6), [0, -1], True),
    (aten.sum.default, x(4, 6)),
    (aten.amax.default, x(2, 4, 6), [-1]),
    (aten.max.dim, x(2, 4, 6), 1, True),
    (aten.cumsum.default, x(4, 6), 0),
    (aten.topk.default, x(4, 6), 2),
    (aten.sort.default, x(4, 6), 0),
    (aten.flip.default, x(2, 4, 6), [1]),
    (aten.roll.default, x(4, 6), [1], [1]),
    (aten.glu.default, x(4, 8)),
    (aten.gather.default, x(4, 6), 0, index(2, 6)),
    (aten.index_select.default, x(6, 4, 2), 1, index(8)),
    (aten.index_add.default, x(4, 6), 0, index(8), x(8, 6)),
    (aten.index_copy.default, x(4, 6), 0, torch.tensor([2, 0]), x(2, 6)),
    (aten.scatter_add.default, x(4, 6), 0, index(2, 6), x(2, 6)),
    (aten.index.Tensor, x(4, 6, 8), [index(2, 10)]),
    (aten.index.Tensor, x(6, 4, 8), [None, index(2)]),
    (aten.index_put.default, x(4, 6), [index(8)], x(8, 6), True),
    (aten.tril.default, x(2, 4, 6)),
    (aten.stack.default, [x(4, 6), x(4, 6)], 1),
    (aten.constant_pad_nd.default, x(4, 6), [1, 1]),
    (aten.repeat.default, x(4, 6), [2, 1, 2]),
    (aten.avg_pool2d.default, x(2, 4, 6, 6), [2, 2]),
    (aten._softmax.default, x(2, 4, 6), 1, False),
    (aten.native_layer_norm.default, x(2, 4, 6), [6], x(6), x(6), 1e-5),
    (aten.native_layer_norm_backward.default, x(4, 6), x(4, 6), [6], x(4, 1), x(4, 1), x(6), x(6), [True] * 3),
    (aten.native_batch_norm.default, x(2, 4, 6), x(4), x(4), None, None, True, 0.1, 1e-5),
    (aten.convolution.default, x(2, 4, 6), x(4, 4, 3), x(4), [1], [1], [1], False, [0], 1),
    (aten.embedding_dense_backward.default, x(2, 8, 6), index(2, 8), 4, -1, False),
]


def run(op, args, tensors):
    replacements = iter(tensors)
    return tensors_of(op(*tree_map_only(torch.Tensor, lambda _: next(replacements), args)))


def half(tensor, labels, label, rank):
    is_sharded = label in labels and tensor.shape[labels.index(label)] > 1
    return tensor.chunk(2, labels.index(label))[rank].contiguous() if is_sharded else tensor


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_work_on_slices_adds_up_to_the_whole(call):
    op, *args = call
    inputs, whole = tensors_of(args), op(*args)
    rule = rule_of(kernel_of(op, args, {}, whole))
    divisible = {label for labels in rule.inputs for label in labels} - {None, rule.row_label}
    assert divisible
    for label in divisible:
        first, second = (
            run(op, args, [half(*operand, label, rank) for operand in zip(inputs, rule.inputs, strict=True)])
            for rank in range(2)
        )
        for labels, *parts, expected in zip(rule.outputs, first, second, tensors_of(whole), strict=True):
            joined = torch.cat(parts, labels.index(label)) if label in labels else sum(parts)
            torch.testing.assert_close(joined, expected)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_partial_sums_pass_only_through_linear_ops(call):
    op, *args = call
    inputs, whole = tensors_of(args), op(*args)
    rule = rule_of(kernel_of(op, args, {}, whole))
    groups = [rule.addends] if rule.addends else [(position,) for position in rule.factors if position < len(inputs)]
    for partial in groups:
        first = [x(*t.shape) if position in partial else t for position, t in enumerate(inputs)]
        second = [t - first[position] if position in partial else t for position, t in enumerate(inputs)]
        torch.testing.assert_close(run(op, args, first)[0] + run(op, args, second)[0], whole)
    assert groups or op not in (aten.add.Tensor, aten.mul.Tensor, aten.sum.default)
