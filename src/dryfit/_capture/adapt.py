"""Applies a workload's mode, attention, LoRA and checkpointing to a model, as its own library would."""

from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dryfit._base.errors import WorkloadError, suggest, summarize
from dryfit._capture.module_calls import ModelTree
from dryfit._capture.source import import_extra
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._ir.module_tree import repeated_blocks
from dryfit._workload.workload import Workload


def adapt(model: Any, workload: Workload, dtype: torch.dtype | None, device: torch.device) -> list[str]:
    """Modify the model in place for the workload, and return the assumptions made."""
    assumptions = []
    with suppress(NotImplementedError):  # an exported module has its mode built in
        if workload.mode != "train":
            model.eval()
        elif not model.training:  # a model that is training already may have parts that are frozen on purpose
            model.train()
    for part in filter(is_transformers_model, model.modules()):
        part.config.dtype = dtype or part.config.dtype
    if workload.attention:
        _set_attention(model, workload)
    if workload.lora:
        assumptions.append(_add_lora(model, workload, device))
    if workload.checkpointing:
        _checkpoint_blocks(model, workload)
    return assumptions


def _set_attention(model: Any, workload: Workload) -> None:
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # timm
            module.fused_attn = workload.attention == "sdpa"
        elif is_transformers_model(module) and module.config._attn_implementation != workload.attention:
            if workload.attention == "sdpa" and not module._supports_sdpa:
                raise WorkloadError(f"{type(module).__name__} has no sdpa attention. Use --attention eager.")
            module.set_attn_implementation(workload.attention)


def _add_lora(model: Any, workload: Workload, device: torch.device) -> str:
    peft = import_extra("peft", "lora")
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    targets: Any = list(workload.lora_targets) or (
        peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type, ["all-linear"])
    )
    names = [name for name, _ in model.named_modules()]
    for target in workload.lora_targets:
        if target != "all-linear" and not any(f".{name}".endswith(f".{target}") for name in names):
            nearest = suggest(target, {name.rpartition(".")[2] for name in names})
            raise WorkloadError(f"--lora-targets: the model has no module {target!r}.{nearest}")
    config = peft.LoraConfig(r=workload.lora, target_modules="all-linear" if "all-linear" in targets else targets)
    try:
        with device:
            peft.get_peft_model(model, config)  # it edits the model in place; its wrapper would only rename modules
    except ValueError as error:
        raise WorkloadError(f"peft cannot add LoRA here ({summarize(error)}). Try other --lora-targets.") from error
    return f"LoRA adapts {', '.join(sorted(targets))}, with fp32 adapters and no dropout, as peft does by default"


def _checkpoint_blocks(model: Any, workload: Workload) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable({"use_reentrant": False})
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
