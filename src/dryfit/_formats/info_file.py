"""Reads info.json."""

import os
import re

from pydantic import ValidationError

from dryfit._formats.tables import json_object_in
from dryfit._record.errors import DryfitError, first_problem
from dryfit._record.parts_info import PartsInfo


def looks_like_parts_info(text: str) -> bool:
    return sum(bool(re.search(rf'"{key}"\s*:\s*\[', text)) for key in PartsInfo.model_fields) >= 2


def parse_parts_info(path: str | os.PathLike[str], text: str) -> PartsInfo:
    content, rest = json_object_in(path, text)
    if looks_like_parts_info(rest):
        raise DryfitError(f"{path} describes more than one model. Keep one of them.")
    try:
        return PartsInfo.model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is no sound info.json ({first_problem(error)}). Correct it.") from error
