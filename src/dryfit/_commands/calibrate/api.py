"""The function behind `dryfit calibrate`."""

import time
from typing import Annotated

from pydantic import Field

from dryfit._base.errors import DryfitError
from dryfit._base.files import write_atomically
from dryfit._commands.calibrate import view  # noqa: F401  (importing registers the layout)
from dryfit._console.command import command
from dryfit._console.shared_options import DeviceName, Output
from dryfit._hardware.hardware_file import calibration_path
from dryfit._report.output import check_destinations, write_output
from dryfit._results.calibration import Calibration
from dryfit._workload.option import Option

_ROUNDS = 3


@command()
def calibrate(
    *,
    device: DeviceName = None,
    rounds: Annotated[int | None, Field(ge=1, le=100), Option("Timings of each kernel.", default=str(_ROUNDS))] = None,
    output: Output = None,
) -> Calibration:
    """Time a suite of kernels on this machine, and save it as the GPU `local`, replacing any earlier calibration."""
    from rich.console import Console
    from rich.progress import Progress

    from dryfit._commands.calibrate.calibrator import Calibrator
    from dryfit._runtime.devices import find_device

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
            rounds or _ROUNDS, lambda done, of: bar.update(task, completed=done, total=of, refresh=True)
        )
    write_atomically(path, result.model_dump_json())
    write_output(output, result)
    return result
