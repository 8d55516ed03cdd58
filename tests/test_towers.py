"""Images and audio in language models, against real runs on inputs that are written out here."""

import json

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import dryfit
from dryfit._capture.sources.load import load_source
from dryfit._capture.values import view_of
from dryfit._models.find_model import find_model
from dryfit._workload.workload import Workload

PLACEHOLDER = 90
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2}
LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "image_token_index": PLACEHOLDER,
    "vision_feature_layer": -1,
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": SIZES | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
}
QWEN = {
    "model_type": "qwen2_vl",
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "image_token_id": PLACEHOLDER,
    "vision_start_token_id": 91,
    "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
}
QWEN_AUDIO = {
    "model_type": "qwen2_audio",
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "audio_token_index": PLACEHOLDER,
    "text_config": TEXT | {"model_type": "qwen2"},
    "audio_config": {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    | {"num_mel_bins": 8, "max_source_positions": 100},
}
BERT = SIZES | {"model_type": "bert", "vocab_size": 100}


@pytest.fixture
def saved(tmp_path):
    def save(config, **side_files):
        for name, content in {"config": config, **side_files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path

    return save


def real_flops(settings, placeholders, shape, **media):
    config = transformers.AutoConfig.for_model(**settings)
    model = getattr(transformers, settings["architectures"][0])._from_config(config, attn_implementation="eager")
    tokens = torch.full(shape, 5)
    tokens[:, :placeholders] = PLACEHOLDER
    if "image_grid_thw" in media:
        media["mm_token_type_ids"] = (tokens == PLACEHOLDER).int()
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, **media)
    return counter.get_total_flops()


def example_of(folder, **options):
    return load_source(find_model(folder), None).example(Workload(model="model", **options)).kwargs


def test_images_run_by_default_and_their_tokens_are_inside_the_sequence(saved):
    one, three = (dryfit.profile(saved(LLAVA), seq=64, batch=2, images=images) for images in (None, 3))
    assert one.forward_flops == real_flops(LLAVA, 16, (2, 64), pixel_values=torch.rand(2, 3, 32, 32))
    assert three.forward_flops == real_flops(LLAVA, 48, (2, 64), pixel_values=torch.rand(6, 3, 32, 32))
    assert (one.workload.image, one.workload.images, one.warnings) == (32, 1, [])


def test_a_tower_of_any_resolution_gets_the_side_that_was_asked_for(saved):
    media = {"pixel_values": torch.rand(2 * 64, 3 * 2 * 14 * 14), "image_grid_thw": torch.tensor([[1, 8, 8]] * 2)}
    got = dryfit.profile(saved(QWEN), seq=32, batch=2, image=112)
    assert got.forward_flops == real_flops(QWEN, 16, (2, 32), **media)


def test_the_processors_file_bounds_an_image_and_the_labels_leave_it_out(saved):
    processor = {"image_processor_type": "Qwen2VLImageProcessorFast", "min_pixels": 784, "max_pixels": 56 * 56}
    inputs = example_of(saved(QWEN, preprocessor_config=processor), seq=32, image=448)
    tokens, labels = (view_of(inputs[name]).evaluate() for name in ("input_ids", "labels"))
    assert (tokens == PLACEHOLDER).sum() == 4
    assert torch.equal(labels == -100, tokens == PLACEHOLDER)


def test_a_processors_file_that_cannot_be_used_is_named(saved):
    unusable = dryfit.profile(saved(LLAVA, preprocessor_config={"size": "large"}), seq=32)
    assert "preprocessor_config.json" in unusable.warnings[0]
    with pytest.raises(dryfit.DryfitError, match=r"preprocessor_config\.json sets size"):
        dryfit.profile(saved(LLAVA, preprocessor_config={"size": {"shortest_edge": 10**6}}), seq=32)


def test_audio_is_cut_into_the_encoders_windows(saved):
    mask = torch.arange(400).view(2, 200) < 300
    media = {"input_features": torch.rand(2, 8, 200), "feature_attention_mask": mask.long()}
    got = dryfit.profile(saved(QWEN_AUDIO), seq=96, audio=3)
    assert got.forward_flops == real_flops(QWEN_AUDIO, 75, (1, 96), **media)


def test_generation_encodes_the_image_once_and_caches_its_tokens(saved):
    result = dryfit.profile(saved(QWEN), mode="generate", seq=32, image=112, new_tokens=8)
    assert next(layer.calls for layer in result.layers if layer.name == "model.visual") == 1
    memory = dryfit.memory(saved(QWEN), mode="generate", seq=32, image=112, new_tokens=8)
    assert max(point.contents.cache for point in memory.timeline) >= (32 + 7) * 2 * 32 * 4


def test_text_alone_has_no_optimizer_state_for_the_tower(saved):
    both, text = (dryfit.memory(saved(LLAVA), seq=32, images=images) for images in (1, 0))
    language_bytes = 4 * (2 * 100 * 32 + 4 * 32 * 32 + 3 * 32 * 64 + 3 * 32)
    assert text.breakdown.optimizer_state == pytest.approx(2 * language_bytes, rel=0.05)
    assert both.breakdown.optimizer_state > 1.5 * text.breakdown.optimizer_state
    assert text.warnings[0].startswith("model.vision_tower (")


def test_a_short_sequence_drops_a_default_image_and_refuses_one_that_was_asked_for(saved):
    reason, idle = dryfit.profile(saved(LLAVA), seq=16).warnings
    assert "at least 17" in reason
    assert "vision_tower" in idle
    with pytest.raises(dryfit.DryfitError, match=r"16 tokens.*at least 17"):
        dryfit.profile(saved(LLAVA), seq=16, image=32)


@pytest.mark.parametrize(
    ("config", "options"), [(BERT, {"audio": 5}), (BERT, {"images": 2}), (LLAVA, {"images": 0, "image": 32})]
)
def test_media_that_a_model_cannot_take_is_refused(saved, config, options):
    with pytest.raises(dryfit.DryfitError, match="Drop"):
        dryfit.profile(saved(config), seq=32, **options)


@pytest.mark.parametrize(("encoder", "decoder"), [(64, 128), (128, 64)])
def test_the_default_length_suits_both_halves_of_an_encoder_decoder(saved, encoder, decoder):
    config = {
        "model_type": "encoder-decoder",
        "encoder": BERT | {"max_position_embeddings": encoder},
        "decoder": BERT | {"max_position_embeddings": decoder, "is_decoder": True, "add_cross_attention": True},
    }
    assert example_of(saved(config))["decoder_input_ids"].shape == (1, 64)
    assert example_of(saved(config), mode="generate", new_tokens=8)["input_ids"].shape == (1, encoder)
