"""Describes what a script ran in the terms of a workload: its mode, its precision, and whether it is compiled."""

from collections import Counter

import torch

from dryfit._ir.flops import matrix_flops
from dryfit._ir.script_record import ScriptJob
from dryfit._ir.trace import Op, Parameter
from dryfit._workload.precision import DTYPES, Precision, uniform_precision
from dryfit._workload.workload import Workload


def observed_workload(job: ScriptJob, ops: list[Op], parameters: list[Parameter], compiled_ops: int) -> Workload:
    phases = Counter(op.phase for op in ops)
    return Workload(
        model=job.script,
        mode="train" if phases["backward"] else "infer",
        precision=_precision(ops, parameters),
        compile=2 * compiled_ops > phases["forward"],
    )


def _precision(ops: list[Op], parameters: list[Parameter]) -> Precision:
    flops: Counter[str] = Counter()
    for kernel, count in Counter(op.kernel for op in ops).items():
        if kernel.inputs:
            flops[kernel.inputs[0].dtype] += count * (matrix_flops(kernel) or 0)
    sizes: Counter[str] = Counter()
    for parameter in parameters:
        sizes[parameter.spec.dtype] += parameter.spec.numel
    compute = max(+flops, key=flops.__getitem__, default="float32")
    weights = max(sizes, key=sizes.__getitem__, default=compute)
    if compute == "float32":
        return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
    mixed = (name for name, dtypes in DTYPES.items() if (dtypes.parameter, dtypes.compute) == (weights, compute))
    return next(mixed, uniform_precision(compute))
