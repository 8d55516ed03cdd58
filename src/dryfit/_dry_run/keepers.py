"""Finds the variables in which a script keeps the tensors of earlier steps."""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dryfit._capture import torch_private
from dryfit._dry_run.roles import gpu_storage
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.source_code import line_that_adds_to
from dryfit._dry_run.torch_internals import graph_of
from dryfit._ir.script_record import Keeper

_MAX_DEPTH = 4
_MAX_ITEMS = 1000  # of one container, from its end


def find_keepers(log: ScriptLog, step_ends: list[int], graph_marks: list[int]) -> list[Keeper]:
    """Return the user's variables that reach tensors, or autograd nodes, of at least two steps after the first began.

    Call it only when the run is over, since reading a frame's variables keeps them alive.
    """
    steps = {s: bisect_right(step_ends, index) for index, op in enumerate(log.ops) for s in op.allocates}

    def steps_held_by(value: Any) -> Iterator[int]:
        for tensor in _tensors_in(value, _MAX_DEPTH):
            if (storage := gpu_storage(log, tensor)) in steps and log.roles.get(storage or 0) != "weight":
                yield steps[storage or 0]
            nodes = (node for node in graph_of([tensor]) if not hasattr(node, "variable"))
            yield from (bisect_right(graph_marks, torch_private.number_of_node(node) - 1) for node in nodes)

    keepers: dict[Keeper, None] = {}
    with torch_private.without_function_modes():
        for frame in _users_frames(log):
            for name, value, file in _variables(frame):
                if len(set(steps_held_by(value))) > 1:
                    line = line_that_adds_to(name.rpartition(".")[2], file, frame.f_lineno)
                    keepers |= {Keeper(name, line): None} if line else {}
    return list(keepers)


def _users_frames(log: ScriptLog) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if log.lines.is_users(frame):
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> Iterator[tuple[str, Any, str]]:
    """Yield a frame's variables and their attributes, each with the file whose code is likely to change it."""
    for name, value in (frame.f_globals | dict(frame.f_locals)).items():
        if name.startswith("__") or isinstance(value, type | ModuleType | FunctionType | Optimizer):
            continue
        yield name, value, frame.f_code.co_filename
        home = getattr(sys.modules.get(type(value).__module__), "__file__", None)
        for attribute, held in list(_attributes(value).items()):
            for file in dict.fromkeys(filter(None, (frame.f_code.co_filename, home))):
                if attribute not in ("_modules", "_parameters", "_buffers"):
                    yield f"{name}.{attribute}", held, file


def _attributes(value: Any) -> Mapping[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | deque | dict):
        for item in islice(reversed(value.values() if isinstance(value, dict) else value), _MAX_ITEMS):
            yield from _tensors_in(item, depth - 1)
