"""What a replica holds. The start-up reports are from llm-d-incubation/llm-d-planner and casys-kaist/LLMServingSim.

benchmarks/serving_capacity.py has all the reports, and benchmarks/serving_blocks.py runs vLLM's own planner.
"""

import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from served_models import DEEPSEEK, GPT_OSS, LLAMA_8B, LLAMA_70B, NEMOTRON, QWEN3_MOE, SERVED_MODELS

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import GIB, find_gpu
from dryfit._serving.capacity.capacity import capacity_of
from dryfit._serving.capacity.pools import pools_of
from dryfit._serving.capacity.stage import can_quantize_on_loading, loaded_stages
from dryfit._serving.capacity.starting import DoesNotStart, startable
from dryfit._serving.engines import engine_of
from dryfit._serving.replica import Replica, Settings

ENGINES = ("vllm 0.7", "vllm 0.19", "vllm 0.25", "vllm 0.35", "sglang 0.5", "sglang 1.0", "trtllm 0.12", "trtllm 1.2")


def replica_of(engine="vllm 0.19", gpu="h100-sxm", tensor=1, pipeline=1, quant=None, fp8=False, **limits):
    engine = engine_of(*engine.split())
    return Replica(engine, find_gpu(gpu), tensor, pipeline, quant=quant, has_fp8_cache=fp8, settings=Settings(**limits))


@pytest.mark.parametrize(
    ("model", "options", "weights_gib", "peak_gib", "tokens"),
    [
        (LLAMA_8B, {}, 14.99, 1.89, 476_016),
        (LLAMA_8B, {"fp8": True}, 14.99, 1.89, 952_032),
        (LLAMA_8B, {"quant": "int4"}, 5.38, 1.89, 554_704),
        (LLAMA_8B, {"tensor": 4}, 3.77, 1.89, 2_209_792),
        (LLAMA_8B, {"pipeline": 2}, 7.51, 1.89, 1_075_312),
        (LLAMA_70B, {"tensor": 2, "quant": "fp8"}, 33.88, 1.96, 244_304),
        (QWEN3_MOE, {}, 56.88, 2.68, 168_288),
    ],
)
def test_start_up_reports_are_reproduced(model, options, weights_gib, peak_gib, tokens):
    capacity = capacity_of(model, replica_of(**options, memory_fraction=0.95, max_model_len=8192), 8192)
    assert capacity.weight_bytes / GIB == pytest.approx(weights_gib, abs=0.03)
    assert capacity.peak_bytes / GIB == pytest.approx(peak_gib, abs=0.03)
    assert capacity.kv_cache_tokens == pytest.approx(tokens, rel=0.01)
    assert capacity.max_concurrency == capacity.kv_cache_tokens // 8192
    assert capacity.starts


def test_on_a_small_card_the_first_compilation_sets_the_peak():
    capacity = capacity_of(LLAMA_8B, replica_of(gpu="rtx-4090", max_model_len=32_768), 640)
    assert capacity.kv_cache_tokens == pytest.approx(41_408, rel=0.03)


@pytest.mark.parametrize(
    ("model", "engine", "tensor", "pipeline", "expected"),
    [  # what vLLM's get_kv_cache_configs makes of 3 GiB: blocks, their tokens, and groups
        (LLAMA_8B, "vllm 0.19", 2, 3, (8936, 16, 1)),
        (GPT_OSS, "vllm 0.19", 4, 1, (32_768, 16, 2)),
        (GPT_OSS, "vllm 0.35", 2, 3, (12_288, 64, 2)),
        (NEMOTRON, "vllm 0.19", 4, 1, (599, 1312, 8)),
        (NEMOTRON, "vllm 0.35", 2, 3, (585, 1344, 8)),
    ],
)
def test_blocks_are_those_of_vllms_planner(model, engine, tensor, pipeline, expected):
    wide = (
        layer._replace(state=layer.state and layer.state._replace(recurrent_dtype="float32")) for layer in model.layers
    )
    model, replica = replace(model, layers=tuple(wide)), replica_of(engine, tensor=tensor, pipeline=pipeline)
    pool, _ = pools_of(model, replica, loaded_stages(model, replica)).pool(replica, [3 * GIB] * pipeline, 1)
    assert (pool.blocks + 1, pool.block_tokens, len(pool.groups)) == expected


@pytest.mark.parametrize(
    ("model", "tensor", "token_bytes"),
    [(QWEN3_MOE, 4, 48 * 2 * 128 * 2), (QWEN3_MOE, 8, 48 * 2 * 128 * 2), (DEEPSEEK, 8, 61 * 576 * 2)],
)
@pytest.mark.parametrize("engine", ["vllm 0.35", "sglang 1.0", "trtllm 1.2"])
def test_copied_heads_and_latent_caches_are_not_divided(model, tensor, token_bytes, engine):
    capacity = capacity_of(model, replica_of(engine, "h200-sxm", tensor, quant="fp8"), 1000)
    assert capacity.kv_cache_bytes / capacity.kv_cache_tokens == pytest.approx(token_bytes, rel=1e-3)


