"""Counts a sample's tokens, with the model's tokenizer and chat template where those can be had."""

import math
from typing import Any

from dryfit._base.errors import DryfitError, summarize
from dryfit._lengths.forms import Chat, Content, Sample, size_of

BYTES_PER_TOKEN = 4  # usual for English, under today's vocabularies
_TURN_TOKENS = 4  # that a usual chat template puts around a turn
_COUNTED_CHARACTERS = 2**20  # a longer text is counted by its start, since every cap cuts it anyway
_TEXTS_AT_ONCE = 64


class NoTokenizer(DryfitError):
    """A tokenizer could not be loaded."""


def load_tokenizer(source: str, revision: str | None) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except Exception as error:  # each kind of tokenizer and of download fails in its own way
        raise NoTokenizer(f"The tokenizer of {source} cannot be loaded") from error
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:  # a folder with only a config gives an empty one
        raise NoTokenizer(f"{source} has no tokenizer")
    return tokenizer


def token_counts(samples: list[Sample], tokenizer: Any, *, is_prompt: bool) -> list[list[int]]:
    """Return the tokens of each sample's sequences. Without a tokenizer they are estimated from the bytes."""
    if tokenizer is None:
        return [[_estimated(sequence) for sequence in sample.sequences] for sample in samples]
    counts = []
    for start in range(0, len(samples), _TEXTS_AT_ONCE):
        some = samples[start : start + _TEXTS_AT_ONCE]
        rendered = [[_rendered(one, sample, tokenizer, is_prompt) for one in sample.sequences] for sample in some]
        # A lone surrogate, which JSON can spell, is no text to the tokenizer.
        texts = [text[:_COUNTED_CHARACTERS].encode(errors="replace").decode() for pair in rendered for text, _ in pair]
        encoded = iter(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        counts += [
            [round(len(next(encoded)) * max(len(text) / _COUNTED_CHARACTERS, 1)) + added for text, added in pair]
            for pair in rendered
        ]
    return counts


def _estimated(sequence: Content) -> int:
    if isinstance(sequence, int):
        return sequence
    added = _TURN_TOKENS * len(sequence) if isinstance(sequence, list) else 1
    return math.ceil(size_of(sequence) / BYTES_PER_TOKEN) + added


def _rendered(sequence: Content, sample: Sample, tokenizer: Any, is_prompt: bool) -> tuple[str, int]:
    """Return the text to tokenize, and the count of tokens that come on top."""
    if isinstance(sequence, int):
        return "", sequence
    if isinstance(sequence, str):
        gets_end = not is_prompt and tokenizer.eos_token and not sequence.endswith(tokenizer.eos_token)
        return sequence, tokenizer.num_special_tokens_to_add() + bool(gets_end)
    if not tokenizer.chat_template:
        return "\n".join(turn["content"] for turn in sequence), _TURN_TOKENS * len(sequence)
    return _templated(sequence, sample, tokenizer, is_prompt), 0


def _templated(chat: Chat, sample: Sample, tokenizer: Any, is_prompt: bool) -> str:
    try:
        text: str = tokenizer.apply_chat_template(
            chat, tools=sample.tools, tokenize=False, add_generation_prompt=is_prompt
        )
    except Exception as error:  # a template raises whatever its own code does
        raise DryfitError(f"{sample.place} does not suit the chat template ({summarize(error)}). Repair it.") from error
    return text
