"""Example inputs for a denoiser, a VAE or a whole pipeline, with the assumptions behind them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture.config_settings import context_length, setting
from dryfit._capture.diffusion.batch import HOW_TO_GIVE_INPUTS, Batch
from dryfit._capture.diffusion.inputs import TEXT_ARGUMENTS, arguments_for
from dryfit._capture.diffusion.sizes import (
    Compression,
    Sizes,
    compression_of,
    is_video_model,
    prompt_tokens,
    sizes_of,
)
from dryfit._capture.diffusion.step import DiffusionPipeline
from dryfit._capture.examples import filled, from_input_flags, unknown
from dryfit._capture.source import Example
from dryfit._workload.workload import MAX_SEQ, Workload

_MSE = "The loss is the mean squared error of the output, in fp32"
_ALONE = "The VAE and the text encoders are left out; the pipeline's folder counts them"
_DEFAULT_DTYPES = (
    "As from_pretrained loads them, diffusers' own models are in fp32 whatever their files hold, and text encoders are "
    "in their own dtype. --precision bf16 stands for dtype=torch.bfloat16"
)
_CONTROLNET_WARNING = (
    "This is the ControlNet alone. The denoiser that it steers is not counted, though it must be loaded and run too"
)


def model_example(model: Any, compression: Compression, defaults: Mapping[str, Any], workload: Workload) -> Example:
    """Return the inputs of one model: a VAE, a ControlNet or a denoiser."""
    _refuse_generation(workload)
    if hasattr(model, "encode") and hasattr(model, "decode"):
        example = _autoencoder_example(model, workload)
    elif type(model).__name__ == "UNet1DModel":
        signal = from_input_flags(workload, model.dtype)[:1] or [
            unknown(workload.micro_batch, model.config.in_channels, model.config.sample_size)
        ]
        example = Example((*signal, filled((workload.micro_batch,), 1)))
    else:
        sizes = sizes_of(model, workload, compression, defaults, is_video=is_video_model(model))
        example = _denoiser_example(model, workload, sizes, defaults, workload.micro_batch)
        if compression.side > 1:
            example.assumptions.append(f"A latent stands for {compression.side} pixels a side. {_ALONE}")
        if workload.mode == "infer":
            example.assumptions.append("A step is one call of the denoiser. Classifier-free guidance doubles the batch")
        if "controlnet_cond" in example.kwargs and not hasattr(model, "up_blocks"):
            example.warnings.append(_CONTROLNET_WARNING)
    if workload.mode == "train":
        example.assumptions.append(_MSE)
    return example


def pipeline_example(pipeline: DiffusionPipeline, defaults: Mapping[str, Any], workload: Workload) -> Example:
    _refuse_generation(workload)
    denoiser, vae, batch = pipeline.denoiser, pipeline.autoencoder, workload.micro_batch
    compression = Compression() if vae is None else compression_of(vae)
    sizes = sizes_of(denoiser, workload, compression, defaults, is_video=is_video_model(denoiser))
    is_guided = workload.mode == "infer" and _uses_guidance(denoiser, defaults)
    rows = batch * (2 if is_guided else 1)
    contexts = [context_length(encoder) or MAX_SEQ for encoder in pipeline.text_encoders().values()]
    if contexts and workload.seq is None:
        workload = workload.model_copy(update={"seq": min(prompt_tokens(denoiser, workload, defaults), max(contexts))})
    example = _denoiser_example(denoiser, workload, sizes, defaults, rows)
    if workload.precision in (None, "fp32"):
        example.assumptions.append(_DEFAULT_DTYPES)
    prompts = _prompts(pipeline, rows, example.resolved["seq"]) if "seq" in example.resolved else {}
    example.kwargs = {"prompts": prompts, "denoising": example.kwargs}
    if workload.mode == "train":
        if vae is not None:
            example.kwargs["pixels"] = _pixels(vae, batch, sizes)
        if pipeline.frozen_parts():
            example.assumptions.append(
                f"Only the {pipeline.denoiser_name} is trained, and the rest stays on the GPU and encodes each batch "
                "without gradients. For latents and prompts that are encoded beforehand, pass the denoiser's folder"
            )
        example.assumptions.append(_MSE)
        return example
    if vae is not None:
        example.kwargs["latents"] = _in_layout(
            vae, batch, compression.channels or 3, sizes.latent_frames, sizes.latent_sides
        )
    calls = defaults.get("num_inference_steps", "many")
    example.assumptions.append(
        f"A step encodes the prompt, calls the denoiser once{' on twice the batch for guidance' if is_guided else ''} "
        "and decodes, with no offloading or tiling. Its peak is a whole run's; "
        f"its time is not, since a run calls the denoiser {calls} times"
    )
    return example


def _refuse_generation(workload: Workload) -> None:
    if workload.mode == "generate":
        raise WorkloadError(f"{workload.model} is a diffusers model, which generates no tokens. Use --mode infer.")


def _denoiser_example(model: Any, workload: Workload, sizes: Sizes, defaults: Mapping[str, Any], rows: int) -> Example:
    tokens = prompt_tokens(model, workload, defaults)
    example = Example(kwargs=arguments_for(Batch(model, rows, sizes, tokens)), resolved=sizes.resolved)
    example.assumptions.append(sizes.described())
    example.advice = HOW_TO_GIVE_INPUTS
    if workload.input:
        example.resolved["input"] = workload.input
    if example.kwargs.keys() & {*TEXT_ARGUMENTS, "encoder_hidden_states_llama3"}:
        example.resolved["seq"] = tokens
    elif workload.seq:
        raise WorkloadError(f"{workload.model} takes no prompt, so --seq does not apply. Use --image.")
    return example


def _autoencoder_example(vae: Any, workload: Workload) -> Example:
    if workload.seq:
        raise WorkloadError(f"{workload.model} takes no prompt, so --seq does not apply. Use --image.")
    if workload.input:
        return Example(from_input_flags(workload, vae.dtype))
    if not _has(vae, nn.Conv2d | nn.Conv3d):
        raise ModelError(f"{type(vae).__name__} takes no pictures. Give one sample's shape with --input SHAPE.")
    sizes = sizes_of(vae, workload, Compression(), {}, is_video=_has(vae, nn.Conv3d))
    notes = [sizes.described(), "A step encodes the sample and decodes it again"]
    return Example((_pixels(vae, workload.micro_batch, sizes),), resolved=sizes.resolved, assumptions=notes)


def _has(model: nn.Module, kind: Any) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _pixels(vae: Any, batch: int, sizes: Sizes) -> Tensor:
    # A VAE that first folds patches into channels states the count after that.
    channels = setting(vae.config, "in_channels", default=3)
    return _in_layout(vae, batch, channels if channels < 12 else 3, sizes.frames or 1, (sizes.height, sizes.width))


def _in_layout(vae: Any, batch: int, channels: int, frames: int, sides: tuple[int, int]) -> Tensor:
    """Return a batch for a VAE. One that knows only pictures takes each frame as a picture."""
    if _has(getattr(vae, "encoder", vae), nn.Conv3d):
        return unknown(batch, channels, frames, *sides)
    return unknown(batch * frames, channels, *sides)


def _uses_guidance(denoiser: Any, defaults: Mapping[str, Any]) -> bool:
    """Return whether the pipeline also predicts without the prompt. A distilled model takes the scale as an input."""
    if "true_cfg_scale" in defaults:
        return bool(defaults["true_cfg_scale"] > 1)
    if setting(denoiser.config, "guidance_embeds") or setting(denoiser.config, "time_cond_proj_dim"):
        return False
    takes_condition = type(denoiser).__name__ != "UNet2DModel"
    return bool(defaults.get("guidance_scale", 2 if takes_condition else 1) > 1)


def _prompts(pipeline: DiffusionPipeline, rows: int, tokens: int) -> dict[str, Tensor]:
    """Return each text encoder's token ids. CLIP's are cut to its context where another encoder takes them all."""
    limits = {name: context_length(encoder) or tokens for name, encoder in pipeline.text_encoders().items()}
    if limits and tokens > max(limits.values()):
        raise WorkloadError(f"The pipeline's text encoders take at most {max(limits.values())} tokens. Lower --seq.")
    return {name: filled((rows, min(tokens, limit)), 1) for name, limit in limits.items()}
