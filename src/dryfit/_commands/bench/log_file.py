"""Writes and reads the plain benchmark log, which has a command, its set-up time and a line for each phase."""

import re
import shlex
from dataclasses import dataclass, field
from itertools import groupby

from dryfit._base.errors import DryfitError
from dryfit._base.printable import printable
from dryfit._commands.bench.log_result import BenchLog, LoggedRun
from dryfit._commands.bench.result import Bench
from dryfit._results.base import basis_of
from dryfit._tables.numbers import decimal_mark, number_in
from dryfit._tables.surrounding_text import without_line_prefix
from dryfit._tables.tables import check_length
from dryfit._workload.workload import Workload

MAX_PHASES = 32
_HEADINGS = {"forward": "Forward", "forward+backward": "Forward + Backward", "step": "Forward + Backward + Step"}
_PHASES = {heading.lower().replace(" ", ""): phase for phase, heading in _HEADINGS.items()}
_RULE = r"[-–—]{1,9}"  # word processors turn hyphens into dashes
_SETUP = re.compile(rf"{_RULE} ?(\S+) seconds ?{_RULE}", re.IGNORECASE)
_TIMING = re.compile(rf"{_RULE} ?(\S+) samples in (\S+) seconds(?: \((\S+) samples/s[^()]*\))? ?{_RULE}", re.IGNORECASE)
_COMMAND = re.compile(r"(?:\(\S+\) )?(?:\S*@\S*)?\$ (.+)")
_NULL_SHARE = re.compile(r"(\d{1,3}(?:\.\d+)?) ?% of the sequence is null", re.IGNORECASE)
_ROUNDING = 0.01


def benchmark_log_text(bench: Bench) -> str:
    """Format a result as a log. Each total is the median times the count, so that the rates match."""
    model = printable(" ".join(bench.workload.model.split()))
    topic = "Embedding and GRU" if bench.runs[0].null_fraction is not None else model
    lines = [f"{topic} benchmark (on {'CPU' if bench.machine.device == 'cpu' else 'GPU'})"]
    for _, group in groupby((run for run in bench.runs if run.median_seconds), lambda run: run.label):
        first, *_ = runs = list(group)
        flags = ["--variant", first.variant, "--batch", str(first.batch), "--precision", first.precision]
        if first.null_fraction:
            lines.append(f"With {first.variant} and {first.null_fraction:.0%} of the sequence is null")
            flags += ["--null-fraction", f"{first.null_fraction:g}"]
        setup_seconds = first.build_seconds + sum(run.first_pass_seconds for run in runs)
        lines += [f"$ {shlex.join(['dryfit', 'bench', model, *flags])}", "Setup : compile + forward/backward x 1"]
        lines.append(f"--- {setup_seconds} seconds ---")
        for run in runs:
            samples, seconds = run.samples * len(run.seconds), (run.median_seconds or 0) * len(run.seconds)
            rates = f"{run.samples_per_second} samples/s, {run.microseconds_per_sample} microsec/samples"
            lines += [f"{_HEADINGS[run.phase]}:", f"--- {samples} samples in {seconds} seconds ({rates}) ---"]
    return "\n".join(lines) + "\n"


def looks_like_benchmark_log(text: str) -> bool:
    return bool(re.search(r"samples\s+in\s+\S+\s+seconds|compile \+ forward", text, re.IGNORECASE))


@dataclass
class _ParsedRun:
    remarks: list[str]  # the lines above it
    command: str | None = None
    setup_seconds: float | None = None
    timings: dict[str, tuple[int, float, float]] = field(default_factory=dict)  # samples, seconds and their rate


