"""The time of an engine's step, against arithmetic and random simulations."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from served_models import DEEPSEEK, GPT_OSS, LLAMA_8B, LLAMA_70B, NEMOTRON, QWEN3_MOE, SERVED_MODELS

from dryfit._hardware.gpus import builtin_gpus, find_gpu
from dryfit._serving.engines import engine_of
from dryfit._serving.model.served_model import Experts
from dryfit._serving.replica import Replica, Settings
from dryfit._serving.step import Chunk
from dryfit._serving.timing.constants import serving_constants, stored_fit
from dryfit._serving.timing.curves import SIZES, TOKENS, Curve
from dryfit._serving.timing.host import padded_tokens
from dryfit._serving.timing.products import busiest_rank, touched_experts
from dryfit._serving.timing.ranges import active_params, spreads
from dryfit._serving.timing.sequences import pairs_within
from dryfit._serving.timing.step_times import step_times

LLAMA_LAYER_PARAMS = 32 * (4096 * 6144 + 4096 * 4096 + 3 * 4096 * 14_336)
LLAMA_HEAD_PARAMS = 4096 * 128_256
LLAMA_TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
H100_BYTES_PER_SECOND = 3350e9


def replica(gpu="h100-sxm", engine="vllm", version=None, **fields):
    return Replica(engine_of(engine, version), find_gpu(gpu), **fields)


def seconds(model, *step, **fields):
    return step_times(model, replica(**fields)).step_seconds(*step)


def context_token_seconds(model, start, end, **fields):
    """Return what one more token of one request's context costs a decode."""
    return (seconds(model, 64, end, **fields) - seconds(model, 64, start, **fields)) / 64 / (end - start)


def with_attention(model, **fields):
    layers = [layer._replace(attention=layer.attention._replace(**fields)) for layer in model.layers]
    return replace(model, layers=tuple(layers))


@pytest.mark.parametrize("gpu", ["t4", "v100-sxm2-32gb", "l4", "a10g", "rtx-3090", "h100-sxm", "b200", "mi300x"])
@pytest.mark.parametrize("bound", ["value", "low"])
def test_no_step_beats_the_roofline_even_with_every_constant_at_its_lower_bound(gpu, bound):
    constants = {name: entry[bound] for name, entry in stored_fit()["constants"].items()}
    card = find_gpu(gpu)
    times = step_times(LLAMA_8B, replica(gpu, dtype="float16"), constants)
    for decodes, context in ((1, 100), (32, 4000), (256, 500)):
        nbytes = 2 * (LLAMA_LAYER_PARAMS + LLAMA_HEAD_PARAMS) + decodes * context * LLAMA_TOKEN_BYTES
        roofline = nbytes / (card.bandwidth_gbs * 1e9)
        assert roofline < times.step_seconds(decodes, context) < 6 * roofline
    for tokens in (1000, 50_000):
        flops = 2 * tokens * LLAMA_LAYER_PARAMS + 32 * 32 * 4 * 128 * tokens**2 / 2
        assert times.step_seconds(0, 0, [Chunk(tokens, 0)]) > flops / (card.fp16_tflops * 1e12)


def test_every_card_gives_a_finite_time():
    for gpu in builtin_gpus():
        assert 0 < seconds(LLAMA_8B, 4, 100, [Chunk(100, 0)], gpu=gpu, dtype="float16", quant="int4") < math.inf


@cache
def some_times(index):
    replicas = [
        replica(settings=Settings(max_seqs=50)),
        replica("b200", "trtllm", tensor=8, quant="nvfp4", has_fp8_cache=True),
        replica("l40s", "sglang", tensor=2, pipeline=3, quant="int4"),
        replica("mi300x", version="0.9", quant="fp8"),
    ]
    model, kind = divmod(index, len(replicas))
    return step_times(SERVED_MODELS[model], replicas[kind])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(0, 4 * len(SERVED_MODELS) - 1),
    st.tuples(st.integers(1, 600), st.integers(1, 30_000), st.integers(0, 9000), st.integers(0, 30_000)),
    st.integers(0, 3),
    st.sampled_from([1, 7, 500, 20_000]),
)
def test_more_of_anything_never_shortens_a_step(index, sizes, which, more):
    def priced(decodes, context, tokens, cached):
        return some_times(index).step_seconds(decodes, context, [Chunk(tokens, cached)] if tokens else [])

    grown = [size + more * (position == which) for position, size in enumerate(sizes)]
    assert priced(*grown) >= priced(*sizes) * (1 - 1e-12)


