"""Every kind of result, by the name that its JSON gives as `format`."""

from typing import Annotated, Literal, get_args

from pydantic import Field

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
from dryfit._record.results import Answer, Record
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split
from dryfit._record.weight_results import Evaluation, ManifestSummary, Packed, Unpacked, Verified, WeightPlan

OneResult = (
    Bench | BenchLog | Calibration | Comparison | Evaluation | Hardware | ManifestSummary | Memory | MemoryLog | Models
    | Packed | Parts | Plan | Profile | Ranking | Recording | Speed | Split | Unpacked | Verified | WeightPlan
)  # fmt: skip


class File(Record):
    path: str
    result: Annotated[OneResult, Field(discriminator="format")]


class Files(Answer):
    """The answer of `show` for more than one file."""

    format: Literal["dryfit-files"] = "dryfit-files"
    files: list[File]


KINDS: dict[str, type[Answer]] = {kind.model_fields["format"].default: kind for kind in (*get_args(OneResult), Files)}
