"""A call that is written to the log without running must leave the very trace that running it leaves."""

import pytest
import torch
from small_models import MINI_LLAMA, MINI_MOE, MINI_T5, Net
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dryfit
from dryfit._capture import python_calls
from dryfit._capture.log import Log
from dryfit._ir.trace_file import trace_text

GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "vocab_size": 64}


def text_of(trace):
    """Autograd numbers its nodes on from one trace to the next, so they are numbered afresh."""
    numbers = {}
    for op in trace.ops:
        op.node = -1 if op.kernel.trait == "marker" else numbers.setdefault(op.node, len(numbers))
    return trace_text(trace)


@pytest.fixture
def compare(monkeypatch):
    """Trace with and without repeating, check that the traces are equal, and return how many calls were repeated."""

    def run(model, **options):
        repeats, repeat = [], Log.repeat
        monkeypatch.setattr(Log, "repeat", lambda *args: repeats.append(None) or repeat(*args))
        fast = text_of(dryfit.trace(model, no_cache=True, **options))
        monkeypatch.setattr(python_calls, "REPEATABLE", frozenset())
        count = len(repeats)
        assert text_of(dryfit.trace(model, no_cache=True, **options)) == fast
        assert len(repeats) == count
        return count

    return run


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (MINI_LLAMA, {"mode": "generate", "new_tokens": 4}),
        (MINI_MOE, {"mode": "infer", "precision": "bf16"}),
        (MINI_T5, {"mode": "infer"}),
        (GPT2, {"mode": "infer", "attention": "eager"}),
    ],
)
def test_a_transformer_has_the_same_trace(compare, config_file, config, options):
    assert compare(config_file(config), seq=8, **options) > 10


def _aliased_then_apart(self, x, y):
    return x * x, x * y, y * x, y * y


def _in_place(self, x, y):
    return [functional.relu(each, inplace=True) + torch.add(each, 1, out=each) for each in (x, y, x)]


def _scalars_and_offsets(self, x, y):
    return [each[start:][1:, None] * factor for each in (x, y) for start in (0, 1) for factor in (1, 1.0, True)]


def _known_after_unknown(self, x, y):
    ones = torch.ones_like(x)
    return x + y, x * y if (ones + ones * 1).sum() == 2 * x.numel() else None, (x + ones).sum()


def _under_autocast(self, x, y):
    plain = self.layer(x), self.layer(y)
    with torch.autocast("cuda", torch.bfloat16):
        return plain, self.layer(x), self.layer(y)


def _with_gradients(self, x, y):
    plain = self.layer(x), self.layer(y)
    with torch.enable_grad():
        return plain, torch.autograd.grad(self.layer(x).sum(), self.layer.weight)


def _in_inference_mode(self, x, y):
    plain = self.layer(x), self.layer(y)
    with torch.inference_mode():
        return plain, self.layer(x)


def _under_other_attention_kernels(self, x, y):
    query, key = (each.half()[None] for each in (x, y))

    def attend(*kernels):
        with sdpa_kernel(list(kernels)):
            return [functional.scaled_dot_product_attention(query, key, key * 1) for _ in range(2)]

    return attend(SDPBackend.FLASH_ATTENTION), attend(SDPBackend.MATH), attend(SDPBackend.EFFICIENT_ATTENTION)


def _casts_that_copy_or_not(self, x, y):
    return [each.to(dtype).mul_(2) for each in (x, y, x) for dtype in (torch.float32, torch.float16, torch.int64)]


def _views_keep_their_base(self, x, y):
    kept = [(each * 2)[:1].expand(3, -1, -1) for each in (x, y, x)]
    return [each.reshape(-1) for each in kept], kept.pop().transpose(0, 1)


@pytest.mark.parametrize(
    "function",
    [
        _aliased_then_apart,
        _in_place,
        _scalars_and_offsets,
        _known_after_unknown,
        _under_autocast,
        _with_gradients,
        _in_inference_mode,
        _under_other_attention_kernels,
        _casts_that_copy_or_not,
        _views_keep_their_base,
    ],
)
def test_calls_that_only_look_alike_have_the_same_trace(compare, function):
    model = Net(lambda self, x: function(self, self.layer(x), self.layer(x)), layer=nn.Linear(8, 8))
    assert compare(model, args=(torch.ones(4, 3, 8),), mode="infer") > 0
