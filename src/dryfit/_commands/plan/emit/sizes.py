"""The bytes that a training job downloads and saves."""

from dryfit._ir.folding import parameter_counts
from dryfit._ir.trace import ITEM_BYTES, Trace
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.host_memory import model_bytes, optimizer_bytes
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

CHECKPOINTS_KEPT = 2  # Trainer removes the oldest before the newest is known to be complete

_SYSTEM_BYTES = 80 * 10**9  # an allowance for the machine's image, and for torch in an environment and in uv's cache
_LEAST_CHECKPOINT_SECONDS = 1800
_DISK_BYTES_PER_SECOND = 250e6  # an allowance for a cloud's network disk
_SAVING_SHARE, _SPOT_SAVING_SHARE = 0.05, 0.1  # of the time, at most; a machine that is likely to be lost saves more


def download_bytes(trace: Trace, spec: ModelSpec) -> int:
    """Return the size of the weights that a machine fetches: 0 if the job starts from random weights."""
    if spec.kind != "config" or spec.checkpoint is None:
        return 0
    if spec.headers.is_whole:
        return sum(tensor.nbytes for tensor in spec.headers.tensors.values())
    stored = spec.content.get("dtype") or spec.content.get("torch_dtype")
    return parameter_counts(trace)[0] * ITEM_BYTES.get(str(stored), 4)


def checkpoint_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of one checkpoint: the trained weights and the optimizer's state, of all GPUs together."""
    copies = 3 if mesh_of(workload).policy.gather == "after_update" else 1  # DeepSpeed adds its own and the master's
    return copies * model_bytes(trace, workload) + optimizer_bytes(trace, workload)


def disk_bytes(trace: Trace, workload: Workload, spec: ModelSpec, data_bytes: int) -> int:
    """Return the disk that one machine needs. After a resume it holds a whole checkpoint, and not only its part."""
    saved = (CHECKPOINTS_KEPT + 1) * checkpoint_bytes(trace, workload) + model_bytes(trace, workload)
    return _SYSTEM_BYTES + download_bytes(trace, spec) + data_bytes + saved


def seconds_between_checkpoints(nbytes: int, writers: int, *, is_spot: bool) -> float:
    """Return how often the job saves a checkpoint of this size, which so many machines write in parts."""
    saving_seconds = nbytes / writers / _DISK_BYTES_PER_SECOND
    return max(_LEAST_CHECKPOINT_SECONDS, saving_seconds / (_SPOT_SAVING_SHARE if is_spot else _SAVING_SHARE))
