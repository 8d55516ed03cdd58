"""Checkpoints a model's blocks, all of them or every Nth, as its own library would."""

from collections.abc import Iterator
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from dryfit._base.errors import WorkloadError
from dryfit._capture.diffusion.support import is_diffusers_model
from dryfit._capture.module_calls import ModelTree
from dryfit._ir.module_tree import repeated_blocks
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.habits.recomputation import RecomputationHabits
from dryfit._workload.workload import Workload


def checkpoint_period(workload: Workload) -> int:
    """Return the N of --recompute every=N, and otherwise 1."""
    return int((workload.recompute or "").partition("=")[2] or 1)


def checkpoint_blocks(model: Any, workload: Workload) -> list[str]:
    """Apply --checkpointing or --recompute, and return the assumptions made.

    A selective policy starts from whole checkpoints, and a rewrite then keeps some outputs. Megatron's needs none.
    """
    habits, period = RecomputationHabits.of(workload), checkpoint_period(workload)
    if workload.recompute == "selective" and habits.selective_policy == "modules":
        return []
    instead = "Drop --checkpointing" if workload.checkpointing else "Pass --recompute none"
    if getattr(getattr(model, "active_peft_config", None), "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
        raise WorkloadError(f"peft cannot checkpoint under prefix tuning, whose prefix is a cache. {instead}.")
    chosen = 0 if habits.recomputed_block == "first" else period - 1
    if getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": PassHabits.of(workload).reentrant and workload.recompute != "selective"})
        if period == 1:
            return []
        if not (blocks := list(_checkpointing_layers(model))):
            raise WorkloadError(f"{workload.model} checkpoints all of its layers or none. Use --checkpointing.")
        for index, block in enumerate(blocks):
            block.gradient_checkpointing = index % period == chosen  # type: ignore[assignment]
    elif is_diffusers_model(model) and model._supports_gradient_checkpointing and period == 1:
        model.enable_gradient_checkpointing()
    else:
        tree = ModelTree(model)
        if not (blocks := list(dict.fromkeys(tree.instances[block] for block in repeated_blocks(tree.modules)))):
            raise WorkloadError(
                f"{workload.model} has no repeated blocks to checkpoint. "
                f"{instead}, or call torch.utils.checkpoint in its forward."
            )
        for block in blocks[chosen::period]:
            block.forward = wraps(block.forward)(partial(checkpoint, block.forward, use_reentrant=False))
    if period == 1:
        return []
    if chosen >= len(blocks):
        return [f"Nothing is recomputed, since the model has fewer than {period} blocks"]
    return [f"The {habits.recomputed_block} of every {period} blocks is recomputed"]


def _checkpointing_layers(model: nn.Module) -> Iterator[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
