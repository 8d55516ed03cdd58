"""A pipeline as one module, whose forward is a training step's or the steps that make a picture."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from dryfit._capture.nested import tensors_outside_caches

DENOISERS = ("transformer", "unet", "decoder", "prior")  # a pipeline's name for it, the likeliest first
AUTOENCODERS = ("vae", "vqvae", "movq")


class DiffusionPipeline(nn.Module):
    """Holds a pipeline's models under their own names. All but the denoiser are frozen.

    Each part is given inputs of the right shapes, and not the part before's outputs, whose joining is particular to
    each pipeline and costs next to nothing.
    """

    def __init__(self, parts: Mapping[str, nn.Module], denoiser_name: str) -> None:
        super().__init__()
        self.denoiser_name = denoiser_name
        self.vae_name = next((name for name in AUTOENCODERS if name in parts), None)
        for name, part in parts.items():
            self.add_module(name, part if name == denoiser_name else part.requires_grad_(False).eval())

    @property
    def denoiser(self) -> Any:
        return self.get_submodule(self.denoiser_name)

    @property
    def autoencoder(self) -> Any:
        return self.get_submodule(self.vae_name) if self.vae_name else None

    def frozen_parts(self) -> dict[str, Any]:
        return {name: part for name, part in self.named_children() if name != self.denoiser_name}

    def text_encoders(self) -> dict[str, Any]:
        parts = self.frozen_parts().items()
        return {
            name: part
            for name, part in parts
            if getattr(part, "main_input_name", None) == "input_ids" and "text" in name
        }

    def forward(
        self,
        prompts: Mapping[str, Tensor],
        denoising: Mapping[str, Any],
        pixels: Tensor | None = None,
        latents: Tensor | None = None,
    ) -> Any:
        device_type = tensors_outside_caches(denoising)[0].device.type.replace("meta", "cuda")
        # The training examples put only the denoiser under autocast.
        keeps_autocast = not self.training and torch.is_autocast_enabled(device_type)
        with torch.no_grad(), torch.autocast(device_type, torch.get_autocast_dtype(device_type), keeps_autocast):
            if pixels is not None:
                self.autoencoder.encode(pixels.to(self.autoencoder.dtype))
            for name, tokens in prompts.items():
                self._encode_prompt(self.get_submodule(name), tokens)
        prediction = self.denoiser(**denoising)
        return prediction if latents is None else self._decode(latents.to(self.autoencoder.dtype))

    def _encode_prompt(self, encoder: Any, tokens: Tensor) -> None:
        # Pipelines read an inner layer of every kind of encoder but T5's.
        encoder(input_ids=tokens, output_hidden_states=not type(encoder).__name__.endswith("EncoderModel"))

    def _decode(self, latents: Tensor) -> Any:
        vae, options = self.autoencoder, dict[str, Any]()
        if vae.config.get("timestep_conditioning"):
            options["temb"] = latents.new_zeros(len(latents))
        if "num_frames" in inspect.signature(vae.decode).parameters:
            options["num_frames"] = len(latents)
        return vae.decode(latents, **options)


def denoising_loss(output: Any) -> Tensor:
    """Return the mean squared error against a target of the output's shape, in fp32."""
    predictions = [tensor.float() for tensor in tensors_outside_caches(output) if tensor.is_floating_point()]
    first, *others = (mse_loss(prediction, torch.randn_like(prediction)) for prediction in predictions)
    return sum(others, first)
