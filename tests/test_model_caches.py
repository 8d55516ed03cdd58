"""What generation keeps between steps, against the cache of a real run, and against arithmetic on several GPUs."""

import pytest
import torch
from scan_models import ATTENTION, BAMBA, KIMI, QWEN3_5, RECURRENT_GEMMA, RWKV, causal_lm
from small_models import from_config

import dryfit
from dryfit._capture.nested import split_tensors
from dryfit._ir.trace import EXIT
from dryfit._transform.tensor_parallel import tensor_parallel
from dryfit._workload.mesh import mesh_of

PROMPT, NEW_TOKENS, TOKENS = 6, 5, 10  # the last new token is never cached
SLIDING = causal_lm("mistral", "Mistral", ATTENTION, sliding_window=4)
# The latent is wider than the heads that are made of it.
LATENT = causal_lm("deepseek_v3", "DeepseekV3", ATTENTION, num_key_value_heads=4, kv_lora_rank=128, q_lora_rank=32)
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
KEYS_AND_VALUES = 2 * TOKENS * 16 * 2  # bytes of one head in one layer


def generation(config_file, settings):
    return dryfit.trace(config_file(settings), mode="generate", seq=PROMPT, new_tokens=NEW_TOKENS)


def last_cache_bytes(trace, gpus=1):
    if gpus > 1:
        trace = tensor_parallel(trace, mesh_of(trace.workload.replace(gpus=gpus, parallel="tensor")))
    end = max(index for index, op in enumerate(trace.ops) if op.kernel is EXIT)
    alive = {s for op in trace.ops[:end] for s in op.allocates} - {s for op in trace.ops[:end] for s in op.frees}
    return sum(trace.storages[s].nbytes for s in alive if trace.storages[s].role == "cache")


@pytest.mark.parametrize("settings", [SLIDING, BAMBA, KIMI, RWKV], ids=lambda settings: settings["model_type"])
def test_the_cache_is_that_of_a_real_run(config_file, settings):
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    real = from_config(settings).eval().generate(torch.full((1, PROMPT), 5), return_dict_in_generate=True, **lengths)
    storages = [tensor.untyped_storage() for part in split_tensors(real.cache) for tensor in part]
    assert last_cache_bytes(generation(config_file, settings)) == sum(
        {s.data_ptr(): s.nbytes() for s in storages}.values()
    )


def test_states_that_layers_keep_to_themselves_are_cache_too(config_file):
    conv_state, recurrent_state = 64 * 4 * 2, 64 * 4
    cached = last_cache_bytes(generation(config_file, RECURRENT_GEMMA))
    assert cached == pytest.approx(2 * KEYS_AND_VALUES + conv_state + recurrent_state, abs=16)  # and the window's size


def test_every_gpu_holds_the_whole_latent(config_file):
    trace = generation(config_file, LATENT)
    assert last_cache_bytes(trace, 4) == last_cache_bytes(trace) == 2 * TOKENS * (128 + 4) * 2


def test_a_hybrid_splits_its_heads_down_to_one_and_keeps_its_states_whole(config_file):
    trace = generation(config_file, QWEN3_5)
    whole = last_cache_bytes(trace)
    assert last_cache_bytes(trace, 2) == last_cache_bytes(trace, 4) == whole - KEYS_AND_VALUES
