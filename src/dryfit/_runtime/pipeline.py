"""Runs a split on torch.distributed.pipelining."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.distributed import pipelining

from dryfit._base.errors import WorkloadError
from dryfit._capture import torch_private
from dryfit._capture.nested import as_arguments
from dryfit._pipeline.timetable import PipelineSchedule
from dryfit._runtime.graph_parts import FlatModel, cut_into_parts
from dryfit._runtime.real_model import require_weights
from dryfit._workload.workload import Workload


class _MeanGradients:
    """A schedule mixin that sums tied gradients across ranks and averages over micro-batches.

    torch mishandles a weight that several chunks use. On several ranks, it leaves each copy with only its own share. On
    one rank, it divides once for each chunk.
    """

    modules: list[nn.Module]
    microbatches: int
    tied: list[tuple[nn.Parameter, Any]]  # with the group of the ranks that hold it
    trains: bool

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().step(*args, **kwargs)  # type: ignore[misc]
        if self.trains:
            self._complete_gradients()
        return result

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """Run forward only. torch's `eval` calls `step`, which must then leave the gradients alone."""
        trains, self.trains = self.trains, False
        try:
            return super().eval(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.trains = trains

    def _complete_gradients(self) -> None:
        for parameter, holders in self.tied:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad, group=holders)
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.div_(self.microbatches)

    def parameters(self) -> Iterator[nn.Parameter]:
        return nn.ModuleList(self.modules).parameters()


class GPipe(_MeanGradients, pipelining.ScheduleGPipe):
    pass


class OneForwardOneBackward(_MeanGradients, pipelining.Schedule1F1B):
    pass


class Interleaved(_MeanGradients, pipelining.ScheduleInterleaved1F1B):
    pass


