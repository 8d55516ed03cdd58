"""Models that read tensor values: what follows from inputs is computed, and the rest is assumed and listed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_models import Net, linear
from torch import nn

import dryfit


def observed(function, x, **parts):
    """What the function returns inside a traced forward, and the assumptions."""
    seen = []
    model = Net(lambda m, x: seen.append(function(m, x)), fc=linear(4, 4), **parts)
    assumptions = dryfit.profile(model, args=(x,)).assumptions
    return seen[0], " ".join(assumptions)


def assigned(x):
    y = torch.zeros(3, 4, device=x.device)
    y[1] = x[0]
    y[:, [0, 2]] += 1
    y[2, 3] = 7
    y.t()[1].mul_(2)
    return y.tolist()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: f"{x.max():.1f}",
        lambda x: x.cumsum(1).tolist(),
        lambda x: np.asarray(x.cpu()).tolist(),
        lambda x: torch.tensor([x[0, 1], x[1, 2]]).tolist(),
        lambda x: (torch.tensor([3, 1], device=x.device) + x.new_tensor([1, 1])).tolist(),
        lambda x: x[x > 2].tolist(),
        lambda x: x.masked_select(x < 3).shape,
        lambda x: (x % 3).unique().tolist(),
        lambda x: torch.repeat_interleave(x[0].long()).tolist(),
        lambda x: torch.equal(x, x.flip(0).flip(0)),
        lambda x: x.view(torch.int32)[0, 1].item(),
        lambda x: x.type(torch.LongTensor).bincount().tolist() if x.dim() == 1 else x.type(torch.LongTensor).tolist(),
        assigned,
    ],
)
def test_values_that_follow_from_the_input_equal_a_real_runs(read):
    x = torch.arange(8.0).view(2, 4)
    assert observed(lambda m, x: read(x), x) == (read(x), "")


STEPS = {
    "add": lambda a, b: (a + b, b),
    "swap": lambda a, b: (b, a),
    "in place": lambda a, b: (a.add_(1), b),
    "alias": lambda a, b: (a, a.t()),
    "write a row": lambda a, b: (a[0].copy_(b[1].clone()).new_ones(3, 3) * a, b),
    "copy": lambda a, b: (a, a.clone()),
    "read": lambda a, b: (a * int(b.sum() % 3), b),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=10))
def test_any_mix_of_views_and_writes_gives_the_real_values(steps):
    def program(x):
        a, b = x.clone(), x * 2
        for step in steps:
            a, b = STEPS[step](a, b)
        return a.tolist(), b.tolist()

    x = torch.arange(9).view(3, 3)
    assert observed(lambda m, x: program(x), x)[0] == program(x)


def test_a_long_chain_of_ops_is_evaluated_without_recursion():
    def count(m, x):
        for _ in range(3000):
            x = x + 1
        return x.item()

    assert observed(count, torch.zeros(()))[0] == 3000


@pytest.mark.parametrize(
    ("read", "answer", "assumption"),
    [
        (lambda h: bool(h.isnan().any()), False, "finite"),
        (lambda h: bool(h.isfinite().all()), True, "finite"),
        (lambda h: (bool(h.sum() > 0), bool(h.sum() <= 0)), (True, False), "above any threshold"),
        (lambda h: len(h[h < 0]), 24, "selects every element"),
        (lambda h: h.topk(2).indices.flatten().bincount().tolist(), [3, 3, 3, 3], "spread evenly"),
        (lambda h: h.sum().item(), 1.0, "taken as 1"),
        (lambda h: h.clamp(2, 5).long().unique().tolist(), [2], "lowest value"),
    ],
)
def test_values_that_the_weights_decide_are_assumed_and_listed(read, answer, assumption):
    seen, assumptions = observed(lambda m, x: read(m.fc(x)), torch.ones(6, 4))
    assert seen == answer
    assert assumption in assumptions


def test_an_assumption_that_is_never_read_is_not_listed():
    assert observed(lambda m, x: (m.fc(x) > 0).shape, torch.ones(6, 4)) == ((6, 4), "")


def test_real_buffers_have_their_values():
    seen, _ = observed(lambda m, x: m.norm.running_var.sum().item(), torch.ones(1), norm=nn.BatchNorm1d(5))
    assert seen == 5


def test_layerdrop_keeps_every_layer():
    def forward(m, x):
        for layer in m.layers:
            x = x if torch.rand([]) < 0.9 else layer(x)
        return x

    model = Net(forward, layers=nn.ModuleList(linear(2, 2) for _ in range(12)))
    profile = dryfit.profile(model, args=(torch.ones(1, 2),), mode="train")
    assert profile.forward_flops == 12 * 8
    assert any("LayerDrop" in note for note in profile.assumptions)


def test_a_loop_that_the_weights_end_does_end():
    def forward(m, x):
        while (x := m.fc(x)).norm() > 1e-3:
            pass
        return x

    profile = dryfit.profile(Net(forward, fc=linear(2, 2)), args=(torch.ones(1, 2),))
    assert profile.forward_flops == 101 * 8
    assert any("loop" in note for note in profile.assumptions)


def test_a_model_written_for_the_cpu_is_counted_in_full():
    def forward(m, x):
        state, history = torch.zeros(2, 4), torch.zeros(3, 2, 4)
        for step in range(3):
            state = m.fc(x + state)
            history[step] = state
        return m.head(history).cpu().sum() + m.head(state.to("cpu"))

    model = Net(forward, fc=linear(4, 4), head=linear(4, 1))
    profile = dryfit.profile(model, args=(torch.ones(2, 4),), mode="train")
    assert (profile.forward_flops, profile.backward_flops) == (2 * (96 + 32), 2 * (160 + 64))
