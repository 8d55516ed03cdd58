"""A diffusers folder is sized as the library itself loads and runs it."""

import functools
import importlib
import json
import shutil
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import dryfit


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a real pipeline by name, the arguments of its call, and the folder that it was saved to."""

    @functools.cache
    def save(name):
        pipeline, arguments = getattr(importlib.import_module("tiny_pipelines"), name)()
        pipeline.save_pretrained(folder := tmp_path_factory.mktemp(name))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline, arguments, folder

    return save


def count(*models):
    return sum(parameter.numel() for model in models for parameter in model.parameters())


def models_of(pipeline):
    return [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]


def real_flops(run):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def edited(folder, copy, name, **changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", ["stable_diffusion_xl", "stable_diffusion_3", "flux", "wan"])
def test_inference_does_the_work_of_the_pipelines_own_call_with_one_step(name, saved):
    pipeline, arguments, folder = saved(name)
    flags = {"input": "3x5x32x32"} if "num_frames" in arguments else {"image": 32}
    result = dryfit.profile(folder, **flags)
    assert result.params == count(*models_of(pipeline))
    assert result.forward_flops == real_flops(lambda: pipeline("w3", num_inference_steps=1, **arguments))


def test_training_encodes_without_gradients_and_trains_the_denoiser(saved):
    pipeline, _, folder = saved("stable_diffusion")

    def step():
        latents = pipeline.vae.encode(torch.zeros(2, 3, 32, 32)).latent_dist.sample()
        pipeline.unet(latents, torch.ones(2), pipeline.text_encoder(torch.ones(2, 77, dtype=torch.int64))[0])

    result = dryfit.profile(folder, mode="train", batch=2)
    assert (result.workload.image, result.workload.seq) == (32, 77)
    assert result.forward_flops == real_flops(step)
    assert result.trainable_params == count(pipeline.unet)
    assert result.params == count(pipeline.unet, pipeline.vae, pipeline.text_encoder)
    assert any("safety_checker" in line for line in result.assumptions)
    inference = dryfit.profile(folder)
    assert inference.params == count(*models_of(pipeline))
    assert "vae." not in " ".join([*result.warnings, *inference.warnings])


def test_a_denoiser_alone_takes_its_latents_from_the_vae_beside_it(saved):
    pipeline, _, folder = saved("stable_diffusion")
    result = dryfit.profile(folder / "unet", image=16, seq=5)
    assert result.params == count(pipeline.unet)
    assert result.forward_flops == real_flops(lambda: pipeline.unet(torch.zeros(1, 4, 8, 8), 1, torch.zeros(1, 5, 16)))


def test_a_bare_config_takes_the_usual_compression(saved, tmp_path):
    folder = saved("stable_diffusion")[2]
    result = dryfit.profile(shutil.copy(folder / "unet" / "config.json", tmp_path / "unet.json"))
    assert result.workload.image == 16 * 8


def test_a_callers_own_denoiser_is_given_inputs_too(saved):
    pipeline, _, folder = saved("stable_diffusion")
    own = dryfit.profile(pipeline.unet, image=64)
    assert own.forward_flops == dryfit.profile(folder / "unet", image=16).forward_flops  # both have latents of 8x8


def test_a_vae_alone_encodes_and_decodes(saved):
    pipeline, _, folder = saved("stable_diffusion")
    expected = real_flops(lambda: pipeline.vae(torch.zeros(1, 3, 16, 16)))
    assert dryfit.profile(folder / "vae", image=16).forward_flops == expected


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_dtypes_are_those_of_from_pretrained(dtype, saved, tmp_path):
    pipeline, _, folder = saved("wan")
    edited(folder, tmp_path, "text_encoder/config.json", dtype="bfloat16")
    loaded = type(pipeline).from_pretrained(tmp_path, tokenizer=None, torch_dtype=dtype)
    expected = sum(weight.nbytes for model in models_of(loaded) for weight in model.parameters())
    assert dryfit.profile(tmp_path, input="3x1x16x16", seq=4, precision=dtype).param_bytes == expected


def test_sdxl_decodes_in_fp32_and_mixed_precision_casts_its_text_encoders(saved):
    pipeline, _, folder = saved("stable_diffusion_xl")
    everything, encoders = count(*models_of(pipeline)), count(pipeline.text_encoder, pipeline.text_encoder_2)
    assert dryfit.profile(folder, precision="fp16").param_bytes == 2 * everything + 2 * count(pipeline.vae)
    assert dryfit.profile(folder, mode="train", precision="amp-bf16").param_bytes == 4 * everything - 2 * encoders


FLUX = {"image": 32, "seq": 8, "mode": "train"}


def test_lora_quant_and_checkpointing_apply_to_the_denoiser_alone(saved):
    pipeline, _, folder = saved("flux")
    flags = FLUX | {"lora": 2, "checkpointing": True, "precision": "bf16", "quant": "nf4"}
    whole, alone = (dryfit.profile(model, **flags) for model in (folder, folder / "transformer"))
    adapted = 2 * 4 + 2 * 3  # the single blocks have no to_out
    assert whole.trainable_params == adapted * 2 * 2 * 16
    assert whole.param_bytes - alone.param_bytes == 2 * (count(*models_of(pipeline)) - count(pipeline.transformer))


def test_fsdp_leaves_the_encoders_whole_on_each_gpu(saved):
    pipeline, _, folder = saved("flux")
    flags = FLUX | {"gpus": 2, "parallel": "fsdp"}
    whole, alone = (dryfit.memory(model, **flags).timeline[0].contents for model in (folder, folder / "transformer"))
    frozen_bytes = 4 * (count(*models_of(pipeline)) - count(pipeline.transformer))
    assert whole.weights - alone.weights == pytest.approx(frozen_bytes, rel=0.03)


def test_weights_that_the_config_lacks_are_warned_of(saved, tmp_path):
    edited(saved("flux")[2] / "transformer", tmp_path, "config.json", num_layers=1)
    assert any("transformer_blocks.1" in line for line in dryfit.profile(tmp_path, image=32, seq=8).warnings)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("model_index.json", {"text_encoder": ["my_code", "Encoder"]}, r"my_code\.Encoder.*runs no code"),
        ("model_index.json", {"_class_name": ["my_pipeline", "Mine"]}, "my_pipeline.*runs no code"),
        (
            "model_index.json",
            {"image_encoder": ["transformers", "CLIPVisionModel"]},
            "image_encoder/config.json is missing",
        ),
        ("model_index.json", {"transformer": ["diffusers", "NovelModel"]}, "NovelModel.*upgrade"),
        ("model_index.json", {"transformer": [None, None]}, "no transformer or unet"),
    ],
)
def test_a_pipeline_that_cannot_be_built_says_why(name, changes, message, saved, tmp_path):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(edited(saved("flux")[2], tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"image": 30}, "multiples of 4"), ({"seq": 78}, "at most 77"), ({"mode": "generate"}, "Use --mode infer")],
)
def test_flags_that_cannot_apply_are_refused(flags, message, saved):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.profile(saved("stable_diffusion" if "seq" in flags else "flux")[2], **flags)


def test_inputs_that_no_rule_makes_are_named(config_file):
    config = config_file({"_class_name": "T5FilmDecoder", "num_layers": 1})
    with pytest.raises(dryfit.DryfitError, match="kwargs= in Python"):
        dryfit.profile(config)


def test_the_missing_library_is_named(config_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(dryfit.DryfitError, match=r"needs diffusers.*\[diffusion\]"):
        dryfit.profile(config_file({"_class_name": "UNet2DModel"}))
