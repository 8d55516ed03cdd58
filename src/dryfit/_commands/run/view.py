"""Builds the report of a dry run."""

from dryfit._commands.memory.view import memory_document
from dryfit._commands.run.result import Run
from dryfit._report import units
from dryfit._report.document import Document, Table
from dryfit._report.views import view_of


@view_of(Run)
def run_document(run: Run) -> Document:
    document = memory_document(run.model_copy(update={"steps": max(run.steps, 1)}))
    document.title = f"{run.workload.model}: dry run"
    document.headline.append(("Step", units.duration(run.step_seconds)))
    rows = [[units.size(line.bytes), f"{line.file}:{line.line}", line.code] for line in run.lines[:8]]
    document.tables[1] = Table("Lines that hold it", ["Size", "Line", "Code"], rows, (1, 2))
    return document
