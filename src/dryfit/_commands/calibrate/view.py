"""Builds the report for a calibration."""

from collections import defaultdict
from typing import TYPE_CHECKING

from dryfit._ir.work import work_of
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table
from dryfit._report.views import view_of
from dryfit._results.calibration import Calibration, Probe
from dryfit._results.machine import machine_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@view_of(Calibration)
def calibration_document(calibration: Calibration) -> Document:
    document = Document(
        "Calibration", calibration.date, warnings=calibration.warnings, assumptions=calibration.assumptions
    )
    document.headline = [
        ("Machine", machine_line(calibration.machine)),
        ("Host", f"{units.duration(calibration.host_op_seconds)} for a small op"),
        ("Use it with", "--gpu local"),
    ]
    families: defaultdict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for probe in calibration.probes:
        flops, nbytes = _work(probe)
        families[probe.name if flops else "others"].append((flops, nbytes, probe.seconds))
        document.records.append({"name": probe.name, "flops": flops, "bytes_moved": nbytes, "seconds": probe.seconds})
    rows = []
    for name, probes in families.items():
        rates = sorted((flops or nbytes) / seconds for flops, nbytes, seconds in probes)
        unit = "B/s" if name == "others" else "FLOP/s"
        rows.append([name, str(len(rates)), *(units.flops(rates[place]) + unit for place in (len(rates) // 2, -1))])
    document.tables = [Table("", ["Kernels", "Probes", "Median rate", "Best rate"], rows)]
    document.chart = lambda axes: _draw(axes, families)
    return document


def _work(probe: Probe) -> tuple[float, float]:
    works = [work_of(kernel) for kernel in probe.kernels]
    return sum(work.flops for work in works), sum(work.bytes_moved for work in works)


def _draw(axes: "Axes", families: dict[str, list[tuple[float, float, float]]]) -> None:
    for color, (name, probes) in zip(PALETTE, families.items(), strict=False):
        if points := [(flops / nbytes, flops / seconds / 1e9) for flops, nbytes, seconds in probes if flops]:
            axes.scatter(*zip(*points, strict=True), s=14, color=color, label=name)  # type: ignore[misc]
    axes.set(xscale="log", yscale="log", xlabel="FLOPs for each byte moved", ylabel="GFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend()
