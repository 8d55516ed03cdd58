"""The bytes that a training job downloads, saves, and holds in host memory."""

from dryfit._commands.plan.emit.traced_model import parameter_counts
from dryfit._ir.trace import ITEM_BYTES, Trace
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

CHECKPOINTS_KEPT = 2  # Trainer removes the oldest before the newest is known to be complete

_PROCESS_BYTES = 3 * 2**30  # an allowance for Python, torch, CUDA's libraries and NCCL
_LARGEST_FILE_BYTES = 50 * 10**9  # of save_pretrained, which has a whole file in host memory
_SYSTEM_BYTES = 80 * 10**9  # an allowance for the machine's image, and for torch in an environment and in uv's cache
_OPTIMIZER_STATES = {"sgd": 0, "none": 0, "sgd-momentum": 1}  # Adam's kinds keep two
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


def model_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of the final model, which with LoRA is only the fp32 adapters."""
    total, trained = parameter_counts(trace)
    return 4 * trained if workload.lora else total * ITEM_BYTES[workload.dtypes.master]


def checkpoint_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of one checkpoint: the trained weights and the optimizer's state, of all GPUs together."""
    copies = 3 if mesh_of(workload).policy.gather == "after_update" else 1  # DeepSpeed adds its own and the master's
    return copies * model_bytes(trace, workload) + _optimizer_bytes(trace, workload)


def disk_bytes(trace: Trace, workload: Workload, spec: ModelSpec, data_bytes: int) -> int:
    """Return the disk that one machine needs. After a resume it holds a whole checkpoint, and not only its part."""
    saved = (CHECKPOINTS_KEPT + 1) * checkpoint_bytes(trace, workload) + model_bytes(trace, workload)
    return _SYSTEM_BYTES + download_bytes(trace, spec) + data_bytes + saved


def seconds_between_checkpoints(nbytes: int, writers: int, *, is_spot: bool) -> float:
    """Return how often the job saves a checkpoint of this size, which so many machines write in parts."""
    saving_seconds = nbytes / writers / _DISK_BYTES_PER_SECOND
    return max(_LEAST_CHECKPOINT_SECONDS, saving_seconds / (_SPOT_SAVING_SHARE if is_spot else _SAVING_SHARE))


def host_bytes(trace: Trace, workload: Workload) -> int:
    """Return about how much host memory the job needs on its first machine, which is the fullest."""
    processes, mesh = min(workload.gpus, workload.gpus_per_node), mesh_of(workload)
    parameters, state = parameter_counts(trace)[0], _optimizer_bytes(trace, workload)
    whole_model = parameters * ITEM_BYTES[workload.dtypes.master]
    if mesh.policy.parameters.is_sharded:
        # The first process loads the whole model, and gathers it at the end. Each process loads a quantized one.
        loading = processes * parameters if workload.quant else whole_model
        held = max(loading, state * processes // mesh.shard)  # the shards of a checkpoint pass through the host
    elif mesh.sharding:  # each of DeepSpeed's processes reads the weights and its own state when it resumes
        held = processes * (whole_model + (state + model_bytes(trace, workload)) // mesh.shard)
    else:  # weights load straight onto the GPU; on one GPU, Trainer reads the optimizer's state through the host
        held = max(min(model_bytes(trace, workload), _LARGEST_FILE_BYTES), state if workload.gpus == 1 else 0)
    return processes * _PROCESS_BYTES + held


def _optimizer_bytes(trace: Trace, workload: Workload) -> int:
    if workload.optimizer == "adamw-8bit":
        return 2 * parameter_counts(trace)[1]
    return _OPTIMIZER_STATES.get(workload.optimizer, 2) * model_bytes(trace, workload)
