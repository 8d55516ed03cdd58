"""The recording of one script: it makes this process believe in the GPU, and turns what then ran into a trace."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dryfit._base.libraries import imported_versions
from dryfit._capture import cuda_kernels, torch_private  # noqa: F401  (it registers kernels)
from dryfit._capture.askers import Pretence
from dryfit._capture.assumptions import Assumed
from dryfit._capture.autocast import cuda_autocast_on_meta
from dryfit._capture.block_attention import block_attention_on_meta
from dryfit._capture.cuda_api import pretending
from dryfit._capture.finish import restore_in_place_ops, storages_of
from dryfit._capture.traced_gpu import TRACED_GPU, TracedGpu
from dryfit._containment.imports import when_imported
from dryfit._dry_run import torch_internals
from dryfit._dry_run.branches import Branches
from dryfit._dry_run.epoch_end import EpochEnd
from dryfit._dry_run.hollow_weights import HollowWeights
from dryfit._dry_run.keepers import find_keepers
from dryfit._dry_run.libraries.support import support_libraries
from dryfit._dry_run.observed_workload import observed_workload
from dryfit._dry_run.ranks.rank import Rank
from dryfit._dry_run.roles import Weights
from dryfit._dry_run.script_calls import ScriptCalls
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.script_modules import ScriptModules
from dryfit._dry_run.script_recorder import ScriptRecorder, StandInFinder
from dryfit._dry_run.step_finder import StepFinder
from dryfit._dry_run.threads import record_threads
from dryfit._dry_run.torch_features import replace_features
from dryfit._hardware.gpus import Gpu
from dryfit._ir.script_record import Ending, ScriptJob, ScriptRecord
from dryfit._ir.trace import Trace

_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
MAX_STEPS_OFF_GPU = 20  # a script that trains this long on the CPU is not going to use the GPU
# They would load CUDA's own libraries, or compile for the card, if they heard of it.
_GPU_LIBRARIES = ("triton", "bitsandbytes", "xformers", "torchao", "kernels")
_TOLD_THE_TRUTH = tuple(f"{name}." for name in ("dryfit", *_GPU_LIBRARIES, *torch_internals.UNDERLYING_MODULES))


@dataclass
class _ScriptPretence(Pretence):
    """In a script all code is told of the GPU, torch's own included, except what lies beneath the tensors."""

    log: Any = None
    told_the_truth: tuple[str, ...] = _TOLD_THE_TRUTH

    def convince(self, library: str) -> None:
        self.told_the_truth = tuple(name for name in self.told_the_truth if name != f"{library}.")

    def convinces(self, frame: FrameType) -> bool:
        while frame.f_back and frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        return not f"{frame.f_globals.get('__name__')}.".startswith(self.told_the_truth)

    def offers_cuda(self, frame: FrameType) -> bool:
        return self.convinces(frame)

    def allocated_bytes(self) -> tuple[int, int]:
        return self.log.allocated_bytes, self.log.peak_allocated_bytes


