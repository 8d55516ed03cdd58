"""Finds the lengths of the requests, from the flags or from a data set."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._commands.serve.options import DEFAULT_ANSWER_TOKENS, DEFAULT_PROMPT_TOKENS
from dryfit._predict.session import ModelSession
from dryfit._predict.uneven import tokenizer_of
from dryfit._serving.scheduling.data_lengths import lengths_in
from dryfit._serving.scheduling.load import Lengths
from dryfit._workload.workload import MAX_SEQ


class RequestLengths(NamedTuple):
    lengths: tuple[Lengths, ...]
    assumptions: Sequence[str]
    warnings: Sequence[str] = ()


def request_lengths(
    session: ModelSession,
    context_tokens: int | None,
    seq: int | None,
    new_tokens: int | None,
    data: FilePath | None,
    tokenizer: FilePath | None,
) -> RequestLengths:
    """What the user has not given is kept within `context_tokens`."""
    context_tokens = context_tokens or MAX_SEQ
    if data is not None:
        return _of_data(session, context_tokens, seq, new_tokens, data, tokenizer)
    if tokenizer is not None:
        raise WorkloadError("--tokenizer needs --data. Add that, or drop it.")
    answer_tokens = new_tokens or max(min(DEFAULT_ANSWER_TOKENS, context_tokens - (seq or context_tokens // 2)), 1)
    prompt_tokens = seq or max(min(DEFAULT_PROMPT_TOKENS, context_tokens - answer_tokens), 1)
    assumptions = [] if seq else [f"A prompt has {prompt_tokens:,} tokens; --seq or --data gives yours"]
    assumptions += [] if new_tokens else [f"An answer has {answer_tokens:,} tokens; --new-tokens gives yours"]
    return RequestLengths((Lengths(prompt_tokens, answer_tokens),), assumptions)


def _of_data(
    session: ModelSession,
    context_tokens: int,
    seq: int | None,
    new_tokens: int | None,
    data: FilePath,
    tokenizer: FilePath | None,
) -> RequestLengths:
    named = tokenizer_of(session.spec, None if tokenizer is None else os.fspath(tokenizer))
    found = RequestLengths(*lengths_in(os.fspath(data), named, seq, new_tokens, uses_cache=session.cache is not None))
    accepted = tuple(lengths for lengths in found.lengths if sum(lengths) <= context_tokens)
    if len(accepted) in (0, len(found.lengths)):  # where none is left, the engine's own refusal says why
        return found
    refused = f"{1 - len(accepted) / len(found.lengths):.1%} of the requests have over {context_tokens:,} tokens"
    warning = f"{refused}, which the engine refuses, and are left out. --seq cuts the prompts"
    return RequestLengths(accepted, found.assumptions, [*found.warnings, warning])
