"""Makes the layers that bitsandbytes would replace answer in the dtype that its own do."""

from typing import Any

from torch import Tensor, nn

from dryfit._capture.module_calls import ModelTree
from dryfit._capture.quantization import pretrained_in
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._transform.quantizers.layers import is_adapter
from dryfit._workload.mesh import gathers_in_16_bits
from dryfit._workload.pass_dtypes import autocasts
from dryfit._workload.workload import Workload


def has_bitsandbytes_layers(model: nn.Module, workload: Workload) -> bool:
    """Return whether --quant or the checkpoint has bitsandbytes quantize the model."""
    return workload.uses_bitsandbytes or any(one.method == "bitsandbytes" for one in pretrained_in(ModelTree(model)))


def answer_in_input_dtype(model: nn.Module, workload: Workload) -> bool:
    """Cast each such layer's output back to its input's dtype, and return whether the workload has any.

    Under autocast a plain linear layer answers in 16 bits. One of bitsandbytes answers in fp32 if it is given fp32, so
    what lies between the layers takes twice the room.
    """
    if not autocasts(workload) or gathers_in_16_bits(workload) or not has_bitsandbytes_layers(model, workload):
        return False
    tree = ModelTree(model)
    parts: list[Any] = list(filter(is_transformers_model, tree.instances))
    heads = {part.get_output_embeddings() for part in parts}
    for instance, module in dict(zip(tree.instances, tree.modules, strict=True)).items():
        is_head = not heads.isdisjoint((instance, tree.instances[module.parent]))  # which peft may have wrapped
        if module.kind in ("Linear", "Conv1D") and module.parameters and not (is_head or is_adapter(module.name)):
            instance.register_forward_hook(_as_its_input)
    return True


def _as_its_input(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    return output.to(args[0].dtype) if args else output
