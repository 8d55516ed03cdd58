"""Reads info.json."""

import json
import os
import re

from pydantic import ValidationError

from dryfit._record.errors import DryfitError, first_problem, summarize
from dryfit._record.parts_info import PartsInfo


def looks_like_parts_info(text: str) -> bool:
    return sum(bool(re.search(rf'"{key}"\s*:\s*\[', text)) for key in PartsInfo.model_fields) >= 2


def parse_parts_info(path: str | os.PathLike[str], text: str) -> PartsInfo:
    """Text around the object, such as a title or a code fence, is passed over."""
    start = re.search(r'\{\s*"', text)
    try:
        content, end = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
        if looks_like_parts_info(text[end:]):
            raise DryfitError(f"{path} describes more than one model. Keep one of them.")
        return PartsInfo.model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is no sound info.json ({first_problem(error)}). Correct it.") from error
    except (ValueError, RecursionError) as error:
        raise DryfitError(f"{path} is not valid JSON ({summarize(error)}). Correct it.") from error
