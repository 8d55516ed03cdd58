"""Builds the report for a serving benchmark."""

import shlex
from typing import TYPE_CHECKING, Any

from dryfit._commands.show.serving.checks import flags_of, load_options
from dryfit._commands.show.serving.result import FIGURE_NAMES, Figure, ServeBench, ServedCheck, ServedRun
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_of_file
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN_CHECKS = 15
_LABELLED_RUNS = 12
_VERDICTS = {True: "inside", False: "OUTSIDE", None: ""}


@view_of(ServeBench)
def serve_bench_document(bench: ServeBench) -> Document:
    runs, first = bench.runs, bench.runs[0]
    document = document_of_file(bench, f"{units.plural(len(runs), 'run')} of a serving benchmark")
    document.subtitle = ", ".join(dict.fromkeys(run.model for run in runs if run.model))
    checked = [run for run in runs if run.checks]
    if len(runs) == 1:
        document.headline = _headline(first)
    else:
        document.tables = [_runs_table(runs)]
    if checked:
        document.tables.append(_checks_table(checked, is_numbered=len(runs) > 1))
        origins = list(dict.fromkeys(run.predicted_by for run in checked))
        document.closing = [("Predicted by", f"{origins[0]}{', and so on' * (len(origins) > 1)}")]
        document.chart = lambda axes: _draw_checks(axes, checked, is_numbered=len(runs) > 1)
    else:
        document.closing = _way_to_predict(bench)
        document.chart = lambda axes: _draw_runs(axes, runs)
    document.records = list(map(_record, runs))
    return document


def _spelled(figure: Figure, value: float | None) -> str:
    if value is None:
        return ""
    return units.digits(value) if figure == "output_tokens_per_second" else units.duration(value)


def _headline(run: ServedRun) -> list[tuple[str, str]]:
    lengths = f"{run.seq:,.0f} + {run.new_tokens:,.0f} tokens"
    lines = [
        ("Load", f"{run.load}; {units.plural(run.requests, 'request')} of {lengths} in {units.duration(run.seconds)}")
    ]
    checked = {check.figure for check in run.checks}
    for figure, name in FIGURE_NAMES.items():
        if figure not in checked and (value := getattr(run, figure)):
            lines.append((name.capitalize(), _spelled(figure, value)))
    return lines


def _runs_table(runs: list[ServedRun]) -> Table:
    rows = [
        [str(run.run), run.load, f"{run.requests:,}", f"{run.seq:,.0f} + {run.new_tokens:,.0f}"]
        + [_spelled(figure, getattr(run, figure)) for figure in FIGURE_NAMES]
        for run in runs
    ]
    columns = ["Run", "Load", "Requests", "Tokens", "TTFT", "p99", "TPOT", "p99", "Tokens/s"]
    return Table(
        "Measured", columns, rows, (0, 1), "TTFT is the time to the first token, and TPOT that for each later one."
    )


def _checks_table(runs: list[ServedRun], *, is_numbered: bool) -> Table:
    rows = [[str(run.run)] * is_numbered + _check_row(check) for run in runs for check in run.checks]
    columns = ["Run"] * is_numbered + ["Figure", "Measured", "Predicted", "Error", "Range", ""]
    caption = "The error is predicted / measured - 1. Times are means unless they say p99."
    return Table("Beside the prediction" * is_numbered, columns, rows, (0, int(is_numbered), len(columns) - 1), caption)


def _check_row(check: ServedCheck) -> list[str]:
    measured, predicted, *ends = (
        _spelled(check.figure, value)
        for value in (check.measured, check.predicted, check.predicted_low, check.predicted_high)
    )
    spread = " to ".join(filter(None, ends))
    return [
        FIGURE_NAMES[check.figure],
        measured,
        predicted,
        f"{check.error:+.0%}",
        spread,
        _VERDICTS[check.is_in_range],
    ]


def _way_to_predict(bench: ServeBench) -> list[tuple[str, str]]:
    run = next((run for run in bench.runs if run.new_tokens), bench.runs[0])
    options = flags_of({"gpu": run.set_up.get("gpu", "GPU"), "gpus": "COUNT", **load_options(run)})
    return [
        ("Predict it", shlex.join(["dryfit", "serve", run.model or "MODEL", *options, "-o", "prediction.json"])),
        ("Then", shlex.join(["dryfit", "show", "prediction.json", bench.workload.model])),
    ]


def _record(run: ServedRun) -> dict[str, Any]:
    record = run.model_dump(exclude={"set_up", "checks"})
    for check in run.checks:
        record |= {f"predicted_{check.figure}": check.predicted, f"error_of_{check.figure}": check.error}
    return record


def _draw_checks(axes: "Axes", runs: list[ServedRun], *, is_numbered: bool) -> None:
    rows = [(run, check) for run in runs for check in run.checks if check.is_in_range is not None or not is_numbered]
    rows = rows[:_DRAWN_CHECKS]
    for place, (_, check) in enumerate(rows):
        if check.predicted_low and check.predicted_high:
            low, high = check.predicted_low / check.predicted, check.predicted_high / check.predicted
            axes.barh(place, high - low, 0.5, low, color=PALETTE[3], alpha=0.4, label="Predicted range")
        is_outside, ratio = check.is_in_range is False, check.measured / check.predicted
        label = "Measured, out of range" if is_outside else "Measured"
        axes.plot(ratio, place, "D" if is_outside else "o", color=PALETTE[6 if is_outside else 0], label=label)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_yticks(
        range(len(rows)), [f"{run.run}: " * is_numbered + FIGURE_NAMES[check.figure] for run, check in rows]
    )
    axes.use_sticky_edges = False
    axes.set(xlabel="As a multiple of the prediction", ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    by_label = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.legend(by_label.values(), by_label, loc="lower left", bbox_to_anchor=(0, 1), ncols=3)


def _draw_runs(axes: "Axes", runs: list[ServedRun]) -> None:
    for run in runs:
        point = (run.output_tokens_per_second, 1000 * (run.tpot_seconds or 0))
        axes.plot(*point, "o", color=PALETTE[0])
        if len(runs) <= _LABELLED_RUNS:
            axes.annotate(run.load, point, (-6, 4), textcoords="offset points", ha="right", fontsize=8)
    axes.update_datalim([(0, 0)])
    axes.margins(0.1)
    axes.set(xlabel="Output tokens a second", ylabel="Time per output token, ms", xlim=(0, None), ylim=(0, None))
