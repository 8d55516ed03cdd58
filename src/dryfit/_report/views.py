"""The registry that maps each type of result to its document builder. Each command's `view` registers its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from dryfit._report.document import Document
from dryfit._report.page import to_html
from dryfit._results.base import Answer

Layout = Callable[[Any], Document]
AnyLayout = TypeVar("AnyLayout", bound=Layout)

_LAYOUTS: dict[type[Answer], Layout] = {}


def view_of(kind: type[Answer]) -> Callable[[AnyLayout], AnyLayout]:
    """Register a function as the layout of a kind of result, in files, the terminal and Jupyter."""

    def register(layout: AnyLayout) -> AnyLayout:
        _LAYOUTS[kind] = layout
        kind._repr_html_ = lambda result: to_html(layout(result), is_fragment=True)  # type: ignore[attr-defined]
        return layout

    return register


def document_of(result: Answer) -> Document:
    return _LAYOUTS[type(result)](result)
