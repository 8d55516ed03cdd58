"""Draws a document's chart as SVG or PNG."""

import io
from typing import Literal

from dryfit._report.document import Document, printable

INK = "#1c2430"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#999999", "#d55e00")


def draw(document: Document, kind: Literal["svg", "png"], *, for_page: bool = False) -> bytes:
    """On a page the chart has no title and no background, and its ink follows the text's colour."""
    import matplotlib
    from matplotlib.figure import Figure

    assert document.chart is not None
    style = {
        **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
        "svg.fonttype": "none",
        "svg.hashsalt": "dryfit",
        "font.size": 10,
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 4.6), layout="constrained")
        document.chart(figure.add_subplot())
        if not for_page:
            figure.suptitle(printable(document.title), x=0.01, ha="left", fontweight="bold")
        image = io.BytesIO()
        figure.savefig(
            image, format=kind, dpi=150, transparent=for_page, metadata={"Date": None} if kind == "svg" else {}
        )
    return image.getvalue().replace(INK.encode(), b"currentColor") if for_page else image.getvalue()
