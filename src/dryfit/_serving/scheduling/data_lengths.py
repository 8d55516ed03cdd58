"""Reads the lengths of prompts and answers from a data set."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import TypeAdapter

from dryfit._base.errors import DryfitError, WorkloadError
from dryfit._lengths.data_files import Row
from dryfit._lengths.distribution import MAX_STREAMED_SIZE, Tokenizer, measure_data, tokenizer_or_warning
from dryfit._lengths.forms import Sample, has_media, request_of, size_of
from dryfit._lengths.sampling import draw_from
from dryfit._lengths.tokens import token_counts
from dryfit._serving.scheduling.load import Lengths


class _Measured(NamedTuple):
    tokens: list[tuple[int, int | None]]  # of a prompt and of its answer, where it has one
    assumptions: list[str]
    warnings: list[str]


_STORED = TypeAdapter(_Measured)


def lengths_in(
    data: str, tokenizer: Tokenizer, most_prompt_tokens: int | None, new_tokens: int | None, *, uses_cache: bool
) -> tuple[tuple[Lengths, ...], list[str], list[str]]:
    """Return the lengths of a draw of requests, with assumptions and warnings.

    A prompt is all that comes before a row's last answer. `new_tokens` cuts answers, and stands for missing ones.
    """

    def measure(rows: Iterator[Row], most_rows: int) -> _Measured:
        return _measured(data, rows, most_rows, tokenizer)

    tokens, assumptions, warnings = measure_data(data, tokenizer, "serve", measure, _STORED, uses_cache=uses_cache)
    answers = [answer for _, answer in tokens if answer]
    if not (answers or new_tokens):
        raise WorkloadError(f"{data} has prompts and no answers. Give their length with --new-tokens.")
    usual_answer = new_tokens or round(sum(answers) / len(answers))
    whole = [Lengths(prompt, answer or usual_answer) for prompt, answer in tokens]
    lengths = tuple(
        Lengths(min(prompt, most_prompt_tokens or prompt), min(answer, new_tokens or answer))
        for prompt, answer in whole
    )
    if unanswered := len(tokens) - len(answers):
        assumptions.append(f"{unanswered:,} of {len(tokens):,} prompts have no answer, and get {usual_answer:,} tokens")
    for side, (flag, what) in enumerate((("--seq", "prompts"), ("--new-tokens", "answers"))):
        if cut := sum(before[side] != after[side] for before, after in zip(whole, lengths, strict=True)):
            assumptions.append(f"{flag} cuts {cut:,} of {len(tokens):,} {what}")
    return lengths, assumptions, warnings


def _measured(data: str, rows: Iterator[Row], most_rows: int, named: Tokenizer) -> _Measured:
    unread: list[Row] = []
    with_media: list[str] = []

    def requests() -> Iterator[Sample]:
        size = 0
        for number, row in enumerate(rows):
            if number == most_rows or size > MAX_STREAMED_SIZE:
                unread.append(row)
                return
            if size_of((request := request_of(row)).sequences[0]):
                size += request.size
                if not with_media and has_media(row):
                    with_media.append(row.place)
                yield request

    draw = draw_from(requests())
    if not draw.seen:
        raise DryfitError(f"{data} holds no prompts. Name another with --data.")
    is_tokenized = all(isinstance(request.sequences[0], int) for request in draw.drawn)
    tokenizer, warnings = (None, []) if is_tokenized else tokenizer_or_warning(named)
    warnings += [f"{place} has images, video or audio, whose tokens are not counted" for place in with_media]
    # A text is counted with the tokens that open a prompt, whereas an answer has one that ends it.
    answer_extra = 1 - tokenizer.num_special_tokens_to_add() if tokenizer else 0
    tokens = [
        (max(prompt, 1), max(answer[0] + answer_extra, 1) if answer else None)
        for prompt, *answer in token_counts(draw.drawn, tokenizer, is_prompt=True)
    ]
    of_rows = f"the first {draw.seen:,}" if unread else f"the {draw.seen:,}"
    sampled = f"{len(tokens):,} of " if len(tokens) < draw.seen else ""
    return _Measured(tokens, [f"Lengths are drawn from {sampled}{of_rows} requests of {data}"], warnings)
