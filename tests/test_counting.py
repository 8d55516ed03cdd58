"""FLOPs and parameters against arithmetic, and against torch's counter on a real run."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from small_models import LLAMA, LLAMA_PARAMS, MIXTRAL, Net, linear
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dryfit

# Each case gives: model, inputs, parameters, forward multiply-adds, backward multiply-adds.


def tied():
    model = nn.Sequential(nn.Embedding(31, 7), linear(7, 31))
    model[1].weight = model[0].weight
    return model, (torch.tensor([[1, 2, 3]]),), 31 * 7, 3 * 7 * 31, 2 * 3 * 7 * 31


def called_twice_and_never():
    model = Net(lambda m, x: m.step(m.step(x)), step=linear(9, 9), spare=linear(9, 2))
    return model, (torch.ones(4, 9),), 81 + 18, 2 * 4 * 81, 3 * 4 * 81


def weight_without_a_layer():
    model = Net(lambda m, x: torch.einsum("btd,de->bte", x, m.table), table=nn.Parameter(torch.ones(5, 11)))
    return model, (torch.ones(2, 3, 5),), 55, 6 * 55, 6 * 55


def nested_input_and_output():
    @dataclass(slots=True)
    class Answer:
        scores: dict
        note: str = ""

    model = Net(lambda m, batch: Answer({"all": [m.fc(x) for x in batch["parts"]]}), fc=linear(6, 4))
    return model, ({"parts": (torch.ones(2, 6), torch.ones(5, 6)), "name": "a"},), 24, 7 * 24, 7 * 24


def own_derivative():
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(x)
            return weight.round() @ x

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.saved_tensors[0].T, None

    model = Net(lambda m, x: Rounded.apply(m.weight, x), weight=nn.Parameter(torch.ones(3, 8)))
    return model, (torch.ones(8, 5),), 24, 120, 120


def grouped_causal_attention():
    def attend(m, x):
        query, shared = m.q(x).view(1, 10, 4, 8).transpose(1, 2), m.kv(x).view(1, 10, 2, 8).transpose(1, 2)
        return functional.scaled_dot_product_attention(query, shared, shared, is_causal=True, enable_gqa=True)

    one_product = 4 * 10 * 10 * 8
    model = Net(attend, q=linear(6, 32), kv=linear(6, 16))
    return model, (torch.ones(1, 10, 6),), 6 * 48, 10 * 6 * 48 + 2 * one_product, 10 * 6 * 48 + 5 * one_product


def packed_unsorted_lstm():
    def run(m, x, lengths):
        return m.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]

    weights = 2 * 4 * 6 * (5 + 6)
    model = Net(run, rnn=nn.LSTM(5, 6, bias=False, bidirectional=True))
    inputs = (torch.ones(7, 3, 5), torch.tensor([2, 7, 4], device="cpu"))
    return model, inputs, weights, 13 * weights, 13 * (2 * weights - 2 * 4 * 6 * 5)


def grouped_and_transposed_convolution():
    model = nn.Sequential(nn.Conv1d(6, 12, 3, groups=3, bias=False), nn.ConvTranspose1d(12, 4, 2, stride=2, bias=False))
    first, second = 8 * 12 * 2 * 3, 8 * 12 * 4 * 2
    return model, (torch.ones(1, 6, 10),), 72 + 96, first + second, first + 2 * second


def branch_on_the_input():
    model = Net(lambda m, x: m.narrow(x) if x.mean() > 0 else m.wide(x), narrow=linear(3, 2), wide=linear(3, 20))
    return model, (torch.full((4, 3), -1.0, device="cpu"),), 66, 4 * 60, 4 * 60


def experts_by_mask():
    def route(m, x):
        gates, chosen = m.router(x).topk(3)
        dense = torch.zeros(len(x), 6, device=x.device).scatter(1, chosen, gates)
        return torch.cat([expert(x[dense[:, e] != 0]) for e, expert in enumerate(m.experts)])

    model = Net(route, router=linear(4, 6), experts=nn.ModuleList(linear(4, 4) for _ in range(6)))
    return model, (torch.ones(7, 4),), 24 + 96, 7 * (24 + 3 * 16), 7 * 3 * 16


def recomputed():
    model = Net(
        lambda m, x: checkpoint(lambda y: m.b(m.a(y)).sin(), x, use_reentrant=False), a=linear(3, 5), b=linear(5, 2)
    )
    return model, (torch.ones(6, 3),), 25, 6 * 25, 6 * 25 + 6 * (15 + 2 * 10)


def bilinear():
    return nn.Bilinear(3, 4, 5, bias=False), (torch.ones(2, 3), torch.ones(2, 4)), 60, 120, 120


def frozen_first_layer():
    model = nn.Sequential(linear(4, 8).requires_grad_(False), linear(8, 2))
    return model, (torch.ones(3, 4),), 48, 3 * 48, 3 * 16


CASES = [
    tied,
    called_twice_and_never,
    weight_without_a_layer,
    nested_input_and_output,
    own_derivative,
    grouped_causal_attention,
    packed_unsorted_lstm,
    grouped_and_transposed_convolution,
    branch_on_the_input,
    experts_by_mask,
    recomputed,
    bilinear,
    frozen_first_layer,
]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("case", CASES)
def test_counts_are_exact(case, device):
    with torch.device(device):
        model, args, params, forward_macs, backward_macs = case()
    trained = dryfit.profile(model, args=args, mode="train")
    assert (trained.params, trained.forward_flops, trained.backward_flops) == (
        params,
        2 * forward_macs,
        2 * backward_macs,
    )
    assert not trained.uncounted_ops
    inferred = dryfit.profile(model, args=args)
    assert (inferred.forward_flops, inferred.backward_flops) == (2 * forward_macs, 0)


def test_encoder_layer_in_eval_is_not_hidden_by_its_fast_path():
    model = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True).eval()
    macs = 3 * 9 * (4 * 16 * 16 + 2 * 16 * 40 + 2 * 9 * 16)
    assert dryfit.profile(model, args=(torch.ones(3, 9, 16),)).forward_flops == 2 * macs


def test_a_forward_under_inference_mode_is_counted():
    model = Net(torch.inference_mode()(lambda m, x: m.fc(x) @ x.mT), fc=nn.Linear(4, 4))
    profile = dryfit.profile(model, args=(torch.ones(2, 3, 4),))
    assert (profile.forward_flops, profile.uncounted_ops) == (2 * (6 * 16 + 2 * 3 * 3 * 4), {})


def test_gpt2():
    profile = dryfit.profile("gpt2", seq=1024)
    assert (profile.params, profile.forward_flops) == (124_439_808, 291_648_307_200)


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(1, 2)), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_convolution_stacks_agree_with_a_real_run(layers, batch):
    model, channels = nn.Sequential(), 2
    for width, window, stride in layers:
        model.extend([nn.Conv2d(channels, width, window, stride, padding=1), nn.ReLU()])
        channels = width
    image = torch.ones(batch, 2, 9, 7)
    profile = dryfit.profile(model, args=(image,), mode="train")
    with FlopCounterMode(display=False) as counter:
        model(image).sum().backward()
    assert profile.forward_flops + profile.backward_flops == counter.get_total_flops()


def test_llama_agrees_with_a_real_run(config_file):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, attn_implementation="eager"))
    tokens = torch.full((2, 24), 5)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    profile = dryfit.profile(config_file(LLAMA), mode="train", batch=2, seq=24, attention="eager")
    assert profile.forward_flops + profile.backward_flops == counter.get_total_flops()
    assert profile.params == profile.active_params == LLAMA_PARAMS


@pytest.mark.parametrize("options", [{"seq": 64}, {"seq": 1}, {"seq": 64, "mode": "train", "precision": "amp-fp16"}])
def test_a_mixture_of_experts_has_total_and_active_parameters(config_file, options):
    profile = dryfit.profile(config_file(MIXTRAL), **options)
    expert, router = 3 * 256 * 704, 8 * 256
    assert profile.params == LLAMA_PARAMS + 3 * (7 * expert + router)
    assert profile.active_params == LLAMA_PARAMS + 3 * (expert + router)
    experts = next(layer for layer in profile.layers if layer.name.endswith("0.mlp.experts"))
    assert experts.forward_flops == 2 * options["seq"] * 2 * expert


def test_layers_and_operators_add_up_at_any_depth(config_file):
    for depth in (None, 0, 3):
        profile = dryfit.profile(config_file(LLAMA), mode="train", seq=16, checkpointing=True, depth=depth)
        assert sum(layer.own_forward_flops for layer in profile.layers) == profile.forward_flops
        assert sum(layer.own_backward_flops for layer in profile.layers) == profile.backward_flops
        assert sum(row.bytes_moved for row in profile.operators) == profile.bytes_moved
        assert max(layer.depth for layer in profile.layers) == (5 if depth is None else depth)


def test_backward_work_goes_to_the_layer_that_caused_it():
    shared = linear(8, 8)
    model = nn.Sequential(linear(4, 8), nn.Sequential(shared), nn.Sequential(shared), linear(8, 3))
    layers = {layer.name: layer for layer in dryfit.profile(model, args=(torch.ones(5, 4),), mode="train").layers}
    assert {name: layers[name].backward_flops // 10 for name in ("0", "1.0", "2.0", "3")} == {
        "0": 32,
        "1.0": 128,
        "2.0": 128,
        "3": 48,
    }
    assert layers["2.0"].shares_params
    assert (layers["3"].input_shapes, layers["3"].output_shapes) == ([[5, 8]], [[5, 3]])


def test_bytes_moved_count_each_operand_once_and_a_lookup_only_its_rows():
    model = nn.Sequential(nn.Embedding(1000, 8), linear(8, 4))
    profile = dryfit.profile(model, args=(torch.zeros(5, dtype=torch.int64),))
    assert profile.bytes_moved == (5 * 8 + 2 * 5 * 8 * 4) + 4 * (5 * 8 + 8 * 4 + 5 * 4)


@torch.library.custom_op("dryfit_tests::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


mix.register_fake(lambda x: x.new_empty(len(x), len(x)))


@pytest.mark.parametrize("name", ["dryfit_tests::mix", mix, torch.ops.dryfit_tests.mix.default])
def test_an_op_without_a_rule_is_listed_until_one_is_registered(name):
    model, args = Net(lambda m, x: mix(mix(x))), (torch.ones(3, 5),)
    before = dryfit.profile(model, args=args)
    assert (before.uncounted_ops, before.forward_flops) == ({"dryfit_tests.mix": 2}, 0)
    assert "dryfit_tests.mix" in before.warnings[0]
    dryfit.register_flops(name, lambda op: 2 * op.outputs[0].numel * op.tensor("x").shape[1])
    try:
        after = dryfit.profile(model, args=args)
    finally:
        dryfit.register_flops(name, None)
    assert (after.uncounted_ops, after.forward_flops) == ({}, 2 * 9 * (5 + 3))
