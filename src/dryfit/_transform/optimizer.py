"""The optimizer's state, temporaries and passes over memory, as torch and bitsandbytes run it on CUDA."""

from functools import cache
from typing import NamedTuple

from dryfit._ir.trace import LIFETIME, Kernel, Label, Op, Parameter, Role, TensorSpec
from dryfit._transform.editing import Edit, ceil_div
from dryfit._workload.workload import Workload


class _OptimizerCosts(NamedTuple):
    states: int  # tensors as large as the parameter
    has_temporary: bool  # foreach Adam takes the root of every second moment at once
    passes: int  # times that memory as large as the parameters is read or written
    sweeps: int  # foreach calls


_RULES = {
    # decay 2, first moment 3, second moment 2 + 3, root 2, bias correction 2, epsilon 2, update 4
    "adamw": _OptimizerCosts(2, True, 20, 8),
    "adam": _OptimizerCosts(2, True, 18, 7),
    "adamw-fused": _OptimizerCosts(2, False, 7, 1),
    "adamw-8bit": _OptimizerCosts(2, False, 5, 1),
    "sgd-momentum": _OptimizerCosts(1, False, 8, 3),
    "sgd": _OptimizerCosts(0, False, 3, 1),
}
_MIN_8BIT_ELEMENTS = 4096
_8BIT_BLOCK = 256
_SYNC = Kernel("aten._local_scalar_dense")


def optimizer_ops(edit: Edit, trained: list[Parameter], workload: Workload) -> tuple[list[Op], list[Op]]:
    """Return the ops that create the optimizer's state in the first step, and the ops of every update."""
    if workload.optimizer == "none" or not trained:
        return [], []
    rule = _RULES[workload.optimizer]

    def storage_for(parameter: Parameter, nbytes: int, role: Role) -> int:
        storage = edit.new_storage(nbytes, role)
        edit.labels[storage] = Label(parameter.name, parameter.spec if nbytes == parameter.spec.nbytes else None)
        return storage

    sizes = [(p, size) for p in trained for size in _state_sizes(p.spec, workload.optimizer, rule)]
    state = tuple(storage_for(parameter, size, "optimizer") for parameter, size in sizes)
    temporaries = tuple(storage_for(p, p.spec.nbytes, "temporary") for p in trained if rule.has_temporary)
    total_bytes = sum(parameter.spec.nbytes for parameter in trained)

    def sweep(name: str, passes: int, sweeps: int) -> Kernel:
        return sweep_kernel(name, passes * total_bytes, len(trained), sweeps)

    every_step = []
    if workload.dtypes.scales_loss:  # GradScaler divides the gradients, and the host waits to hear of overflows
        every_step += [Op(sweep("optimizer_unscale", 2, 1), "optimizer"), Op(_SYNC, "optimizer")]
    if workload.optimizer == "adamw-8bit":  # bitsandbytes updates one tensor at a time, and waits for each
        update_of = cache(lambda nbytes: sweep_kernel("optimizer_update", rule.passes * nbytes, 1, rule.sweeps))
        every_step += [Op(kernel, "optimizer") for p in trained for kernel in (update_of(p.spec.nbytes), _SYNC)]
    else:
        update = sweep("optimizer_update", rule.passes, rule.sweeps)
        every_step.append(Op(update, "optimizer", allocates=temporaries, frees=temporaries))
    return [Op(LIFETIME, "optimizer", allocates=state)], every_step


def sweep_kernel(name: str, traffic_bytes: int, tensors: int, sweeps: int) -> Kernel:
    """Return the kernel of some foreach calls over a list of tensors."""
    arguments = {"tensors": tensors, "sweeps": sweeps}
    return Kernel(f"dryfit.{name}", (TensorSpec.flat(traffic_bytes),), ("traffic",), (), arguments)


def _state_sizes(spec: TensorSpec, optimizer: str, rule: _OptimizerCosts) -> list[int]:
    if optimizer == "adamw-8bit":
        is_small = spec.numel < _MIN_8BIT_ELEMENTS
        return [4 * spec.numel] * 2 if is_small else [spec.numel, 4 * ceil_div(spec.numel, _8BIT_BLOCK)] * 2
    step_counter = [4] if optimizer == "adamw-fused" else []  # the others keep theirs on the host
    return step_counter + [spec.nbytes] * rule.states
