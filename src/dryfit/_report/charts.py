"""Draws a document's charts as SVG or PNG."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from dryfit._report.document import Document, printable, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_MOST_BARS = 200


def draw(document: Document, kind: Literal["svg", "png"], *, for_page: bool = False) -> bytes:
    """Sections' charts stand one under another. A page asks for each by itself, with no title or background."""
    import matplotlib
    from matplotlib.figure import Figure

    parts = [document] if for_page else document.charted()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # SVG keeps the text, and PNG draws a box
        figure = Figure(figsize=(9, 4.6 * len(parts)), layout="constrained")
        for part, panel in zip(parts, figure.subfigures(len(parts), squeeze=False).flat, strict=True):
            assert part.chart is not None
            part.chart(panel.add_subplot())
            if not for_page:
                panel.suptitle(shortened(part.title, 84), x=0.01, ha="left", fontweight="bold")
        image = io.BytesIO()
        figure.savefig(
            image, format=kind, dpi=150, transparent=for_page, metadata={"Date": None} if kind == "svg" else {}
        )
    if kind == "png":
        return image.getvalue()
    svg = "\n".join(map(printable, image.getvalue().decode().split("\n")))
    return (svg.replace(f": {INK}", ": currentColor") if for_page else svg).encode()


def draw_columns(axes: "Axes", heights: Sequence[float], color: str) -> None:
    """Numbered from 0. Very many become one outline, which is quicker to draw and looks the same."""
    if len(heights) <= _MOST_BARS:
        axes.bar(range(len(heights)), heights, color=color)
    else:
        axes.fill_between(range(len(heights)), heights, step="mid", color=color, linewidth=0)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set_ylim(bottom=0)
