"""Builds the report for a benchmark log."""

from typing import TYPE_CHECKING

from dryfit._commands.bench.log_result import BenchLog, LoggedRun
from dryfit._commands.bench.view import Rate, draw_rates
from dryfit._report import units
from dryfit._report.document import Document, Table, document_of_file
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@view_of(BenchLog)
def bench_log_document(log: BenchLog) -> Document:
    runs: dict[str, dict[str, LoggedRun]] = {}
    first_rates: dict[str, float] = {}
    for run in log.runs:
        runs.setdefault(run.label, {})[run.phase] = run
        first_rates.setdefault(run.phase, run.samples_per_second)
    document = document_of_file(log, units.plural(len(runs), "measured run"))
    document.subtitle = log.title or ""
    rows = []
    for label, by_phase in runs.items():
        setup_seconds = next(iter(by_phase.values())).setup_seconds
        rows.append([label, "" if setup_seconds is None else units.duration(setup_seconds)])
        for phase, first_rate in first_rates.items():
            rate = by_phase[phase].samples_per_second if phase in by_phase else None
            rows[-1] += [units.digits(rate, 4), f"{rate / first_rate:.2f}"] if rate else ["", ""]
    columns = ["Run", "Set-up time", *(name for phase in first_rates for name in (phase.capitalize(), "×"))]
    document.tables = [Table("", columns, rows, caption="Samples a second, and as a multiple of the first run's.")]
    document.records = [run.model_dump() for run in log.runs]
    document.chart = lambda axes: _draw(axes, log)
    return document


def _draw(axes: "Axes", log: BenchLog) -> None:
    draw_rates(axes, [Rate(run.label, run.phase, run.samples_per_second) for run in log.runs], "Samples a second")
