"""Imports peft, and limits the time that it may spend on a user's regular expressions."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import regex

from dryfit._capture.hub_kernels import no_kernel_downloads
from dryfit._capture.source import import_extra

_MATCH_SECONDS = 0.5


def import_peft() -> Any:
    with no_kernel_downloads():  # peft imports bitsandbytes
        return import_extra("peft", "lora")


@contextmanager
def time_limited_patterns() -> Iterator[None]:
    """Make peft match with `regex`, which raises TimeoutError where `re` would backtrack for ever."""
    limited = {name: partial(getattr(regex, name), timeout=_MATCH_SECONDS) for name in ("match", "fullmatch", "search")}
    stand_in = SimpleNamespace(**vars(re) | limited)
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("peft.") and vars(module).get("re") is re:
                stack.enter_context(patch.object(module, "re", stand_in))
        yield
