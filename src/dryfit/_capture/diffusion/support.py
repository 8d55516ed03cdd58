"""Which part of a pipeline is trained, and which dtypes diffusers gives to each part."""

import sys
from typing import Any

import torch
from torch import nn

from dryfit._capture import torch_private
from dryfit._capture.diffusion.step import DiffusionPipeline
from dryfit._workload.workload import Workload

_LORA_TARGETS = ["to_k", "to_q", "to_v", "to_out.0"]  # those of diffusers' training examples


def is_diffusers_model(model: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(model, library.ModelMixin)


def trained_part(model: nn.Module) -> Any:
    """Return the module that options such as LoRA and FSDP apply to: a pipeline's denoiser, or else the model."""
    return model.denoiser if isinstance(model, DiffusionPipeline) else model


def usual_lora_targets(model: nn.Module) -> list[str] | None:
    """Return the attention layers that a diffusers model usually has adapted, or None for any other model."""
    if not is_diffusers_model(model):
        return None
    names = [name for name, _ in model.named_modules()]
    return [target for target in _LORA_TARGETS if any(name.endswith(f".{target}") for name in names)] or None


def kept_in_fp32(model: Any, _: torch.dtype) -> set[int]:
    """Return the ids of the tensors that `from_pretrained` leaves in fp32 when it is asked for 16 bits."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {id(tensor) for name, tensor in tensors if not kept.isdisjoint(name.split("."))}


def prepare_frozen_parts(model: nn.Module, workload: Workload) -> list[str]:
    """Treat a stand-in's frozen parts as diffusers' training examples do, and return the assumptions made."""
    if not isinstance(model, DiffusionPipeline) or workload.mode != "train":
        return []
    notes = []
    if hasattr(model, "safety_checker"):
        del model.safety_checker
        notes.append("The safety_checker is left out, since training does not load it")
    if workload.dtypes.autocasts and (encoders := model.text_encoders()):
        for encoder in encoders.values():
            _cast(encoder, getattr(torch, workload.compute_dtype))
        notes.append(f"The text encoders are cast to {workload.compute_dtype}, and any VAE stays in float32")
    return notes


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace the weights. `to` would change them in place, and a real run shares them with other runs."""
    cast = {id(weight): nn.Parameter(weight.to(dtype), requires_grad=False) for weight in model.parameters()}
    tables = [torch_private.own_tables(module)[0] for module in model.modules()]
    for table in tables:
        table.update({name: cast[id(weight)] for name, weight in table.items() if weight is not None})
