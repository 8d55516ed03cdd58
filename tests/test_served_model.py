"""Reading a trace as an engine's layers, against models written out from their papers and against real caches."""

import json
from dataclasses import replace

import pytest
import served_models
import torch
import transformers

import dryfit
from dryfit._base.errors import ModelError, WorkloadError
from dryfit._predict.session import ModelSession
from dryfit._serving.model.read import served_model
from dryfit._serving.model.served_model import Attention, Experts

# What differs from transformers' defaults.
LLAMA_8B = {"model_type": "llama", "intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256}
DEEPSEEK = {"model_type": "deepseek_v3"}
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-*",
    "hidden_size": 4480,
    "intermediate_size": 15_680,
    "num_attention_heads": 40,
    "mamba_head_dim": 80,
    "mamba_ssm_cache_dtype": "bfloat16",
}
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "vocab_size": 320,
    "pad_token_id": 0,
}
PROMPT = torch.full((1, 9), 5)


def read(model, **options):
    return served_model(ModelSession(model, None, None, None, options))


@pytest.fixture
def served(config_file):
    def of(settings):
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            pytest.skip("This transformers does not have the model")
        return read(config_file(settings))

    return of


def built(settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))


def sizes(layer):
    """A layer without its modules' names, and without the figures that the written models only approximate."""
    projections = sorted(projection._replace(names=()) for projection in layer.projections)
    return layer._replace(projections=projections, elementwise=(), state=layer.state and layer.state[:4])


@pytest.mark.parametrize(
    ("settings", "written"),
    [(LLAMA_8B, served_models.LLAMA_8B), (DEEPSEEK, served_models.DEEPSEEK), (GPT_OSS, served_models.GPT_OSS)],
)
def test_a_folded_trace_gives_the_layers_of_the_paper(served, settings, written):
    model = served(settings)
    assert list(map(sizes, model.layers)) == list(map(sizes, written.layers))
    assert (model.params, model.head[:4], model.dtype) == (written.params, written.head[:4], "bfloat16")
    for layer, expected in zip(model.layers, written.layers, strict=True):
        traffic = [sum(kernel.elements for kernel in each.elementwise) for each in (layer, expected)]
        assert traffic[1] <= traffic[0] <= 2 * traffic[1]  # latent attention also joins its queries' parts


def test_the_written_models_have_the_published_parameters():
    published = [8_030_261_248, 70_553_706_496, 30_532_122_624, 671_026_404_352, 20_914_757_184, 8_888_227_328]
    assert [model.params for model in served_models.SERVED_MODELS] == published


def test_a_hybrid_has_its_states(served):
    layers, written = served(NEMOTRON).layers, served_models.NEMOTRON.layers
    assert list(map(sizes, layers)) == [sizes(written[index]) for index in (0, 1, 14)]
    assert layers[0].state.scan_flops == pytest.approx(written[0].state.scan_flops, rel=0.02)


def test_the_norms_rotation_and_activation_are_four_kernels(served):
    (layer,) = set(served(TINY).layers)
    assert layer.elementwise == ((4 * 64, False), (2 * (64 + 32), True), (4 * 64, False), (3 * 96, True))
    assert [name.rpartition(".")[2] for name in layer.projections[0].names] == ["q_proj", "k_proj", "v_proj"]


def test_the_first_mamba_reduces_its_scans_inputs_and_keeps_a_state_apart_from_its_convolution(served):
    (layer,) = set(served({"model_type": "mamba", "hidden_size": 64, "num_hidden_layers": 2, "state_size": 4}).layers)
    assert [projection.split for projection in layer.projections] == ["outputs", "inputs", "outputs", "inputs"]
    assert (layer.state.recurrent_elements, layer.state.convolution_elements) == (128 * 4, 128 * 3)


def test_an_indexer_is_whole_on_every_rank(served):
    layer = served({"model_type": "glm_moe_dsa", "num_hidden_layers": 1}).layers[0]
    assert layer.attention == Attention(64, 1, 256, 256, None, False, 576, 64, 2048, 32, 128)
    assert {each.split for each in layer.projections if "indexer" in each.names[0]} == {"none"}