def test_a_curve_interpolates_never_falls_and_stays_proportional_past_its_end():
    line = Curve(3 + 2 * TOKENS)
    assert [line(1), line(100), line(5000)] == pytest.approx([5, 203, 10_003])
    assert line(4 * SIZES[-1]) == pytest.approx(4 * line(SIZES[-1]))
    assert Curve(1 / TOKENS)(64) == 1


def test_steps_are_padded_to_the_graphs_that_vllm_captures():
    captured = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
    for tokens in range(1, 513):
        assert padded_tokens(tokens) == min(size for size in captured if size >= tokens)


def routed(rng, tokens, total, chosen):
    """Return how many rows each expert gets in each of many steps, under uniform routing."""
    picks = rng.random((200, tokens, total)).argsort(axis=-1) < chosen
    return picks.sum(axis=1)


@pytest.mark.parametrize(("total", "chosen"), [(8, 2), (128, 8)])
def test_touched_experts_match_random_routing(total, chosen):
    rng, correlation = np.random.default_rng(0), 0.05
    uniform, skewed = touched_experts(total, chosen, 1e-7), touched_experts(total, chosen, correlation)
    shape = np.array([chosen, total - chosen]) / total * (1 / correlation - 1)
    for position, tokens in enumerate(SIZES[:7]):
        assert uniform[position] == pytest.approx((routed(rng, tokens, total, chosen) > 0).sum(1).mean(), rel=0.03)
        rows = rng.binomial(tokens, rng.beta(*shape, 40_000))
        assert skewed[position] == pytest.approx(total * (rows > 0).mean(), rel=0.05)
    assert skewed[0] == pytest.approx(chosen)


@pytest.mark.parametrize("ranks", [2, 8])
def test_the_busiest_rank_matches_random_routing(ranks):
    touched, rows = busiest_rank(Experts(128, 8, 1, 1, 1), ranks, 1e-7)
    for position in (0, 3, 6):
        by_rank = routed(np.random.default_rng(0), SIZES[position], 128, 8).reshape(200, ranks, -1)
        assert touched[position] == pytest.approx((by_rank > 0).sum(2).max(1).mean(), rel=0.1)
        assert rows[position] == pytest.approx(by_rank.sum(2).max(1).mean(), rel=0.1)


def test_one_token_reads_only_its_own_experts():
    all_experts_seconds = 48 * 128 * 3 * 2048 * 768 * 2 / H100_BYTES_PER_SECOND
    assert active_params(QWEN3_MOE) == pytest.approx(3.04e9, rel=0.01)  # its 3.3 billion, less the embedding
    assert seconds(QWEN3_MOE, 1, 1) < all_experts_seconds / 2
    assert seconds(QWEN3_MOE, 512, 1) > all_experts_seconds * 0.9


@pytest.mark.parametrize(
    ("model", "fields", "token_bytes"),
    [
        (LLAMA_8B, {}, LLAMA_TOKEN_BYTES),
        (LLAMA_8B, {"engine": "trtllm", "has_fp8_cache": True}, LLAMA_TOKEN_BYTES / 2),
        (LLAMA_8B, {"tensor": 4}, LLAMA_TOKEN_BYTES / 4),
        (GPT_OSS, {}, 12 * 2 * 8 * 64 * 2),  # the sliding half reads no more
        (DEEPSEEK, {"tensor": 8}, 61 * 576 * 2),  # whole on every rank
        (NEMOTRON, {}, 4 * 2 * 8 * 128 * 2),
    ],
)
def test_a_decode_reads_the_cache_of_its_rank_once(model, fields, token_bytes):
    ideal = token_bytes / H100_BYTES_PER_SECOND
    assert ideal * 0.98 < context_token_seconds(model, 20_000, 40_000, **fields) < ideal * 1.6