class _Reader:
    """A line-by-line parser. A run begins at its command or, without one, where a field of the last run repeats."""

    def __init__(self, path: object, text: str) -> None:
        self.runs: list[_ParsedRun] = []
        self.warnings: list[str] = []
        self._remarks: list[str] = []
        self._phases: set[str] = set()
        self._mark = decimal_mark(re.findall(r"(?<![\d.,])[\d.,]{1,40}(?= s)", text), ".")
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                self._read(number, without_line_prefix(" ".join(line.split())[:1000]))
            except ValueError as error:
                raise DryfitError(f"{path}, line {number}: {error}. Correct it.") from None

    def _read(self, number: int, line: str) -> None:
        if found := _COMMAND.fullmatch(line):
            self._begin(found[1])
        elif found := _SETUP.search(line):
            self._heading()
            if not self.runs or self.runs[-1].setup_seconds is not None or self.runs[-1].timings:
                self._begin(None)
            self.runs[-1].setup_seconds, self._remarks = self._number(found[1], "the set-up time"), []
        elif found := _TIMING.search(line):
            if heading_on_same_line := line[: found.start()]:
                self._remarks.append(heading_on_same_line)
            self._timing(number, *found.groups())
        elif re.search(r"^[-–—]+ ?\d|\d samples in", line):
            raise ValueError(f"the timing {line[:60]!r} is cut short or garbled")
        elif re.search(r"[^\W\d_]", line) and not line.startswith("```"):
            self._remarks.append(line)

    def _begin(self, command: str | None) -> None:
        self.runs.append(_ParsedRun([line for line in self._remarks if not line.endswith(":")], command))
        self._remarks = []

    def _heading(self) -> str | None:
        """Take the latest heading from the pending lines. Other output may come between a heading and its timing."""
        index = next((i for i in reversed(range(len(self._remarks))) if ":" in self._remarks[i]), None)
        named = (i for i in reversed(range(len(self._remarks))) if _key(self._remarks[i]).startswith(("forw", "setup")))
        index = next(named, index)
        return None if index is None else self._remarks.pop(index)

    def _timing(self, number: int, count: str, duration: str, stated: str | None) -> None:
        heading = self._heading()
        if heading is None:
            raise ValueError("the timing has no heading, such as Forward:")
        phase = _PHASES.get(_key(heading), heading.rstrip(": ").lower())
        self._phases.add(phase)
        if len(self._phases) > MAX_PHASES:
            raise ValueError(f"the log has over the limit of {MAX_PHASES} different headings")
        samples, seconds = self._number(count, "the count of samples"), self._number(duration, "the time")
        if not (seconds and samples) or samples % 1:
            raise ValueError(f"{count} samples cannot take {duration} seconds")
        rate = self._number(stated, "the rate") if stated else samples / seconds
        if abs(rate * seconds / samples - 1) > _ROUNDING:
            rate = samples / seconds
            self.warnings.append(f"Line {number} says {stated} samples/s, but its count and time give {rate:.6g}")
        if not self.runs or phase in self.runs[-1].timings:
            self._begin(None)
        self.runs[-1].timings[phase], self._remarks = (int(samples), seconds, rate), []

    def _number(self, written: str, name: str) -> float:
        try:
            return number_in(written, self._mark)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None


def _key(heading: str) -> str:
    return re.sub(r"[\s:]", "", heading.lower())


def parse_benchmark_log(path: object, text: str) -> BenchLog:
    check_length(path, text)
    reader = _Reader(path, text)
    runs = [run for run in reader.runs if run.timings or run.setup_seconds is not None]  # not `cd` or `ls`
    if not any(run.timings for run in runs):
        raise DryfitError(f"{path} has no timing such as '--- 100 samples in 2.5 seconds ---'. Give the whole log.")
    above = reader.runs[0].remarks
    titles = [line for line in above if "benchmark" in line.lower()] or above[:1]
    title = titles[-1] if titles and not _NULL_SHARE.search(titles[-1]) else None
    del above[: above.index(title) + 1 if title else 0]
    rows = []
    for number, run in enumerate(runs, start=1):
        caption = run.remarks[-1] if run.remarks else None
        nulls = _NULL_SHARE.search(caption or "")
        rows += [
            LoggedRun(
                run=number,
                command=run.command,
                caption=caption,
                null_fraction=float(nulls[1]) / 100 if nulls else None,
                phase=phase,
                setup_seconds=run.setup_seconds,
                samples=samples,
                seconds=seconds,
                samples_per_second=rate,
                microseconds_per_sample=1e6 / rate,
            )
            for phase, (samples, seconds, rate) in run.timings.items()
        ]
    return BenchLog(
        workload=Workload(model=str(path)),
        assumptions=["A log has one total for each phase, so its noise is unknown"],
        warnings=reader.warnings[:3] + _completeness_warnings(runs),
        basis=basis_of(measured=("setup_seconds", "seconds", "samples_per_second", "microseconds_per_sample")),
        title=title,
        runs=rows,
    )


def _completeness_warnings(runs: list[_ParsedRun]) -> list[str]:
    phases = {phase: None for run in runs for phase in run.timings}
    warnings, first_with = [], dict[tuple[object, ...], int]()
    for number, run in enumerate(runs, start=1):
        if len(run.timings) < len(phases):
            missing = next(phase for phase in phases if phase not in run.timings)
            warnings.append(f"Run {number} has no timing of {missing}, so it may have been cut short")
        first = first_with.setdefault((run.command, *run.remarks[-1:]), number)
        if first != number and run.command:
            warnings.append(f"Runs {first} and {number} have the same command, and no caption tells them apart")
    return warnings[:5]