def test_wide_layers_beside_narrow_ones_waste_nothing():
    sliding, full = GPT_OSS.layers[:2]
    model = replace(GPT_OSS, layers=(sliding, full._replace(attention=full.attention._replace(kv_heads=4))) * 12)
    capacity = capacity_of(model, replica_of(), 16_000)
    request_bytes = 12 * 2 * 64 * 2 * (4 * 16_000 + 8 * (128 + 16))
    assert capacity.max_concurrency == pytest.approx(capacity.kv_cache_bytes / request_bytes, abs=1)


def test_only_an_engine_that_frees_windows_gains_by_them():
    held = {name: capacity_of(GPT_OSS, replica_of(name, quant="mxfp4"), 32_000) for name in ENGINES[3::2]}
    whole_bytes = 24 * 2 * 8 * 64 * 2 * 32_000
    gains = [each.max_concurrency * whole_bytes / each.kv_cache_bytes for each in held.values()]
    assert gains == pytest.approx([2, 2 / 1.8, 1], rel=0.04)


def test_each_fraction_means_what_its_engine_means():
    def cache(engine, fraction):
        return capacity_of(LLAMA_8B, replica_of(engine, memory_fraction=fraction), 1000)

    total, old = find_gpu("h100-sxm").usable_bytes, cache("vllm 0.19", 0.8)
    assert old.kv_cache_bytes - cache("vllm 0.19", 0.4).kv_cache_bytes == pytest.approx(0.4 * total)
    assert old.kv_cache_bytes - cache("vllm 0.20", 0.8).kv_cache_bytes == pytest.approx(old.graph_bytes)
    assert cache("trtllm 1.2", 0.8).kv_cache_bytes == pytest.approx(2 * cache("trtllm 1.2", 0.4).kv_cache_bytes)
    static = cache("sglang 0.5", 0.8)
    assert static.kv_cache_bytes + static.weight_bytes == pytest.approx(0.8 * total, rel=0.01)
    new = cache("vllm 0.35", None)
    used = new.weight_bytes + new.peak_bytes + new.graph_bytes + new.other_bytes + new.kv_cache_bytes
    assert total - used == pytest.approx(0.75 * new.peak_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("engine", "gpu", "expected"),
    [
        ("vllm 0.19", "a100-sxm-80gb", (2048, 256, 0.9)),
        ("vllm 0.21", "b200", (8192, 1024, 0.92)),
        ("vllm 0.35", "b200", (16_384, 1024, 1)),
        ("sglang 0.5", "h100-sxm", (8192, 2048, round(1 - (512 + 12_288 + 512 + 128) / (79.1 * 1024), 3))),
        ("trtllm 1.0", "l40s", (8192, 2048, 0.9)),
    ],
)
def test_defaults_follow_the_card_and_the_release(engine, gpu, expected):
    assert capacity_of(LLAMA_8B, replica_of(engine, gpu), 1000).settings == (131_072, *expected)


def test_a_tied_embedding_is_on_both_ends_of_a_pipeline():
    def total_bytes(model, pipeline):
        return sum(stage.weight_bytes for stage in loaded_stages(model, replica_of(pipeline=pipeline)))

    tied = replace(LLAMA_8B, is_tied=True)
    assert total_bytes(LLAMA_8B, 1) - total_bytes(tied, 1) == 2 * 128_256 * 4096
    assert total_bytes(LLAMA_8B, 2) == total_bytes(tied, 2)


def test_mxfp4_experts_are_padded():
    assert loaded_stages(GPT_OSS, replica_of(gpu="rtx-4090", quant="mxfp4"))[0].weight_bytes / GIB == pytest.approx(
        13.72, abs=0.05
    )


def test_the_longest_context_is_the_last_that_starts():
    def pinned(tokens):
        return replica_of(
            gpu="rtx-4090", max_model_len=tokens, max_seqs=64, max_batched_tokens=512, memory_fraction=0.9
        )

    def with_context(tokens):
        return capacity_of(LLAMA_8B, pinned(tokens), 1000)

    longest = with_context(None).longest_context_tokens
    assert [with_context(tokens).starts for tokens in (None, longest + 1, longest)] == [False, False, True]
    assert "may not start" in with_context(longest).warnings[0]
    with pytest.raises(DoesNotStart, match=f"Lower --max-model-len to {longest:,}"):
        startable(LLAMA_8B, pinned(longest + 1), 1000)


