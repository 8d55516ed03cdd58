"""The functions `show` and `compare`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field

from dryfit._base.errors import DryfitError, WorkloadError, summarize
from dryfit._base.files import name_of
from dryfit._base.text_file import FilePath
from dryfit._commands.serve.result import Serving
from dryfit._commands.show import all_views  # noqa: F401  (importing registers the layout)
from dryfit._commands.show.any_file import result_in
from dryfit._commands.show.comparison import comparison_of
from dryfit._commands.show.comparison_result import Comparison
from dryfit._commands.show.comparison_view import comparison_document
from dryfit._commands.show.result import MemoryLog
from dryfit._commands.show.result_kinds import File, Files
from dryfit._commands.show.serving.checks import beside_own_prediction, beside_saved
from dryfit._commands.show.serving.result import ServeBench
from dryfit._console.command import command
from dryfit._console.shared_options import Output
from dryfit._report.output import check_destinations, write_output
from dryfit._report.views import document_of
from dryfit._results.base import Answer
from dryfit._tables.tables import MAX_LINES
from dryfit._workload.option import Option

MAX_FILES = 64


@command()
def show(
    *files: FilePath,
    samples_per_step: Annotated[
        int | None,
        Field(ge=1, le=MAX_LINES),
        Option("The samples in each step of a memory log.", default="found from how the log repeats"),
    ] = None,
    output: Output = None,
) -> Any:
    """Read a saved result or another tool's file, whatever its name, and return it as a result.

    A trace gives its profile, and several files give `Files`. A serving benchmark is set beside the results of `serve`
    that are given with it, or else beside a prediction of the set-up in its metadata.
    """
    if not 1 <= len(files) <= MAX_FILES:
        raise WorkloadError(f"show takes 1 to {MAX_FILES} files, not {len(files)}. Name that many.")
    check_destinations(output, inputs=files)
    named = _with_predictions([_named(path, samples_per_step) for path in files])
    if samples_per_step and not any(isinstance(result, MemoryLog) for _, result in named):
        raise WorkloadError("--samples-per-step applies to a memory log. Drop it.")
    result = named[0][1] if len(named) == 1 else Files(files=[file for each in named for file in _flattened(*each)])
    with _reporting_inconsistency(*files):
        write_output(output, result)
    return result


@command()
def compare(
    a: Answer | FilePath,
    b: Answer | FilePath,
    *,
    fail_over: Annotated[
        float | None,
        Field(ge=0, le=1e6),
        Option("Fail, with exit status 1, if B is worse by more and beyond the noise.", metavar="PERCENT"),
    ] = None,
    output: Output = None,
) -> Comparison:
    """Return the ratios of B's figures to A's.

    Each is a result or a file that `show` reads. They must be of one kind, or a prediction and a measurement.

    With `fail_over`, a percentage, `failed` says whether B is worse by more than that and beyond the noise.
    """
    check_destinations(output, inputs=[a, b])
    (first_name, first), (second_name, second) = _named(a), _named(b)
    with _reporting_inconsistency(first_name, second_name):
        result = comparison_of(first, second, (first_name, second_name), fail_over)
        _check_by_rendering(result)
        write_output(output, result, lambda _: comparison_document(result, (first, second)))
    return result


def _named(given: Answer | FilePath, samples_per_step: int | None = None) -> tuple[str, Answer]:
    if isinstance(given, Answer):
        return given.format.removeprefix("dryfit-"), given
    if not isinstance(given, str | os.PathLike):
        raise DryfitError(f"A {type(given).__name__} is no result. Give one of dryfit's, or the path of a file.")
    with _reporting_inconsistency(given):
        result = result_in(given, samples_per_step)
        _check_by_rendering(result)
    return name_of(given), result


def _with_predictions(named: list[tuple[str, Answer]]) -> list[tuple[str, Answer]]:
    saved = [(name, result) for name, result in named if isinstance(result, Serving)]

    def checked(name: str, bench: ServeBench) -> ServeBench:
        with _reporting_inconsistency(name, *(name for name, _ in saved)):
            return beside_saved(bench, saved) if saved else beside_own_prediction(bench)

    return [(name, checked(name, result) if isinstance(result, ServeBench) else result) for name, result in named]


def _flattened(path: str, result: Any) -> list[File]:
    return result.files if isinstance(result, Files) else [File(path=path, result=result)]


def _check_by_rendering(result: Answer) -> None:
    """Build the result's document and discard it, so that inconsistent figures raise now."""
    for part in document_of(result).with_sections():
        if part.text_chart:
            part.text_chart(80)


@contextmanager
def _reporting_inconsistency(*paths: object) -> Iterator[None]:
    """Report arithmetic and lookup errors as inconsistent figures in these files. Loading checks only types."""
    try:
        yield
    except DryfitError:
        raise
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError) as error:
        names = " or ".join(map(str, paths))
        raise DryfitError(f"The figures in {names} do not agree ({summarize(error)}). Make the file again.") from error
