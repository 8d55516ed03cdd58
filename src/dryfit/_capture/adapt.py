"""Applies a workload's mode, attention, LoRA and checkpointing to a model, as its own library would."""

from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dryfit._base.errors import WorkloadError
from dryfit._capture.diffusion.support import is_diffusers_model, prepare_frozen_parts, trained_part
from dryfit._capture.hub_kernels import same_kernels
from dryfit._capture.lora import add_lora
from dryfit._capture.module_calls import ModelTree
from dryfit._capture.sources.sentence_backbone import transformers_in
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._ir.module_tree import repeated_blocks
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
            _set_attention(part, workload)
        if workload.lora:
            assumptions += add_lora(part, workload, device)
        if workload.checkpointing:
            _checkpoint_blocks(part, workload)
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


def _set_attention(model: Any, workload: Workload) -> None:
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # timm
            module.fused_attn = workload.attention == "sdpa"
        elif is_transformers_model(module) and module.config._attn_implementation != workload.attention:
            if workload.attention == "sdpa" and not module._supports_sdpa:
                raise WorkloadError(f"{type(module).__name__} has no sdpa attention. Drop --attention.")
            module.set_attn_implementation(workload.attention)


def _checkpoint_blocks(model: Any, workload: Workload) -> None:
    if getattr(getattr(model, "active_peft_config", None), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        raise WorkloadError(
            "peft cannot checkpoint under prefix tuning, whose prefix is a cache. Drop --checkpointing."
        )
    if getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": PassHabits.of(workload).reentrant})
        return
    if is_diffusers_model(model) and model._supports_gradient_checkpointing:
        model.enable_gradient_checkpointing()
        return
    tree = ModelTree(model)
    blocks: set[nn.Module] = {tree.instances[block] for block in repeated_blocks(tree.modules)}
    if not blocks:
        raise WorkloadError(
            f"{workload.model} has no repeated blocks to checkpoint. "
            "Drop --checkpointing, or call torch.utils.checkpoint in its forward."
        )
    for block in blocks:
        block.forward = wraps(block.forward)(partial(checkpoint, block.forward, use_reentrant=False))