class _ContiguousGradient(torch.autograd.Function):
    """An identity whose gradient is contiguous, because only contiguous tensors can be sent."""

    @staticmethod
    def forward(ctx: Any, received: Tensor) -> Tensor:
        return received.view_as(received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


class _StageModule(nn.Module):
    """A wrapper that returns a part's single output without a tuple, as a loss function expects."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, *inputs: Tensor) -> Any:
        outputs = self.part(*(_ContiguousGradient.apply(x) if x.requires_grad else x for x in inputs))
        return outputs[0] if len(outputs) == 1 else outputs


def schedule_for(
    model: nn.Module,
    cuts: Sequence[str],
    workload: Workload,
    args: Any,
    kwargs: dict[str, Any] | None,
    loss: Callable[[Any, Any], Tensor] | None,
    group: Any,
    device: Any,
) -> Any:
    """Build this rank's pipeline schedule for the given cuts."""
    order = PipelineSchedule.of(workload)
    _check_call(model, order, group, args is not None or bool(kwargs))
    if loss is not None and not torch_private.pipelines_can_train():
        raise WorkloadError(
            f"Training a pipeline needs torch 2.13 or later, and this is {torch.__version__}. Upgrade it."
        )
    rank, device = dist.get_rank(group), torch.device(device or _default_device(group))
    flat = FlatModel(model, as_arguments(args), kwargs or {})
    with _on_one_device(model, flat.example()) as example:
        graphs = cut_into_parts(flat, example, cuts)
    parts: list[nn.Module] = [_StageModule(_on_device(part.module, device)) for part in graphs]
    own = range(rank, order.chunks, order.stages)
    for tensor in (tensor for k in own for tensor in _tensors_of(parts[k])):
        _move(tensor, device)
    stage_class = torch_private.pipeline_stage_class()
    stages: list[Any] = [stage_class(parts[k], k, order.chunks, device, group=group) for k in own]

    schedule: _MeanGradients
    options: dict[str, Any] = {"n_microbatches": order.microbatches, "loss_fn": loss, "scale_grads": False}
    if order.chunks_per_stage > 1:
        schedule = Interleaved(stages, **options)
    else:  # torch's 1F1B refuses fewer micro-batches than stages
        alternates = order.name == "1f1b" and order.microbatches >= order.stages and loss is not None
        schedule = (OneForwardOneBackward if alternates else GPipe)(stages[0], **options)
    schedule.modules, schedule.microbatches = [parts[k] for k in own], order.microbatches
    schedule.trains = loss is not None
    schedule.tied = [] if loss is None else _tied(model, parts, order.stages, group)
    return schedule


def _check_call(model: nn.Module, order: PipelineSchedule, group: Any, has_inputs: bool) -> None:
    if not isinstance(model, nn.Module) or not has_inputs:
        raise WorkloadError("A pipeline needs the nn.Module itself, and one micro-batch in args=(...). Pass both.")
    require_weights(model, type(model).__name__)
    if not dist.is_initialized():
        raise WorkloadError("There is no process group. Call torch.distributed.init_process_group, under torchrun.")
    if dist.get_world_size(group) != order.stages:
        raise WorkloadError(
            f"The split has {order.stages} stages, and the group {dist.get_world_size(group)} processes. "
            "Start one process for each stage, or pass group=."
        )


def _default_device(group: Any) -> torch.device:
    """Return the GPU that the caller chose for this process, or else its local rank's. Without NCCL, the CPU."""
    # A group that was started with no backend calls its own "undefined", and only its config names NCCL.
    if "nccl" not in dist.get_backend_config(group) or not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()  # Slurm may show each rank one GPU
    bound: torch.device | None = (group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
    return bound or torch.device("cuda", torch.cuda.current_device() or local_rank)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _move(tensor: Tensor, device: torch.device) -> None:
    """Move a tensor in place. `Module.to` replaces buffers, so the model would miss its batch norms' statistics."""
    tensor.data = tensor.data.to(device)
    if tensor.is_leaf and tensor.grad is not None:
        tensor.grad.data = tensor.grad.data.to(device)


@contextmanager
def _on_one_device(model: nn.Module, example: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Yield the example on the model's device, as export needs. An earlier schedule has moved only its own part."""
    places = {tensor: tensor.device for tensor in _tensors_of(model)}
    if len({*places.values(), *(tensor.device for tensor in example)}) < 2:
        yield example
        return
    try:
        for tensor in places:
            _move(tensor, torch.device("cpu"))
        yield tuple(tensor.cpu() for tensor in example)
    finally:
        for tensor, device in places.items():
            _move(tensor, device)


def _on_device(part: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """Retarget the devices that export hard-coded in the graph's tensor constructors and autocast blocks."""
    for module in part.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
                )
                if node.target is torch.ops.higher_order.wrap_with_autocast:
                    node.update_arg(0, device.type)
                elif node.target is torch.ops.aten.view.default:
                    # Export drops a contiguous() that did nothing, and this device's kernels may have other strides.
                    node.target = torch.ops.aten.reshape.default
            module.recompile()
    return part


def _tied(model: nn.Module, parts: list[nn.Module], stages: int, group: Any) -> list[tuple[nn.Parameter, Any]]:
    """Return this rank's parameters that other ranks also hold, each with the process group of its holders."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    holders: dict[nn.Parameter, set[int]] = {parameter: set() for parameter in model.parameters()}
    for chunk, part in enumerate(parts):
        for parameter in part.parameters():
            holders[parameter].add(ranks[chunk % stages])
    shared = [(p, tuple(sorted(own))) for p, own in holders.items() if len(own) > 1 and p.requires_grad]
    is_whole_world = len(ranks) == dist.get_world_size()
    groups = {
        members: dist.new_group(list(members), use_local_synchronization=not is_whole_world)
        for members in sorted({members for _, members in shared})
        if is_whole_world or dist.get_rank() in members
    }
    return [(parameter, groups[members]) for parameter, members in shared if dist.get_rank() in members]
