"""Engines' releases, sharding, the formats of weights and caches, and what is refused."""

from dataclasses import replace

import pytest
from served_models import DEEPSEEK, GPT_OSS, LLAMA_8B, NEMOTRON, QWEN3_MOE

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._serving.engines import engine_of, release_warnings
from dryfit._serving.formats import FP4, FP8, cache_bytes_per_token, checkpoint_quant, weight_format, with_default_cache
from dryfit._serving.replica import Replica
from dryfit._serving.sharding import local_head, local_layer, stages
from dryfit._serving.support import check_runs

BF16 = "bfloat16"
SPARSE = DEEPSEEK.layers[0].attention._replace(selected_tokens=2048, index_heads=64, index_size=128)
SPARSE_MODEL = replace(DEEPSEEK, layers=(DEEPSEEK.layers[0]._replace(attention=SPARSE),))
FP8_CACHE = {"num_bits": 8, "type": "float"}


def replica_of(engine="vllm", gpu="h100-sxm", version=None, **fields):
    return Replica(engine_of(engine, version), find_gpu(gpu), **fields)


def stating(model=LLAMA_8B, **quantization):
    return replace(model, quantization=quantization)


def compressed(weights, inputs=None, model=LLAMA_8B, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return stating(model, quant_method="compressed-tensors", config_groups={"group_0": group}, **others)


def test_releases_are_read_as_numbers():
    assert engine_of("vllm", "v0.9.1rc2").version < engine_of("vllm", "0.10").version < engine_of("vllm").version
    assert not release_warnings(engine_of("trtllm", "0.12")) and not release_warnings(engine_of("vllm", "0.36"))
    assert "newer" in release_warnings(engine_of("vllm", "1.4"))[0]
    assert "older" in release_warnings(engine_of("sglang", "0.2"))[0]


@pytest.mark.parametrize(("name", "version"), [("vlm", None), ("vllm", "nightly"), ("vllm", ""), ("vllm", "19")])
def test_an_unknown_engine_or_release_is_refused(name, version):
    with pytest.raises(WorkloadError, match=r"Did you mean vllm|such as 0\.35"):
        engine_of(name, version)


@pytest.mark.parametrize(
    ("engine", "lengths"), [("vllm", [6, 6, 7, 7, 6]), ("sglang", [6, 6, 6, 7, 7]), ("trtllm", [7, 7, 6, 6, 6])]
)
def test_each_engine_deals_the_layers_left_over_its_own_way(engine, lengths):
    assert list(map(len, stages(LLAMA_8B, replica_of(engine, pipeline=5)))) == lengths


def test_a_rank_has_its_share_of_heads_and_experts():
    layer = local_layer(QWEN3_MOE.layers[0], replica_of(tensor=8, expert=4))
    assert [each[1:3] for each in layer.projections] == [(2048, (4 + 2) * 128), (4 * 128, 2048), (2048, 128)]
    assert layer.experts == (32, 8, 2048, 768, 384)
    odd = replace(LLAMA_8B, head=LLAMA_8B.head._replace(outputs=50_257))
    assert local_head(odd, replica_of(tensor=2)).outputs == 50_304 // 2


@pytest.mark.parametrize(
    ("model", "quant", "bits", "dtype"),
    [
        (stating(quant_method="awq", bits=4, group_size=64), "int4", 4 + 20 / 64, BF16),
        (stating(quant_method="fp8"), "fp8", 8, FP8),
        (stating(quant_method="modelopt", quant_algo="NVFP4"), "nvfp4", 4.5, BF16),
        (compressed({"num_bits": 8, "type": "float"}), "fp8", 8, BF16),
        (compressed({"num_bits": 8, "type": "int"}, {"num_bits": 8}), "int8", 8, "int8"),
        (compressed({"num_bits": 4, "group_size": 32}, ignore=[r"re:model\.layers\.[0-7]\."]), "int4", 7.375, BF16),
    ],
)
def test_a_checkpoints_own_format_is_read(model, quant, bits, dtype):
    assert checkpoint_quant(model) == quant
    assert weight_format("mlp", model, replica_of()) == (pytest.approx(bits, abs=1e-3), dtype, quant)
    assert weight_format("head", model, replica_of()) == (16, BF16, None)


def test_an_ignore_list_leaves_parts_whole_unless_another_format_is_asked_for():
    model = compressed({"num_bits": 4, "group_size": 32}, model=QWEN3_MOE, ignore=["re:.*attention"])
    assert [weight_format(part, model, replica_of(quant="int4")).bits for part in ("attention", "experts")] == [16, 4.5]
    assert weight_format("attention", model, replica_of(quant="fp8")).bits == 8


def test_four_bit_floats_leave_a_mixtures_attention_whole():
    assert [weight_format(part, GPT_OSS, replica_of(quant="mxfp4")).bits for part in ("attention", "experts")] == [
        16,
        4.25,
    ]
    assert weight_format("attention", LLAMA_8B, replica_of(gpu="b200", quant="nvfp4")) == (4.5, FP4, "nvfp4")
    assert weight_format("attention", LLAMA_8B, replica_of(gpu="a100-sxm-80gb", quant="fp8")) == (8, BF16, "fp8")


@pytest.mark.parametrize(
    ("model", "replica", "is_fp8"),
    [
        (LLAMA_8B, replica_of(quant="fp8"), False),
        (LLAMA_8B, replica_of("trtllm", quant="fp8"), True),
        (LLAMA_8B, replica_of(gpu="b200", quant="nvfp4"), True),
        (LLAMA_8B, replica_of(gpu="t4", quant="nvfp4"), False),
        (stating(quant_method="fp8"), replica_of("trtllm", quant="fp8"), False),
        (stating(quant_method="modelopt", quant_algo="FP8", kv_cache_quant_algo="FP8"), replica_of("sglang"), True),
        (compressed(FP8_CACHE, kv_cache_scheme=FP8_CACHE), replica_of(), True),
        (compressed(FP8_CACHE, kv_cache_scheme=FP8_CACHE), replica_of("sglang"), False),
        (SPARSE_MODEL, replica_of("sglang", "b200"), True),
        (SPARSE_MODEL, replica_of("sglang"), False),
    ],
)
def test_a_cache_that_is_fp8_unasked_is_stated(model, replica, is_fp8):
    found, assumptions = with_default_cache(model, replica)
    assert found.has_fp8_cache == bool(assumptions) == is_fp8


def test_a_sparse_layer_caches_its_index_too():
    assert cache_bytes_per_token(SPARSE, replica_of()) == 2 * 576 + 132
    assert cache_bytes_per_token(SPARSE, replica_of(has_fp8_cache=True)) == 656 + 132


@pytest.mark.parametrize(
    ("model", "replica", "message"),
    [
        (LLAMA_8B, replica_of(tensor=3), "32 attention heads of Llama-3.1-8B. Use tensor=2"),
        (NEMOTRON, replica_of(tensor=10), "tensor=10"),
        (LLAMA_8B, replica_of(pipeline=33), "32 layers"),
        (LLAMA_8B, replica_of(tensor=2, expert=2), "no experts"),
        (QWEN3_MOE, replica_of(tensor=2, expert=4), "tensor=4,expert=4"),
        (LLAMA_8B, replica_of("trtllm", "mi300x"), "NVIDIA's GPUs only"),
        (LLAMA_8B, replica_of(gpu="v100-sxm2-32gb", dtype="float16"), "--engine-version 0.19"),
        (LLAMA_8B, replica_of(gpu="t4"), "no bf16"),
        (LLAMA_8B, replica_of(gpu="t4", dtype="float16", has_fp8_cache=True), "fp8 cache"),
        (LLAMA_8B, replica_of("trtllm", quant="nvfp4"), "10.0 for nvfp4"),
        (LLAMA_8B, replica_of(gpu="mi300x", quant="nvfp4"), "no nvfp4 kernels"),
        (LLAMA_8B, replica_of(gpu="b200", quant="int8"), "no int8 kernels"),
        (GPT_OSS, replica_of(version="0.9", quant="mxfp4"), "vLLM 0.10 or later"),
        (SPARSE_MODEL, replica_of(gpu="a100-sxm-80gb"), "sparse attention"),
        (replace(LLAMA_8B, model_type="gemma2"), replica_of(dtype="float16"), "overflow"),
        (
            stating(QWEN3_MOE, quant_method="fp8", weight_block_size=[128, 128]),
            replica_of("sglang", tensor=4),
            "expert=4",
        ),
        (stating(quant_method="hqq"), replica_of(), "quantized with hqq"),
        (stating(load_in_4bit=True), replica_of(), "quantized with bitsandbytes"),
        (stating(quant_method="gptq", bits=3), replica_of(), "3 bits"),
        (stating(quant_method="gptq", bits="many"), replica_of(), "gptq settings cannot be used"),
        (compressed(FP8_CACHE, ignore=["re:("]), replica_of(), "cannot be used"),
    ],
)
def test_what_cannot_run_is_refused_by_name(model, replica, message):
    with pytest.raises(WorkloadError, match=message):
        check_runs(model, replica)


def test_one_scale_for_each_tensor_does_not_limit_parallelism():
    model = stating(QWEN3_MOE, quant_method="fp8", activation_scheme="static")
    assert check_runs(model, replica_of("sglang", tensor=4)) is None
