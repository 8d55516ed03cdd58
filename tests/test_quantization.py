"""What each quantization method converts, against arithmetic and the libraries' own code."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers
from small_models import Net, linear
from transformers.quantizers.quantizers_utils import should_convert_module

import dryfit
from dryfit._ir.verify import verify_trace
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import ModelSession
from dryfit._transform.program import as_stored
from dryfit._transform.quantizers import patterns

WIDTH, INNER, VOCAB, EXPERTS = 256, 512, 128, 4
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCAB,
}
ROUTED = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
MIXTRAL = LLAMA | ROUTED | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
GPT_OSS = LLAMA | ROUTED | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "head_dim": 64}
ATTENTION, MLP, HEAD = 4 * WIDTH * WIDTH, 3 * WIDTH * INNER, VOCAB * WIDTH
GROUPED = (4 + 20 / 128) / 8  # bytes a weight
ATTENTION_INDEXES, MLP_INDEXES = 4 * 4 * WIDTH, 4 * (2 * WIDTH + INNER)  # GPTQ's g_idx
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
COMPRESSED = {"quant_method": "compressed-tensors", "ignore": ["lm_head"]}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Traces of unquantized models, by name."""
    folder, made = tmp_path_factory.mktemp("traces"), {}
    for name, config, options in [
        ("llama", LLAMA, {"mode": "infer"}),
        ("mixtral", MIXTRAL, {"mode": "infer"}),
        ("two mixtral blocks", MIXTRAL | {"num_hidden_layers": 2}, {"mode": "infer"}),
        ("gpt-oss", GPT_OSS, {"mode": "infer"}),
        ("gpt-oss lora", GPT_OSS, {"lora": 4, "lora_targets": "q_proj"}),
    ]:
        (folder / "model.json").write_text(json.dumps(config))
        made[name] = dryfit.trace(folder / "model.json", seq=16, **options)
    return made


def stating(trace, settings):
    """Return the trace that a checkpoint with these settings would have given."""
    models = [model | {"quantization": settings} for model in trace.facts["pretrained_models"]]
    return replace(trace, facts={**trace.facts, "pretrained_models": models})


def saved_bytes(trace, **options):
    """Return how much smaller the weights are than they were traced, and the warnings."""
    session = ModelSession(trace, None, None, None, options)
    stored = as_stored(session.trace(session.workload))
    verify_trace(stored)
    saved = sum(p.spec.nbytes - stored.storages[p.storage].nbytes for p in stored.parameters)
    return saved, " ".join(stored.warnings)


def folder_of(folder, config, **side_files):
    for name, content in {"config": config, **side_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("settings", "converted", "nbytes"),
    [
        (GPTQ, ATTENTION + MLP, (ATTENTION + MLP) * GROUPED + ATTENTION_INDEXES + MLP_INDEXES),
        (GPTQ | {"dynamic": {r"-:.*\.mlp\..*": {}}}, ATTENTION, ATTENTION * GROUPED + ATTENTION_INDEXES),
        (
            GPTQ | {"dynamic": {"+:.*proj": {"bits": 8, "group_size": 32}, "-:.*mlp": {}}},
            ATTENTION,
            ATTENTION * (8 + 24 / 32) / 8 + ATTENTION_INDEXES,
        ),
        (
            GPTQ | {"group_size": -1, "lm_head": True, "modules_in_block_to_quantize": [["mlp.down_proj"]]},
            WIDTH * INNER + HEAD,
            (WIDTH * INNER + HEAD) / 2 + (WIDTH + VOCAB) * 2.5 + 4 * (INNER + WIDTH),
        ),
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, MLP, MLP * GROUPED),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.0"]}, HEAD, HEAD * 4.5 / 8),
        ({"quant_method": "fp8", "ignored_layers": ["lm_head", "*.mlp.*"]}, ATTENTION, ATTENTION + 4 * 16),
        ({"quant_method": "fbgemm_fp8"}, ATTENTION + MLP, ATTENTION + MLP + 4 * (5 * WIDTH + 2 * INNER)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, MLP, MLP * 4.5 / 8),
        (
            COMPRESSED | {"config_groups": {"a": {"targets": ["re:.*mlp"], "weights": INT4}}},
            MLP,
            2 * MLP + 2 * MLP / 128,
        ),
    ],
)
def test_a_checkpoints_settings_decide_the_layers_and_their_bytes(traces, settings, converted, nbytes):
    assert saved_bytes(stating(traces["llama"], settings))[0] == 2 * converted - nbytes


