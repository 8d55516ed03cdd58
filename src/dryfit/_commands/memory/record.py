"""The function that records the memory of a user's own loop."""

import warnings
from typing import TYPE_CHECKING

from dryfit._commands.memory import recording_view  # noqa: F401  (importing registers the layout)
from dryfit._commands.memory.recording_result import Recording
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._workload.workload import Workload

if TYPE_CHECKING:
    from torch import nn

    from dryfit._commands.memory.recorder import MemoryRecorder


def record_memory(model: "nn.Module", *, output: Destination = None) -> "MemoryRecorder":
    """Record the memory of your own loop: use `with dryfit.record_memory(model) as recorder`, then `recorder.result`.

    A step ends when an optimizer steps, or in a loop that does not train, with each call of the model. Call
    `recorder.step()` to say so yourself. If memory keeps growing from step to step, it warns when the block ends.
    """
    from dryfit._commands.memory.recorder import MemoryRecorder

    def finish(recording: Recording) -> None:
        write_output(output, recording)
        for warning in recording.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    check_destinations(output)
    return MemoryRecorder(model, Workload(model=type(model).__name__), finish)
