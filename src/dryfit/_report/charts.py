"""Draws a document's charts as SVG or PNG."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from dryfit._base.printable import printable
from dryfit._report.document import Document, shortened
from dryfit._report.phone import PHONE_INCHES, PHONE_STYLE, fit_to_phone

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK = "#1c2430"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#999999", "#d55e00")
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    "svg.fonttype": "none",
    "svg.hashsalt": "dryfit",
    "font.size": 10,
}
_MAX_BARS = 200
_WIDE_INCHES = (9.0, 4.6)


def draw(document: Document, kind: Literal["svg", "png"]) -> bytes:
    """Draw the charts of the document and its sections as one image, each under its title."""
    parts = document.charted()
    width, height = _WIDE_INCHES
    with _styled_figure((width, height * len(parts))) as figure:
        for part, panel in zip(parts, figure.subfigures(len(parts), squeeze=False).flat, strict=True):
            assert part.chart is not None
            part.chart(panel.add_subplot())
            panel.suptitle(shortened(part.title, 84), x=0.01, ha="left", fontweight="bold")
        if kind == "svg":  # a browser would otherwise keep its full width on any screen
            return _svg_of(figure).replace("<svg ", '<svg style="max-width: 100%; height: auto" ', 1).encode()
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=150)
        return image.getvalue()


def draw_for_page(document: Document, for_phone: bool) -> str:
    """Draw the document's own chart as an SVG element, with no title or background, in the page's text colour."""
    assert document.chart is not None
    with _styled_figure(PHONE_INCHES, PHONE_STYLE) if for_phone else _styled_figure(_WIDE_INCHES) as figure:
        axes = figure.add_subplot()
        document.chart(axes)
        if for_phone:
            fit_to_phone(figure, axes)
        svg = _svg_of(figure, transparent=True)
    return svg[svg.find("<svg") :].replace(f": {INK}", ": currentColor")


@contextmanager
def _styled_figure(inches: tuple[float, float], style: Mapping[str, Any] | None = None) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    settings: Any = {**_STYLE, **(style or {})}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # SVG keeps the text, and PNG draws a box
        yield Figure(figsize=inches, layout="constrained")


def _svg_of(figure: "Figure", *, transparent: bool = False) -> str:
    image = io.StringIO()
    figure.savefig(image, format="svg", transparent=transparent, metadata={"Date": None})
    return "\n".join(map(printable, image.getvalue().split("\n")))


def draw_columns(axes: "Axes", heights: Sequence[float], color: str) -> None:
    """Draw a column for each height, numbered from 0. Very many become one outline, which is quicker to draw."""
    if len(heights) <= _MAX_BARS:
        axes.bar(range(len(heights)), heights, color=color)
    else:
        axes.fill_between(range(len(heights)), heights, step="mid", color=color, linewidth=0)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set_ylim(bottom=0)
