"""Samples a real run's memory after each leaf module, as the prediction does."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dryfit._base.errors import DryfitError, ModelError, WorkloadError, summarize
from dryfit._capture import torch_private
from dryfit._capture.sources.load import load_source
from dryfit._commands.memory.growth import growth_per_step
from dryfit._commands.memory.meters import Meter, meter_for
from dryfit._commands.memory.recording_result import Event, Recording, Sample
from dryfit._models.model_spec import ModelSpec
from dryfit._report import units
from dryfit._results.base import basis_of
from dryfit._runtime import devices
from dryfit._runtime.passes import Passes
from dryfit._runtime.real_model import materialized
from dryfit._workload.workload import Workload

MAX_MODULE_SAMPLES = 100_000  # after these, a long loop is sampled only where its phases change


class MemoryRecorder:
    """A context manager that records a real loop's memory. `dryfit.record_memory` documents it."""

    result: Recording

    def __init__(
        self,
        model: nn.Module,
        workload: Workload,
        on_result: Callable[[Recording], None] = lambda _: None,
        inputs: Iterable[Tensor] = (),
        held_bytes: int = 0,  # what the GPU holds that is not the run's
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"Memory is recorded around an nn.Module, and not a {type(model).__name__}. Pass the model."
            )
        self._model, self._workload, self._on_result = model, workload, on_result
        self._inputs, self._held_bytes = list(inputs), held_bytes
        self._device, self._other_devices = self._find_devices(())
        if self._device.type == "meta":
            raise ModelError("The model is on the meta device, where nothing takes memory. Use dryfit.memory.")
        self._meter = self._new_meter()
        self._metering = ExitStack()
        self._is_device_settled = False
        self._timeline: list[Sample] = []
        self._step_end_bytes: list[int] = []
        self._peak: tuple[int, Sample] | None = None  # and its place in the timeline
        self._phase = ""  # between steps
        self._has_trained = self._is_stepped_by_hand = self._ended_since_forward = False
        self._ready: Counter[str] = Counter()
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        keep = self._hooks.enter_context
        keep(self._metering).enter_context(self._meter)
        keep(self._model.register_forward_pre_hook(lambda _, *call: self._begin_forward(call), with_kwargs=True))
        for name, module in self._model.named_modules():
            if next(module.children(), None) is None:
                keep(module.register_forward_hook(partial(self._after_forward, name)))
            trained = [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
            for parameter in trained:
                keep(parameter.register_post_accumulate_grad_hook(partial(self._after_gradient, name, len(trained))))
        keep(register_optimizer_step_pre_hook(lambda *_: self._enter_phase("optimizer")))
        keep(register_optimizer_step_post_hook(lambda *_: self._end_step()))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        """Build the result, even after an error, since it is most useful when the loop ran out of memory."""
        if self._phase or not self._timeline:
            self._sample("boundary")
        growth = growth_per_step(self._step_end_bytes)  # a step that the block's end closes is not measured alike
        if self._phase and error_type is None:
            self._step_end_bytes.append(self._meter.now()[0])
        self._hooks.close()
        self.result = self._recording(growth)
        self._on_result(self.result)

    def step(self) -> None:
        """End a step explicitly. After the first call, steps are no longer detected automatically."""
        self._is_stepped_by_hand = True
        self._end_step(by_hand=True)

    def _end_step(self, *, by_hand: bool = False) -> None:
        if self._phase:
            self._sample("boundary")
        if self._phase and by_hand == self._is_stepped_by_hand:
            if self._ended_since_forward:  # a second optimizer
                self._step_end_bytes.pop()
            self._step_end_bytes.append(self._meter.now()[0])
            self._phase, self._ended_since_forward = "", True

    def _find_devices(self, call: object) -> tuple[torch.device, list[torch.device]]:
        """Return the device to meter, which is the fullest accelerator if there is one, and the other accelerators."""
        given = (leaf for leaf in torch_private.tree_leaves(call) if isinstance(leaf, Tensor))
        elements: Counter[torch.device] = Counter()
        for tensor in chain(self._model.parameters(), self._model.buffers(), self._inputs, given):
            if not nn.parameter.is_lazy(tensor):
                elements[tensor.device] += tensor.numel()
        ranked = [device for device, _ in elements.most_common()] or [torch.device("cpu")]
        accelerators = [device for device in ranked if device.type not in ("cpu", "meta")]
        return (accelerators or ranked)[0], accelerators[1:]

    def _new_meter(self) -> Meter:
        gradients = (parameter.grad for parameter in self._model.parameters() if parameter.grad is not None)
        existing = chain(self._model.parameters(), self._model.buffers(), self._inputs, gradients)
        return meter_for(self._device, existing, self._held_bytes)

    def _settle_device(self, call: object) -> None:
        """Follow a model that was moved after the block began, as Trainer and accelerate move it."""
        device, self._other_devices = self._find_devices(call)
        self._is_device_settled = True
        # Dispatch modes form a stack, so under another one the counting meter can be neither removed nor added.
        is_on_top = torch_private.top_dispatch_mode() in (None, self._meter)
        if device != self._device and (is_on_top or device.type == "cuda"):
            if is_on_top:
                self._metering.close()
            self._device = device
            self._meter = self._metering.enter_context(self._new_meter())
        elif device != self._device:
            self._other_devices.insert(0, device)
        self._inputs = []  # which the loop may now free

    def _begin_forward(self, call: object = ()) -> None:
        if not self._is_device_settled:
            self._settle_device(call)
        if self._phase == "forward" and not self._has_trained and self._workload.mode != "generate":
            self._end_step()  # each call of a model that is not being trained is a step
        self._ended_since_forward = False
        self._enter_phase("forward")

    def _enter_phase(self, phase: str) -> None:
        if phase != self._phase:
            if self._phase:
                self._sample("boundary")
            self._phase, self._has_trained = phase, self._has_trained or phase != "forward"
            self._sample("boundary")

    def _after_forward(self, name: str, *_: Any) -> None:
        if torch_private.running_autograd_node() is None:  # and not a checkpoint's recomputation
            if self._phase != "forward":  # the loop calls a part of the model, or its generate
                self._begin_forward()
            self._sample("module", name)

    def _after_gradient(self, name: str, parameters: int, _: Tensor) -> None:
        if self._phase != "backward":  # the loss and the first of backward lie behind, and count as backward
            self._phase, self._has_trained = "backward", True
        self._ready[name] += 1
        if self._ready[name] % parameters == 0:
            self._sample("module", name)

    def _sample(self, event: Event, module: str = "") -> None:
        step = len(self._step_end_bytes) + (0 if self._ended_since_forward else 1)
        sample = partial(Sample.model_construct, step=step, phase=self._phase or "forward", module=module)
        (allocated, reserved), peak = self._meter.now(), self._meter.peaks()[0]
        if self._peak is None or peak > self._peak[1].allocated_bytes:
            self._peak = (
                len(self._timeline),
                sample(event="peak", allocated_bytes=peak, reserved_bytes=max(reserved, peak)),
            )
        if event != "module" or len(self._timeline) < MAX_MODULE_SAMPLES:
            self._timeline.append(sample(event=event, allocated_bytes=allocated, reserved_bytes=reserved))

    def _recording(self, growth: int) -> Recording:
        assert self._peak is not None
        place, peak = self._peak
        advice = "Look for tensors kept across steps, such as an output or a loss stored without .item()"
        counting_note = "Memory is that of the live tensors, without kernels' scratch or an allocator's"
        assumptions = [] if self._device.type == "cuda" else [counting_note]
        if self._held_bytes:
            assumptions.append(
                f"The {units.size(self._held_bytes)} of your own model, which the run copies, are left out"
            )
        warnings = [f"Memory grows by {units.size(growth)} with each step. {advice}"] if growth else []
        if self._other_devices:
            others = ", ".join(map(str, self._other_devices))
            warnings.append(f"Only {self._device} is recorded, and the model also uses {others}")
        return Recording(
            workload=self._workload
            if self._has_trained or self._workload.mode != "train"
            else self._workload.replace(mode="infer"),
            assumptions=assumptions,
            warnings=warnings,
            basis=basis_of(measured=("peak_allocated_bytes", "peak_reserved_bytes", "step_end_bytes", "timeline")),
            machine=devices.machine_of(self._device),
            peak_allocated_bytes=peak.allocated_bytes,
            peak_reserved_bytes=self._meter.peaks()[1],
            steps=len(self._step_end_bytes),
            step_end_bytes=self._step_end_bytes,
            growth_bytes_per_step=growth,
            timeline=[*self._timeline[:place], peak, *self._timeline[place:]],
        )


def _gpu_bytes(model: nn.Module, device: torch.device) -> int:
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters() if p.grad is not None)]
    return sum(tensor.nbytes for tensor in tensors if tensor.device == device) if device.type == "cuda" else 0


def measure_memory(spec: ModelSpec, workload: Workload, device: torch.device, steps: int) -> Recording:
    """Run the workload's steps and record their memory. The optimizer uses foreach, as it does on CUDA."""
    try:
        with devices.running_on(device):
            source = load_source(spec, workload.image, "random")
            # A model that is on the GPU already is there beside the copy that runs.
            held_bytes = _gpu_bytes(source.model, device) if spec.kind == "module" else 0
            with materialized(source, workload, device, copies_weights=spec.kind == "module") as example:
                passes = Passes(source.model, example, workload, device, source.loss)
                passes.add_optimizer(foreach=True)
                torch.cuda.empty_cache()  # or blocks from earlier work would count as reserved
                inputs = example.tensors()
                with (
                    passes.settings(),
                    MemoryRecorder(source.model, workload, inputs=inputs, held_bytes=held_bytes) as recorder,
                ):
                    recorder.step()
                    for _ in range(steps):
                        passes.step()
                        recorder.step()
    except DryfitError:
        raise
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise WorkloadError(f"The run does not fit on this machine's {device}. Measure a smaller one.") from error
        raise ModelError(f"{spec.name} failed on {device} ({summarize(error)}). --debug shows where.") from error
    return recorder.result
