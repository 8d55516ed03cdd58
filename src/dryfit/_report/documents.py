"""The layout that goes with each kind of result."""

from collections.abc import Callable
from typing import Any

from dryfit._record import weight_results
from dryfit._record.bench_result import Bench
from dryfit._record.calibration import Calibration
from dryfit._record.catalog_result import Hardware, Models
from dryfit._record.comparison_result import Comparison
from dryfit._record.memory_result import Memory
from dryfit._record.plan_result import Plan
from dryfit._record.profile_result import Profile
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.results import Record
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split
from dryfit._report import weight_report
from dryfit._report.bench_report import bench_document
from dryfit._report.calibration_report import calibration_document
from dryfit._report.catalog_report import hardware_document, models_document
from dryfit._report.comparison_report import comparison_document
from dryfit._report.document import Document
from dryfit._report.memory_report import memory_document
from dryfit._report.page import to_html
from dryfit._report.plan_report import plan_document
from dryfit._report.profile_report import profile_document
from dryfit._report.rank_report import rank_document
from dryfit._report.recording_report import recording_document
from dryfit._report.speed_report import speed_document
from dryfit._report.split_report import split_document

DOCUMENTS: dict[type[Record], Callable[[Any], Document]] = {
    Bench: bench_document,
    Calibration: calibration_document,
    Comparison: comparison_document,
    Hardware: hardware_document,
    Memory: memory_document,
    Models: models_document,
    Plan: plan_document,
    Profile: lambda profile: profile_document(profile, "module", None),
    Ranking: rank_document,
    Recording: recording_document,
    Speed: speed_document,
    Split: split_document,
    weight_results.Evaluation: weight_report.eval_document,
    weight_results.Packed: weight_report.pack_document,
    weight_results.Unpacked: weight_report.unpack_document,
    weight_results.Verified: weight_report.verify_document,
    weight_results.WeightPlan: weight_report.plan_document,
}


def display_in_notebooks() -> None:
    """Results know nothing of their layouts, so they are given the method that Jupyter looks for."""

    def fragment(result: Record) -> str:
        return to_html(DOCUMENTS[type(result)](result), is_fragment=True)

    for kind in DOCUMENTS:
        kind._repr_html_ = fragment  # type: ignore[attr-defined]
