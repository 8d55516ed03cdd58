"""Reads a result that was saved as JSON."""

import os
from typing import Any

from pydantic import ValidationError

from dryfit._formats.tables import json_object_in, read_text
from dryfit._record.bench_result import Bench
from dryfit._record.calibration import Calibration
from dryfit._record.comparison_result import Comparison
from dryfit._record.errors import DryfitError, first_problem
from dryfit._record.memory_result import Memory
from dryfit._record.plan_result import Plan
from dryfit._record.profile_result import Profile
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.results import RESULT_FORMAT_VERSION
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split

_KINDS: tuple[Any, ...] = (Bench, Calibration, Comparison, Memory, Plan, Profile, Ranking, Recording, Speed, Split)
_BY_FORMAT = {kind.model_fields["format"].default: kind for kind in _KINDS}


def read_result(path: str | os.PathLike[str]) -> Any:
    content, rest = json_object_in(path, read_text(path))
    if not isinstance(content, dict) or str(content.get("format")) not in _BY_FORMAT:
        raise DryfitError(f"{path} is no result of dryfit's. Save one with -o FILE.json.")
    if '"format"' in rest:
        raise DryfitError(f"{path} holds more than one result. Keep one of them.")
    if isinstance(version := content.get("format_version"), int) and version > RESULT_FORMAT_VERSION:
        raise DryfitError(f"{path} has format {version}, newer than this dryfit reads. Upgrade dryfit.")
    try:
        return _BY_FORMAT[content["format"]].model_validate(content)
    except ValidationError as error:
        raise DryfitError(f"{path} is damaged ({first_problem(error)}). Make it again.") from error
