"""A workload's forward, backward and step, run for real."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.losses import chunked_loss, loss_of
from dryfit._capture.sources.source import Example
from dryfit._record.errors import ModelError, WorkloadError
from dryfit._record.workload import AUTOCAST_DTYPES, Workload

_LEARNING_RATE = 1e-6  # so that made-up data cannot drive the weights to values that change the speed


def check_runnable(workload: Workload) -> None:
    if workload.quant or workload.optimizer == "adamw-8bit":
        named = f"--quant {workload.quant}" if workload.quant else "--optimizer adamw-8bit"
        raise WorkloadError(f"{named} can be predicted, but dryfit has no kernels to run it. Drop it.")


def optimizer_for(
    parameters: Iterable[nn.Parameter], workload: Workload, *, foreach: bool | None = None
) -> torch.optim.Optimizer | None:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if workload.optimizer == "none" or not trained:
        return None
    if workload.optimizer.startswith("sgd"):
        return torch.optim.SGD(trained, _LEARNING_RATE, 0.9 * (workload.optimizer == "sgd-momentum"), foreach=foreach)
    if workload.optimizer == "adamw-fused":
        return torch.optim.AdamW(trained, _LEARNING_RATE, fused=True)
    return (torch.optim.Adam if workload.optimizer == "adam" else torch.optim.AdamW)(
        trained, _LEARNING_RATE, foreach=foreach
    )


class Passes:
    """`model` may be a wrapper of the workload's: compiled, or DDP."""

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
        self.autocast_dtype = AUTOCAST_DTYPES.get(workload.precision or "")
        self._scaler = torch.amp.GradScaler(device.type, enabled=workload.precision == "amp-fp16")

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self.model.parameters()

    @contextmanager
    def settings(self) -> Iterator[None]:
        """What the precision asks of torch as a whole."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.workload.precision == "tf32" else "highest")
        try:
            compiling = torch_private.compiling_every_shape() if self.workload.compile else nullcontext()
            with torch.inference_mode(False), torch.set_grad_enabled(self.workload.mode == "train"), compiling:
                yield
        finally:
            torch.set_float32_matmul_precision(before)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = self.autocast_dtype
        return torch.autocast(self.device.type, getattr(torch, dtype)) if dtype else nullcontext()

    def forward(self) -> Any:
        args, kwargs = self.example.args, self.example.kwargs
        with self.autocast():
            if self.workload.mode != "generate":
                return self.model(*args, **kwargs)
            count = self.workload.new_tokens
            return self.model.generate(
                *args, **kwargs, min_new_tokens=count, max_new_tokens=count, do_sample=False, num_beams=1
            )

    def loss(self) -> Tensor:
        with self.autocast():
            if self.workload.chunked_loss:
                loss = chunked_loss(self.model, self.example)
            else:
                loss = loss_of(self.model(*self.example.args, **self.example.kwargs), self.example, self.custom_loss)
        if not loss.requires_grad:
            raise ModelError(
                "The loss depends on no parameter that needs a gradient. Unfreeze some, or use --mode infer."
            )
        return loss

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
