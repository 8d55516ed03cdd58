"""record_memory, compare and calibrate."""

import os
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from dryfit._formats.hardware_file import calibration_path
from dryfit._formats.result_file import read_result
from dryfit._record.calibration import Calibration
from dryfit._record.comparison_result import Comparison
from dryfit._record.errors import DryfitError
from dryfit._record.files import write_atomically
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.results import Result
from dryfit._record.workload import Workload, parse_options
from dryfit._report.calibration_report import calibration_document
from dryfit._report.comparison_report import comparison_document
from dryfit._report.output import Destination, check_destination, write_output
from dryfit._report.recording_report import recording_document
from dryfit._search.comparison import comparison_of

if TYPE_CHECKING:
    from torch import nn

    from dryfit._runtime.recorder import MemoryRecorder

Saved = Result | Ranking | str | os.PathLike[str]


class _Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    fail_over: float | None = Field(default=None, ge=0)
    rounds: int = Field(default=3, ge=1, le=100)


def record_memory(model: "nn.Module", *, output: Destination = None) -> "MemoryRecorder":
    """Records the memory of your own loop: `with dryfit.record_memory(model) as recorder`, and then `recorder.result`.

    A step ends when an optimizer steps, or in a loop that does not train, with each call of the model. Call
    `recorder.step()` to say so yourself. If memory keeps growing from step to step, it warns when the block ends.
    """
    from dryfit._runtime.recorder import MemoryRecorder

    def finish(recording: Recording) -> None:
        write_output(output, recording, lambda: recording_document(recording))
        for warning in recording.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    check_destination(output)
    return MemoryRecorder(model, Workload(model=type(model).__name__), finish)


def compare(a: Saved, b: Saved, *, fail_over: float | None = None, output: Destination = None) -> Comparison:
    """B over A, for two results or their JSON files: of one kind, or a prediction and a measurement.

    With `fail_over`, a percentage, `failed` says whether B is worse by more than that and beyond the noise.
    """
    fail_over = parse_options(_Options, {"fail_over": fail_over}).fail_over
    check_destination(output)
    (first, first_name), (second, second_name) = named_result(a), named_result(b)
    result = comparison_of(first, second, (first_name, second_name), fail_over)
    write_output(output, result, lambda: comparison_document(result, (first, second)))
    return result


def named_result(saved: Saved) -> tuple[Any, str]:
    is_file = isinstance(saved, str | os.PathLike)
    result = read_result(saved) if isinstance(saved, str | os.PathLike) else saved
    if not isinstance(result, Result | Ranking):
        raise DryfitError(f"A {type(result).__name__} cannot be compared. Give the result of a model, or its file.")
    return result, str(saved) if is_file else result.format.removeprefix("dryfit-")


def calibrate(
    *,
    device: str | None = None,
    rounds: int | None = None,
    clock: Callable[[], float] = time.perf_counter,
    output: Destination = None,
) -> Calibration:
    """Times a suite of kernels on this machine, and saves it as the card `local`, in place of any earlier one."""
    from rich.console import Console
    from rich.progress import Progress

    from dryfit._runtime.calibrate import Calibrator
    from dryfit._runtime.devices import find_device

    options = parse_options(_Options, {"rounds": rounds})
    check_destination(output)
    calibrator, path = Calibrator(find_device(device), clock), calibration_path()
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
    write_output(output, result, lambda: calibration_document(result))
    return result
