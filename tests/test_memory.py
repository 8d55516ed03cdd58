import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from small_models import LLAMA, LLAMA_LINEAR_PARAMS, LLAMA_PARAMS, blocks, meta_blocks

import dryfit
from dryfit._commands.memory.largest import largest_fitting
from dryfit._estimate.memory import Footprint
from dryfit._report import units

BLOCK_BYTES = 4 * 4 * 2 * 256 * 1024
X = (torch.ones(8, 256),)


def last(result):
    return result.timeline[-1].contents


@pytest.mark.parametrize(
    ("model", "options", "measured_gib"),
    [  # on an L40S, from github.com/Shanzita/fsdp-benchmark
        ("torchvision:resnet50", {}, 2.919),
        ("torchvision:resnet50", {"gpus": 2}, 3.018),
        ("torchvision:vit_b_16", {}, 4.844),
    ],
)
def test_peaks_match_a_real_gpu(model, options, measured_gib):
    result = dryfit.memory(model, batch=32, optimizer="adam", gpu="l40s", **options)
    assert result.peak_allocated_bytes / 2**30 == pytest.approx(measured_gib, rel=0.02)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adamw", torch.optim.AdamW),
        ("adam", torch.optim.Adam),
        ("sgd", torch.optim.SGD),
        ("sgd-momentum", lambda parameters: torch.optim.SGD(parameters, momentum=0.9)),
    ],
)
def test_optimizer_state_equals_a_real_optimizers(name, build):
    model = blocks()
    result, optimizer = dryfit.memory(model, args=X, optimizer=name), build(model.parameters())
    model(*X).sum().backward()
    optimizer.step()
    tensors = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
    assert last(result).optimizer_state == sum(tensor.nbytes for tensor in tensors)
    assert last(result).weights == last(result).gradients == BLOCK_BYTES


def test_foreach_adam_needs_a_temporary_that_the_fused_and_8_bit_ones_do_not():
    foreach, fused, small = (
        dryfit.memory(meta_blocks(), args=X, optimizer=f"adamw{end}") for end in ("", "-fused", "-8bit")
    )
    assert foreach.peak_phase == "optimizer"
    assert foreach.peak_allocated_bytes - fused.peak_allocated_bytes == pytest.approx(BLOCK_BYTES, rel=0.02)
    assert last(small).optimizer_state == 2 * (BLOCK_BYTES // 4) * (1 + 4 / 256)


def test_the_first_step_starts_bare_and_the_second_is_the_steady_one():
    one, three = (dryfit.memory(meta_blocks(), args=(torch.ones(4096, 256),), steps=steps) for steps in (1, 3))
    assert (one.timeline[0].contents.gradients, one.timeline[0].contents.optimizer_state) == (0, 0)
    assert three.peak_allocated_bytes - one.peak_allocated_bytes == pytest.approx(2 * BLOCK_BYTES, abs=2**21)
    assert {point.step for point in three.timeline} == {1, 2, 3}


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"accumulate": 1000}, {"keep_grads": True}])
def test_gradients_that_stay_are_there_at_the_activations_peak(options):
    plain, kept = (dryfit.memory(meta_blocks(), args=(torch.ones(4096, 256),), **given) for given in ({}, options))
    assert plain.breakdown.gradients < BLOCK_BYTES / 4
    assert kept.breakdown.gradients == last(kept).gradients == BLOCK_BYTES


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "amp-fp16", "checkpointing": True, "accumulate": 3},
        {"mode": "generate", "gpus": 2, "parallel": "tensor"},
        {"lora": 8, "quant": "int8", "gpus": 4, "parallel": "fsdp", "precision": "amp-bf16", "keep_grads": True},
        {"mode": "infer", "expandable_segments": True},
    ],
)
def test_the_figures_agree_with_each_other(config_file, options):
    result = dryfit.memory(config_file(LLAMA), seq=128, gpu="a100", **options)
    parts = result.breakdown.to_dict()
    context = parts.pop("context")
    assert min(parts.values()) >= 0
    assert sum(parts.values()) == result.peak_reserved_bytes == max(p.reserved_bytes for p in result.timeline)
    assert max(point.allocated_bytes for point in result.timeline) == result.peak_allocated_bytes
    assert result.headroom_bytes + result.peak_reserved_bytes + context == int(79.15 * 2**30)
    assert all(min(point.contents.to_dict().values()) >= 0 for point in result.timeline)


