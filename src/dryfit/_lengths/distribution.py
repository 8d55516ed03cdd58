"""The lengths of a job's samples: measured in a data set, or assumed from their mean."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import TypeAdapter

from dryfit._base.cache import Cache
from dryfit._base.errors import DryfitError, WorkloadError, summarize
from dryfit._lengths.data_files import SUFFIXES, Row, files_at, rows_in
from dryfit._lengths.forms import Sample, has_media, sample_of
from dryfit._lengths.hub_data import HUB_DATA_ID, rows_on_hub
from dryfit._lengths.sampling import DRAWN_SAMPLES, Draw, draw_from
from dryfit._lengths.tokens import BYTES_PER_TOKEN, NoTokenizer, load_tokenizer, token_counts
from dryfit._workload.workload import Objective

MAX_STREAMED_SIZE = 2**29  # in bytes of text, or in tokens
MAX_STREAMED_ROWS = 2_000_000
MAX_HUB_ROWS = 20_000
LOG_SPREAD = 0.8  # the standard deviation of log length that --mean-seq assumes; a judgement


class Tokenizer(NamedTuple):
    """Where the tokenizer is. One that the user named must load; the model's own may be missing."""

    source: str | None
    revision: str | None = None
    is_named: bool = False


class Distribution(NamedTuple):
    """Lengths that stand for the whole data set, before any cap."""

    tokens: list[int]  # of each sample, or of a pair's longer side
    mean_tokens: list[float]  # of each sample's sequences
    longest_tokens: int | None  # of the whole set; None where a longer one may exist
    samples: int | None
    is_measured: bool
    assumptions: list[str]
    warnings: list[str]


class _Warned(Protocol):
    @property
    def warnings(self) -> list[str]: ...


Measured = TypeVar("Measured", bound=_Warned)
_STORED = TypeAdapter(Distribution, config={"defer_build": True})


def assumed_distribution(mean_tokens: int, cap_tokens: int) -> Distribution:
    """Return log-normal lengths that have this mean once they are cut at the cap."""
    if mean_tokens > cap_tokens:
        raise WorkloadError(f"--mean-seq is {mean_tokens}, above the cap of {cap_tokens}. Lower it, or raise --seq.")
    normal = [NormalDist(0, LOG_SPREAD).inv_cdf((rank + 0.5) / DRAWN_SAMPLES) for rank in range(DRAWN_SAMPLES)]
    shape, low, high = np.exp(normal), 0.0, cap_tokens / math.exp(normal[0])
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if np.minimum(middle * shape, cap_tokens).mean() < mean_tokens else (low, middle)
    tokens = np.clip(np.rint(high * shape), 1, cap_tokens).astype(int).tolist()
    note = "Lengths are log-normal about --mean-seq, with a long tail that reaches --seq; --data measures them"
    return Distribution(tokens, tokens, None, None, False, [note], [])


def measured_distribution(data: str, tokenizer: Tokenizer, objective: Objective, *, uses_cache: bool) -> Distribution:
    """Return the lengths of the file, folder or Hub data set that --data names."""

    def measure(rows: Iterator[Row], most_rows: int) -> Distribution:
        return _measured(data, rows, most_rows, tokenizer, objective)

    return measure_data(data, tokenizer, objective, measure, _STORED, uses_cache=uses_cache)