@pytest.mark.parametrize(
    ("quant", "nbytes"),
    [("nf4", ATTENTION * 4.5 / 8), ("awq", ATTENTION * GROUPED), ("gptq", ATTENTION * GROUPED + ATTENTION_INDEXES)],
)
def test_stacked_experts_stay_whole_with_a_warning(traces, quant, nbytes):
    saved, warnings = saved_bytes(traces["mixtral"], quant=quant)
    assert saved == 2 * ATTENTION - nbytes
    assert f"{quant} leaves experts" in warnings


def test_fp8_packs_experts_only_on_a_card_that_has_it(traces):
    checkpoint, converted = stating(traces["mixtral"], {"quant_method": "fp8"}), ATTENTION + EXPERTS * MLP
    assert saved_bytes(checkpoint) == (converted - 4 * converted / 128**2, "")
    dense = stating(traces["llama"], {"quant_method": "fp8"})
    predictor = Predictor(session := ModelSession(dense, None, None, None, {}))
    peaks = [predictor.footprint(session.workload.replace(gpu=gpu)).peak_allocated_bytes for gpu in ("l4", "a10")]
    assert peaks[1] - peaks[0] == pytest.approx(ATTENTION + MLP, rel=0.05)
    assert "no fp8 units" in saved_bytes(dense, gpu="a10")[1]


def test_mxfp4_packs_only_experts_and_is_expanded_to_train(traces):
    settings = {"quant_method": "mxfp4"}
    assert saved_bytes(stating(traces["gpt-oss"], settings))[0] == EXPERTS * MLP * (2 - 4.25 / 8)
    saved, warnings = saved_bytes(stating(traces["gpt-oss lora"], settings))
    assert saved == 0
    assert "Mxfp4Config(dequantize=True)" in warnings


@pytest.mark.parametrize("parallel", ["tensor", "fsdp"])
def test_packed_experts_are_divided_among_gpus(traces, parallel):
    both = traces["two mixtral blocks"], stating(traces["two mixtral blocks"], {"quant_method": "fp8"})
    plain, packed = (dryfit.memory(trace, gpus=2, parallel=parallel) for trace in both)
    least = [min(point.contents.weights for point in result.timeline) for result in (plain, packed)]
    assert least[0] - least[1] == pytest.approx(ATTENTION + EXPERTS * MLP, rel=0.01)


def test_fsdp_does_not_shard_gptqs_buffers(traces):
    result = dryfit.memory(traces["llama"], quant="gptq", gpus=8, parallel="fsdp")
    assert min(point.contents.weights for point in result.timeline) > (ATTENTION + MLP) * GROUPED


def test_fsdp_shards_bitsandbytes_codes_and_not_its_scales(traces):
    whole, sharded = (
        sum(part.frozen_bytes for part in dryfit.memory(traces["llama"], **options).weights_by_module)
        for options in ({"quant": "nf4"}, {"quant": "nf4", "parallel": "fsdp=2"})
    )
    scale_bytes = 4 * (ATTENTION + MLP) // 64
    assert sharded == (whole - scale_bytes) // 2 + scale_bytes


def test_decoding_reads_packed_experts_in_place(config_file):
    large = config_file(MIXTRAL | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32})
    plain, packed = (
        {row.name: row.seconds for row in dryfit.profile(large, seq=1, gpu="h100-sxm", quant=quant).operators}
        for quant in (None, "fp8")
    )
    reading_seconds = 2 * 3 * 4096 * 14336 / 3.35e12  # two experts, at a byte a weight
    assert reading_seconds < packed["aten.bmm"] + packed.get("aten.index", 0) < plain["aten.index"] / 2