def test_checkpointing_keeps_one_input_a_block_and_a_chunked_loss_no_logits(config_file):
    result = dryfit.memory(meta_blocks(), args=(torch.ones(512, 256),), checkpointing=True)
    end_of_forward = [point for point in result.timeline if point.phase == "forward"][-1]
    assert end_of_forward.contents.activations == pytest.approx(4 * 512 * 256 * 4, abs=16)

    model = config_file(LLAMA | {"vocab_size": 50_000})
    whole, chunked = (dryfit.memory(model, seq=512, batch=16, chunked_loss=flag) for flag in (False, True))
    assert whole.largest_tensors[0].bytes == 16 * 512 * 50_000 * 4
    assert chunked.largest_tensors[0].bytes == 1024 * 50_000 * 4


def test_lora_trains_only_fp32_adapters(config_file):
    result = dryfit.memory(config_file(LLAMA), seq=16, precision="bf16", lora=8)
    adapters = 3 * 8 * ((256 + 256) + (256 + 128))
    assert (last(result).gradients, last(result).optimizer_state) == (4 * adapters, 8 * adapters)
    assert last(result).weights == pytest.approx(2 * LLAMA_PARAMS + 4 * adapters, abs=512)


@pytest.mark.parametrize(
    ("options", "own", "bits"),
    [
        ({"quant": "nf4"}, None, 4.5),
        ({"quant": "int8"}, None, 8.1),
        ({"gpu": "h100"}, {"quant_method": "fp8"}, 8),
        (
            {},
            {"quant_method": "gptq", "bits": 4, "group_size": 64},
            4 + 20 / 64 + 32 * (6 * 256 + 704) * 3 / LLAMA_LINEAR_PARAMS,
        ),
        ({}, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.127),
        ({}, {"quant_method": "a method of next year"}, 16),
    ],
)
def test_quantization_shrinks_the_linear_layers_only(config_file, options, own, bits):
    model = config_file(LLAMA | ({"quantization_config": own} if own else {}))
    result = dryfit.memory(model, mode="infer", seq=16, precision="bf16", **options)
    expected = LLAMA_LINEAR_PARAMS * bits / 8 + 2 * (LLAMA_PARAMS - LLAMA_LINEAR_PARAMS)
    assert result.breakdown.weights == pytest.approx(expected, rel=0.002)
    assert any("not modelled" in warning for warning in result.warnings) == (bits == 16)


@pytest.mark.parametrize(
    "own", [{"bits": -4}, {"bits": 4, "group_size": "row"}, {"config_groups": [4]}, {"bits": 4, "ignore": 7}]
)
def test_a_quantization_config_that_makes_no_sense_is_not_modelled(config_file, own):
    model = config_file(LLAMA | {"quantization_config": {"quant_method": "gptq", **own}})
    result = dryfit.memory(model, mode="infer", seq=16, precision="bf16")
    assert result.breakdown.weights == pytest.approx(2 * LLAMA_PARAMS, rel=0.002)
    assert any("not modelled" in warning for warning in result.warnings)


def test_autocast_keeps_no_copy_of_a_quantized_weight(config_file):
    plain, packed = (
        dryfit.memory(config_file(LLAMA), seq=4, precision="amp-bf16", lora=2, quant=quant) for quant in (None, "nf4")
    )
    assert plain.breakdown.activations > 1.5 * LLAMA_LINEAR_PARAMS > 3 * packed.breakdown.activations


