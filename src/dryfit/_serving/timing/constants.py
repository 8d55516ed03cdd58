"""The fitted constants of a step's time, which constants.toml names, bounds and explains."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

Constants = Mapping[str, float]


@cache
def stored_fit() -> Mapping[str, Any]:
    return tomllib.loads((files(__package__) / "constants.toml").read_text(encoding="utf-8"))


@cache
def serving_constants() -> Constants:
    return {name: entry["value"] for name, entry in stored_fit()["constants"].items()}
