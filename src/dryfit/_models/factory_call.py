"""Parses a factory's name and arguments, as in model.py:build(512, activation="gelu")."""

import ast
import re
from typing import Any, NamedTuple

from dryfit._base.errors import ModelError

_CALL = re.compile(r"(.*?):(\w+\s*\(.*)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


class FactoryCall(NamedTuple):
    place: str  # a file or a module
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def parse_factory(spec: str) -> FactoryCall:
    """Split a factory into its parts. Arguments are Python literals and are never evaluated; a bare word is text."""
    if not (match := _CALL.fullmatch(spec)):
        place, _, name = spec.rpartition(":")
        return FactoryCall(place, name, [], {})
    try:
        call = ast.parse(match[2].strip(), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and all(k.arg for k in call.keywords)):
            raise ValueError
        kwargs = {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}
        return FactoryCall(match[1], call.func.id, [_value(argument) for argument in call.args], kwargs)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise ModelError(
            f"The arguments in {spec[:200]} cannot be read. Give numbers, quoted text, lists or dicts, "
            f"as in '{match[1]}:build(512, activation=\"gelu\")'."
        ) from error


def _value(node: ast.expr) -> Any:
    # A shell removes the quotes around a word unless the whole is quoted again.
    return _CONSTANTS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