@pytest.mark.parametrize(
    "settings",
    [
        LLAMA,
        LLAMA | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 12},
        LLAMA
        | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_key_value_heads": 8}
        | {"kv_lora_rank": 32, "q_lora_rank": 32},
    ],
    ids=["grouped", "sliding", "latent"],
)
def test_the_cache_equals_that_of_a_real_generation(config_file, settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    limits = {"min_new_tokens": 30, "max_new_tokens": 30}
    cache = model.generate(torch.full((2, 6), 5), **limits, return_dict_in_generate=True).past_key_values
    real = sum(tensor.untyped_storage().nbytes() for layer in cache.layers for tensor in (layer.keys, layer.values))
    result = dryfit.memory(config_file(settings), mode="generate", batch=2, seq=6, new_tokens=30)
    assert [point for point in result.timeline if point.event == "module"][-1].contents.cache == pytest.approx(
        real, abs=64
    )


@pytest.fixture
def small_card(tmp_path):
    (tmp_path / "cards.toml").write_text('[small]\nlike = "a100"\nmemory_gib = 1\nusable_gib = 0.8\n')
    return {"hardware": tmp_path / "cards.toml", "gpu": "small"}


@pytest.mark.parametrize(("size", "other"), [("batch", {"seq": 64}), ("seq", {"batch": 12})])
def test_the_largest_size_fits_and_the_next_does_not(config_file, small_card, size, other):
    options = {"remedies": False, **small_card, **other}
    largest = getattr(dryfit.memory(config_file(LLAMA), **{f"find_max_{size}": True}, **options), f"max_{size}")
    at, beyond = (dryfit.memory(config_file(LLAMA), **{size: n}, **options) for n in (largest, largest + 1))
    assert (at.fits, beyond.fits) == (True, False)
    assert at.headroom_bytes >= 0 > beyond.headroom_bytes
    assert any("margin" in warning for warning in at.warnings)


@given(st.integers(0, 10**4), st.integers(1, 500), st.integers(0, 3), st.integers(1, 3000))
def test_the_search_for_the_largest_size_equals_trying_every_size(fixed, slope, curve, limit):
    tried = []

    def footprint(size):
        tried.append(size)
        needed = fixed + max(2000, slope * size + curve * size**2)
        return Footprint(needed, needed, needed <= 11_000, 11_000)

    found, rounds = largest_fitting(footprint, limit), len(tried)
    assert found == max((size for size in range(1, limit + 1) if footprint(size).fits), default=0)
    assert rounds <= 30


def test_each_remedys_flags_give_its_figures(config_file, small_card, cli):
    model = config_file(LLAMA)
    result = dryfit.memory(model, batch=16, seq=256, **small_card)
    order = [("--gpus" in remedy.flags, remedy.peak_reserved_bytes) for remedy in result.remedies]
    assert result.fits is False
    assert order == sorted(order) and order[-1][0]
    shown = cli("memory", model, *result.workload.flags()).stdout.partition("What would help")[2]
    assert any(remedy.fits and remedy.change == "--checkpointing" for remedy in result.remedies)
    for remedy in result.remedies:
        again = json.loads(cli("memory", model, *remedy.flags, "--no-remedies", "--json").stdout)
        assert (again["peak_allocated_bytes"], again["fits"]) == (remedy.peak_allocated_bytes, remedy.fits)
        assert remedy.saved_bytes == result.peak_allocated_bytes - again["peak_allocated_bytes"]
        assert units.size(again["peak_reserved_bytes"]) in shown


def test_not_fitting_is_an_answer_unless_a_fit_is_required(cli):
    arguments = ("memory", "gpt2", "--batch", 512, "--gpu", "t4", "--no-remedies", "--json")
    required = cli(*arguments, "--require-fit")
    assert (cli(*arguments).exit_code, required.exit_code, json.loads(required.stdout)["fits"]) == (0, 1, False)
    assert dryfit.memory(meta_blocks(), args=X).fits is None


def test_the_mib_file_has_a_line_for_each_leaf_each_way(tmp_path):
    dryfit.memory(meta_blocks(), args=(torch.ones(256, 256),), steps=2, mib_csv=tmp_path / "m.csv")
    samples = [float(line) for line in (tmp_path / "m.csv").read_text().splitlines()]
    assert len(samples) == 2 * (12 + 8)
    assert [samples[1] - samples[0], samples[2] - samples[1]] == [1, 0.25]  # GELU's output, then the block's


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_losses_parameters_cost_what_they_would_in_the_model(device):
    with torch.device(device):
        body, head = torch.nn.Linear(256, 256), torch.nn.Linear(256, 5000)
    apart = dryfit.memory(body, args=X, loss=lambda output: head(output).sum())
    assert head.weight.grad is None
    assert last(apart) == last(dryfit.memory(torch.nn.Sequential(body, head), args=X))


def test_a_layer_shaped_like_the_embedding_is_not_taken_for_its_head():
    def weights(vocabulary):
        model = torch.nn.Sequential(torch.nn.Embedding(vocabulary, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        return dryfit.memory(model, seq=4, mode="infer", quant="int8").breakdown.weights

    assert weights(64) - weights(63) == 4 * 64


def test_no_length_fits_when_new_tokens_fill_the_context(config_file):
    result = dryfit.memory(config_file(LLAMA), mode="generate", seq=4, new_tokens=512, gpu="t4", find_max_seq=True)
    assert result.max_seq == 0
    assert "context" in result.warnings[0]
