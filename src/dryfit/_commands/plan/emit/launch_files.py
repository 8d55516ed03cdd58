"""The files that run a plan, for torchrun, accelerate, DeepSpeed, transformers' Trainer and SkyPilot."""

import json
import math
import re
from importlib.resources import files
from typing import Any

import yaml

from dryfit._commands.plan.emit.launchable import TRAINER_OPTIMIZERS
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.precision import uniform_precision
from dryfit._workload.workload import Workload

_SKYPILOT_CLOUDS = ("aws", "azure", "gcp", "lambda", "runpod", "nebius", "oci", "vast", "cudo")


def launch_files(plan: Plan, workload: Workload, spec: ModelSpec) -> dict[str, str]:
    """`workload` is the best plan's."""
    mesh, nodes = mesh_of(workload), math.ceil(workload.gpus / workload.gpus_per_node)
    described = workload.model_dump(
        mode="json", include={"seq", "precision", "attention", "lora", "lora_targets", "quant"}
    )
    described |= {"checkpoint": spec.checkpoint, "config": spec.content if spec.kind == "config" else None}
    written = {
        "launch.sh": _launch_script(workload, mesh, nodes),
        "accelerate.yaml": yaml.safe_dump(_accelerate_config(workload, mesh, nodes), sort_keys=False),
        "trainer_args.json": _json(_trainer_arguments(plan, workload, mesh)),
        "sky.yaml": yaml.safe_dump(_skypilot_task(plan.plans[0], workload, nodes), sort_keys=False, width=200),
        "job.json": _json(described),
        "train.py": (files(__package__) / "templates/train.py.template").read_text(encoding="utf-8"),
    }
    if mesh.policy.gather == "after_update":
        written["deepspeed.json"] = _json(_deepspeed_config(workload, mesh))
    return written


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def _mixed(workload: Workload) -> str:
    """Weights that are wholly in 16 bits need no autocast."""
    return uniform_precision(workload.dtypes.compute) if workload.dtypes.autocasts else "no"


def _launch_script(workload: Workload, mesh: Mesh, nodes: int) -> str:
    """It holds only numbers of the plan's, and no text of the user's."""
    if mesh.policy.parameters.is_sharded:
        place = ' --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR"' * (nodes > 1)
        launcher = f"accelerate launch --config_file accelerate.yaml{place}"
    else:
        place = (
            f'--nnodes {nodes} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
            if nodes > 1
            else "--standalone --local-addr 127.0.0.1"
        )
        launcher = f"torchrun {place} --nproc-per-node {workload.gpus // nodes}"
    remarks = ["# Further arguments override those in trainer_args.json."]
    remarks += ["# Run it on each node, with NODE_RANK and MASTER_ADDR set."] * (nodes > 1)
    return "\n".join(["#!/bin/sh", *remarks, "set -eu", 'cd "$(dirname "$0")"', f'exec {launcher} train.py "$@"', ""])


def _accelerate_config(workload: Workload, mesh: Mesh, nodes: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if workload.gpus > 1 else "NO",
        "mixed_precision": _mixed(workload),
        "num_machines": nodes,
        "num_processes": workload.gpus,
        "machine_rank": 0,
        "main_process_port": 29500,
        "use_cpu": False,
    }
    if mesh.policy.parameters.is_sharded:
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
    elif mesh.sharding:  # DeepSpeed's own file then says the precision
        del config["mixed_precision"]
        config |= {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "deepspeed.json"}}
    return config


def _deepspeed_config(workload: Workload, mesh: Mesh) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulate,
        "train_batch_size": workload.micro_batch * workload.accumulate * mesh.replicas,
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2 if mesh.policy.gradients.is_sharded else 1, "overlap_comm": True},
        **{name: {"enabled": _mixed(workload) == name} for name in ("bf16", "fp16")},
    }


def _trainer_arguments(plan: Plan, workload: Workload, mesh: Mesh) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "output_dir": "output",
        "per_device_train_batch_size": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulate,
        "optim": TRAINER_OPTIMIZERS[workload.optimizer],
        "bf16": _mixed(workload) == "bf16",
        "fp16": _mixed(workload) == "fp16",
        "torch_compile": workload.compile,
    }
    if workload.checkpointing:
        arguments |= {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}}
    if plan.samples and plan.global_batch:
        arguments["max_steps"] = math.ceil(plan.samples / plan.global_batch)
    optional = {
        "tf32": workload.dtypes.allows_tf32,
        "use_liger_kernel": workload.chunked_loss,  # its fused loss never holds all the logits either
        "deepspeed": mesh.policy.gather == "after_update" and "deepspeed.json",
    }
    arguments |= {name: value for name, value in optional.items() if value}
    if (
        mesh.policy.parameters.is_sharded and workload.accumulate > 1
    ):  # or each GPU would keep whole gradients between micro-batches
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    elif mesh.sharding is None and workload.gpus > 1:
        arguments["ddp_find_unused_parameters"] = False
    return arguments


def _skypilot_task(best: SetUp, workload: Workload, nodes: int) -> dict[str, Any]:
    if (best.provider or "").lower() in _SKYPILOT_CLOUDS and best.instance and best.instances == nodes:
        resources = {"infra": str(best.provider).lower(), "instance_type": best.instance}
    else:
        name = re.sub(r"-(sxm\d?|pcie)|-(16|40)gb", "", best.gpu).upper().replace("RTX-", "RTX")
        resources = {"accelerators": f"{name}:{workload.gpus // nodes}"}
    extras = {
        "peft": workload.lora,
        "bitsandbytes": workload.quant or workload.optimizer == "adamw-8bit",
        "deepspeed": "zero" in (workload.parallel or ""),
        "liger-kernel": workload.chunked_loss,
    }
    return {
        "name": "dryfit-plan",
        "resources": resources,
        "num_nodes": nodes,
        "workdir": ".",
        "setup": " ".join(
            ["pip install torch transformers accelerate", *(name for name, is_needed in extras.items() if is_needed)]
        ),
        "run": 'NODE_RANK=$SKYPILOT_NODE_RANK MASTER_ADDR=$(echo "$SKYPILOT_NODE_IPS" | head -n 1) sh launch.sh',
    }
