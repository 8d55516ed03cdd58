"""The bytes that a training job downloads, saves, and holds in host memory."""

from dryfit._ir.folding import module_multiples
from dryfit._ir.trace import ITEM_BYTES, Trace
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

_GIB = 2**30
_PROCESS_BYTES = 3 * _GIB  # an allowance for Python, torch, CUDA's libraries and NCCL
_OPTIMIZER_STATES = {"sgd": 0, "none": 0, "sgd-momentum": 1}  # Adam's kinds keep two


def parameter_counts(trace: Trace) -> tuple[int, int]:
    """Return how many parameters the whole model has, and how many of them are trained. `trace` may be folded."""
    multiples = module_multiples(trace)
    copies = {number: multiples[index] for index, module in enumerate(trace.modules) for number in module.parameters}
    counts = [(own.spec.numel * copies.get(n, 1), own.spec.requires_grad) for n, own in enumerate(trace.parameters)]
    return sum(count for count, _ in counts), sum(count for count, is_trained in counts if is_trained)


def download_bytes(trace: Trace, spec: ModelSpec) -> int:
    """Return the size of the weights that each machine fetches: 0 if the job starts from random weights."""
    if spec.kind != "config" or spec.checkpoint is None:
        return 0
    stored = spec.content.get("dtype") or spec.content.get("torch_dtype")
    return parameter_counts(trace)[0] * ITEM_BYTES.get(str(stored), 4)


def model_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of the final model, which with LoRA is only the fp32 adapters."""
    total, trained = parameter_counts(trace)
    return 4 * trained if workload.lora else total * ITEM_BYTES[workload.dtypes.master]


def checkpoint_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of one checkpoint: the trained weights and the optimizer's state, of all GPUs together."""
    weights = model_bytes(trace, workload)
    if workload.optimizer == "adamw-8bit":
        return weights + 2 * parameter_counts(trace)[1]
    return weights * (1 + _OPTIMIZER_STATES.get(workload.optimizer, 2))


def host_bytes(trace: Trace, workload: Workload) -> int:
    """Return about how much host memory the job needs on its fullest machine."""
    processes = min(workload.gpus, workload.gpus_per_node)
    if not mesh_of(workload).sharding:  # weights go straight to the GPU, and come back one file at a time
        return processes * _PROCESS_BYTES + min(model_bytes(trace, workload), 5 * _GIB)
    whole_model = parameter_counts(trace)[0] * ITEM_BYTES[workload.dtypes.master]
    return processes * _PROCESS_BYTES + whole_model
