"""Finds changes of options that would make a workload fit. Each is predicted in full."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dryfit._base.errors import DryfitError
from dryfit._commands.memory.result import Memory, Remedy
from dryfit._estimate.memory import Footprint
from dryfit._hardware.gpus import Gpu
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

SUGGESTED_LORA_RANK = 16
_LEAST_SAVING = 0.005

Estimate = Callable[[Workload, bool], Footprint]  # the flag is expandable segments


class _OptionChange(NamedTuple):
    """A change of workload options to try.

    `changes_result` says whether it alters what the model computes or learns.
    """

    description: str
    fields: dict[str, Any]
    changes_result: bool = False
    expandable: bool = False


def remedies_for(memory: Memory, gpu: Gpu, estimate: Estimate, *, is_quantized: bool) -> list[Remedy]:
    """Return the remedies that help, with the lowest reserved peak first and those that add GPUs last.

    If none is enough alone, combinations are also tried. A checkpoint that `is_quantized` gets no --quant.
    """

    def remedy_of(change: _OptionChange) -> Remedy | None:
        expandable = change.expandable or memory.expandable_segments
        try:
            workload = memory.workload.replace(**change.fields)
            footprint = estimate(workload, expandable)
        except DryfitError:  # it does not apply to this model, or a saved trace cannot change that way
            return None
        return Remedy(
            change=change.description,
            flags=workload.flags() + (["--expandable-segments"] if expandable else []),
            peak_allocated_bytes=footprint.peak_allocated_bytes,
            peak_reserved_bytes=footprint.peak_reserved_bytes,
            saved_bytes=memory.peak_allocated_bytes - footprint.peak_allocated_bytes,
            fits=footprint.fits,
            changes_result=change.changes_result,
            adds_gpus=workload.gpus > memory.workload.gpus,
        )

    possible = [
        (change, remedy) for change in _candidate_changes(memory, gpu, is_quantized) if (remedy := remedy_of(change))
    ]
    remedies = [remedy for _, remedy in possible]
    on_these_gpus = [(change, remedy) for change, remedy in possible if "gpus" not in change.fields]
    if not any(remedy.fits and not remedy.changes_result for _, remedy in on_these_gpus):
        # One that saves nothing alone may matter once another has moved the peak.
        harmless = [change for change, _ in on_these_gpus if not (change.changes_result or change.expandable)]
        further = [[change] for change, _ in possible if change not in harmless and "seq" not in change.fields]
        for extra in ([], *further) if harmless else ():
            combined = remedy_of(_combined(harmless + extra)) if len(harmless + extra) > 1 else None
            if combined and (combined.fits or not extra):
                remedies.append(combined)
                if combined.fits and not extra:
                    break
    most_reserved_bytes = (1 - _LEAST_SAVING) * memory.peak_reserved_bytes
    helpful = (remedy for remedy in remedies if remedy.fits or remedy.peak_reserved_bytes <= most_reserved_bytes)
    return sorted(helpful, key=lambda remedy: (remedy.adds_gpus, remedy.peak_reserved_bytes))


def _combined(changes: list[_OptionChange]) -> _OptionChange:
    """Merge several changes into one, described by its flags."""
    fields = {name: value for change in changes for name, value in change.fields.items()}
    expandable = any(change.expandable for change in changes)
    flags = Workload.model_construct(model="", **fields).flags() + (["--expandable-segments"] if expandable else [])
    description = " ".join(flags) + (", no --keep-grads" if "keep_grads" in fields else "")
    return _OptionChange(description.lstrip(", "), fields, any(change.changes_result for change in changes), expandable)


def _candidate_changes(memory: Memory, gpu: Gpu, is_quantized: bool) -> Iterator[_OptionChange]:
    """Yield each single change that might save memory for this workload."""
    workload = memory.workload
    is_training, batch = workload.mode == "train", workload.micro_batch

    def setting(changes_result: bool = False, /, **fields: Any) -> _OptionChange:
        return _combined([_OptionChange("", fields, changes_result)])

    if batch > 1:
        parts = next(parts for parts in range(2, batch + 1) if batch % parts == 0)
        accumulation = {"accumulate": workload.accumulate * parts} if is_training else {}
        yield setting(batch=batch // parts, **accumulation)
    half = "bf16" if gpu.bf16_tflops else "fp16"
    if workload.precision in ("fp32", "tf32"):
        yield setting(precision=f"amp-{half}" if is_training else half)
    if workload.attention == "eager":
        yield setting(attention="sdpa")
    if is_training:
        yield from (
            setting(**{name: True}) for name in ("checkpointing", "chunked_loss") if not getattr(workload, name)
        )
        if workload.keep_grads:
            yield setting(keep_grads=False)
        if workload.optimizer == "adamw":
            yield setting(optimizer="adamw-fused")
        if workload.optimizer in ("adamw", "adamw-fused", "adam"):
            yield setting(True, optimizer="adamw-8bit")
        if not workload.lora:
            yield setting(True, lora=SUGGESTED_LORA_RANK)
    if not (workload.quant or is_quantized):
        yield setting(True, quant="nf4")  # which applies in training only if there are adapters
        if is_training and not workload.lora:
            yield setting(True, quant="nf4", lora=SUGGESTED_LORA_RANK)
    if workload.seq and workload.seq > 1:
        yield setting(True, seq=workload.seq // 2)
    mesh = mesh_of(workload)
    if mesh.pipeline > 1:
        if workload.schedule != "1f1b" and is_training:
            yield _OptionChange("--schedule 1f1b", {"schedule": "1f1b", "chunks": None, "at": ()})
        longer = mesh._replace(pipeline=2 * mesh.pipeline)
        yield setting(gpus=longer.gpus, parallel=longer.spelled(), at=())
    elif mesh.tensor == 1:
        gpus = (
            mesh.gpus
            if mesh.gpus > 1 and not mesh.policy.parameters.is_sharded
            else max(2 * mesh.gpus, workload.gpus_per_node)
        )
        yield setting(gpus=gpus, parallel="fsdp" if is_training else "tensor")
    if not memory.expandable_segments:
        yield _OptionChange("--expandable-segments", {}, expandable=True)
