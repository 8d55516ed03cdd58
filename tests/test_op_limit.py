"""A model that never ends is refused."""

from contextlib import suppress

import pytest
import torch
from small_models import GPT2, Net, linear

import dryfit
from dryfit._capture import log, propagation

REFUSAL = r"^\S+ runs more than 2,000 ops, .*check that its loops end[^\n]*$"


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(log, "MAX_TRACE_OPS", 2000)


def repeating(work):
    """Far past the limit, but with an end, so that a broken limit fails the test and does not hang it."""

    def forward(net, x):
        for _ in range(5000):
            work(net, x)
        return net.layer(x)

    return Net(forward, layer=linear(4, 4))


def swallowing_errors(net, x):
    with suppress(Exception):
        net.layer(x)


@pytest.mark.parametrize(
    "work",
    [lambda net, x: net.layer(x), lambda *_: torch.ones(1, device="cpu"), swallowing_errors],
    ids=["on the device", "on the host", "swallowing errors"],
)
def test_a_forward_that_goes_on_is_refused_and_the_model_restored(work):
    model = repeating(work)
    with pytest.raises(dryfit.DryfitError, match=REFUSAL):
        dryfit.trace(model, input="4")
    assert model(torch.ones(1, 4)).device.type == "cpu"


def test_backward_counts_too():
    def forward(net, x):
        y = net.layer(x)
        y.register_hook(lambda gradient: [gradient + 1 for _ in range(5000)][-1])
        return y

    with pytest.raises(dryfit.DryfitError, match=REFUSAL):
        dryfit.trace(Net(forward, layer=linear(4, 4)), input="4")


def test_bench_does_not_then_run_it_for_real():
    with pytest.raises(dryfit.DryfitError, match=REFUSAL):
        dryfit.bench(repeating(lambda net, x: net.layer(x)), input="4", time_budget=1e-3)


def test_a_factory_that_goes_on_is_not_tried_again_with_real_tensors(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    [torch.ones(1) for _ in range(5000)]\n    return torch.nn.Linear(4, 4)"
    )
    result = cli("profile", f"{tmp_path / 'net.py'}:build", "--input", "4")
    assert result.exit_code == 2 and "more than 2,000 ops" in " ".join(result.stderr.split())


@pytest.mark.parametrize(("is_read_on_the_way", "expected"), [(True, 51), (False, 1)])
def test_only_a_long_chain_that_is_never_read_is_forgotten(monkeypatch, is_read_on_the_way, expected):
    monkeypatch.setattr(propagation, "MAX_RECIPE_DEPTH", 10)
    seen = []

    def forward(net, x):
        total = x.sum() / 4
        for _ in range(50):
            total = total + 1
            if is_read_on_the_way:
                total.item()
        seen.append(total.item())
        return net.layer(x)

    trace = dryfit.trace(Net(forward, layer=linear(4, 4)), args=(torch.ones(1, 4),), mode="infer")
    assert seen == [expected]
    assert any("taken as 1" in note for note in trace.assumptions) != is_read_on_the_way


def test_a_generations_ops_do_not_grow_with_its_tokens(config_file):
    settings = GPT2 | {"n_layer": 1, "n_positions": 8192}
    short, long = (dryfit.trace(config_file(settings), mode="generate", seq=4, new_tokens=n) for n in (8, 4096))
    assert len(short.ops) == len(long.ops)
