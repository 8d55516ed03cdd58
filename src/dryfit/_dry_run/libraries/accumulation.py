"""Shortens the recording of a Trainer's step, by running only one of the micro-batches that are alike."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.values import cell_of, view_of
from dryfit._dry_run.libraries.replacing import replace
from dryfit._ir.script_record import Repeat

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_LOSS_BYTES = 512  # one block of the allocator's
_IGNORED_LABEL = -100


def skip_repeats(session: "ScriptSession", library: Any) -> None:
    log = session.log
    repeatable: dict[Hashable, int] = {}  # the index of each kind of micro-batch among the log's repeats
    seen: set[Hashable] = set()

    def training_step(real: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.gradient_accumulation_steps < 3 or (contents := _contents_of(inputs)) is None:
            return real(trainer, model, inputs, *args, **kwargs)
        communicates = trainer.args.world_size > 1 and trainer.accelerator.sync_gradients
        kind = id(trainer), trainer.state.global_step, communicates, contents
        if kind in repeatable:
            repeat = log.repeats[repeatable[kind]]
            log.repeats[repeatable[kind]] = repeat._replace(times=repeat.times + 1)
            loss = torch.empty((), device=trainer.args.device)
            cell_of(loss).recipe = None
            return loss
        start, repeats, allocated_bytes = len(log.ops), len(log.repeats), log.allocated_bytes
        loss = real(trainer, model, inputs, *args, **kwargs)
        seen.add(contents)
        # One that leaves more than its loss behind, as the first does its gradients, stands for no other.
        # That can wait for the last step while all are alike, since the last then needs the most.
        steps_left = min(session.job.steps - len(session.steps.step_ends()), trainer.state.max_steps - kind[1])
        can_wait = steps_left > 1 and len(seen) == 1
        if (can_wait or log.allocated_bytes <= allocated_bytes + _LOSS_BYTES) and len(log.repeats) == repeats:
            repeatable[kind] = repeats
            log.repeats.append(Repeat(start, len(log.ops), 1))
        return loss

    replace(library.Trainer, "training_step", training_step)


def _contents_of(inputs: Any) -> Hashable:
    """Return what decides a micro-batch's work, or None if that is not known: its shapes, padding and packing."""
    if not isinstance(inputs, Mapping) or not all(isinstance(value, Tensor | int) for value in inputs.values()):
        return None
    contents: list[Hashable] = []
    with torch_private.without_function_modes(), torch_private.unrecorded():
        for name, value in inputs.items():
            contents.append((name, value if isinstance(value, int) else value.shape))
            if isinstance(value, Tensor) and not value.is_floating_point() and not name.endswith("input_ids"):
                if not value.is_meta or (view := view_of(value)) is None:
                    return None
                values = view.evaluate() != _IGNORED_LABEL if name.endswith("labels") else view.evaluate()
                contents.append(values.numpy().tobytes())
    return tuple(contents)
