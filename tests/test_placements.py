import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_models import GPT2, LLAMA, MIXTRAL, Net, linear
from torch import nn

import dryfit
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import TensorSpec
from dryfit._ir.verify import verify_trace
from dryfit._transform.placements.placement import Shard, local_spec, placement_of, shards_of
from dryfit._transform.program import as_stored


def one_rank(model, degree, **options):
    trace = as_stored(dryfit.trace(model, gpus=degree, parallel="tensor", **options))
    verify_trace(trace)
    return trace


def shapes(trace):
    return {parameter.name: parameter.spec.shape for parameter in trace.parameters}


def kernels(trace, name):
    return [op.kernel for op in trace.ops if op.kernel.name == name]


def collectives(trace):
    found = (op for op in trace.ops if kind_of(op.kernel) == "communication")
    return Counter((op.phase, op.kernel.name.removeprefix("dryfit."), op.kernel.arguments["bytes"]) for op in found)


def spec_of(array):
    return TensorSpec(array.shape, tuple(stride // 8 for stride in array.strides), "int64")


@given(sizes=st.lists(st.integers(2, 4), min_size=2, max_size=4), parts=st.sampled_from([2, 3, 4]), data=st.data())
def test_a_view_has_the_layout_that_numpy_gives_one_ranks_slice(sizes, parts, data):
    """The same merges, transposes and slices are applied to the whole array and to a copy of one shard."""
    dim = data.draw(st.integers(0, len(sizes) - 1))
    whole = np.zeros([size * parts if own == dim else size for own, size in enumerate(sizes)], np.int64)
    placement, shard = placement_of(spec_of(whole), (Shard(dim, parts),)), np.zeros(sizes, np.int64)

    merged = data.draw(st.integers(0, len(sizes) - 1))
    whole, shard = (a.reshape(*a.shape[:merged], -1, *a.shape[merged + 2 :]) for a in (whole, shard))
    dim -= dim > merged
    others = [own for own in range(whole.ndim) if own != dim]
    if others:
        window = (*[slice(None)] * data.draw(st.sampled_from(others)), slice(2))
        whole, shard = whole[window], shard[window]
    order = data.draw(st.permutations(range(whole.ndim)))
    whole, shard = whole.transpose(order), shard.transpose(order)

    assert [found.dim for found in shards_of(spec_of(whole), placement)] == [order.index(dim)]
    assert local_spec(spec_of(whole), placement) == spec_of(shard)


def test_gpt2_is_sharded_by_features_heads_and_vocabulary_and_never_by_tokens(config_file):
    trace = one_rank(config_file(GPT2 | {"n_head": 4, "n_positions": 256}), 4, seq=256, batch=2)
    assert {kernel.outputs[0].shape for kernel in kernels(trace, "aten._log_softmax")} == {(512, 96 // 4)}
    joined = {kernel.outputs[0].shape for kernel in kernels(trace, "aten.cat")}
    assert (2, 256, 3 * 32 // 4) in joined
    assert all(256 in shape or 257 in shape for shape in joined)
    assert shapes(trace)["transformer.h.0.attn.c_attn.weight"] == (32, 3 * 32 // 4)
    assert shapes(trace)["transformer.h.0.attn.c_attn.bias"] == (3 * 32 // 4,)
    assert shapes(trace)["transformer.h.0.attn.c_proj.bias"] == (32,)


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("width", [16, 704])
def test_experts_are_sharded_along_their_width_however_narrow(config_file, width, mode):
    model = config_file(MIXTRAL | {"intermediate_size": width})
    trace = one_rank(model, 2, seq=128, batch=2, precision="bf16", gpu="h100", mode=mode)
    assert shapes(trace)["model.layers.0.mlp.experts.gate_up_proj"] == (8, 2 * width // 2, 256)
    assert shapes(trace)["model.layers.0.mlp.experts.down_proj"] == (8, 256, width // 2)
    products = kernels(trace, "aten._grouped_mm") or kernels(trace, "aten.bmm")
    weights = {max(k.inputs, key=lambda spec: (len(spec.shape), spec.numel)).shape for k in products}
    weights = {shape for shape in weights if len(shape) == 3}
    assert {tuple(sorted(shape[1:])) for shape in weights} == {tuple(sorted((w, 256))) for w in (width, width // 2)}
    # A token's experts are summed before the all-reduce, which therefore has the size of the hidden state.
    assert collectives(trace)["forward", "all_reduce", 2 * 128 * 256 * 2] == 2 * 3 + 1
    assert max(nbytes for _, _, nbytes in collectives(trace)) == 2 * 128 * 256 * 2


@pytest.mark.parametrize("rank", [4, 64])
def test_lora_shards_the_half_of_each_adapter_that_meets_a_sharded_tensor(config_file, rank):
    trace = one_rank(config_file(LLAMA), 4, seq=16, lora=rank, lora_targets=["q_proj", "o_proj"])
    attention = "model.layers.1.self_attn"
    names = (f"{attention}.{layer}_proj.lora_{half}.default.weight" for layer in "qo" for half in "AB")
    assert [shapes(trace)[name] for name in names] == [(rank, 256), (64, rank), (rank, 64), (256, rank)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("key_value_heads", [1, 2])
def test_each_rank_keeps_a_whole_key_value_head_when_there_are_too_few(config_file, key_value_heads, attention):
    model = config_file(LLAMA | {"num_key_value_heads": key_value_heads})
    options = {"seq": 64, "precision": "bf16", "attention": attention}
    trace = one_rank(model, 4, **options)
    assert shapes(trace)["model.layers.0.self_attn.k_proj.weight"] == (32, 256)
    assert shapes(trace)["model.layers.0.self_attn.q_proj.weight"] == (2 * 32, 256)
    assert {name for _, name, _ in collectives(trace)} == {"all_reduce"}
    assert collectives(trace)["backward", "all_reduce", 64 * 32 * 2] == 2 * 3  # the ranks that share a head

    generation = dryfit.memory(model, mode="generate", new_tokens=8, gpus=4, parallel="tensor", **options)
    assert max(point.contents.cache for point in generation.timeline) == pytest.approx(3 * 2 * 71 * 32 * 2, rel=0.2)


def test_a_fused_projection_keeps_whole_key_value_heads(config_file):
    phi3 = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": 0, "eos_token_id": 0}
    trace = one_rank(config_file(LLAMA | phi3 | {"num_key_value_heads": 2}), 4, seq=16, precision="bf16")
    assert shapes(trace)["model.layers.0.self_attn.qkv_proj.weight"] == ((2 + 1 + 1) * 32, 256)
    assert {name for _, name, _ in collectives(trace)} == {"all_reduce"}


def test_key_value_heads_that_neither_divide_nor_are_divided_are_refused(config_file):
    model = config_file(LLAMA | {"hidden_size": 192, "num_attention_heads": 12})
    with pytest.raises(dryfit.DryfitError, match=r"4 key value heads. Use a degree of 1, 2, 4, 12\."):
        dryfit.memory(model, seq=8, gpus=6, parallel="tensor")


@pytest.mark.parametrize("degree", [2, 3, 6])
def test_stacked_projections_are_each_sharded_by_heads(degree):
    layers = [nn.TransformerEncoderLayer(48, 6, 96, batch_first=True) for _ in range(2)]
    trace = one_rank(nn.Sequential(*layers), degree, args=(torch.ones(2, 5, 48),))
    assert shapes(trace)["0.self_attn.in_proj_weight"] == (3 * 48 // degree, 48)
    assert collectives(trace) == {("forward", "all_reduce", 1920): 4, ("backward", "all_reduce", 1920): 3}


def residual_mlps(between, **parts):
    def block(module, x):
        return x + module.down(between(module, module.up(x)))

    return nn.Sequential(
        *(Net(block, up=linear(8, 32), down=linear(32, 8), **{n: make() for n, make in parts.items()}) for _ in "ab")
    )


def test_an_operator_without_a_rule_runs_whole_and_warns():
    model = residual_mlps(lambda _, hidden: torch.renorm(hidden, 2, 0, 1.0))
    options = {"args": (torch.ones(5, 8),), "mode": "infer"}
    trace = one_rank(model, 4, **options)
    assert [kernel.inputs[0].shape for kernel in kernels(trace, "aten.renorm")] == [(5, 32)] * 2
    assert collectives(trace) == {("forward", "all_gather", 5 * 32 * 4): 2, ("forward", "all_reduce", 5 * 8 * 4): 2}
    assert "aten.renorm" in dryfit.memory(model, gpus=4, parallel="tensor", **options).warnings[0]


@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_a_depthwise_filter_follows_its_sharded_input(precision):
    model = residual_mlps(
        lambda module, hidden: module.filter(hidden.mT).mT, filter=lambda: nn.Conv1d(32, 32, 3, padding=1, groups=32)
    )
    trace = one_rank(model, 4, args=(torch.ones(2, 5, 8),), precision=precision)
    assert (shapes(trace)["0.filter.weight"], shapes(trace)["0.filter.bias"]) == ((8, 1, 3), (8,))
    assert {kernel.arguments["groups"] for kernel in kernels(trace, "aten.convolution")} == {8}
    assert {name for _, name, _ in collectives(trace)} == {"all_reduce"}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"attention": "eager"}),
        (LLAMA, {"precision": "amp-bf16", "lora": 4, "quant": "nf4", "checkpointing": True}),
        (MIXTRAL, {"gpu": "h100"}),
    ],
)
def test_a_rank_has_the_layouts_of_a_model_that_is_as_narrow(config_file, config, options):
    """Strides included, which decide whether an elementwise kernel is timed as vectorized."""
    narrow = config | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 352, "vocab_size": 512}
    options = {"seq": 48, "batch": 3, "precision": "bf16"} | options
    traces = (
        one_rank(config_file(config), 2, **options),
        as_stored(dryfit.trace(config_file(narrow | {"head_dim": 32}, "narrow.json"), **options)),
    )
    ours, theirs = (
        [
            (op.kernel.name, op.kernel.inputs, op.kernel.outputs)
            for op in trace.ops
            if kind_of(op.kernel) != "communication"
        ]
        for trace in traces
    )
    assert ours == theirs
    ours, theirs = ([trace.storages[s] for op in trace.ops for s in op.allocates] for trace in traces)
    assert ours == theirs


def test_quantized_layers_expand_only_a_ranks_slice(config_file):
    trace = one_rank(config_file(LLAMA), 4, seq=16, mode="infer", quant="nf4", precision="bf16")
    assert max(math.prod(k.outputs[0].shape) for k in kernels(trace, "dryfit.dequantize")) == 256 * 704 // 4


def test_identical_blocks_share_their_kernels(config_file):
    few, many = (one_rank(config_file(LLAMA | {"num_hidden_layers": n}), 2, seq=16) for n in (3, 6))
    assert len({op.kernel for op in few.ops}) == len({op.kernel for op in many.ops})