def measure_data(
    data: str,
    tokenizer: Tokenizer,
    purpose: str,
    measure: Callable[[Iterator[Row], int], Measured],
    stored: TypeAdapter[Measured],
    *,
    uses_cache: bool,
) -> Measured:
    """Call `measure` with the data set's rows and the most to read, unless its result for `purpose` is cached."""
    path = Path(os.path.expanduser(data))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if not (data and os.path.exists(path)):  # noqa: PTH110  (Path.exists raises for a very long name)
        if data.lower().endswith(SUFFIXES) or not (hub := HUB_DATA_ID.fullmatch(data)):
            raise DryfitError(
                f"--data finds no {data!r}. Give a local file or folder, or a Hub id such as OWNER/NAME:SUBSET."
            )
        return measure(rows_on_hub(hub[1], hub[2]), MAX_HUB_ROWS)
    files, suffix = files_at(path)
    local = Path(tokenizer.source).glob("*") if tokenizer.source else ()
    stamps = [
        (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in (*files, *local) if file.exists()
    ]
    cache = Cache((stamps, tokenizer, purpose)) if uses_cache else None
    if cache and (text := cache.get(data)):
        return stored.validate_json(text)
    found = measure(rows_in(files, suffix), MAX_STREAMED_ROWS)
    if cache and not found.warnings:  # a tokenizer that is missing now may be there next time
        cache.put(data, stored.dump_json(found).decode())
    return found


def _measured(data: str, rows: Iterator[Row], most_rows: int, named: Tokenizer, objective: Objective) -> Distribution:
    stopped_at: list[Row] = []
    with_media: list[str] = []

    def samples() -> Iterator[Sample]:
        size = 0
        for number, row in enumerate(rows):
            if number == most_rows or size > MAX_STREAMED_SIZE:
                stopped_at.append(row)
                return
            if (sample := sample_of(row, objective)).size:
                size += sample.size
                if not (with_media or isinstance(sample.sequences[0], int)) and has_media(row):
                    with_media.append(row.place)
                yield sample

    draw = draw_from(samples())
    if not draw.seen:
        raise DryfitError(f"{data} holds nothing to train on. Name another with --data.")
    measured = draw.drawn + draw.largest
    contents = {type(sequence) for sample in measured for sequence in sample.sequences}
    tokenizer, warnings = (None, []) if contents == {int} else tokenizer_or_warning(named, ", and memory is for --seq")
    if with_media:
        warnings.append(
            f"{with_media[0]} has images, video or audio, whose tokens are not counted. Memory is therefore for --seq, "
            "and the time is too short; --mean-seq gives the real mean"
        )
    counts = token_counts(measured, tokenizer, is_prompt=objective == "grpo")
    tokens, drawn = [max(max(pair), 1) for pair in counts], len(draw.drawn)
    total = draw.seen if not stopped_at else round(draw.seen / share) if (share := stopped_at[0].read_share) else None
    assumptions = [_sampling_note(data, draw, total, is_whole=not stopped_at)] if draw.largest else []
    if list in contents and tokenizer is not None and not tokenizer.chat_template:
        assumptions.append("The tokenizer has no chat template, so each turn gets a usual template's few tokens")
    return Distribution(
        tokens=tokens[:drawn],
        mean_tokens=[max(sum(pair) / len(pair), 1) for pair in counts[:drawn]],
        longest_tokens=None if stopped_at or warnings else _longest_tokens(draw, tokens),
        samples=total,
        is_measured=True,
        assumptions=assumptions,
        warnings=warnings,
    )


def tokenizer_or_warning(named: Tokenizer, consequence: str = "") -> tuple[Any, list[str]]:
    reason = "The model comes with no tokenizer"
    try:
        if named.source is not None:
            return load_tokenizer(named.source, named.revision), []
    except NoTokenizer as error:
        if named.is_named:
            cause = f" ({summarize(error.__cause__)})" if isinstance(error.__cause__, Exception) else ""
            raise DryfitError(f"{error}{cause}. Give --tokenizer a folder with tokenizer.json, or a Hub id.") from error
        reason = str(error)
    guess = f"a token is taken for {BYTES_PER_TOKEN} bytes, as in English prose"
    return None, [f"{reason}, so {guess}{consequence}; --tokenizer names one"]


def _longest_tokens(draw: Draw, tokens: list[int]) -> int:
    """Allow for a sample that was not tokenized: it is smaller than all of the largest, but may be denser."""
    if not draw.largest:
        return max(tokens)
    sizes = np.array([sample.size for sample in draw.drawn + draw.largest])
    unseen_size = min(sample.size for sample in draw.largest)
    densest = (np.array(tokens) / sizes)[sizes >= unseen_size / 4].max()
    return max(*tokens, math.ceil(unseen_size * densest))


def _sampling_note(data: str, draw: Draw, total: int | None, *, is_whole: bool) -> str:
    drawn = f"{len(draw.drawn):,} drawn at random and the {len(draw.largest)} largest were measured"
    if is_whole:
        return f"All {draw.seen:,} samples of {data} were streamed; {drawn}"
    of_total = f" of about {total:,}" if total else ""
    return f"Only the first {draw.seen:,}{of_total} samples of {data} were streamed, so memory is for --seq; {drawn}"
