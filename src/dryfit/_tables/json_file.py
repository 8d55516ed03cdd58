"""Parses a JSON file, which may have a title or a code fence around its one value."""

import json
import re
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dryfit._base.errors import DryfitError, NewerFormat, first_problem, summarize
from dryfit._base.text_file import FilePath, read_text
from dryfit._tables.surrounding_text import json_start

MAX_NESTING = 64

_SECOND_VALUE = re.compile(r'\A\s*[,\]}]|\{\s*"')

Model = TypeVar("Model", bound=BaseModel)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no number in JSON")


def json_in(path: object, text: str, *, as_config: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the file's one JSON value.

    Repeated keys and NaN are refused, unless `as_config` is given. That is the object hook for a model's config, which
    is read as leniently as transformers reads it.
    """
    decoder = (
        json.JSONDecoder(object_hook=as_config)
        if as_config
        else json.JSONDecoder(object_pairs_hook=without_repeats, parse_constant=_refuse_constant)
    )
    too_deep = DryfitError(f"{path} is nested over the limit of {MAX_NESTING} levels. Check that it is the right file.")
    try:
        content, end = decoder.raw_decode(text, json_start(text))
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
        if {dict, list}.isdisjoint(map(type, level)):
            return content
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        level = list(chain.from_iterable(containers))
    raise too_deep


def check_version(path: object, content: Any, kind: type[BaseModel]) -> None:
    """Raise NewerFormat if the content's `format_version` is later than the one that `kind` reads."""
    known = kind.model_fields.get("format_version")
    version = content.get("format_version") if isinstance(content, dict) else None
    if known is not None and isinstance(version, int | float) and version > known.default:
        raise NewerFormat(path, f"format version {version}")


def read_as(kind: type[Model], path: FilePath) -> Model:
    """Read a JSON file and validate it as a pydantic model."""
    return validated_as(kind, path, json_in(path, read_text(path), as_config=dict))


def validated_as(kind: type[Model], path: FilePath, content: Any) -> Model:
    check_version(path, content, kind)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is faulty ({first_problem(error)}). Fetch or write it again.") from error
