"""What each trainer does when it is told nothing. Any option that is given wins over these."""

from collections.abc import Mapping
from typing import Any

# Read in transformers 5.27, TRL 1.20, axolotl 0.21, LLaMA-Factory 0.9.5, torchtitan 0.2.2 and megatron-core 0.21.
_TRANSFORMERS = {"batch": 8, "optimizer": "adamw-fused"}
TRAINER_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "plain": {},
    "transformers": _TRANSFORMERS,
    # A model that is given by name loads in fp32.
    "trl": _TRANSFORMERS | {"seq": 1024, "precision": "amp-bf16", "checkpointing": True, "loss_kernel": "chunked"},
    "axolotl": _TRANSFORMERS | {"batch": 1, "seq": 512, "precision": "bf16"},
    # The weights that train become fp32. Autocast is not its default, but every one of its recipes turns that on.
    "llamafactory": _TRANSFORMERS | {"seq": 2048, "precision": "amp-bf16", "checkpointing": True},
    "torchtitan": _TRANSFORMERS
    | {"seq": 2048, "precision": "mixed-bf16", "recompute": "every=2", "parallel": "fsdp", "packing": True},
    "megatron": {"optimizer": "adamw-fused", "precision": "mixed-bf16", "fused_kernels": True, "packing": True},
}

# These hold only once adapters are asked for.
_LORA_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "trl": {"lora_dropout": 0.05},
    "llamafactory": {"lora_targets": ("all-linear",), "precision": "bf16"},
}
# These hold only without adapters. LLaMA-Factory upcasts whatever it trains to fp32.
_FULL_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"llamafactory": {"precision": "amp-bf16"}}

# These run on transformers' Trainer, and so through accelerate.
BUILT_ON_TRAINER = ("transformers", "trl", "axolotl", "llamafactory")


def dependent_defaults(trainer: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the trainer's defaults that these options bring into effect."""
    return dict((_LORA_DEFAULTS if options.get("lora") else _FULL_DEFAULTS).get(trainer, {}))
