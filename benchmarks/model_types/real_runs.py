"""Loads a tiny model as a user would, runs it on the CPU, and counts its FLOPs with torch's own formulas."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

aten = torch.ops.aten

MAX_PARAMETERS = 150_000_000
_DRAWS = 0.02 * torch.randn(10_007, generator=torch.Generator().manual_seed(0))
_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "CTC")
_TASKS += ("ZERO_SHOT_IMAGE_CLASSIFICATION", "IMAGE_CLASSIFICATION")


def model_classes() -> dict[str, str]:
    """Return each model type's class: one with a head, from the first of the auto classes that lists the type."""
    usual = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
    others = [name for name in dir(modeling_auto) if name.startswith("MODEL_FOR") and name.endswith("_NAMES")]
    classes: dict[str, str] = {}
    for table in (*usual, "MODEL_MAPPING_NAMES", *others):
        for model_type, names in getattr(modeling_auto, table).items():
            classes.setdefault(model_type, names if isinstance(names, str) else names[0])
    return dict(sorted(classes.items()))


def saved_and_loaded(model_type: str, class_name: str, settings: dict[str, Any], dtype: str, folder: Path) -> Any:
    model_class, config = getattr(transformers, class_name), transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class._from_config(config).parameters())
    if count > MAX_PARAMETERS:
        raise MemoryError(f"{count:,} parameters are too many for a real run")
    with no_init_weights():  # drawing every weight would take most of the benchmark's time
        model = model_class._from_config(config)
    for name, parameter in model.named_parameters():
        drawn = _DRAWS.repeat(parameter.numel() // len(_DRAWS) + 1)[: parameter.numel()].view(parameter.shape)
        parameter.data.copy_(drawn + (parameter.dim() == 1 and name.endswith("weight")))
    model.tie_weights()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return transformers.PreTrainedModel.from_pretrained.__func__(model_class, folder)  # some also want voices


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent_layer(sequence: torch.Tensor, from_input: torch.Tensor, from_state: torch.Tensor, *_: Any) -> int:
    return 2 * math.prod(sequence.shape[:-1]) * (from_input.numel() + from_state.numel())


# What FlopCounterMode has no formula for.
_OTHER_FORMULAS: dict[Any, Callable[..., int]] = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._grouped_mm: lambda rows, weights, *_: 2 * rows.numel() * weights.shape[-1],
    aten.mkldnn_rnn_layer: _recurrent_layer,
    aten.mv: lambda matrix, _: 2 * matrix.numel(),
    aten.dot: lambda vector, _: 2 * vector.numel(),
    aten._euclidean_dist: lambda left, right: 2 * left.numel() * right.shape[-2],
    aten.linalg_solve_triangular: lambda matrix, right: right.numel() * matrix.shape[-1],
}


class _FlopCounter(TorchDispatchMode):
    """FlopCounterMode's count, without its tracking of modules, which some models break."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator in _OTHER_FORMULAS:
            self.flops += _OTHER_FORMULAS[operator](*args)
        elif operator in flop_registry:
            self.flops += flop_registry[operator](*args, **(kwargs or {}), out_val=result)
        return result


def forward_flops(model: Any, inputs: dict[str, Any]) -> int:
    with torch.no_grad(), _FlopCounter() as counter:
        model(**inputs)
    return counter.flops
