"""Runs a workload's forward, backward and optimizer step for real."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.generation_settings import generation_options
from dryfit._capture.losses import forward_to_loss
from dryfit._capture.source import Example
from dryfit._capture.steps import autocast_for
from dryfit._runtime.devices import matmul_precision
from dryfit._workload.workload import Workload

_LEARNING_RATE = 1e-6  # so that made-up data cannot drive the weights to values that change the speed
_SCALE_BACKOFF = 1 / 16
_MAX_BACKOFFS = 8  # from torch's first scale of 2**16 to 2**-16


def optimizer_for(
    parameters: Iterable[nn.Parameter], workload: Workload, *, foreach: bool | None = None
) -> torch.optim.Optimizer | None:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if workload.optimizer == "none" or not trained:
        return None
    if workload.optimizer.startswith("sgd"):
        momentum = 0.9 if workload.optimizer == "sgd-momentum" else 0.0
        return torch.optim.SGD(trained, _LEARNING_RATE, momentum, foreach=foreach)
    if workload.optimizer == "adafactor":  # which takes one tensor at a time, even on CUDA
        return torch.optim.Adafactor(trained, _LEARNING_RATE)
    if workload.optimizer == "adamw-fused":
        return torch.optim.AdamW(trained, _LEARNING_RATE, fused=True)
    adam = torch.optim.Adam if workload.optimizer == "adam" else torch.optim.AdamW
    return adam(trained, _LEARNING_RATE, foreach=foreach)


class Passes:
    """The timed phases of one workload. `model` may be compiled or wrapped in DDP."""

    def __init__(
        self,
        model: Any,
        example: Example,
        workload: Workload,
        device: torch.device,
        loss: Callable[[Any], Tensor] | None,
    ) -> None:
        self.model, self.example, self.workload, self.device, self.custom_loss = model, example, workload, device, loss
        self.optimizer: torch.optim.Optimizer | None = None
        scales_loss = workload.dtypes.scales_loss
        self._scaler = torch.amp.GradScaler(device.type, backoff_factor=_SCALE_BACKOFF, enabled=scales_loss)

    def add_optimizer(self, *, foreach: bool | None = None) -> None:
        self.optimizer = optimizer_for(self.parameters(), self.workload, foreach=foreach)
        if self.optimizer is not None and self.workload.mode == "train" and self._scaler.is_enabled():
            self._settle_loss_scale(self.optimizer)

    def _settle_loss_scale(self, optimizer: torch.optim.Optimizer) -> None:
        """Lower the fp16 loss scale until gradients stop overflowing.

        Until then the scaler skips the optimizer, whose time and state would go unmeasured.
        """
        with self.settings():
            for _ in range(_MAX_BACKOFFS):
                scale = self._scaler.get_scale()
                self.forward_backward()
                self._scaler.unscale_(optimizer)
                self._scaler.update()
                if self._scaler.get_scale() >= scale:
                    break
        self.model.zero_grad()

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.model.parameters()

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Apply torch's global settings for the workload's precision and mode."""
        with (
            matmul_precision(allows_tf32=self.workload.dtypes.allows_tf32),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.workload.mode == "train"),
            torch_private.compiling_every_shape() if self.workload.compile else nullcontext(),
        ):
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast_for(self.workload, self.device.type)

    def forward(self) -> Any:
        args, kwargs = self.example.args, self.example.kwargs
        with self.autocast():
            if self.workload.mode == "generate":
                options = generation_options(self.model.generation_config, self.workload.new_tokens or 1)
                return self.model.generate(*args, **kwargs, **options)
            return self.model(*args, **kwargs)

    def loss(self) -> Tensor:
        with self.autocast():
            return forward_to_loss(self.model, self.example, self.workload, self.custom_loss)

    def forward_backward(self) -> None:
        self.zero_grad()
        self._scaler.scale(self.loss()).backward()

    def step(self) -> None:
        if self.workload.mode != "train":
            self.forward()
            return
        self.zero_grad()
        for remaining in reversed(range(self.workload.accumulate)):
            with getattr(self.model, "no_sync", nullcontext)() if remaining else nullcontext():
                self._scaler.scale(self.loss()).backward()
        if self.optimizer is not None:
            self._scaler.step(self.optimizer)
            self._scaler.update()

    def zero_grad(self) -> None:
        self.model.zero_grad(set_to_none=not self.workload.keep_grads)
