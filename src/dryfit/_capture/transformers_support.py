"""What a transformers model needs to take the path that it would take on CUDA, and what its config tells us."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from dryfit._capture.card import Card
from dryfit._capture.sources.huggingface_inputs import context_length, setting


@contextmanager
def experts_as_on_cuda(card: Card) -> Iterator[None]:
    """transformers chooses how to run experts by asking the device for its bandwidth and its kernels."""
    experts = sys.modules.get("transformers.integrations.moe")
    with ExitStack() as stack:
        if experts is not None and hasattr(experts, "_DEVICE_STRATEGIES"):

            def strategy(_: torch.device) -> tuple[float, bool]:
                if torch.is_grad_enabled():
                    return 0.0, False  # training always groups, whatever the card
                has_native_kernel = card.choose(lambda capability: capability // 10 in (9, 10), lambda _: None)
                return card.bandwidth_gbs() * 1e9, has_native_kernel

            stack.enter_context(patch.dict(experts._DEVICE_STRATEGIES, meta=strategy))
        yield


def facts_of(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    quantization = getattr(model.config, "quantization_config", None)
    facts = {
        "attention_heads": setting(config, "num_attention_heads"),
        "key_value_heads": setting(config, "num_key_value_heads"),
        "context_length": context_length(model),
        "quantization": quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,  # type: ignore[union-attr]
    }
    return {name: value for name, value in facts.items() if isinstance(value, int | dict)}


def optional_kernel_notes(model: nn.Module) -> list[str]:
    files = (sys.modules.get(name) for name in {type(module).__module__ for module in model.modules()})
    if any(hasattr(file, "use_kernel_func_from_hub_with_fallback") for file in files):
        return [
            "The model can use optional kernels (such as mamba_ssm, causal_conv1d or fla). Its plain PyTorch path was "
            "traced, which is slower and needs more memory"
        ]
    return []