def test_a_mixed_modelopt_side_file_names_each_expert(tmp_path):
    experts = {f"model.layers.0.block_sparse_moe.experts.{n}.w1": {"quant_algo": "NVFP4"} for n in range(EXPERTS)}
    layers = experts | {"model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
    side = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    result = dryfit.profile(folder_of(tmp_path, MIXTRAL, hf_quant_config=side), seq=16)
    assert 2 * result.params - result.param_bytes == EXPERTS * MLP * (2 - 4.5 / 8) + WIDTH * WIDTH - 4


def test_awqs_side_file_is_read_and_a_damaged_one_is_named(tmp_path):
    result = dryfit.profile(folder_of(tmp_path, LLAMA, quant_config={"w_bit": 4, "q_group_size": 64}), seq=16)
    assert 2 * result.params - result.param_bytes == (ATTENTION + MLP) * (2 - (4 + 20 / 64) / 8)
    with pytest.raises(dryfit.DryfitError, match=r"cannot train .* quant_config\.json"):
        dryfit.plan(tmp_path, lora=4, seq=16, gpu="l4", emit=tmp_path / "job")
    with pytest.raises(dryfit.DryfitError, match=r"hf_quant_config\.json has no"):
        dryfit.profile(folder_of(tmp_path, LLAMA, hf_quant_config={"quantization": 4}), seq=16)


def test_quant_does_not_override_a_checkpoint_of_its_own_method(traces):
    checkpoint = stating(traces["llama"], GPTQ | {"bits": 8})
    assert saved_bytes(checkpoint, quant="gptq") == saved_bytes(checkpoint)
    saved, warnings = saved_bytes(checkpoint, quant="nf4")
    assert saved == (ATTENTION + MLP) * (2 - 4.5 / 8)
    assert "quantized with gptq already" in warnings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "modelopt", "quant_algo": "FP3"}, "FP3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "cannot be used"),
        (GPTQ | {"dynamic": {"-:((a{999}){999}){999}": {}}}, "repeats too often"),
        (GPTQ | {"dynamic": {r"-:(.|..?|.)*(.|.)*\1\2\d{3}": {}}}, "too long"),
    ],
)
def test_settings_that_cannot_be_followed_give_full_size_and_say_why(traces, monkeypatch, settings, cause):
    monkeypatch.setattr(patterns, "MATCHING_SECONDS", 0.05)
    saved, warnings = saved_bytes(stating(traces["llama"], settings))
    assert saved == 0
    assert cause in warnings


def test_a_trace_of_the_first_release_is_still_quantized(traces):
    old = replace(traces["llama"], facts={"quantization": {"quant_method": "awq"}})
    assert saved_bytes(old)[0] == (ATTENTION + MLP) * (2 - GROUPED)
    with pytest.raises(dryfit.DryfitError, match="damaged"):
        saved_bytes(replace(old, facts={"pretrained_models": [{"name": 3}]}))


def test_skip_lists_match_as_in_transformers():
    names = ["lm_head", "model.layers.1.mlp.gate", "model.layers.11.mlp.gate_proj", "model.visual.fc1"]
    entries = ["lm_head", "model.layers.1", "model.layers.1.", "gate", "visual", "c1", "model.*.mlp.gate", "a|model"]
    for entry in entries:
        skips = patterns.SkipList([entry], patterns.Matcher(), by_prefix=not should_convert_module("ab", ["a"]))
        assert [name not in skips for name in names] == [should_convert_module(name, [entry]) for name in names]


def test_only_plain_linear_modules_of_a_users_model_are_converted():
    class Own(torch.nn.Linear):
        pass

    parts = {"plain": linear(64, 64), "own": Own(64, 256), "bare": torch.nn.Parameter(torch.ones(256, 64))}
    model = Net(lambda self, x: self.own(self.plain(x)) @ self.bare, unused=linear(64, 64), **parts)
    result = dryfit.profile(model, args=(torch.ones(2, 64),), quant="nf4")
    assert 4 * result.params - result.param_bytes == 2 * 64 * 64 * (4 - 4.5 / 8)
    assert "most of the model unquantized" in " ".join(result.warnings)


def test_blocks_that_are_quantized_differently_are_not_folded(config_file):
    settings = GPTQ | {"dynamic": {r"-:model\.layers\.5\.": {}}}
    model = config_file(LLAMA | {"num_hidden_layers": 7, "quantization_config": settings})
    session = ModelSession(model, None, None, None, {"mode": "infer", "seq": 8, "gpu": "l4"})
    whole = predict(session.trace(session.workload), session.gpu(session.workload))
    assert Predictor(session).footprint(session.workload) == whole.footprint()


def test_qlora_says_what_pefts_upcast_would_add_and_amp_counts_it(config_file):
    model, options = config_file(LLAMA), {"seq": 64, "lora": 4, "quant": "nf4"}
    plain, upcast = (dryfit.memory(model, precision=precision, **options) for precision in ("bf16", "amp-bf16"))
    assert any("prepare_model_for_kbit_training" in note and "128.0 KiB" in note for note in plain.assumptions)
    assert upcast.breakdown.weights - plain.breakdown.weights == pytest.approx(4 * HEAD, rel=0.02)
    shapes = [
        op.kernel.inputs[0] for op in dryfit.trace(model, precision="amp-bf16", **options).ops if op.kernel.inputs
    ]
    assert any(spec.dtype == "float32" and math.prod(spec.shape) == 64 * INNER for spec in shapes)