class ScriptSession:
    """Once started, it lasts as long as the process. `stop` is called with the ending, and does not return."""

    def __init__(self, job: ScriptJob, stop: Callable[[Ending], None]) -> None:
        self.job, self.log = job, ScriptLog()
        gpu = Gpu.model_validate_json(job.gpu)
        self.gpu = TracedGpu(gpu, self.log)
        self.pretence = _ScriptPretence(gpu, job.gpus, log=self.log)
        self.branches = Branches(self.log.lines)
        self.weights = Weights(self.log)
        self.calls = ScriptCalls(self.log, self.pretence, self.weights, self.branches)
        self.model_hooks: list[Callable[[nn.Module], None]] = []  # called with each model before its first call
        self.finish_hooks: list[Callable[[], None]] = []  # called before the trace is made
        self.op_stand_ins: list[StandInFinder] = []  # the last is asked first
        self.modules = ScriptModules(self.log, self.weights, self._on_new_model)
        self.steps = StepFinder(self.log, self.weights, job.steps, self._on_update)
        self.rank = Rank(job, self.log, self.pretence, self.calls)
        self.patches = ExitStack()  # never closed
        self._stop = stop
        self._step_ends: list[int] | None = None  # once the steps that were asked for have run
        self._epoch_end = EpochEnd() if job.through_epoch else None

    def start(self) -> None:
        enter = self.patches.enter_context
        gc.disable()  # when the collector runs is chance, and would move lifetimes
        gc.freeze()
        TRACED_GPU.set(self.gpu)
        enter(cuda_autocast_on_meta())
        enter(pretending(self.pretence))
        replace_features(self.log, self.calls, self.modules)
        for name in ("flex_attention", "varlen"):
            when_imported(f"torch.nn.attention.{name}", lambda _: enter(block_attention_on_meta()))
        torch_internals.around_backward(self.calls, self.steps.backward)
        torch_internals.around_module_calls(self.modules.call)
        torch_internals.group_by_apparent_device(self.calls.device_of)
        nn.modules.module.register_module_parameter_registration_hook(HollowWeights(self.log, self.weights))
        self._watch_optimizers()
        self.rank.start(self.model_hooks)
        support_libraries(self)
        os.register_at_fork(after_in_child=torch_internals.leave_modes)  # a DataLoader's workers only load data
        record_threads(self._recording)
        enter(self._recording())

    @contextmanager
    def _recording(self) -> Iterator[None]:
        with torch_private.KERNEL_LAYER.on(), self.calls, ScriptRecorder(self.log, self.calls, self.op_stand_ins):
            yield

    def _watch_optimizers(self) -> None:
        initialize = Optimizer.__init__

        @wraps(initialize)
        def __init__(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialize(optimizer, *args, **kwargs)
            self.steps.note_optimizer(optimizer)

        Optimizer.__init__ = __init__  # type: ignore[method-assign, assignment]
        register_optimizer_step_pre_hook(self.steps.before_step)
        register_optimizer_step_post_hook(self.steps.after_step)

    def _on_new_model(self, model: nn.Module) -> None:
        for hook in self.model_hooks:
            hook(model)

    def _on_update(self) -> None:
        self.branches.step_ended()
        if self._step_ends is None and self.steps.is_done():
            self._step_ends = self.steps.step_ends()
        if self._step_ends is not None and (self._epoch_end is None or self._epoch_end.is_past()):
            self._stop("epoch" if self._epoch_end and self._epoch_end.was_reached else "steps")
        if self.steps.updates_off_gpu >= MAX_STEPS_OFF_GPU and not self.log.storage_bytes:
            self._stop("steps")

    def finish(self, ending: Ending) -> tuple[Trace, ScriptRecord]:
        """Return what ran. A script that was stopped is cut at the end of its last step."""
        log, step_ends = self.log, self._step_ends or self.steps.step_ends()
        log.close()
        for hook in self.finish_hooks:
            hook()
        keepers = find_keepers(log, step_ends, self.steps.graph_marks) if len(step_ends) > 1 else []
        ops = log.ops[: step_ends[-1]] if ending == "steps" and step_ends else log.ops
        parameters = self.weights.in_use(ops[: step_ends[-1]] if step_ends else ops)
        params, trainable_params = self.rank.count_params(parameters)
        restore_in_place_ops(log)
        if self.pretence.was_asked_which:
            self.gpu.hold_for_this_gpu_only()
        notes = [assumed.value for assumed in log.assumed if assumed not in (Assumed.THRESHOLD, Assumed.RANDOM)]
        trace = Trace(
            workload=observed_workload(self.job, ops, [p for p, _ in parameters], self.modules.compiled_ops).replace(
                **self.rank.cluster()
            ),
            ops=ops,
            storages=[each._replace(stream=n) for each, n in zip(storages_of(log), log.storage_streams, strict=True)],
            resident=tuple(log.resident),
            parameters=[parameter for parameter, _ in parameters],
            modules=self.modules.modules,
            calls=log.calls,
            kernel_choice=self.gpu.kernel_choice(),
            facts={},
            assumptions=tuple(dict.fromkeys([*log.assumptions, *self.rank.assumptions(), *notes])),
            warnings=tuple(dict.fromkeys([*log.warnings, *self.rank.warnings()])),
            versions=imported_versions(),
        )
        return trace, ScriptRecord(
            ending=ending,
            stopped_at=log.lines.running(),
            step_ends=step_ends,
            lines=list(log.lines.numbers),
            storage_lines=log.storage_lines,
            sync_lines=log.sync_lines,
            communicating_ops=[index for index, op in enumerate(ops) if op.stream != "compute"],
            repeats=log.repeats,
            early_starts=log.early_starts,
            branches=list(self.branches.taken.values()),
            keepers=keepers,
            expandable_segments=any(
                "expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS
            ),
            params=params,
            trainable_params=trainable_params,
        )
