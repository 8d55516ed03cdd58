"""Applies a workload's mode, attention, LoRA and checkpointing to a model, as its own library would."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from dryfit._base.errors import WorkloadError
from dryfit._capture.checkpointing import checkpoint_blocks
from dryfit._capture.diffusion.support import is_diffusers_model, prepare_frozen_parts, trained_part
from dryfit._capture.hub_kernels import same_kernels
from dryfit._capture.lora import add_lora
from dryfit._capture.sources.sentence_backbone import transformers_in
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.workload import Workload


def adapt(model: Any, workload: Workload, dtype: torch.dtype | None, device: torch.device) -> list[str]:
    """Modify the model in place for the workload, and return the assumptions made."""
    assumptions = []
    with suppress(NotImplementedError), same_kernels(model):  # an exported module has its mode built in
        if workload.mode != "train":
            model.eval()
        else:
            _start_training(model)
    for part in filter(is_transformers_model, model.modules()):
        part.config.dtype = dtype or part.config.dtype
        if not PassHabits.of(workload).kv_cache:
            part.config.use_cache = False
    assumptions += prepare_frozen_parts(model, workload)
    for part in transformers_in(model) or [trained_part(model)]:
        if workload.attention:
            assumptions += _set_attention(part, workload)
        if workload.lora:
            assumptions += add_lora(part, workload, device)
        if workload.checkpointing or workload.recompute:
            assumptions += checkpoint_blocks(part, workload)
    return assumptions


def _start_training(model: nn.Module) -> None:
    """A model that is training already may have parts that are frozen on purpose, so those keep their mode.

    But `from_pretrained` returns its model in eval mode, and a wrapper around it, such as peft's, starts out training.
    """
    if not model.training:
        model.train()
    for part in model.modules():
        is_pretrained = is_transformers_model(part) or is_diffusers_model(part)
        if is_pretrained and not part.training and any(weight.requires_grad for weight in part.parameters()):
            part.train()


def _set_attention(model: Any, workload: Workload) -> list[str]:
    """Choose attention's kernels, and return the assumptions made."""
    notes = []
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # timm
            module.fused_attn = workload.attention == "sdpa"
        elif is_transformers_model(module) and module.config._attn_implementation != workload.attention:
            lacks_kernel = workload.attention == "sdpa" and not module._supports_sdpa
            if lacks_kernel and module._supports_flash_attn and BatchingHabits.of(workload).varlen_attention:
                module.config._attn_implementation = "sdpa"  # which stands for the flash-attn library's kernel
                notes.append(f"{type(module).__name__} runs FlashAttention without extras, such as attention sinks")
                continue
            if lacks_kernel:
                raise WorkloadError(f"{type(module).__name__} has no sdpa attention. Drop --attention.")
            module.set_attn_implementation(workload.attention)
    return notes