@pytest.mark.parametrize(
    ("model", "replica", "changed"),
    [
        (LLAMA_8B, replica_of(), set()),
        (LLAMA_8B, replica_of(gpu="rtx-4090"), {"max_model_len"}),
        (LLAMA_70B, replica_of("sglang 0.5", tensor=2), {"memory_fraction"}),
        (NEMOTRON, replica_of("trtllm 1.2"), {"max_seqs"}),
        (
            DEEPSEEK,
            replica_of("sglang 0.5", "h200-sxm", 8, quant="fp8", max_batched_tokens=32_768),
            {"memory_fraction"},
        ),
    ],
)
def test_only_what_must_change_does(model, replica, changed):
    found = startable(model, replica, 8000).settings
    assert {name for name in Settings._fields if getattr(found, name) != getattr(replica.settings, name)} == changed


@pytest.mark.parametrize("tokens", range(1500, 4000, 350))
def test_batching_is_not_given_up_for_a_few_megabytes(tokens):
    tight = replica_of("vllm 0.35", "rtx-4090", pipeline=2, quant="int4")
    assert startable(LLAMA_70B, tight, tokens).settings.max_seqs >= 8


def test_a_prompt_must_fit_in_one_step_of_an_engine_that_does_not_chunk():
    assert startable(LLAMA_8B, replica_of("trtllm 1.0"), 22_000, 20_000).settings.max_batched_tokens >= 20_000
    assert startable(LLAMA_8B, replica_of("trtllm 1.0"), 22_000, 2000).settings == Settings()


@pytest.mark.parametrize("engine", ["vllm 0.19", "sglang 0.5"])
def test_what_lies_outside_the_fraction_must_fit_too(engine):
    with pytest.raises(DoesNotStart, match="Lower --memory-fraction"):
        startable(LLAMA_8B, replica_of(engine, memory_fraction=1.0), 1000)


def test_a_refusal_says_how_much_is_missing():
    with pytest.raises(DoesNotStart, match="131 GiB of weights, each GPU lacks") as raised:
        startable(LLAMA_70B, replica_of("vllm 0.35"), 1000)
    assert 131.4 - 79.1 < pickle.loads(pickle.dumps(raised.value)).missing_bytes / GIB < 62


@pytest.mark.parametrize(
    ("limits", "tokens", "message"),
    [
        ({"max_model_len": 500}, 1000, "--max-model-len is 500"),
        ({}, 200_000, "allows 131,072 tokens"),
        ({"max_model_len": 200_000}, 1000, "Lower --max-model-len"),
        ({"max_batched_tokens": 64, "max_seqs": 128}, 1000, "below --max-seqs"),
    ],
)
def test_settings_that_vllm_refuses_are_refused(limits, tokens, message):
    with pytest.raises(WorkloadError, match=message):
        startable(LLAMA_8B, replica_of(**limits), tokens)


def test_quantizing_on_loading_may_need_room_for_the_whole_weights():
    assert can_quantize_on_loading(LLAMA_70B, replica_of("vllm 0.35", quant="fp8"))
    assert can_quantize_on_loading(LLAMA_8B, replica_of("sglang 1.0", quant="fp8"))
    assert not can_quantize_on_loading(LLAMA_70B, replica_of("sglang 1.0", quant="fp8"))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(SERVED_MODELS),
    st.builds(
        replica_of,
        st.sampled_from(ENGINES),
        st.sampled_from(("l4", "rtx-5090", "l40s", "h100-sxm", "b200", "mi300x")),
        st.sampled_from((1, 2, 4, 8)),
        st.integers(1, 3),
        st.sampled_from((None, "fp8", "int4")),
        st.booleans(),
        max_seqs=st.none() | st.integers(1, 512),
        max_batched_tokens=st.none() | st.integers(512, 20_000),
        memory_fraction=st.none() | st.floats(0.3, 1),
    ),
    st.integers(2, 40_000),
)
def test_a_replica_that_starts_keeps_its_pins_and_fits_its_card(model, replica, tokens):
    try:
        started = startable(model, replica, tokens)
    except WorkloadError as error:
        assert getattr(error, "missing_bytes", 1) > 0
        return
    assert all(pinned in (None, found) for pinned, found in zip(replica.settings, started.settings, strict=True))
    capacity = capacity_of(model, started, tokens)
    assert capacity.starts and capacity.max_concurrency >= 1 and capacity.longest_context_tokens >= tokens
    used = capacity.weight_bytes + capacity.peak_bytes + capacity.graph_bytes + capacity.other_bytes
    is_warned = any("out of memory" in warning for warning in capacity.warnings)
    assert used + capacity.kv_cache_bytes <= replica.gpu.usable_bytes or is_warned
    assert capacity_of(model, started, 2 * tokens).max_concurrency <= capacity.max_concurrency
