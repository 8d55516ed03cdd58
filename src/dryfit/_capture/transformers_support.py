"""Makes a transformers model take its CUDA code paths, and reads facts from its config."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from dryfit._capture.assumptions import Assumed
from dryfit._capture.config_settings import context_length, setting
from dryfit._capture.traced_gpu import TracedGpu

MAX_EXPERT_CHUNKS = 256  # in one layer. Each adds ops to the trace, which would otherwise grow with the batch


def is_transformers_model(model: nn.Module) -> bool:
    # Asking this way spares the import for models that have nothing to do with transformers.
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def without_peft(model: Any) -> Any:
    """Return the model inside a peft wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def model_files_with(name: str, modules: Iterable[nn.Module]) -> list[Any]:
    """Return the Python modules that define these modules' classes and have a global of this name."""
    files = (sys.modules.get(file) for file in {type(module).__module__ for module in modules})
    return [file for file in files if hasattr(file, name)]


@contextmanager
def experts_as_on_cuda(gpu: TracedGpu, device_type: str = "meta") -> Iterator[None]:
    """Make transformers choose its expert kernels by the traced GPU's bandwidth and capability."""
    experts = sys.modules.get("transformers.integrations.moe")
    with ExitStack() as stack:
        if experts is not None and hasattr(experts, "_DEVICE_STRATEGIES"):

            def strategy(_: torch.device) -> tuple[float, bool]:
                if torch.is_grad_enabled():
                    return 0.0, False  # training always groups, whatever the GPU
                has_native_kernel = gpu.choose(lambda capability: capability // 10 in (9, 10), lambda _: None)
                return gpu.bandwidth_gbs() * 1e9, has_native_kernel

            stack.enter_context(patch.dict(experts._DEVICE_STRATEGIES, {device_type: strategy}))
        if experts is not None and hasattr(experts, "_weighted_sum"):
            stack.enter_context(patch.object(experts, "_weighted_sum", _with_few_chunks(experts._weighted_sum, gpu)))
        yield


def _with_few_chunks(weighted_sum: Callable[..., Tensor], gpu: TracedGpu) -> Callable[..., Tensor]:
    """Limit the chunks in which transformers sums the experts' outputs during training."""
    chunk_parameter = inspect.signature(weighted_sum).parameters.get("chunk_bytes")

    def limited(rows: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        chunk_bytes = rows.numel() * torch.promote_types(rows.dtype, weights.dtype).itemsize // MAX_EXPERT_CHUNKS
        is_traced_training = rows.is_meta and torch.is_grad_enabled()
        if is_traced_training and chunk_parameter and chunk_bytes > chunk_parameter.default and not args:
            gpu.log.assume(Assumed.LARGER_CHUNKS)
            kwargs["chunk_bytes"] = chunk_bytes
        return weighted_sum(rows, weights, *args, **kwargs)

    return limited


def states_kept_by(model: nn.Module) -> Iterator[Tensor]:
    """Yield the recurrent states that transformers' layers keep as attributes, outside any cache object."""
    for module in model.modules():
        if type(module).__module__.startswith("transformers."):
            attributes = vars(module).items()
            yield from (value for name, value in attributes if "_state" in name and isinstance(value, Tensor))


def facts_of(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    facts = {
        "attention_heads": setting(config, "num_attention_heads"),
        "key_value_heads": setting(config, "num_key_value_heads"),
        "context_length": context_length(model),
    }
    return {name: value for name, value in facts.items() if isinstance(value, int)}
