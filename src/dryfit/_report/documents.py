"""The layout that goes with each kind of result."""

from collections.abc import Callable
from typing import Any

from dryfit._record import weight_results
from dryfit._record.bench_result import Bench
from dryfit._record.calibration import Calibration
from dryfit._record.catalog_result import Hardware, Models
from dryfit._record.comparison_result import Comparison
from dryfit._record.file_results import BenchLog, MemoryLog, Parts
from dryfit._record.memory_result import Memory
from dryfit._record.plan_result import Plan
from dryfit._record.profile_result import Profile
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.result_kinds import Files
from dryfit._record.results import Answer
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split
from dryfit._report import weight_report
from dryfit._report.bench_log_report import bench_log_document
from dryfit._report.bench_report import bench_document
from dryfit._report.calibration_report import calibration_document
from dryfit._report.catalog_report import hardware_document, models_document
from dryfit._report.comparison_report import comparison_document
from dryfit._report.document import Document
from dryfit._report.manifest_report import manifest_document
from dryfit._report.memory_log_report import memory_log_document
from dryfit._report.memory_report import memory_document
from dryfit._report.page import to_html
from dryfit._report.parts_report import parts_document
from dryfit._report.plan_report import plan_document
from dryfit._report.profile_report import profile_document
from dryfit._report.rank_report import rank_document
from dryfit._report.recording_report import recording_document
from dryfit._report.speed_report import speed_document
from dryfit._report.split_report import split_document

Layout = Callable[[Any], Document]


def document_of(result: Answer) -> Document:
    return _LAYOUTS[type(result)](result)


def _files_document(files: Files) -> Document:
    sections = [document_of(file.result) for file in files.files]
    records = []
    for file, section in zip(files.files, sections, strict=True):
        records += [{"file": file.path} | record for record in section.records]
        if file.path not in section.title:
            section.title = f"{file.path}: {section.title}"
    return Document(f"{len(sections)} files", warnings=files.warnings, sections=sections, records=records)


_LAYOUTS: dict[type[Answer], Layout] = {
    Bench: bench_document,
    BenchLog: bench_log_document,
    Calibration: calibration_document,
    Comparison: comparison_document,
    Files: _files_document,
    Hardware: hardware_document,
    Memory: memory_document,
    MemoryLog: memory_log_document,
    Models: models_document,
    Parts: parts_document,
    Plan: plan_document,
    Profile: profile_document,
    Ranking: rank_document,
    Recording: recording_document,
    Speed: speed_document,
    Split: split_document,
    weight_results.Evaluation: weight_report.eval_document,
    weight_results.ManifestSummary: manifest_document,
    weight_results.Packed: weight_report.pack_document,
    weight_results.Unpacked: weight_report.unpack_document,
    weight_results.Verified: weight_report.verify_document,
    weight_results.WeightPlan: weight_report.plan_document,
}

# Results know nothing of their layouts, so they are given here the method that Jupyter looks for.
for _kind in _LAYOUTS:
    _kind._repr_html_ = lambda result: to_html(document_of(result), is_fragment=True)  # type: ignore[attr-defined]