def test_sparse_attention_reads_only_its_index_beyond_the_tokens_that_it_selects():
    sparse = with_attention(DEEPSEEK, selected_tokens=2048, index_heads=32, index_size=128)
    dense, indexed = (context_token_seconds(model, 20_000, 40_000, tensor=8) for model in (DEEPSEEK, sparse))
    assert indexed / dense == pytest.approx(132 / 1152, rel=0.2)


@pytest.mark.parametrize("reach", [128, 1000, math.inf])
def test_pairs_match_a_count(reach):
    assert pairs_within(3000, reach) == pytest.approx(sum(min(row, reach) for row in range(3000)), rel=0.001)


def test_a_prompt_costs_about_the_same_in_large_chunks_as_whole():
    times = step_times(LLAMA_70B, replica(tensor=4))
    chunked = sum(times.step_seconds(0, 0, [Chunk(8192, cached)]) for cached in range(0, 65_536, 8192))
    assert chunked == pytest.approx(times.step_seconds(0, 0, [Chunk(65_536, 0)]), rel=0.05)


def test_narrow_weights_speed_up_a_prompt_only_on_a_card_that_multiplies_them():
    def gain(gpu, *step):
        return seconds(LLAMA_8B, *step, gpu=gpu) / seconds(LLAMA_8B, *step, gpu=gpu, quant="fp8")

    prompt = (0, 0, [Chunk(2048, 0)])
    assert gain("a100-sxm-80gb", *prompt) < 1 < 1.3 < gain("h100-sxm", *prompt) < 2
    assert 1.3 < gain("a100-sxm-80gb", 1, 100) < 2


def test_a_step_without_a_graph_waits_for_its_launches():
    slow = {**serving_constants(), "sglang_launch_seconds": 1e-3}
    usual, launching = (step_times(LLAMA_8B, replica(engine="sglang"), c) for c in (serving_constants(), slow))
    assert launching.step_seconds(8, 100) == usual.step_seconds(8, 100)
    assert launching.step_seconds(0, 0, [Chunk(8, 0)]) > 32 * 8 * 1e-3


def test_a_release_that_overlaps_its_scheduling_hides_some_of_the_host():
    assert seconds(LLAMA_8B, 128, 1000, version="0.19") < seconds(LLAMA_8B, 128, 1000, version="0.12")


def test_links_cost_at_least_their_bytes():
    prompt = (0, 0, [Chunk(8192, 0)])
    sent_bytes = 80 * 2 * 8192 * 8192 * 2 * 2 * 3 / 4
    over_pcie, over_nvlink = (seconds(LLAMA_70B, *prompt, gpu=gpu, tensor=4) for gpu in ("h100-pcie", "h100-sxm"))
    assert over_pcie > sent_bytes / 63e9
    assert over_nvlink > seconds(LLAMA_70B, *prompt) / 4 + 0.5 * sent_bytes / 450e9


def test_a_pipeline_steps_at_the_pace_of_its_slowest_stage():
    prompt = (0, 0, [Chunk(4096, 0)])
    assert seconds(LLAMA_8B, *prompt, pipeline=3) / seconds(LLAMA_8B, *prompt) == pytest.approx(11 / 32, rel=0.03)


def test_every_constant_is_within_its_bounds():
    for name, entry in stored_fit()["constants"].items():
        assert 0 < entry["low"] <= min(entry["value"], entry["prior"]), name
        assert max(entry["value"], entry["prior"]) <= entry["high"], name


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"gpu": "t4"}, "T4"),
        ({"gpu": "l4"}, "L4"),
        ({"gpu": "mi300x"}, "AMD"),
        ({"gpu": "l40s", "tensor": 4}, "PCIe"),
        ({"tensor": 16}, "network"),
        ({"quant": "int8"}, "int8"),
        ({"version": "0.5"}, "0.5"),
    ],
)
def test_ranges_widen_with_a_warning_where_nothing_alike_was_measured(fields, word):
    usual, unusual = spreads(LLAMA_8B, replica()), spreads(LLAMA_8B, replica(**fields))
    assert not usual.warnings
    assert word in " ".join(unusual.warnings)
    assert all(1 < near < far for near, far in zip(usual[:3], unusual[:3], strict=True))


def test_a_small_model_is_said_to_depend_on_the_host():
    assert "CPU" in spreads(replace(LLAMA_8B, layers=LLAMA_8B.layers[:2]), replica()).warnings[0]
