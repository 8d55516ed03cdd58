"""Reads --lora-targets as peft's `target_modules`."""

import re
from collections.abc import Sequence

ALL_LINEAR = "all-linear"
_PATTERN_SIGN = re.compile(r"[*+?|()\[\]{}\\^$]")


def target_modules(targets: Sequence[str]) -> str | list[str]:
    """Return a list of names, or a string, which peft takes as all-linear or as a regular expression."""
    if ALL_LINEAR in targets:
        return ALL_LINEAR
    joined = ",".join(targets)  # the commas may be a pattern's own
    return joined if _PATTERN_SIGN.search(joined) else list(targets)


def may_single_out_blocks(targets: Sequence[str]) -> bool:
    """Return whether identical blocks may get different adapters, by a pattern or by a block's number."""
    return any(_PATTERN_SIGN.search(target) or any(map(str.isdecimal, target.split("."))) for target in targets)
