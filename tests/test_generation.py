"""Generation follows the model's generation config, in predictions and in real runs."""

import pytest
import torch
import transformers
from small_models import MINI_LLAMA, MINI_T5, real_model
from torch.utils.flop_counter import FlopCounterMode

import dryfit

TOKEN_BYTES = 2 * 2 * 16 * 4  # layers, keys and values, width, bytes
SEQ, NEW_TOKENS = 32, 9
FLAGS = {"mode": "generate", "seq": SEQ, "new_tokens": NEW_TOKENS}


@pytest.fixture
def folder_with(tmp_path, config_file):
    def write(generation, settings=MINI_LLAMA):
        config_file(settings)
        config_file(generation, "generation_config.json")
        return tmp_path

    return write


def cache_bytes(memory):
    return max(point.contents.cache for point in memory.timeline)


@pytest.mark.parametrize(
    ("generation", "tokens"),
    [
        ({"num_beams": 4, "early_stopping": True, "no_repeat_ngram_size": 3, "eos_token_id": 2}, 4 * 40),
        ({"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "num_return_sequences": 3}, 3 * 40),
        ({"cache_implementation": "static", "max_cache_len": 400}, 400),
        ({"use_cache": False}, 0),
    ],
)
def test_the_cache_holds_every_sequence(folder_with, generation, tokens):
    memory = dryfit.memory(folder_with(generation), gpu="l4", **FLAGS)
    # A growing cache holds one layer's keys twice as it grows.
    assert tokens * TOKEN_BYTES <= cache_bytes(memory) <= 1.3 * tokens * TOKEN_BYTES
    assert memory.warnings == []


def test_an_encoder_decoder_needs_no_start_token(folder_with):
    stated = dryfit.profile(folder_with({"num_beams": 3, "decoder_start_token_id": 1}, MINI_T5), **FLAGS)
    assert dryfit.profile(folder_with({"num_beams": 3}, MINI_T5), **FLAGS).forward_flops == stated.forward_flops


@pytest.mark.parametrize(
    ("settings", "generation"),
    [
        (MINI_T5, {"num_beams": 3, "decoder_start_token_id": 0}),
        (MINI_LLAMA, {"cache_implementation": "static"}),
        (MINI_LLAMA, {"prefill_chunk_size": 8}),
    ],
)
def test_the_work_is_that_of_a_real_generation(folder_with, settings, generation):
    model = real_model(settings | {"attn_implementation": "eager"}).eval()
    model.generation_config = transformers.GenerationConfig(**generation)
    with FlopCounterMode(display=False) as counter:
        model.generate(torch.full((1, SEQ), 5), min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    profile = dryfit.profile(folder_with(generation, settings), attention="eager", **FLAGS)
    assert profile.forward_flops == counter.get_total_flops()


def test_old_configs_hold_the_settings_themselves(config_file):
    path = config_file(MINI_LLAMA | {"num_beams": 2, "max_new_tokens": NEW_TOKENS})
    memory = dryfit.memory(path, gpu="l4", mode="generate", seq=SEQ)
    assert memory.workload.new_tokens == NEW_TOKENS
    assert cache_bytes(memory) >= 2 * 40 * TOKEN_BYTES


def test_what_cannot_be_run_is_named(folder_with):
    generation = {"penalty_alpha": 0.6, "top_k": 4, "cache_implementation": "offloaded", "stop_strings": ["."]}
    memory = dryfit.memory(folder_with(generation), gpu="l4", **FLAGS)
    assert "penalty_alpha=0.6, cache_implementation=offloaded" in memory.warnings[0]
    assert cache_bytes(memory) >= 40 * TOKEN_BYTES


def test_a_real_run_has_the_beams():
    model, rows = real_model(MINI_LLAMA), set()
    model.generation_config.num_beams = 3
    model.lm_head.register_forward_hook(lambda _, __, logits: None if logits.is_meta else rows.add(len(logits)))
    dryfit.bench(model, mode="generate", seq=4, new_tokens=2, device="cpu", time_budget=0.01)
    assert rows == {3}


@pytest.mark.parametrize(
    "text",
    [
        '{"num_beams": 4',
        "[]",
        '{"num_beams": 1e9}',
        '{"cache_implementation": "new"}',
        '{"do_sample": true, "temperature": 0.0}',
    ],
)
def test_a_faulty_file_is_named(folder_with, text):
    (folder := folder_with({})).joinpath("generation_config.json").write_text(text)
    with pytest.raises(dryfit.DryfitError, match=r"generation_config\.json"):
        dryfit.profile(folder, **FLAGS)
