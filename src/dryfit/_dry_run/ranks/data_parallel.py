"""Runs nn.DataParallel's first device, which has one replica, all the outputs and the sum of the gradients."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import _functions, comm

from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks.links import Links
from dryfit._transform.replication import coalesced


class DataParallel:
    def __init__(self, links: Links) -> None:
        self.gpus = 1
        self._links = links
        self._devices: Sequence[int] = ()  # of the latest call
        self._batch = 0

    def start(self) -> None:
        parallel = sys.modules["torch.nn.parallel.data_parallel"]
        replace(parallel, "replicate", self._replicate)
        replace(parallel, "parallel_apply", _apply_first)
        replace(_functions.Scatter, "apply", self._scatter)
        replace(_functions.Gather, "apply", self._gather)
        replace(comm, "broadcast_coalesced", self._broadcast)
        replace(comm, "reduce_add_coalesced", self._reduce)

    def _scatter(self, _: Any, devices: Sequence[Any], __: Any, dim: int, batch: Tensor) -> tuple[Tensor, ...]:
        """Return the first device's chunk, once for each device that gets one."""
        chunks = batch.chunk(len(devices), dim)
        self._batch = batch.shape[dim]
        return (chunks[0].cuda(devices[0]),) * len(chunks)

    def _replicate(self, replicate: Callable[..., Any], model: Any, devices: Any, detach: bool = False) -> list[Any]:
        self._devices, self.gpus = range(len(devices)), max(self.gpus, len(devices))
        return list(replicate(model, devices[:1], detach)) * len(devices)

    def _broadcast(self, _: Any, tensors: Sequence[Tensor], *__: Any) -> list[list[Tensor]]:
        for nbytes in coalesced(tensor.nbytes for tensor in tensors):
            flat = tensors[0].new_empty(nbytes, dtype=torch.uint8)
            self._links.exchange("broadcast", flat.nbytes, self._devices)
            del flat
        return [[tensor.detach() for tensor in tensors]]

    def _reduce(self, _: Any, gradients: Sequence[Sequence[Tensor]], *__: Any) -> tuple[Tensor, ...]:
        self._links.exchange("reduce", sum(gradient.nbytes for gradient in gradients[0]), self._devices)
        return tuple(gradient.clone() for gradient in gradients[0])

    def _gather(self, _: Any, __: Any, dim: int, *outputs: Tensor) -> Tensor:
        own = outputs[0] if outputs[0].dim() else outputs[0].view(1)
        is_of_samples = own.shape[dim] == -(-self._batch // len(outputs))  # then the last device may have fewer
        gathered: Tensor = _Gather.apply(own, dim, self._batch if is_of_samples else own.shape[dim] * len(outputs))
        self._links.exchange("all_gather", gathered.nbytes, self._devices)
        return gathered


def _apply_first(_: Any, replicas: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
    args = inputs[0] if isinstance(inputs[0], list | tuple) else (inputs[0],)
    return [replicas[0](*args, **(kwargs_tup[0] if kwargs_tup else {}))] * len(replicas)


class _Gather(torch.autograd.Function):
    """Joins the first device's output to the others', which are taken to be equal to it."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, dim: int, length: int) -> Tensor:
        ctx.dim, ctx.length = dim, own.shape[dim]
        copies, rest = divmod(length, max(own.shape[dim], 1))
        return torch.cat([*[own] * copies, own.narrow(dim, 0, rest)], dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.narrow(ctx.dim, 0, ctx.length), None, None
