"""Every kind of result, by the name that its JSON gives as `format`."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from dryfit._commands.bench.log_result import BenchLog
from dryfit._commands.bench.result import Bench
from dryfit._commands.catalog.result import Hardware, Models
from dryfit._commands.memory.recording_result import Recording
from dryfit._commands.memory.result import Memory
from dryfit._commands.plan.result import Plan
from dryfit._commands.profile.result import Profile
from dryfit._commands.rank.result import Ranking
from dryfit._commands.run.result import DryRun
from dryfit._commands.serve.result import Serving
from dryfit._commands.show.comparison_result import Comparison
from dryfit._commands.show.result import MemoryLog, Parts
from dryfit._commands.show.serving.result import ServeBench
from dryfit._commands.split.result import Split
from dryfit._commands.validate.result import Validation
from dryfit._commands.weights.result import Evaluation, ManifestSummary, Packed, Unpacked, Verified, WeightPlan
from dryfit._results.base import Answer, Record
from dryfit._results.calibration import Calibration
from dryfit._results.corrections import Corrections
from dryfit._results.speed import Speed

OneResult = (
    Bench | BenchLog | Calibration | Comparison | Evaluation | Hardware | ManifestSummary | Memory | MemoryLog | Models
    | Packed | Parts | Plan | Profile | Ranking | Recording | DryRun | Serving | Speed | Split | Unpacked | Verified
    | WeightPlan | ServeBench | Validation | Corrections
)  # fmt: skip


class File(Record):
    path: str
    result: Annotated[OneResult, Field(discriminator="format")]


class Files(Answer):
    """The result of `show` for more than one file."""

    format: Literal["dryfit-files"] = "dryfit-files"
    files: list[File]


KINDS: dict[str, type[Answer]] = {kind.model_fields["format"].default: kind for kind in (*get_args(OneResult), Files)}
