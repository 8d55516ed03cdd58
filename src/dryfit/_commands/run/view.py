"""Builds the report of a dry run."""

import shlex
from collections import defaultdict

from dryfit._commands.memory.view import memory_document
from dryfit._commands.run.result import DryRun, SourceLine
from dryfit._report import units
from dryfit._report.document import Document, Listing, ListingLine, Table
from dryfit._report.views import view_of

_ROWS_SHOWN = 6
_CODE_SHOWN = 56  # characters
_SMALLEST_SHARE = 0.001  # of the peak, for a line to be listed


@view_of(DryRun)
def run_document(run: DryRun) -> Document:
    document = memory_document(run.model_copy(update={"steps": max(run.steps, 1)}))
    document.title = f"{shlex.join([run.workload.model, *run.argv])}: dry run"
    document.subtitle = _seen(run)
    peak, reserved, fits = document.headline[:3]
    if not run.fits and (run.headroom_bytes or 0) >= 0 and run.out_of_memory_step:
        spare = units.size(run.headroom_bytes or 0)
        fits = (
            "Fits",
            f"no: it starts with {spare} to spare, and runs out at step {run.out_of_memory_step:,}",
        )
    document.headline = [fits, peak, reserved, *_times(run)]
    if run.max_argument:
        document.headline.append(
            (f"Largest {run.max_argument}", f"{run.max_value:,}" if run.max_value else "none fits")
        )
    breakdown, tensors = document.tables[:2]
    tables = [breakdown, _held_table(run), *_line_tables(run), _price_table(run), _files_table(run)]
    document.brief_tables = [table for table in tables if table.rows]
    document.tables = [*document.brief_tables, tensors]
    document.listings = _listings(run)
    document.records = [line.model_dump(exclude={"holds"}) for line in run.lines]
    return document


def _seen(run: DryRun) -> str:
    workload = run.workload
    gpus = (
        f"rank {run.rank} of {workload.gpus} × {workload.gpu}, {workload.parallel}"
        if workload.gpus > 1
        else workload.gpu
    )
    trained = f" ({units.count(run.trainable_params)} trained)" if 0 < run.trainable_params < run.params else ""
    parts = [
        gpus,
        f"{units.count(run.params)} parameters{trained}",
        workload.precision,
        workload.compile and "compiled",
    ]
    return "; ".join(str(part) for part in (*parts, units.plural(run.steps, "step") if run.steps else "") if part)


def _times(run: DryRun) -> list[tuple[str, str]]:
    low, high = units.duration(run.step_seconds_low), units.duration(run.step_seconds_high)
    time = f"{units.duration(run.step_seconds)} ({low} to {high}), bound by {run.bound}"
    if run.startup_seconds is None:
        return [("Step" if run.steps else "Whole run", time)]
    startup, steady = (
        units.size(peak or 0) for peak in (run.startup_peak_allocated_bytes, run.steady_peak_allocated_bytes)
    )
    return [
        ("Steady step", f"{time}; {steady} at its peak"),
        ("Start-up", f"{units.duration(run.startup_seconds)} with the first step; {startup} at its peak"),
    ]


def _place(line: SourceLine) -> list[str]:
    return [
        f"{line.file}:{line.line}",
        line.code if len(line.code) <= _CODE_SHOWN else f"{line.code[: _CODE_SHOWN - 1]}…",
    ]


def _held_table(run: DryRun) -> Table:
    large = [line for line in run.lines[:_ROWS_SHOWN] if line.bytes >= _SMALLEST_SHARE * run.peak_allocated_bytes]
    rows = [[*_place(line), _roles(line.holds), units.size(line.bytes)] for line in large]
    return Table("Lines that hold it", ["Line", "Code", "Holds", "Size"], rows, (0, 1, 2))


def _roles(holds: dict[str, int]) -> str:
    main = (role for role, nbytes in holds.items() if 10 * nbytes >= sum(holds.values()))
    return ", ".join(role.replace("_", " ") for role in main)


def _line_tables(run: DryRun) -> list[Table]:
    growing = [
        [
            *_place(line),
            f"keeps it in {line.variable}" if line.variable else f"makes {units.size(line.bytes_per_step or 0)}",
        ]
        for line in run.growing_lines[:_ROWS_SHOWN]
    ]
    syncs = [[*_place(line), f"{line.count:,}"] for line in run.syncs[:_ROWS_SHOWN]]
    branches = [[*_place(line), line.value] for line in run.branches[:_ROWS_SHOWN]]
    return [
        Table("Memory that grows each step", ["Line", "Code", "Does"], growing, (0, 1, 2)),
        Table("Lines that wait for the GPU", ["Line", "Code", "In a step" if run.steps else "Times"], syncs, (0, 1)),
        Table("Branches taken on stand-in values", ["Line", "Code", "Value"], branches, (0, 1)),
    ]


def _price_table(run: DryRun) -> Table:
    rows = [
        [
            row.gpu,
            "yes" if row.fits else "no",
            units.size(row.peak_reserved_bytes),
            units.duration(row.step_seconds),
            row.provider or "",
            *(units.dollars(usd) if usd else "" for usd in (row.usd_per_hour, row.usd_per_thousand_steps)),
        ]
        for row in run.on_gpus
    ]
    unit = "steps" if run.steps else "runs"
    return Table("On each GPU", ["GPU", "Fits", "Reserved", "Time", "At", "An hour", f"1,000 {unit}"], rows, (0, 4))


def _files_table(run: DryRun) -> Table:
    rows = [[change.path, change.action] for change in run.would_write]
    rows += [[command, "run"] for command in run.skipped_commands]
    caption = f"And {len(rows) - _ROWS_SHOWN:,} more, which --json gives." if len(rows) > _ROWS_SHOWN else ""
    return Table("What a real run would do to your files", ["File", "Would be"], rows[:_ROWS_SHOWN], (0, 1), caption)


def _listings(run: DryRun) -> list[Listing]:
    held = {
        (line.file, line.line): line.bytes
        for line in run.lines
        if line.bytes >= _SMALLEST_SHARE * run.peak_allocated_bytes
    }
    notes: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for growing in run.growing_lines:
        notes[growing.file, growing.line].append("keeps memory" if growing.variable else "makes what is kept")
    for sync in run.syncs:
        notes[sync.file, sync.line].append("waits for the GPU")
    for branch in run.branches:
        notes[branch.file, branch.line].append(f"branches on {branch.value}")

    def shown(place: tuple[str, int], text: str) -> ListingLine:
        nbytes = held.get(place, 0)
        figure = units.size(nbytes) if nbytes else ""
        return ListingLine(place[1], text, figure, nbytes / max(held.values(), default=1), ", ".join(notes[place]))

    return [
        Listing(file, [shown((file, number), text) for number, text in enumerate(source.rstrip().split("\n"), 1)])
        for file, source in run.sources.items()
    ]