def test_int8_keeps_each_layers_input_for_backward(config_file):
    def activations(quant):
        result = dryfit.memory(config_file(LLAMA), seq=64, lora=4, quant=quant)
        return max(point.contents.activations for point in result.timeline)

    # The inputs of the MLP's layers. Attention keeps o_proj's anyway, and the first layers need no gradient.
    assert activations("int8") - activations("nf4") == 2 * 64 * (WIDTH + INNER)


def test_the_weights_are_those_that_bitsandbytes_loads(tmp_path):
    """T5 keeps one linear layer of each block in fp32, and ties its head."""
    config = transformers.T5Config(d_model=64, d_ff=128, d_kv=16, num_layers=1, vocab_size=64, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    real = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, quantization_config=quantization)
    scales = [parameter.quant_state.absmax for parameter in real.parameters() if hasattr(parameter, "quant_state")]
    expected = sum(tensor.nbytes for tensor in (*real.parameters(), *scales))
    assert dryfit.profile(tmp_path, seq=8, quant="nf4").param_bytes == expected
    assert dryfit.profile(real, seq=8).param_bytes == expected


@pytest.mark.parametrize(
    "quant, settings", [("nf4", "load_in_4bit=True, bnb_4bit_compute_dtype='bfloat16'"), ("int8", "load_in_8bit=True")]
)
def test_a_factory_that_quantizes_costs_what_its_folder_does(tmp_path, quant, settings):
    transformers.LlamaForCausalLM._from_config(transformers.AutoConfig.for_model(**LLAMA)).save_pretrained(tmp_path)
    (tmp_path / "load.py").write_text(
        "from transformers import AutoModelForCausalLM, BitsAndBytesConfig\n"
        f"def build(): return AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}, "
        f"quantization_config=BitsAndBytesConfig({settings}))"
    )
    built = dryfit.memory(f"{tmp_path}/load.py:build", seq=64, lora=4)
    assert built.peak_allocated_bytes == dryfit.memory(tmp_path, seq=64, lora=4, quant=quant).peak_allocated_bytes
    assert not built.warnings and "real tensors" not in " ".join(built.assumptions)


def test_a_factory_loads_a_quantized_checkpoint_without_its_library(tmp_path):
    folder_of(tmp_path, LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}})
    (tmp_path / "load.py").write_text(
        f"import transformers\ndef build(): return transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    )
    built = dryfit.profile(f"{tmp_path}/load.py:build", seq=8)
    assert built.param_bytes == dryfit.profile(tmp_path, seq=8).param_bytes < 2 * built.params


def test_bitsandbytes_layers_in_a_module_of_ones_own():
    import bitsandbytes

    narrow = bitsandbytes.nn.Linear4bit(64, 128, bias=False, compress_statistics=False)
    wide = bitsandbytes.nn.Linear8bitLt(128, 32, bias=False, has_fp16_weights=False)
    model = torch.nn.Sequential(narrow, wide, torch.nn.Linear(32, 4, bias=False)).to("cpu")
    result = dryfit.profile(model, args=(torch.randn(2, 64),))
    assert result.param_bytes == 64 * 128 * 4.5 / 8 + (128 * 32 + 4 * 32) + 4 * 32 * 4
    assert result.forward_flops == 2 * 2 * (64 * 128 + 128 * 32 + 32 * 4)
    as_int8 = dryfit.profile(model[:2], args=(torch.randn(2, 64),), quant="int8")
    assert as_int8.param_bytes == (64 + 4) * 128 + (128 + 4) * 32
    assert model[0] is narrow and model[1] is wide


def test_a_layer_that_the_checkpoint_holds_whole_is_counted_whole(tmp_path):
    transformers.LlamaForCausalLM._from_config(transformers.AutoConfig.for_model(**LLAMA)).save_pretrained(tmp_path)
    skipping = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_storage="bfloat16", llm_int8_skip_modules=["lm_head", "down_proj"]
    )
    transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=skipping).save_pretrained(
        tmp_path / "q"
    )
    result = dryfit.profile(folder_of(tmp_path / "q", LLAMA | {"quantization_config": {"load_in_4bit": True}}), seq=8)
    assert 2 * result.params - result.param_bytes == (ATTENTION + 2 * WIDTH * INNER) * (2 - 4.5 / 8)
    assert not result.warnings
