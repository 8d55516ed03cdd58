"""Rearranges a chart for a phone's width, so that its text stays large enough to read."""

import math
import re
import textwrap
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.transforms import Bbox

PHONE_INCHES = (3.6, 3.4)
# Its own salt keeps its ids apart from those of the wide chart on the same page.
PHONE_STYLE = {"font.size": 9, "svg.hashsalt": "dryfit-phone"}
_ROW_LABEL_CHARACTERS = 16
_TITLE_CHARACTERS = 30
_LEGEND_CHARACTERS = 50
_LINE_INCHES = 0.18
_AXIS_INCHES = 0.7  # the horizontal axis, with its labels and its title


def fit_to_phone(figure: "Figure", axes: "Axes") -> None:
    """Wrap long labels, move the legend below, and grow the figure downwards to make room for both."""
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), _TITLE_CHARACTERS))
    plot_inches = max(PHONE_INCHES[1], _wrap_row_labels(axes) * _LINE_INCHES + _AXIS_INCHES)
    figure.set_figheight(plot_inches + _move_legend_below(figure, axes) * _LINE_INCHES)
    figure.draw_without_rendering()
    _separate_column_labels(axes)
    _drop_overlapping_texts(axes)


def _wrap_row_labels(axes: "Axes") -> float:
    """Wrap the vertical axis's labels, and return how many lines of text they need."""
    labels = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, labels), default=0) <= _ROW_LABEL_CHARACTERS:
        return len(labels)
    wrapped = [_wrapped(label) for label in labels]
    axes.set_yticks(axes.get_yticks(), ["\n".join(lines) for lines in wrapped])
    # Rows are evenly spaced, so the two tallest neighbours set the pitch.
    return len(labels) * max((len(upper) + len(lower)) / 2 for upper, lower in pairwise([[], *wrapped]))


def _wrapped(label: str) -> list[str]:
    """Break a label into lines, after the dots and underscores of a name where it has no spaces."""
    lines = [""]
    for piece in re.findall(r"[^ ._/\n]*[ ._/\n]?", label):
        if lines[-1].endswith("\n") or len((lines[-1] + piece).rstrip()) > _ROW_LABEL_CHARACTERS:
            lines.append("")
        lines[-1] += piece
    return [part for line in lines for part in textwrap.wrap(line, _ROW_LABEL_CHARACTERS)]


def _move_legend_below(figure: "Figure", axes: "Axes") -> int:
    """Move the legend under the plot, and return how many rows it takes."""
    legend = axes.get_legend()
    if legend is None:
        return 0
    labels = [text.get_text() for text in legend.get_texts()]
    handles = [handle for handle in legend.legend_handles if handle is not None]
    legend.remove()
    for columns in (3, 2, 1):
        rows = math.ceil(len(labels) / columns)
        widths = [max(map(len, labels[first : first + rows])) + 4 for first in range(0, len(labels), rows)]
        if sum(widths) <= _LEGEND_CHARACTERS:
            break
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.2)
    return rows


def _separate_column_labels(axes: "Axes") -> None:
    """Slant the labels of the horizontal axis if they run into each other."""
    boxes = [label.get_window_extent().padded(2) for label in axes.get_xticklabels() if label.get_text()]
    if any(left.overlaps(right) for left, right in pairwise(boxes)):
        for label in axes.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")


def _drop_overlapping_texts(axes: "Axes") -> None:
    """Keep the first of any labels inside the plot that cover each other."""
    taken: list[Bbox] = []
    for text in list(axes.texts):
        box = text.get_window_extent()
        if box.padded(-1).count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)
