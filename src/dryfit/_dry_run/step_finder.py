"""Finds where a script's steps end.

An updater is an optimizer, or a loop that changes weights by hand. With several, as in a GAN, a step ends when the
one that runs least often does.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from dryfit._capture import torch_private
from dryfit._capture.nested import plain_tensors
from dryfit._dry_run import torch_internals
from dryfit._dry_run.roles import Weights, gpu_storage, mark
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.trace import LIFETIME, NO_CALL

MAX_UPDATES_PER_STEP = 20  # of one updater, while another that has yet to catch up is waited for


class StepFinder:
    def __init__(self, log: ScriptLog, weights: Weights, steps: int, on_update: Callable[[], None]) -> None:
        self.has_run_backward = False
        self.updates_off_gpu = 0
        self.graph_marks: list[int] = []  # the newest autograd node at each update
        self._log, self._weights, self._steps, self._on_update = log, weights, steps, on_update
        self._updates: list[tuple[Hashable, int]] = []  # who, and how many ops had run by then
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._open_steps = 0
        self._leaves: set[int] = set()  # the storages that the last backward pass gave gradients
        self._gradients: set[int] = set()
        self._backward_end = 0

    def step_ends(self) -> list[int]:
        """Return how many ops had run by the end of each step."""
        counts = Counter(updater for updater, _ in self._updates)
        most = max(counts.values(), default=0)
        # One that ran only at first, such as a warm-up's, sets no pace. Of equally rare ones, the last ends the step.
        regular = [updater for updater, count in counts.items() if count >= min(self._steps, most)]
        pace = min(reversed(regular), key=counts.__getitem__, default=None)
        return [end for updater, end in self._updates if updater == pace]

    def is_done(self) -> bool:
        counts = Counter(updater for updater, _ in self._updates)
        if max(counts.values(), default=0) >= MAX_UPDATES_PER_STEP * self._steps:
            return True
        return min(counts.values(), default=0) >= self._steps and not any(map(self._is_awaited, self._optimizers))

    def _is_awaited(self, optimizer: Optimizer) -> bool:
        trainable = (gpu_storage(self._log, weight) for weight in _weights_of(optimizer) if weight.requires_grad)
        storages = {storage for storage in trainable if storage is not None}
        return bool(storages) and storages.isdisjoint(self._weights.trained)

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._open_steps += 1
        if self._log.phase == "forward":
            self._log.phase = "optimizer"
        mark(self._log, (weight.grad for weight in _weights_of(optimizer)), "gradient")
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._in_forward(kwargs["closure"])}
        return (args[0], *(self._in_forward(each) if callable(each) else each for each in args[1:])), kwargs

    def _in_forward(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            earlier, self._log.phase = self._log.phase, "forward"
            try:
                return closure(*args, **kwargs)
            finally:
                self._log.phase = earlier

        return wraps(closure, updated=())(run)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        log = self._log
        self._open_steps -= 1
        mark(log, plain_tensors(list(optimizer.state.values())), "optimizer")
        storages = (gpu_storage(log, weight) for weight in _weights_of(optimizer) if weight.requires_grad)
        self._weights.trained.update(storage for storage in storages if storage is not None)
        if self._open_steps:  # it is wrapped by another
            return
        is_inside_backward = log.phase == "backward"
        log.phase = "backward" if is_inside_backward else "forward"
        if not self.has_run_backward:
            self.updates_off_gpu += 1
            self._on_update()
            return
        if not is_inside_backward:
            gc.collect()  # or a cycle that Python would soon collect looks like a leak
        self._updated(id(optimizer), len(log.ops))

    def _updated(self, updater: Hashable, end: int) -> None:
        self._updates.append((updater, end))
        self.graph_marks.append(torch_private.newest_autograd_node())
        self._log.append(LIFETIME, ())  # takes the frees that follow, which belong to the next step
        self._on_update()

    def backward(self, run: Callable[[], Any], roots: Any) -> Any:
        """Run a backward pass. One inside a module, or inside another pass, is just part of that."""
        log = self._log
        if log.open_calls or log.phase == "backward":
            return run()
        leaves = [node.variable for node in torch_internals.graph_of(roots) if hasattr(node, "variable")]
        storages = {storage for leaf in leaves if (storage := gpu_storage(log, leaf)) is not None}
        self.note_update_by_hand(storages)
        earlier, log.phase, before = log.phase, "backward", len(log.ops)
        try:
            with torch.no_grad():
                gradients = run()
        finally:
            log.phase = earlier
        self.has_run_backward |= len(log.ops) > before
        held = [*(leaf.grad for leaf in leaves), *(gradients or ())]
        self._gradients = {storage for gradient in held if (storage := gpu_storage(log, gradient)) is not None}
        mark(log, (leaf.grad for leaf in leaves), "gradient")
        self._leaves, self._backward_end = storages, len(log.ops)
        return gradients

    def note_update_by_hand(self, next_leaves: set[int] | None = None) -> None:
        """Look for an update since the last backward pass, if the script has no optimizer.

        It either writes to the weights, or computes new ones from their gradients, which the next pass then trains.
        """
        if self._optimizers or not self._leaves:
            return
        ops = self._log.ops
        outside = [i for i in range(self._backward_end, len(ops)) if ops[i].call == NO_CALL and ops[i].reads]
        updating = [i for i in outside if ops[i].kernel.name.endswith("_") and ops[i].reads[0] in self._leaves]
        updating = [i for i in updating if ops[i].kernel.trait != "view"]
        updater: Hashable = min((ops[i].reads[0] for i in updating), default=None)
        if not updating and next_leaves and next_leaves.isdisjoint(self._leaves):
            uses_gradients = any(self._gradients.intersection(ops[i].reads) for i in outside)
            updating = [i for i in outside if uses_gradients and next_leaves.intersection(ops[i].allocates)]
            self._weights.trained |= next_leaves if updating else set()
        leaves, self._leaves = self._leaves, set()
        if updating:
            self._weights.trained |= leaves
            self._log.roles |= dict.fromkeys(leaves, "weight")
            for op in ops[updating[0] : updating[-1] + 1]:
                op.phase = "optimizer" if op.call == NO_CALL else op.phase
            self._updated(updater, updating[-1] + 1)


def _weights_of(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
