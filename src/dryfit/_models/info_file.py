"""Reads the info.json that describes a model's exported parts."""

import re

from pydantic import ValidationError

from dryfit._base.errors import DryfitError, first_problem
from dryfit._models.parts_info import PartsInfo
from dryfit._tables.json_file import json_in


def looks_like_parts_info(text: str) -> bool:
    keys = {key.lower() for key in re.findall(r'"(shapes|flops|times|params)"\s*:\s*\[', text, re.IGNORECASE)}
    return len(keys) >= 2 and '"model_type"' not in text


def parse_parts_info(path: object, text: str) -> PartsInfo:
    content = json_in(path, text)
    try:
        return PartsInfo.model_validate(
            {k.lower(): v for k, v in content.items()} if type(content) is dict else content
        )
    except ValidationError as error:
        raise DryfitError(f"{path} is not a valid info.json ({first_problem(error)}). Correct it.") from error
