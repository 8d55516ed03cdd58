"""Loads a saved result of any kind."""

import re
from collections.abc import Mapping

from pydantic import ValidationError

from dryfit._base.errors import DryfitError, NewerFormat, first_problem
from dryfit._results.base import Answer
from dryfit._tables.json_file import check_version, json_in

_FORMAT = re.compile(r'"format"\s*:\s*"(dryfit-[\w-]+)"')


def saved_format(text: str) -> str | None:
    """Return the `format` that a dryfit file declares, without parsing the JSON."""
    found = _FORMAT.search(text)
    return found[1] if found else None


def parse_result(path: object, text: str, kinds: Mapping[str, type[Answer]]) -> Answer:
    """Parse a saved result. Keys that a later release added are dropped with a warning."""
    content = json_in(path, text)
    name = str(content.get("format")) if isinstance(content, dict) else ""
    if not name.startswith("dryfit-"):
        raise DryfitError(f"{path} is not a dryfit result. Save one with -o FILE.json.")
    if name not in kinds:
        raise NewerFormat(path, f"the format {name[:40]}")
    kind = kinds[name]
    check_version(path, content, kind)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors()
        if any(problem["type"] != "extra_forbidden" for problem in problems):
            raise DryfitError(f"{path} is damaged ({first_problem(error)}). Make it again.") from error
    keys = ", ".join(list(dict.fromkeys(str(problem["loc"][-1]) for problem in problems))[:5])
    warning = f"Keys that this dryfit does not know are left out: {keys}. Upgrade it to see them"
    return kind.model_validate(content | {"warnings": [*content.get("warnings", ()), warning]}, extra="ignore")
