"""The function behind `dryfit run`."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import ModelError, WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._commands.memory.api import DoesNotFit
from dryfit._commands.run import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.run.estimate import ScriptEstimate
from dryfit._commands.run.largest_argument import given_value, largest_value
from dryfit._commands.run.launch import record_script
from dryfit._commands.run.pricing import cheapest_rental, on_gpu, runs_alike_on
from dryfit._commands.run.report import run_of, unit_warnings
from dryfit._commands.run.result import DryRun
from dryfit._console.command import command
from dryfit._console.shared_options import Output, Prices
from dryfit._hardware.gpus import DEFAULT_GPU, Gpu, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._hardware.price_file import known_prices
from dryfit._hardware.prices import age_warnings
from dryfit._ir.script_record import ScriptJob
from dryfit._report.output import check_destinations, write_output
from dryfit._workload.option import Option
from dryfit._workload.workload import MAX_GPUS

DEFAULT_TIMEOUT_SECONDS = 300


@command()
def run(
    script: FilePath | None = None,
    argv: Sequence[object] = (),
    *,
    module: Annotated[str | None, Option("Run a module, as python -m does.", short_flag="-m")] = None,
    gpu: Annotated[str, Option("An id from `dryfit hardware`, or a name such as 'RTX 4090'.")] = DEFAULT_GPU,
    hardware: Annotated[FilePath | None, Option("A file with GPUs of your own.", metavar="FILE")] = None,
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS), Option("How many GPUs the script sees.")] = 1,
    torchrun: Annotated[bool, Option("Start the script as torchrun would, as one rank of --gpus.")] = False,
    rank: Annotated[int, Field(ge=0, lt=MAX_GPUS), Option("The rank to run.")] = 0,
    gpus_per_node: Annotated[int, Field(ge=1, le=MAX_GPUS), Option("GPUs in one machine.")] = 8,
    network: Annotated[
        float | None, Field(gt=0, le=1e6), Option("Gigabits a second from each machine to the others.", metavar="GBITS")
    ] = None,
    steps: Annotated[int, Field(ge=1, le=10_000), Option("Stop after this many steps.")] = 3,
    timeout: Annotated[
        float, Field(gt=0, le=10**6), Option("Stop the script after this many seconds.", metavar="SECONDS")
    ] = DEFAULT_TIMEOUT_SECONDS,
    through_epoch: Annotated[bool, Option("After the steps, end the epoch and run on into the next one.")] = False,
    find_max: Annotated[
        str | None, Option("Find the largest value of the script's argument, as in --find-max=--batch-size.")
    ] = None,
    price_on: Annotated[
        str | Sequence[str] | None, Option("Also price the run on these GPUs, named with commas.", metavar="NAMES")
    ] = None,
    prices: Prices = None,
    require_fit: Annotated[bool, Option("Fail if it does not fit, with exit status 1.")] = False,
    output: Output = None,
    debug: bool = False,
) -> DryRun:
    """Runs a script, unedited and in a process of its own, on a GPU that is not there, and predicts memory and time.

    `argv` is the script's own arguments. Its output goes to standard error, and what it writes to files is thrown away.
    """
    check_destinations(output, inputs=[script, hardware, prices])
    others = [name.strip() for name in (price_on.split(",") if isinstance(price_on, str) else price_on or ())]
    known = known_gpus(None if hardware is None else os.fspath(hardware), (gpu, *others))
    card, *other_cards = (find_gpu(name, known) for name in (gpu or DEFAULT_GPU, *filter(None, others)))
    price_list = known_prices(prices, False, known) if others or prices else None
    if rank >= gpus:
        raise WorkloadError(f"--rank {rank} needs more than {gpus} GPUs, since ranks count from 0. Raise --gpus.")
    job = ScriptJob(
        script=_checked_target(script, module),
        is_module=module is not None,
        argv=shlex.split(argv) if isinstance(argv, str) else [str(word) for word in argv or ()],
        gpu=card.model_dump_json(),
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        network=network,
        rank=rank,
        torchrun=torchrun,
        steps=steps,
        through_epoch=through_epoch,
        debug=debug,
    )
    if find_max:
        given_value(job.argv, find_max)

    def run_again(on: Gpu, **changes: object) -> ScriptEstimate:
        changed = job.model_copy(update={"gpu": on.model_dump_json(), **changes})
        return ScriptEstimate(record_script(changed, timeout), on)

    with collector_paused():
        recorded = record_script(job, timeout)
        estimate = ScriptEstimate(recorded, card)
        result = run_of(recorded, estimate)
        if find_max:
            value, warnings = largest_value(
                job.argv, find_max, estimate.footprint(), lambda words: run_again(card, argv=words).footprint()
            )
            result = _adding(result, warnings, max_argument=find_max, max_value=value)
        if price_list is not None:
            estimates = [estimate] + [
                ScriptEstimate(recorded, other)
                if runs_alike_on(recorded.trace.kernel_choice, other)
                else run_again(other)
                for other in {other.id: other for other in other_cards if other != card}.values()
            ]
            rentals = [cheapest_rental(price_list.offers, each.gpu, estimate.trace.workload.gpus) for each in estimates]
            warnings = [*price_list.warnings, *age_warnings(rental[0] for rental in rentals if rental)]
            warnings += (warning for each in estimates[1:] for warning in unit_warnings(each))
            notes = [*(note for each in estimates[1:] for note in each.gpu.correction_notes), *result.assumptions]
            result = _adding(result, warnings, on_gpus=list(map(on_gpu, estimates, rentals)), assumptions=notes)
    write_output(output, result)
    if require_fit and not result.fits:
        raise DoesNotFit(result)
    return result


def _adding(result: DryRun, warnings: list[str], **figures: object) -> DryRun:
    return result.model_copy(update=figures | {"warnings": [*result.warnings, *warnings]})


def _checked_target(script: FilePath | None, module: str | None) -> str:
    if (script is None) == (module is None):
        raise WorkloadError("Name one thing to run: a script, as in `dryfit run train.py`, or a module with -m.")
    if module is not None:
        return module
    path = Path(script or "")
    if not (os.path.isfile(path) or os.path.isfile(path / "__main__.py")):  # noqa: PTH113  (is_file raises for a long name)
        raise ModelError(f"There is no script {os.fspath(script or '')!r}. Check the path; for a module, use -m.")
    if path.suffix in (".sh", ".ipynb", ".yml", ".yaml", ".json"):
        raise ModelError(f"{path} is not a Python script. Pass the .py file that trains, with its arguments after --.")
    return os.fspath(script or "")
