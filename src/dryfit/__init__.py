"""What a PyTorch model will cost before you rent the GPU. Each command is a function here; each flag is a keyword."""

from dryfit import weights
from dryfit._api.benchmarking import bench, trimmed
from dryfit._api.catalog import hardware, models
from dryfit._api.comparing import rank
from dryfit._api.counting import profile, register_flops, trace
from dryfit._api.fitting import DoesNotFit, memory
from dryfit._api.measuring import calibrate, compare, record_memory
from dryfit._api.planning import plan
from dryfit._api.splitting import pipeline_schedule, split
from dryfit._api.timing import speed
from dryfit._record.bench_result import Bench
from dryfit._record.calibration import Calibration
from dryfit._record.comparison_result import Comparison
from dryfit._record.errors import DryfitError
from dryfit._record.memory_result import Memory
from dryfit._record.plan_result import Plan
from dryfit._record.profile_result import Profile
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split
from dryfit._report.documents import display_in_notebooks as _display_in_notebooks

_display_in_notebooks()

__all__ = [
    "Bench",
    "Calibration",
    "Comparison",
    "DoesNotFit",
    "DryfitError",
    "Memory",
    "Plan",
    "Profile",
    "Ranking",
    "Recording",
    "Speed",
    "Split",
    "bench",
    "calibrate",
    "compare",
    "hardware",
    "memory",
    "models",
    "pipeline_schedule",
    "plan",
    "profile",
    "rank",
    "record_memory",
    "register_flops",
    "speed",
    "split",
    "trace",
    "trimmed",
    "weights",
]