def test_only_the_chosen_experts_run_where_transformers_runs_them_all(served):
    settings = {"model_type": "llama4_text", "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
    chunked, full = served(TINY | settings).layers
    assert chunked.experts == Experts(16, 1, 64, 2 * 96, 96)
    assert (chunked.attention[4:6], full.attention[4:6]) == ((8192, True), (None, False))


def test_layers_that_share_a_cache_add_nothing_to_the_real_one(served):
    settings = TINY | {"model_type": "gemma3n_text", "num_hidden_layers": 3, "num_kv_shared_layers": 1}
    settings |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "laurel_rank": 4}
    settings |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
    model, real = served(settings), built(settings)
    layers = real(PROMPT, use_cache=True).past_key_values.layers
    cached = sum(
        layer.keys.numel() + layer.values.numel() for layer in layers if getattr(layer, "keys", None) is not None
    )
    own = [layer.attention for layer in model.layers if not layer.attention.shares_cache]
    assert sum(each.kv_heads * (each.key_size + each.value_size) for each in own) * PROMPT.numel() == cached
    assert (model.params, model.embedding_params) == (real.num_parameters(), 320 * (64 + 3 * 8))
    assert {layer.all_reduces for layer in model.layers} == {2}


def test_a_tower_is_only_loaded(served):
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 12}
    settings = {"model_type": "llava", "text_config": TINY, "vision_config": vision}
    model, text = served(settings), served(TINY)
    with torch.device("meta"):
        real = transformers.LlavaForConditionalGeneration(transformers.AutoConfig.for_model(**settings))
    assert (model.params, model.params - model.tower_params) == (real.num_parameters(), text.params)
    assert "only loaded" in model.assumptions[0]


def test_a_checkpoints_settings_are_passed_on_or_set_aside(served):
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 32}
    rotary = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    stated = {"quantization_config": quantization, "rope_scaling": rotary, "dtype": "float16"}
    model = served(TINY | stated | {"use_cache": False, "num_beams": 4, "tie_word_embeddings": True})
    assert model.layers == served(TINY).layers
    assert (model.quantization, model.context_tokens, model.dtype, model.is_tied) == (
        quantization,
        8192,
        "float16",
        True,
    )


def test_a_model_is_traced_once(config_file, monkeypatch):
    path = config_file(TINY | {"vocab_size": 321})
    first = read(path)
    monkeypatch.setattr("dryfit._serving.model.read.Traces", None)
    assert read(path) == first


def test_an_adapter_is_served_as_its_base(tmp_path, config_file):
    base = read(config_file(TINY))
    (folder := tmp_path / "adapter").mkdir()
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path), "r": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    model = read(folder)
    assert (model.layers, "merged" in model.assumptions[0]) == (base.layers, True)


def test_a_module_and_a_saved_generation_read_as_their_config_does(config_file):
    settings = TINY | {"model_type": "mistral", "sliding_window": 8}
    path = config_file(settings)
    expected = read(path)
    trace = dryfit.trace(path, mode="generate", batch=3, seq=16, new_tokens=5)
    assert expected.layers[0].attention.window_tokens == 8
    assert read(trace) == expected
    assert replace(read(built(settings)), name=path, dtype="bfloat16") == expected
    with pytest.raises(WorkloadError, match="--mode generate"):
        read(dryfit.trace(path, mode="infer", seq=8))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "t5"}, "an encoder-decoder"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "no language model that generates"),
        ({"model_type": "vit", "num_hidden_layers": 1}, "no language model that generates"),
        (TINY | {"architectures": ["LlamaForSequenceClassification"]}, "no language model that generates"),
        ({"model_type": "openai-gpt", "n_layer": 1}, "for want of a cache"),
        (TINY | {"model_type": "jetmoe", "num_attention_heads": None}, "routes tokens to"),
        ({"model_type": "deepseek_v4", "num_hidden_layers": 1}, "compressed"),
    ],
)
def test_what_no_engine_is_known_to_run_is_refused_by_name(served, settings, reason):
    with pytest.raises(ModelError, match=f"config.json cannot be served: .*{reason}"):
        served({name: value for name, value in settings.items() if value is not None})
