"""Parses YAML as the trainers do, with PyYAML's safe loader, after measuring what its aliases would expand to."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from dryfit._base.errors import DryfitError, summarize
from dryfit._trainer_configs.limits import MAX_DEPTH, MAX_VALUES, too_deep, too_many_values

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class _Open:
    """A mapping or a list whose end has not been reached."""

    anchor: str | None
    values_before: int
    is_mapping: bool
    children: int = 0
    keys: set[str] = field(default_factory=set)


def correction_of(text: str) -> str:
    """Return the next step for a text that does not parse. One copied from a web page may look right."""
    return "It has no-break spaces: replace them with plain ones." if "\xa0" in text else "Correct it."


def yaml_in(label: str, text: str) -> tuple[Any, tuple[str, ...]]:
    """Return the one document that has content, and the keys that some mapping of it repeats."""
    try:
        repeated = _surveyed(label, text)
        documents = [document for document in yaml.load_all(text, _LOADER) if document is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml's own limit, which its look-ahead may reach first
            raise too_deep(label) from error
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        step = "Indent with spaces, not tabs." if "\n\t" in text else correction_of(text)
        raise DryfitError(f"{label} is not valid YAML{place}: {str(error.problem)[:200]}. {step}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # such as the date 2024-13-45
        raise DryfitError(f"{label} is not valid YAML ({summarize(error)}). Correct it.") from error
    if len(documents) > 1:
        raise DryfitError(f"{label} holds {len(documents)} YAML documents, divided by ---. Keep one.")
    return next(iter(documents), None), repeated


def _surveyed(label: str, text: str) -> tuple[str, ...]:
    """Check the limits on the parser's events, before anything is built, and return the repeated keys."""
    stack: list[_Open] = []
    sizes: dict[str | None, int] = {}  # the values under each anchor
    values, repeated = 0, []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            sizes[closed.anchor] = values - closed.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            parent = stack[-1]
            if parent.is_mapping and parent.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                repeated += [event.value] if event.value in parent.keys and event.value != "<<" else []
                parent.keys.add(event.value)
            parent.children += 1
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event.anchor, values, isinstance(event, yaml.MappingStartEvent)))
        is_alias = isinstance(event, yaml.AliasEvent)
        values += sizes.get(event.anchor, 1) if is_alias else 1
        if len(stack) > MAX_DEPTH or (is_alias and any(each.anchor == event.anchor for each in stack)):
            raise too_deep(label)
        if values > MAX_VALUES:
            raise too_many_values(label)
    return tuple(dict.fromkeys(repeated))
