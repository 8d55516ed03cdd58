"""Escapes control characters in text that comes from users' models and files."""

import re

# Control characters, line separators, bidirectional overrides, lone surrogates and the two that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    r"""Spell each character that could move the cursor, start a line or reorder text as Python would: `\r`, `\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
