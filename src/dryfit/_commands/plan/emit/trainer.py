"""Writes the settings that train.py reads: Trainer's arguments, accelerate's config, and job.json."""

import math
from typing import Any

from dryfit._commands.plan.emit.deepspeed import as_the_script_loads
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.launchable import TRAINER_OPTIMIZERS
from dryfit._commands.plan.emit.sizes import CHECKPOINTS_KEPT, checkpoint_bytes, seconds_between_checkpoints
from dryfit._commands.plan.emit.traced_model import has_unused_parameters, lora_targets
from dryfit._ir.folding import parameter_counts
from dryfit._ir.trace import UNTIED_FACT
from dryfit._workload.precision import uniform_precision

_SMOKE_STEPS, _LEAST_SMOKE_STEPS, _SMOKE_SECONDS = 20, 3, 600
_LOG_SECONDS = 30
_WAIT_SECONDS = 7200  # the other processes wait while the first downloads the weights or saves


def learning_rate(job: EmittedJob) -> float:
    """Return a common starting point for adapters, for fine-tuning or for pretraining."""
    if job.workload.lora:
        return 2e-4
    return 1e-5 if job.request.spec.checkpoint else 3e-4


def smoke_steps(job: EmittedJob) -> int:
    affordable = max(int(_SMOKE_SECONDS / job.step_seconds), _LEAST_SMOKE_STEPS)
    return min(_SMOKE_STEPS, affordable, job.steps or _SMOKE_STEPS)


def _mixed_precision(job: EmittedJob) -> str:
    """Weights that are wholly in 16 bits need no autocast."""
    dtypes = job.workload.dtypes
    return uniform_precision(dtypes.compute) if dtypes.autocasts else "no"


def _save_steps(job: EmittedJob) -> int:
    writers = job.nodes if job.mesh.sharding else 1
    is_spot = job.offer is not None and job.offer.is_spot
    seconds = seconds_between_checkpoints(checkpoint_bytes(job.trace, job.workload), writers, is_spot=is_spot)
    return math.ceil(seconds / job.step_seconds)


def trainer_arguments(job: EmittedJob, deepspeed: dict[str, Any] | None) -> dict[str, Any]:
    workload = job.workload
    arguments: dict[str, Any] = {
        "output_dir": "output",
        "learning_rate": learning_rate(job),
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "per_device_train_batch_size": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulate,
        "optim": TRAINER_OPTIMIZERS[workload.optimizer],
        **{
            name: deepspeed[name]["enabled"] if deepspeed else _mixed_precision(job) == name
            for name in ("bf16", "fp16")
        },
        "torch_compile": workload.compile,
        "save_steps": _save_steps(job),
        "save_total_limit": CHECKPOINTS_KEPT,
        "logging_steps": math.ceil(min(_LOG_SECONDS / job.step_seconds, (job.steps or math.inf) / 10)),
        "ddp_timeout": _WAIT_SECONDS,
    }
    if job.steps:
        arguments["max_steps"] = job.steps
    if workload.checkpointing:
        arguments |= {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}}
    if workload.dtypes.allows_tf32:
        arguments["tf32"] = True
    if deepspeed:
        arguments["deepspeed"] = "deepspeed.json"
    if job.uses_fsdp and workload.accumulate > 1:  # or each GPU would keep whole gradients between micro-batches
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    elif job.mesh.sharding is None and workload.gpus > 1:
        arguments["ddp_find_unused_parameters"] = has_unused_parameters(job.trace)
    return arguments


def accelerate_config(job: EmittedJob) -> dict[str, Any]:
    mesh = job.mesh
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if job.workload.gpus > 1 else "NO",
        "mixed_precision": _mixed_precision(job),
        "num_machines": job.nodes,
        "num_processes": job.workload.gpus,
        "machine_rank": 0,
        "main_process_port": 29500,
        "use_cpu": False,
    }
    if job.uses_fsdp:
        config["distributed_type"] = "FSDP"
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
        if mesh.replicate > 1:
            sizes = {"dp_replicate_size": mesh.replicate, "dp_shard_size": mesh.shard, "tp_size": 1, "cp_size": 1}
            config["parallelism_config"] = {f"parallelism_config_{name}": size for name, size in sizes.items()}
    elif job.uses_deepspeed:  # DeepSpeed's own file then says the precision
        del config["mixed_precision"]
        config |= {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "deepspeed.json"}}
    return config


def job_description(job: EmittedJob) -> dict[str, Any]:
    request, spec, data = job.request, job.request.spec, job.request.data
    carried = {"seq", "precision", "attention", "lora", "quant", "chunked_loss", "gpus", "parallel"}
    return {
        "id": job.id,
        "checkpoint": spec.checkpoint,
        "revision": spec.commit,
        "tokenizer": request.tokenizer,
        "data": data.source if data else None,
        "data_suffix": data.suffix if data else None,
        "bucket": request.bucket,
        **as_the_script_loads(job.workload).model_dump(mode="json", include=carried),
        "lora_targets": lora_targets(job.trace),
        "untied": job.trace.facts.get(UNTIED_FACT, []),
        "model_class": job.trace.modules[0].kind,
        "trained_parameters": parameter_counts(job.trace)[1],
        "smoke": job.is_smoke_run,
        "smoke_steps": smoke_steps(job),
        "predicted": {
            "steps": job.steps,
            "step_seconds": job.step_seconds,
            "is_corrected": job.gpu.correction is not None,
            **job.set_up.model_dump(include={"gpu", "peak_reserved_bytes", "hours", "usd", "usd_per_hour"}),
        },
        "config": spec.content if spec.kind == "config" else None,
    }
