"""Measures each module's time in a real pass."""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._commands.bench.result import LayerTime
from dryfit._runtime.passes import Passes

_PASSES = 5


def layer_times(passes: Passes, clock: Callable[[], float], *, backward: bool) -> list[LayerTime]:
    """Return each module's median time. `clock` synchronizes the device, so they sum to more than a plain pass."""
    named = dict(passes.model.named_modules())
    runs = [_PassTimer(named, clock).run(passes, backward) for _ in range(_PASSES)]
    return [
        LayerTime(
            name=name,
            kind=type(module).__name__,
            forward_seconds=statistics.median(run.forward[name] for run in runs),
            backward_seconds=statistics.median(run.backward[name] for run in runs) if backward else None,
        )
        for name, module in named.items()
        if name in runs[0].called
    ]


class _PassTimer:
    """Times one pass by module. Backward is timed by autograd node, since module hooks forbid in-place changes.

    Autograd numbers its nodes as forward makes them, which tells the modules that were running then.
    """

    def __init__(self, named: dict[str, nn.Module], clock: Callable[[], float]) -> None:
        self.forward: defaultdict[str, float] = defaultdict(float)
        self.backward: defaultdict[str, float] = defaultdict(float)
        self.called: set[str] = set()
        self._names, self._clock = {module: name for name, module in named.items()}, clock
        self._open: list[tuple[str, float]] = []
        self._last_nodes: list[int] = []  # at each entry and exit
        self._open_then: list[tuple[str, ...]] = []  # until then

    def run(self, passes: Passes, backward: bool) -> "_PassTimer":
        passes.zero_grad()
        with ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._exit))
            result = passes.loss() if backward else passes.forward()
        if backward:
            with ExitStack() as hooks:
                for node in _nodes(result):
                    self._time_node(node, hooks)
                result.backward()
        return self

    def _mark(self) -> None:
        self._last_nodes.append(torch_private.newest_autograd_node())
        self._open_then.append(tuple(name for name, _ in self._open))

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._mark()
        self.called.add(self._names[module])
        self._open.append((self._names[module], self._clock()))

    def _exit(self, *_: Any) -> None:
        end = self._clock()
        self._mark()
        name, start = self._open.pop()
        self.forward[name] += end - start

    def _time_node(self, node: Any, hooks: ExitStack) -> None:
        place = bisect.bisect_left(self._last_nodes, torch_private.number_of_node(node))
        owners, starts = self._open_then[place] if place < len(self._open_then) else (), list[float]()

        def finish(*_: Any) -> None:
            seconds = self._clock() - starts.pop()
            for name in owners:
                self.backward[name] += seconds

        if owners:
            hooks.enter_context(node.register_prehook(lambda _: starts.append(self._clock())))
            hooks.enter_context(node.register_hook(finish))


def _nodes(loss: Tensor) -> Iterator[Any]:
    pending, seen = [loss.grad_fn], {None}
    while pending:
        if (node := pending.pop()) not in seen and node is not None:
            seen.add(node)  # type: ignore[arg-type]
            pending += (earlier for earlier, _ in node.next_functions)
            yield node
