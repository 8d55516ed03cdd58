"""Reads JSON as people save it: alone, or with a title or a code fence around it."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dryfit._base.errors import DryfitError, NewerFormat, first_problem, summarize
from dryfit._base.text_file import FilePath, read_text

MAX_NESTING = 64

# An object or a list of objects, wherever it stands; any other list only where it opens a line, as titles have "[1]".
_START = re.compile(
    r"""(?:\[\s{0,200}){0,200}\{\s*["']|^[ \t]*(?:\[\s{0,200}){1,200}(?:\]\s*\Z|[-\d.eE+]+\s*,|\[)""", re.M
)
_SECOND_VALUE = re.compile(r'\A\s*[,\]}]|\{\s*"')

Model = TypeVar("Model", bound=BaseModel)


def holds_json(text: str) -> bool:
    """Whether some line opens a JSON value. A table's cell or a log's line may have braces further on."""
    start = _START.search(text)
    if start is None:
        return False
    before = text[text.rfind("\n", 0, start.start()) + 1 : start.start()]
    return not set(before) & set(',;\t|"')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no number in JSON")


def json_in(path: object, text: str, *, as_config: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """The file's one value. A model's config is read as leniently as transformers does, through `as_config`."""
    decoder = (
        json.JSONDecoder(object_hook=as_config)
        if as_config
        else json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
    )
    found = _START.search(text)
    start = found.start() if found else 0
    start += len(text[start : start + 200]) - len(text[start : start + 200].lstrip())
    too_deep = DryfitError(f"{path} is nested over the limit of {MAX_NESTING} levels. Check that it is the right file.")
    try:
        content, end = decoder.raw_decode(text, start)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        is_cut = isinstance(error, json.JSONDecodeError) and not text.rstrip("` \t\n").endswith(("}", "]"))
        fault = "is cut short, or is not valid JSON" if is_cut else "is not valid JSON"
        raise DryfitError(f"{path} {fault} ({summarize(error)}). Correct it, or save it again.") from error
    if _SECOND_VALUE.search(text[end:]):
        raise DryfitError(f"{path} holds more than one JSON value, or has lost its start. Keep one whole value in it.")
    level = [content]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return content
        level = [child for container in containers for child in container]
    raise too_deep


def check_version(path: object, content: Any, kind: type[BaseModel]) -> None:
    known = kind.model_fields.get("format_version")
    version = content.get("format_version") if isinstance(content, dict) else None
    if known is not None and isinstance(version, int | float) and version > known.default:
        raise NewerFormat(path, f"format version {version}")


def read_as(kind: type[Model], path: FilePath) -> Model:
    content = json_in(path, read_text(path), as_config=dict)
    check_version(path, content, kind)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is faulty ({first_problem(error)}). Fetch or write it again.") from error
