"""How GRPO's completions are generated: by the model itself, or by vLLM, which may take a share of the GPU."""

import math
from dataclasses import replace
from functools import cache

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import GIB, Gpu
from dryfit._ir.kinds import kind_of
from dryfit._ir.program import Part, Program
from dryfit._ir.trace import EMPTY_CACHE, GENERATION_PHASES, LIFETIME, Kernel, Label, Op, Trace
from dryfit._transform.editing import Edit
from dryfit._workload.habits.objective import ObjectiveHabits

VLLM_WEIGHTS_FACT = "vllm_weight_bytes"  # of the whole model in 16 bits, with any adapters merged
_VLLM_POOL = 8  # a stream of its own, since training reuses none of vLLM's blocks


def as_generated(trace: Trace, ops: list[Op]) -> list[Op]:
    """Return the traced generation as its engine launches it.

    vLLM merges the adapters, fuses what lies between products and attention, and replays CUDA graphs. Its tensors are
    its own, so these ops have none. The model's own `generate` stays eager when training is compiled.
    """

    @cache
    def launched(kernel: Kernel, launch: str) -> Kernel:
        return replace(kernel, arguments={**kernel.arguments, "launch": launch})

    if ObjectiveHabits.of(trace.workload).vllm != "off":
        merged = {index for index, module in enumerate(trace.modules) if ".lora_" in module.name}
        kept = (op for op in ops if _runs_in_vllm(op.kernel) and trace.module_of(op) not in merged)
        return [op.beside(launched(op.kernel, "graph")) for op in kept]
    if trace.workload.compile:
        return [op if op.kernel.trait == "marker" else op.running(launched(op.kernel, "eager")) for op in ops]
    return ops


def _runs_in_vllm(kernel: Kernel) -> bool:
    return kind_of(kernel) in ("matmul", "attention", "scan", "communication") or kernel.name == "dryfit.dequantize"


def with_vllm(program: Program, gpu: Gpu) -> Program:
    """Return the program with a colocated vLLM's share of this GPU taken: always, or while it is awake."""
    trace, habits = program.trace, ObjectiveHabits.of(program.trace.workload)
    if trace.workload.objective != "grpo" or habits.vllm != "colocate":
        return program
    edit, nbytes = Edit(trace), round(habits.vllm_memory_share * gpu.usable_bytes)
    if trace.workload.gpu is not None:
        _check_weights_fit(trace, gpu, nbytes)
    share = (edit.new_storage(nbytes, "vllm", _VLLM_POOL),)
    edit.labels[share[0]] = Label("(its weights and key-value cache)")

    def waking(part: Part) -> Part:
        count = sum(op.phase in GENERATION_PHASES for op in part.ops)
        if not (count and habits.vllm_sleep):
            return part
        wake = [Op(EMPTY_CACHE, "prefill"), Op(LIFETIME, "prefill", allocates=share)]
        sleep = [Op(LIFETIME, "last_decode", frees=share), Op(EMPTY_CACHE, "last_decode")]
        return part._replace(ops=[*wake, *part.ops[:count], *sleep, *part.ops[count:]])

    resident = trace.resident if habits.vllm_sleep else trace.resident + share
    return replace(
        program,
        trace=replace(trace, storages=edit.storages, labels=edit.labels, resident=resident),
        first_step=list(map(waking, program.first_step)),
        later_step=list(map(waking, program.later_step)),
        peak_bytes={},
    )


def with_vllm_weights(trace: Trace) -> Trace:
    """Note the bytes of vLLM's copy of the weights, which a sharded program no longer shows."""
    copied = (p for p in trace.parameters if not (trace.has_adapters and p.spec.requires_grad))
    nbytes = sum(min(trace.storages[p.storage].nbytes, 2 * p.spec.numel) for p in copied)
    return replace(trace, facts={**trace.facts, VLLM_WEIGHTS_FACT: nbytes})


def _check_weights_fit(trace: Trace, gpu: Gpu, share_bytes: int) -> None:
    weight_bytes = trace.facts[VLLM_WEIGHTS_FACT] / ObjectiveHabits.of(trace.workload).vllm_tensor_parallel
    if weight_bytes >= share_bytes:
        least = math.ceil(100 * weight_bytes / gpu.usable_bytes) / 100
        advice = (
            f"Raise --habit vllm_memory_share above {least:g}" if least < 1 else "Raise --habit vllm_tensor_parallel"
        )
        raise WorkloadError(
            f"vLLM's share of the {gpu.name}, {share_bytes / GIB:.3g} GiB, cannot hold its {weight_bytes / GIB:.3g} "
            f"GiB of weights. {advice}, or use --habit vllm=server."
        )
