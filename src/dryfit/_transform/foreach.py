"""Turns recorded foreach and fused optimizer ops into sweeps over memory, as the built-in optimizer's are."""

from functools import cache

from dryfit._ir.trace import Kernel, Op
from dryfit._transform.matrix_optimizers import sweep_kernel

_FUSED_OPTIMIZERS = ("aten._fused_adam", "aten._fused_sgd", "aten._fused_adagrad")
_ONLY_READ = ("grads", "state_steps", "lr", "grad_scale", "found_inf")


def with_sweeps(ops: list[Op]) -> list[Op]:
    """Return the ops with each that works on a list of tensors replaced by one sweep of the bytes that it moves."""

    @cache
    def swept(kernel: Kernel) -> Kernel:
        if not kernel.name.startswith(("aten._foreach_", "aten._amp_", *_FUSED_OPTIMIZERS)):
            return kernel
        operands = list(zip(kernel.input_names, kernel.inputs, strict=True))
        if kernel.name.startswith(_FUSED_OPTIMIZERS):
            written = [spec for name, spec in operands if name not in _ONLY_READ]
        else:
            written = [*kernel.outputs] or [spec for name, spec in operands if name == "self"]
        traffic_bytes = sum(spec.nbytes for spec in (*kernel.inputs, *written))
        return sweep_kernel("optimizer_update", traffic_bytes, kernel.input_names.count(kernel.input_names[0]), 1)

    return [op if swept(op.kernel) is op.kernel else op.running(swept(op.kernel)) for op in ops]
