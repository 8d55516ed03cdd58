"""record_memory and calibrate."""

import time
import warnings
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from dryfit._formats.hardware_file import calibration_path
from dryfit._record.calibration import Calibration
from dryfit._record.errors import DryfitError
from dryfit._record.files import write_atomically
from dryfit._record.recording_result import Recording
from dryfit._record.workload import Workload, parse_options
from dryfit._report.output import Destination, check_destinations, write_output

if TYPE_CHECKING:
    from torch import nn

    from dryfit._runtime.recorder import MemoryRecorder


class _Options(BaseModel):
    rounds: int = Field(default=3, ge=1, le=100)


def record_memory(model: "nn.Module", *, output: Destination = None) -> "MemoryRecorder":
    """Records the memory of your own loop: `with dryfit.record_memory(model) as recorder`, and then `recorder.result`.

    A step ends when an optimizer steps, or in a loop that does not train, with each call of the model. Call
    `recorder.step()` to say so yourself. If memory keeps growing from step to step, it warns when the block ends.
    """
    from dryfit._runtime.recorder import MemoryRecorder

    def finish(recording: Recording) -> None:
        write_output(output, recording)
        for warning in recording.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    check_destinations(output)
    return MemoryRecorder(model, Workload(model=type(model).__name__), finish)


def calibrate(
    *,
    device: str | None = None,
    rounds: int | None = None,
    output: Destination = None,
) -> Calibration:
    """Times a suite of kernels on this machine, and saves it as the card `local`, in place of any earlier one."""
    from rich.console import Console
    from rich.progress import Progress

    from dryfit._runtime.calibrate import Calibrator
    from dryfit._runtime.devices import find_device

    options = parse_options(_Options, {"rounds": rounds})
    check_destinations(output)
    calibrator, path = Calibrator(find_device(device), time.perf_counter), calibration_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DryfitError(
            f"Cannot make {path.parent}: {error.strerror}. Set XDG_DATA_HOME to another place."
        ) from error
    console = Console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("Calibrating", total=None)
        result = calibrator.run(
            options.rounds, lambda done, of: bar.update(task, completed=done, total=of, refresh=True)
        )
    write_atomically(path, result.model_dump_json())
    write_output(output, result)
    return result
