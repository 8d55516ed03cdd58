"""Adds up a trace's work by module and by operator."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dryfit._commands.profile.experts import active_parameters
from dryfit._commands.profile.result import Layer, OperatorCost, Profile
from dryfit._ir.flops import CONVENTION
from dryfit._ir.module_tree import parameters_under
from dryfit._ir.trace import ENTER, FORWARD_PHASES, Call, Kernel, Trace
from dryfit._ir.work import uncounted_warnings, work_by_kernel
from dryfit._results.base import basis_of

_COUNTED = ("params", "trainable_params", "active_params", "param_bytes", "forward_flops", "backward_flops")


@dataclass(slots=True)
class _Sum:
    forward_flops: int = 0
    backward_flops: int = 0
    elementwise_flops: int = 0
    bytes_moved: int = 0
    seconds: float = 0.0

    def add(self, other: "_Sum") -> None:
        self.forward_flops += other.forward_flops
        self.backward_flops += other.backward_flops
        self.elementwise_flops += other.elementwise_flops
        self.bytes_moved += other.bytes_moved
        self.seconds += other.seconds

    def fields(self, total: "_Sum", is_timed: bool) -> dict[str, Any]:
        flops, total_flops = (part.forward_flops + part.backward_flops for part in (self, total))
        return {
            "forward_flops": self.forward_flops,
            "backward_flops": self.backward_flops,
            "elementwise_flops": self.elementwise_flops,
            "bytes_moved": self.bytes_moved,
            "flops_share": flops / (total_flops or 1),
            "bytes_share": self.bytes_moved / (total.bytes_moved or 1),
            "seconds": self.seconds if is_timed else None,
        }


def profile_of(trace: Trace, depth: int | None = None, seconds: Mapping[Kernel, float] | None = None) -> Profile:
    work = work_by_kernel(trace)
    runs = Counter((op.kernel, op.phase, trace.module_of(op)) for op in trace.ops if work[op.kernel].kind != "free")
    by_module = [_Sum() for _ in trace.modules]
    by_operator: defaultdict[str, _Sum] = defaultdict(_Sum)
    operator_calls: Counter[str] = Counter()
    kinds: dict[str, str] = {}
    total = _Sum()
    repeats = {phase: _exact(trace.repeats(phase)) for phase in {phase for _, phase, _ in runs}}
    for (kernel, phase, module), count in runs.items():
        kind, flops, elementwise_flops, bytes_moved = work[kernel]
        times = count * repeats[phase]
        flops = int(flops * times)
        part = _Sum(
            *((flops, 0) if phase in FORWARD_PHASES else (0, flops)),
            int(elementwise_flops * times),
            int(bytes_moved * times),
            seconds[kernel] * times if seconds else 0.0,
        )
        for target in (by_module[module], by_operator[kernel.name], total):
            target.add(part)
        operator_calls[kernel.name] += math.ceil(times)
        kinds[kernel.name] = kind

    is_timed = seconds is not None
    operators = [
        OperatorCost(name=name, kind=kinds[name], calls=operator_calls[name], **part.fields(total, is_timed))
        for name, part in by_operator.items()
    ]
    uncounted = {name: operator_calls[name] for name, kind in kinds.items() if kind == "unknown"}
    return Profile(
        workload=trace.workload,
        assumptions=list(trace.assumptions),
        warnings=[*trace.warnings, *uncounted_warnings(list(uncounted))],
        basis=basis_of(
            counted=(*_COUNTED, "elementwise_flops", "bytes_moved"), predicted=["seconds"] if is_timed else []
        ),
        params=sum(parameter.spec.numel for parameter in trace.parameters),
        trainable_params=sum(parameter.spec.numel for parameter in trace.parameters if parameter.spec.requires_grad),
        active_params=active_parameters(trace),
        param_bytes=sum(trace.storages[parameter.storage].nbytes for parameter in trace.parameters),
        forward_flops=total.forward_flops,
        backward_flops=total.backward_flops,
        elementwise_flops=total.elementwise_flops,
        bytes_moved=total.bytes_moved,
        flop_convention=CONVENTION,
        uncounted_ops=uncounted,
        layers=_layers(trace, by_module, total, depth, is_timed),
        operators=sorted(operators, key=lambda row: (-row.flops_share, -row.bytes_moved, row.name)),
    )


def _exact(repeats: float) -> int | Fraction:
    """Return a number whose products are exact, however large the counts."""
    return int(repeats) if repeats == int(repeats) else Fraction(repeats).limit_denominator()


def _layers(trace: Trace, own: list[_Sum], total: _Sum, max_depth: int | None, is_timed: bool) -> list[Layer]:
    modules = trace.modules
    whole = [_Sum() for _ in modules]
    for index in reversed(range(len(modules))):
        whole[index].add(own[index])
        if index:
            whole[modules[index].parent].add(whole[index])
    call_counts: defaultdict[int, float] = defaultdict(float)
    first_calls: dict[int, Call] = {}
    for op in trace.ops:
        if op.kernel is ENTER and op.phase in FORWARD_PHASES:
            call = trace.calls[op.call]
            call_counts[call.module] += trace.repeats(op.phase)
            first_calls.setdefault(call.module, call)

    held = parameters_under(modules)
    sizes = [parameter.spec.numel for parameter in trace.parameters]
    owners = Counter(parameter for module in modules for parameter in module.parameters)
    total_params = sum(sizes) or 1
    depths = [0] * len(modules)
    layers = []
    for index, module in enumerate(modules):
        depths[index] = depths[module.parent] + 1 if index else 0
        if max_depth is not None and depths[index] > max_depth:
            continue
        call = first_calls.get(index, Call(index, (), ()))
        unlisted = whole[index] if depths[index] == max_depth else own[index]
        params = sum(sizes[parameter] for parameter in held[index])
        layers.append(
            Layer(
                name=module.name,
                kind=module.kind,
                depth=depths[index],
                calls=round(call_counts[index]),
                input_shapes=list(map(list, call.input_shapes)),
                output_shapes=list(map(list, call.output_shapes)),
                params=params,
                params_share=params / total_params,
                shares_params=any(owners[parameter] > 1 for parameter in module.parameters),
                own_forward_flops=unlisted.forward_flops,
                own_backward_flops=unlisted.backward_flops,
                **whole[index].fields(total, is_timed),
            )
        )
    return layers
