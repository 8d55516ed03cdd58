"""A labelled scatter plot on logarithmic axes."""

import math
from typing import TYPE_CHECKING, Any

from dryfit._report import units
from dryfit._report.document import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS = 64


def finish_scatter(axes: "Axes", labelled: list[tuple[str, float, float]], x_title: str, y_title: str) -> None:
    """Set logarithmic axes and label the points, in order of priority. A label without room is left out."""
    from matplotlib import ticker
    from matplotlib.transforms import Bbox

    axes.set(xlabel=x_title, ylabel=y_title)
    if not labelled:
        return
    axes.set(xscale="log", yscale="log")
    axes.margins(0.12, 0.08)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        decades = math.log10(high / low)
        axis.set_major_locator(ticker.LogLocator(subs=(1,) if decades > 3 else (1, 2, 5) if decades > 0.8 else "all"))
        axis.set_major_formatter(lambda value, _: units.digits(value, 1 if decades > 0.8 else 2))  # noqa: B023
        axis.set_minor_locator(ticker.NullLocator())
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    centres = (axes.transData.transform(point) for line in axes.lines for point in line.get_xydata())  # type: ignore[union-attr]
    taken = [Bbox([centre - 2, centre + 2]) for centre in centres]
    for label, x, y in labelled[:_MAX_LABELS]:
        for right, up in ((-1, 1), (1, -1), (1, 1), (-1, -1)):
            alignment: dict[str, Any] = {"ha": "left" if right > 0 else "right", "va": "bottom" if up > 0 else "top"}
            text = axes.annotate(
                shortened(label), (x, y), (4 * right, 2 * up), textcoords="offset points", size=8, **alignment
            )
            text.set_in_layout(False)
            box = text.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1:
                taken.append(Bbox.from_extents(box.x0 - 5, box.y0, box.x1 + 5, box.y1))  # with a space beside it
                break
            text.remove()
