"""The function behind `dryfit correct`."""

import os
from collections import defaultdict
from typing import Annotated

from dryfit._base.errors import WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._commands.correct import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.correct.evidence import Evidence
from dryfit._commands.correct.fitting import corrected_card
from dryfit._commands.correct.reading import Reader
from dryfit._console.command import command
from dryfit._console.shared_options import Output
from dryfit._hardware.gpus import Gpu
from dryfit._report.output import check_destinations, write_output
from dryfit._results.base import basis_of
from dryfit._results.corrections import Corrections
from dryfit._workload.option import Option

MAX_FILES = 64


@command()
def correct(
    *files: FilePath,
    gpu: Annotated[
        str | None, Option("The card that bench ran on; local is your calibration.", default="found by its name")
    ] = None,
    model: Annotated[str | None, Option("The MODEL that bench ran.", default="the one that its file names")] = None,
    hardware: Annotated[FilePath | None, Option("A file with GPUs of your own.", metavar="FILE")] = None,
    output: Output = None,
) -> Corrections:
    """Fit corrections to results of `validate` and `bench`, and to smoke runs' measured.json.

    Nothing changes until the saved result is given to another command as `hardware`. A correction scales a card's
    times, and may withhold some of its memory. It never adds any.
    """
    if not 1 <= len(files) <= MAX_FILES:
        raise WorkloadError(f"correct takes 1 to {MAX_FILES} files, not {len(files)}. Name that many.")
    check_destinations(output, inputs=[*files, hardware, model])
    reader = Reader(None if hardware is None else os.fspath(hardware), gpu, model)
    by_card: defaultdict[Gpu, list[Evidence]] = defaultdict(list)
    for path in files:
        card, runs = reader.read(path)
        if any(other.id == card.id and other != card for other in by_card):
            raise WorkloadError(f"{path} and an earlier file describe {card.id} differently. Correct them apart.")
        by_card[card] += [run for run in runs if run not in by_card[card]]  # a copy of a file is no more evidence
    result = Corrections(
        assumptions=["The corrections hold for machines like the measured ones. They leave a time's range as wide"],
        warnings=list(dict.fromkeys(reader.warnings)),
        basis=basis_of(predicted=("predicted_seconds", "corrected_seconds"), measured=("measured_seconds",)),
        cards=[corrected_card(card, runs) for card, runs in by_card.items()],
    )
    write_output(output, result)
    return result
