"""The limits on a config file. Real ones stay under a tenth of each."""

from typing import Any

from dryfit._base.errors import DryfitError

MAX_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 20_000  # keys among them, and with every YAML alias written out

_NEXT_STEP = "Check that it is the right file."


def check_size(label: str, text: str) -> None:
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise DryfitError(f"{label} is over a config file's limit of {MAX_BYTES // 2**10} KiB. {_NEXT_STEP}")


def check_tree(label: str, content: Any) -> None:
    """Refuse parsed content that is too deep, or has too many values."""
    level, count = [content], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if _is_container(item)]
        if not containers:
            return
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise too_many_values(label)
        level = [child for container in containers for child in container]
    raise too_deep(label)


def too_deep(label: str) -> DryfitError:
    return DryfitError(f"{label} is nested over a config file's limit of {MAX_DEPTH} levels. {_NEXT_STEP}")


def too_many_values(label: str) -> DryfitError:
    return DryfitError(
        f"{label} is over a config file's limit of {MAX_VALUES:,} values, counting each use of an alias. {_NEXT_STEP}"
    )


def _is_container(item: object) -> bool:
    return isinstance(item, dict | list | tuple)
