"""A recording session: it records whatever torch code runs inside it, and turns the record into a Trace."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dryfit._base.libraries import imported_versions
from dryfit._capture import cuda_kernels, torch_private, transformers_support  # noqa: F401  (it registers kernels)
from dryfit._capture.askers import Pretence
from dryfit._capture.autocast import cuda_autocast_on_meta, meta_sharing_autocast_with, transformers_autocast_on_meta
from dryfit._capture.block_attention import block_attention_on_meta
from dryfit._capture.cuda_api import pretending
from dryfit._capture.decoder_settings import decoder_facts
from dryfit._capture.early_transformers import tying_on_meta
from dryfit._capture.finish import drop_unused_outside_parameters, restore_in_place_ops, storages_of
from dryfit._capture.fsdp import unit_facts
from dryfit._capture.isolation import PROCESS_LOCK, isolated
from dryfit._capture.log import Log
from dryfit._capture.module_calls import CallTracker, ModelTree
from dryfit._capture.nested import plain_tensors
from dryfit._capture.python_calls import PythonCalls
from dryfit._capture.quantization import quantization_facts
from dryfit._capture.recorder import Recorder
from dryfit._capture.scans.seams import ScanKernels
from dryfit._capture.traced_gpu import TRACED_GPU, TracedGpu
from dryfit._hardware.gpus import Gpu
from dryfit._ir.trace import EXIT, NO_CALL, Trace
from dryfit._workload.workload import Workload


class RecordingSession:
    """Records the ops that the entering thread runs on meta tensors, with the kernels that `gpu` would choose.

    The code inside is the driver. `steps.py` holds the built-in ones, and an ordinary training loop is another:

        with RecordingSession(gpu) as session:
            session.track(model)
            for batch in batches:
                model(batch.cuda()).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        trace = session.finish(workload)

    `Tensor.backward` and `Optimizer.step` label their own ops. A driver sets any other phase on `log`.
    """

    def __init__(
        self,
        gpu: Gpu,
        *,
        fused_attention: bool = True,
        is_compiled: bool = False,
        has_transformer_engine: bool = False,
        pretence: Pretence | None = None,
    ) -> None:
        self.log = Log()
        self._scans = ScanKernels(is_fused=fused_attention)
        self._gpu = TracedGpu(
            gpu,
            self.log,
            fused_attention=fused_attention,
            is_compiled=is_compiled,
            has_transformer_engine=has_transformer_engine,
        )
        self._pretence = pretence
        self._tree = ModelTree()
        self._calls = CallTracker(self._tree, self.log)
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(isolated())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(cuda_autocast_on_meta())
            stack.enter_context(pretending(self._pretence))
            stack.enter_context(block_attention_on_meta())
            stack.enter_context(transformers_support.experts_as_on_cuda(self._gpu))
            stack.enter_context(torch_private.foreach_optimizers_on_meta())
            if "torch._dynamo" in sys.modules:  # parts under torch.compile are traced as eager code
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
            stack.callback(TRACED_GPU.reset, TRACED_GPU.set(self._gpu))
            stack.callback(self._calls.remove_hooks)
            stack.callback(self.log.close)
            stack.enter_context(torch_private.KERNEL_LAYER.on())
            stack.enter_context(PythonCalls(self.log, repeats_calls=True))
            stack.enter_context(Recorder(self.log))
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._undo.__exit__(*exception)

    def track(self, model: nn.Module, name: str = "") -> None:
        """Register a meta model's weights and buffers, and attribute ops to its modules from now on.

        A model without a name is the trace's root, and must come first. Named models become children of the root.
        """
        with torch_private.without_function_modes():
            known_parameters = len(self._tree.parameters)
            self._tree.add(model, name)
            for parameter_name, parameter in self._tree.parameters[known_parameters:]:
                self.log.add_parameter(parameter_name, parameter)
            for buffer in model.buffers():
                self.log.storage_of(buffer, "buffer")
        self._calls.hook_new_modules()
        self._undo.enter_context(transformers_autocast_on_meta(model))
        self._undo.enter_context(self._scans.standing_in(model))

    def mark_inputs(self, tensors: Iterable[Tensor]) -> None:
        """Count these tensors' memory as inputs."""
        with torch_private.without_function_modes():
            for tensor in tensors:
                self.log.storage_of(tensor, "input")

    @property
    def called_sdpa(self) -> bool:
        """Whether anything has called scaled_dot_product_attention."""
        return self._gpu.called_sdpa

    def last_module_name(self) -> str:
        """Return the module that ran the latest op, which is where an exception came from."""
        calls = (op.call for op in reversed(self.log.ops) if op.kernel is not EXIT)
        return self._calls.module_name(next(calls, NO_CALL))

    def finish(self, workload: Workload, assumptions: Iterable[str] = (), warnings: Iterable[str] = ()) -> Trace:
        """Turn the record into a Trace. Call it once, after the session has ended."""
        log = self.log
        if self._pretence and self._pretence.was_asked_which:
            self._gpu.hold_for_this_gpu_only()
        drop_unused_outside_parameters(log)
        restore_in_place_ops(log)
        parameters = log.parameters + log.outside_parameters
        root, *others = self._tree.modules or [ModelTree.EMPTY_ROOT]
        root = root._replace(parameters=(*root.parameters, *range(len(log.parameters), len(parameters))))
        described = next(filter(transformers_support.is_transformers_model, self._tree.instances), None)
        trace = Trace(
            workload=workload,
            ops=log.ops if log.ops[0].frees else log.ops[1:],
            storages=storages_of(log),
            resident=tuple(log.resident),
            parameters=parameters,
            modules=[root, *others],
            calls=log.calls,
            kernel_choice=self._gpu.kernel_choice(),
            facts={} if described is None else transformers_support.facts_of(described),
            assumptions=tuple(dict.fromkeys([*assumptions, *self._own_assumptions()])),
            warnings=(*warnings, *self._scans.warnings()),
            versions=imported_versions(),
        )
        facts = self._scans.facts() | unit_facts(self._tree, trace) | quantization_facts(self._tree)
        if described is not None and workload.mode == "generate":
            facts |= decoder_facts(described)
        return replace(trace, facts={**trace.facts, **facts})

    def _own_assumptions(self) -> Iterator[str]:
        yield from self._scans.assumptions()
        for assumed, call in self.log.assumed.items():
            place = self._calls.module_name(call)
            yield f"{assumed.value} (first in {place})" if place else assumed.value

    def _is_drivers_optimizer(self) -> bool:
        """Optimizer hooks are global: they also fire in other threads, and for an optimizer inside a module."""
        return TRACED_GPU.get(None) is self._gpu and not self.log.open_calls

    def _before_optimizer_step(self, *_: Any) -> None:
        if self._is_drivers_optimizer():
            self.log.phase = "optimizer"

    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_drivers_optimizer():
            with torch_private.without_function_modes():
                for tensor in plain_tensors(list(optimizer.state.values())):
                    self.log.storage_of(tensor, "optimizer")
            self.log.phase = "forward"


@contextmanager
def weightless() -> Iterator[None]:
    """Build a model on the meta device. Tensors that its constructor reads still have values."""
    log = Log()
    try:
        with (
            PROCESS_LOCK,
            tying_on_meta(),
            meta_sharing_autocast_with("cpu"),  # a constructor may run a layer to learn its output's shape
            torch.device("meta"),
            PythonCalls(log, is_building=True),
            Recorder(log),
        ):
            yield
    finally:
        log.close()
        log.ops.clear()
