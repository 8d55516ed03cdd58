"""The host memory that a machine needs for a training job."""

from dryfit._ir.folding import parameter_counts
from dryfit._ir.trace import ITEM_BYTES, Trace
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

_PROCESS_BYTES = 3 * 2**30  # an allowance for Python, torch, CUDA's libraries and NCCL
_LARGEST_FILE_BYTES = 50 * 10**9  # of save_pretrained, which has a whole file in host memory
_4BIT_MODEL_BITS = 5  # for each parameter, with the scales and the layers that stay in 16 bits
_OPTIMIZER_STATES = {"sgd": 0, "none": 0, "sgd-momentum": 1}  # Adam's kinds keep two


def host_bytes(trace: Trace, workload: Workload, offloaded_bytes: int = 0) -> int:
    """Return about how much host memory the fullest machine needs, if its ranks together offload so many bytes.

    Loading and saving also pass through the host. The larger of the two needs counts.
    """
    processes, mesh = min(workload.gpus, workload.gpus_per_node), mesh_of(workload)
    parameters, state = parameter_counts(trace)[0], optimizer_bytes(trace, workload)
    whole_model = parameters * ITEM_BYTES[workload.dtypes.master]
    if mesh.policy.parameters.is_sharded:
        # The first process loads the whole model, and gathers it at the end. Each process loads a quantized one.
        quantized_bits = _4BIT_MODEL_BITS if (workload.quant or "").startswith("nf4") else 8
        loading = processes * parameters * quantized_bits // 8 if workload.quant else whole_model
        held = max(loading, state * processes // mesh.shard)  # the shards of a checkpoint pass through the host
    elif mesh.sharding:  # each of DeepSpeed's processes reads the weights and its own state when it resumes
        held = processes * (whole_model + (state + model_bytes(trace, workload)) // mesh.shard)
    else:  # weights load straight onto the GPU; on one GPU, Trainer reads the optimizer's state through the host
        held = max(min(model_bytes(trace, workload), _LARGEST_FILE_BYTES), state if workload.gpus == 1 else 0)
    return processes * _PROCESS_BYTES + max(held, offloaded_bytes)


def model_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of the final model, which with LoRA is only the fp32 adapters."""
    total, trained = parameter_counts(trace)
    return 4 * trained if workload.lora else total * ITEM_BYTES[workload.dtypes.master]


def optimizer_bytes(trace: Trace, workload: Workload) -> int:
    """Return the size of the optimizer's state in a checkpoint."""
    if workload.optimizer.endswith("adamw-8bit"):
        return 2 * parameter_counts(trace)[1]
    return _OPTIMIZER_STATES.get(workload.optimizer, 2) * model_bytes(trace, workload)
