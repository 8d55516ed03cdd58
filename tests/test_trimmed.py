import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dryfit


class Subclassed(nn.GRU):
    """Takes the path that CUDA does, through the layer's own forward."""


KINDS = [nn.GRU, nn.LSTM, nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k), Subclassed]
KINDS.append(lambda *a, **k: nn.LSTM(*a, proj_size=2, **k))


def one_by_one(rnn, steps, states, mask):
    """torch's own layer on each sequence's real steps alone."""
    outputs, ends = [], []
    for sample in range(steps.shape[1]):
        real, start = mask[:, sample], tuple(state[:, sample] for state in states)
        output = steps.new_zeros(len(steps), states[0].shape[2] * (1 + rnn.bidirectional))
        end = start
        if real.any():
            output[real], end = rnn(steps[real, sample], start if len(start) > 1 else start[0])
        outputs.append(output)
        ends.append(end if isinstance(end, tuple) else (end,))
    return torch.stack(outputs, 1), *(torch.stack(parts, 1) for parts in zip(*ends, strict=True))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=120)
@given(st.sampled_from(KINDS), st.integers(1, 2), st.lists(st.booleans(), min_size=5, max_size=5), st.integers(0, 999))
def test_outputs_and_gradients_equal_a_masked_rnns(kind, layers, switches, seed):
    bidirectional, bias, batch_first, has_start, has_mask = switches
    torch.manual_seed(seed)
    rnn = kind(3, 4, num_layers=layers, bidirectional=bidirectional, bias=bias, batch_first=batch_first).double()
    mask = torch.rand(6, 5) < (0.0, 0.3, 0.6, 0.6, 1.0)[seed % 5]
    steps = (torch.randn(6, 5, 3).double() * (1 if has_mask else mask[..., None])).requires_grad_()
    widths = (rnn.proj_size or 4, 4)[: 1 + isinstance(rnn, nn.LSTM)]
    states = [(torch.randn(layers * (1 + bidirectional), 5, w).double() * has_start).requires_grad_() for w in widths]

    def laid_out(tensor):
        return tensor.transpose(0, 1) if batch_first else tensor

    start = (tuple(states) if len(states) > 1 else states[0]) if has_start else None
    output, last = dryfit.trimmed(rnn)(laid_out(steps), start, laid_out(mask) if has_mask else None)
    got = (laid_out(output), *(last if isinstance(last, tuple) else (last,)))
    expected = one_by_one(rnn, steps, states, mask)
    torch.testing.assert_close(got, expected)

    leaves, weights = [steps, *rnn.parameters(), *states * has_start], [torch.randn_like(part) for part in got]

    def gradients(parts):
        loss = sum((part * weight).sum() for part, weight in zip(parts, weights, strict=True))
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    torch.testing.assert_close(gradients(got), gradients(expected))


def test_left_padding_moves_a_plain_grus_state_and_not_a_trimmed_ones():
    gru, sentence = nn.GRU(3, 4), torch.randn(2, 3)
    padded = torch.cat([torch.zeros(5, 3), sentence])
    torch.testing.assert_close(dryfit.trimmed(gru)(padded)[1], gru(sentence)[1])
    assert not torch.allclose(gru(padded)[1], gru(sentence)[1], atol=1e-3)


def test_it_survives_two_backwards_a_copy_and_dropout_in_eval():
    wrapper, steps = dryfit.trimmed(nn.GRU(3, 4, 2, dropout=0.5)).eval(), torch.randn(4, 2, 3)
    loss = wrapper(steps)[0].sum()
    first, second = (torch.autograd.grad(loss, wrapper.rnn.weight_hh_l0, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(copy.deepcopy(wrapper)(steps), wrapper.rnn(steps))
    assert not torch.equal(wrapper.train()(steps)[0], wrapper(steps)[0])


def test_it_can_be_profiled_at_the_work_that_it_does():
    mask = torch.arange(8)[:, None].expand(8, 2) < 2
    profile = dryfit.profile(dryfit.trimmed(nn.GRU(3, 4)), args=(torch.ones(8, 2, 3), None, mask))
    assert profile.forward_flops == 2 * 4 * 12 * (3 + 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dryfit.trimmed(nn.GRUCell(3, 4)), "not a GRUCell"),
        (lambda: dryfit.trimmed(nn.GRU(3, 4))(torch.ones(5, 2, 4)), "last axis is 3"),
        (lambda: dryfit.trimmed(nn.GRU(3, 4))(torch.ones(5, 2, 3), mask=torch.ones(2, 5)), r"Give it \(5, 2\)"),
        (lambda: dryfit.trimmed(nn.GRU(3, 4))(torch.ones(5, 2, 3), torch.ones(1, 3, 4)), r"Give it \(1, 2, 4\)"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        call()
