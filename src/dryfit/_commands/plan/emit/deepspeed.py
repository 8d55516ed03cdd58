"""Configures DeepSpeed for the emitted script, and has the search predict just that configuration."""

from typing import Any

from dryfit._workload.habits.group import habit_text
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import mesh_of, parse_degrees
from dryfit._workload.precision import uniform_precision
from dryfit._workload.workload import Workload

_SETTINGS = {"overlap_comm": True, "reduce_bucket_size": 25_000_000}  # its default of 5e8 would take 4 GB


def on_deepspeed(workload: Workload) -> Workload:
    """Return the workload with the job's settings of DeepSpeed, if it asks for ZeRO. Its buffers then count."""
    if not any(kind.startswith("zero") for kind in parse_degrees(workload.parallel or "ddp")):
        return workload
    return workload.replace(habit=[habit_text(name, value) for name, value in _SETTINGS.items()])


def as_the_script_loads(workload: Workload) -> Workload:
    """Return the workload without what DeepSpeed adds by itself: its settings, and its master weights."""
    has_master = workload.dtypes.has_master_copy
    return workload.replace(
        habit=(), precision=uniform_precision(workload.compute_dtype) if has_master else workload.precision
    )


def deepspeed_config(workload: Workload) -> dict[str, Any]:
    mesh, dtypes, habits = mesh_of(workload), workload.dtypes, UpdateHabits.of(workload)
    return {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulate,
        "train_batch_size": workload.micro_batch * workload.accumulate * mesh.replicas,
        "gradient_clipping": "auto",
        "zero_optimization": {
            "stage": 2 if mesh.policy.gradients.is_sharded else 1,
            **{name: getattr(habits, name) for name in _SETTINGS},
        },
        "bf16": {"enabled": dtypes.parameter == "bfloat16"},
        "fp16": {"enabled": dtypes.parameter == "float16"},
        **({"torch_autocast": {"enabled": True, "dtype": dtypes.compute}} if dtypes.autocasts else {}),
    }
