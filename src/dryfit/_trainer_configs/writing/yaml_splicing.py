"""Changes keys in the text of a YAML or JSON file, and leaves every other character as it was.

A round trip through a library's emitter would also respell nulls, numbers and indentation. So the parser only says
where each key and value lies, and the new text is spliced in there.
"""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from dryfit._trainer_configs.writing.edit import REMOVED, KeyPath, nested

_ANCHOR = re.compile(r"&\S+\s+")
_NO_WRAPPING = 2**30


@dataclass
class _Span:
    """Where a value lies in the text, and where its keys or items do."""

    start: int
    end: int
    column: int
    kind: type[yaml.Event]
    is_flow: bool = False
    text: str | None = None  # of a scalar
    quote: str | None = None
    children: list["_Span"] = field(default_factory=list)  # a mapping's keys and values alternate

    @property
    def entries(self) -> list[tuple["_Span", "_Span"]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))


def with_value(text: str, path: KeyPath, value: Any, old: Mapping[str, Any], after: Sequence[str] = ()) -> str:
    """Return the text with the key set, or taken out if the value is REMOVED. `old` is what the text loads as.

    A new key follows the first of the keys in `after` that is there, or else ends its mapping.
    """
    # YAML forbids the tabs that JSON may be indented with. Spaces in their place keep every position.
    events = yaml.parse(text.replace("\t", " "), Loader=yaml.SafeLoader)
    root = next(_span(event, events) for event in events if isinstance(event, yaml.MappingStartEvent))
    return _Splicer(text).changed(root, path, value, old, after)


def inline(value: Any) -> str:
    """Return a value as YAML on one line."""
    return yaml.safe_dump(
        [value], default_flow_style=True, width=_NO_WRAPPING, sort_keys=False, allow_unicode=True
    ).strip()[1:-1]


def as_block(content: Any, column: int = 0) -> str:
    """Return a mapping or a list as indented lines of YAML."""
    text = yaml.dump(content, Dumper=_IndentedLists, sort_keys=False, width=_NO_WRAPPING, allow_unicode=True)
    return textwrap.indent(text, " " * column)


def _span(event: Any, events: Iterator[Any]) -> _Span:
    span = _Span(event.start_mark.index, event.end_mark.index, event.start_mark.column, type(event))
    if isinstance(event, yaml.ScalarEvent):
        span.text, span.quote = event.value, event.style
    elif isinstance(event, yaml.CollectionStartEvent):
        span.is_flow = bool(event.flow_style)
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            span.children.append(_span(inner, events))
        # A block's own end lies after the comments that follow it, which belong to the next key.
        span.end = inner.end_mark.index if span.is_flow else span.children[-1].end  # type: ignore[union-attr]
    return span


class _IndentedLists(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


class _Splicer:
    def __init__(self, text: str) -> None:
        self._text = text

    def changed(self, mapping: _Span, path: KeyPath, value: Any, old: Mapping[str, Any], after: Sequence[str]) -> str:
        name, rest = path[0], path[1:]
        entries = {key.text: (key, own) for key, own in mapping.entries}  # of two with one name, the later counts
        if name in entries and rest and entries[name][1].kind is yaml.MappingStartEvent:
            return self.changed(entries[name][1], rest, value, old[name], after)
        whole = nested(rest, value, old.get(name))
        if name in entries:
            key, own = entries[name]
            return (
                self._without(mapping, key, own) if whole is REMOVED else self._replaced(mapping, key, own, whole, old)
            )
        if whole is REMOVED:  # it comes through a merge key, and can only be overridden
            whole = None
        if mapping.is_flow:
            return self._added_to_flow(mapping, name, whole)
        key, own = next((entries[other] for other in after if other in entries), mapping.entries[-1])
        return self._after_line(own.end, as_block({name: whole}, key.column))

    def _replaced(self, mapping: _Span, key: _Span, own: _Span, value: Any, old: Mapping[str, Any]) -> str:
        if mapping.is_flow:
            return self._spliced(own.start, own.end, json.dumps(value))
        before = old.get(str(key.text))
        is_block_list = own.kind is yaml.SequenceStartEvent and not own.is_flow
        if is_block_list and isinstance(value, list) and before and value[: len(before)] == before:
            last = own.children[-1]
            line = self._text[self._line_start(last.start) : last.start]
            return self._after_line(own.end, as_block(value[len(before) :], len(line) - len(line.lstrip())))
        is_one_line = "\n" not in self._text[key.end : own.end]
        if own.is_flow or (is_one_line and not (value and isinstance(value, dict | list))):
            anchor = _ANCHOR.match(self._text, own.start, own.end)
            is_quoted = own.quote in ("'", '"') and isinstance(value, str) and re.fullmatch(r"[\w./-]*", value)
            spelled = f"{own.quote}{value}{own.quote}" if is_quoted else inline(value)
            return self._spliced(anchor.end() if anchor else own.start, own.end, " " * (own.start == own.end) + spelled)
        first, _, others = as_block({key.text: value}, key.column).partition("\n")
        remark = self._text[own.end : self._line_end(own.end)].rstrip("\n") if is_one_line else ""
        return self._spliced(self._line_start(key.start), self._line_end(own.end), first + remark + "\n" + others)

    def _without(self, mapping: _Span, key: _Span, own: _Span) -> str:
        if not mapping.is_flow:
            return self._spliced(self._line_start(key.start), self._line_end(own.end), "")
        place = next(place for place, child in enumerate(mapping.children) if child is key)
        if place + 2 < len(mapping.children):
            return self._spliced(key.start, mapping.children[place + 2].start, "")
        return self._spliced(mapping.children[place - 1].end if place else key.start, own.end, "")

    def _added_to_flow(self, mapping: _Span, name: str, value: Any) -> str:
        if not mapping.children:
            return self._spliced(mapping.start, mapping.end, json.dumps({name: value}))
        key, own = mapping.entries[-1]
        indent = self._text[self._line_start(key.start) : key.start]
        if indent.strip():
            return self._spliced(own.end, own.end, f", {json.dumps(name)}: {json.dumps(value)}")
        step = re.search(r"^[ \t]+", self._text, re.MULTILINE)
        lines = f"{json.dumps(name)}: {json.dumps(value, indent=step[0] if step else 2)}".splitlines()
        return self._spliced(own.end, own.end, "," + "".join(f"\n{indent}{line}" for line in lines))

    def _after_line(self, index: int, lines: str) -> str:
        end = self._line_end(index)
        return self._spliced(end, end, lines if self._text[end - 1] == "\n" else "\n" + lines)

    def _line_start(self, index: int) -> int:
        return self._text.rfind("\n", 0, index) + 1

    def _line_end(self, index: int) -> int:
        """Return the start of the line after a value that ends here. A block scalar ends with its own line break."""
        return self._text.find("\n", index - 1) + 1 or len(self._text)

    def _spliced(self, start: int, end: int, new: str) -> str:
        return self._text[:start] + new + self._text[end:]
