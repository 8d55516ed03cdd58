"""Settles the options that depend on several keys, files or flags: the mesh, the precision and the accumulation."""

import math
from dataclasses import asdict
from typing import Any

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.draft import Draft, Dtype
from dryfit._workload.habits.group import habit_text
from dryfit._workload.habits.known import GROUPS
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.trainer_defaults import dependent_defaults
from dryfit._workload.workload import OPTIONS, Workload, validated

DTYPE_NAMES: dict[str, Dtype] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}

_MODEL_PARALLEL = ("pipeline", "context", "tensor")
_PIPELINE_OPTIONS = ("microbatches", "schedule", "chunks")


def settled_options(draft: Draft, checkpoint_dtype: str | None) -> dict[str, Any]:
    """Return the workload's options. What the flags make void is left out."""
    options = draft.options | _layout(draft)
    named = {"trainer": draft.trainer} | options | dict(draft.given)
    layout = {name: named[name] for name in ("trainer", "gpus", "parallel", "offload") if name in named}
    mesh = mesh_of(Workload(model="").replace(**layout))

    if precision := _precision(draft, mesh, checkpoint_dtype):
        options["precision"] = precision
    if draft.global_batch and "accumulate" not in draft.given:
        options["accumulate"] = _accumulation(draft, *draft.global_batch, mesh)
    if draft.generation_batch:
        at_once = (draft.effective("batch") or 1) * mesh.replicas
        draft.set_habits(steps_per_generation=min(math.ceil(draft.generation_batch / at_once), 2**16))
    if draft.trainer == "llamafactory" and mesh.sharding == "fsdp" and draft.habits.get("fsdp_version", 2) == 2:
        draft.set_habits(reentrant=False)
    if _may_be_old_fsdp1_recipe(draft, mesh):
        draft.set_habits(fsdp_inside_checkpoints=True)
    if "parallel" in draft.given:
        options = _kept_under(mesh, options)
    if mesh.pipeline > 1:
        _fold_accumulation(draft, options)
    options = dependent_defaults(draft.trainer, named) | options
    options = {name: value for name, value in options.items() if named.get(OPTIONS[name].option.needs or "trainer")}
    options["habit"] = _changed_habits(draft)
    return {name: validated(name, value) for name, value in options.items()}


def _may_be_old_fsdp1_recipe(draft: Draft, mesh: Mesh) -> bool:
    """Return whether the files ask for reentrant checkpoints of adapters under FSDP1, in transformers 4's words."""
    if not (mesh.sharding == "fsdp" and draft.habits.get("fsdp_version") == 1 and draft.effective("lora")):
        return False
    if draft.trainer == "axolotl":  # only older releases take FSDP1, so today's default says nothing
        return bool(draft.effective("checkpointing") and draft.habits.get("reentrant", True))
    return draft.spells_checkpointing_as_before and bool(draft.habits.get("reentrant"))


def _layout(draft: Draft) -> dict[str, Any]:
    """Return `gpus` and `parallel`. The data-parallel ranks that no key counts take the GPUs that are left."""
    gpus = draft.given.get("gpus") or draft.gpus
    if parallel := draft.given.get("parallel"):
        return {"gpus": gpus} if gpus and "=" not in parallel else {}
    outer = "shard" if draft.sharding else "ddp"
    degrees = {kind: draft.degrees[kind] for kind in ("ddp", "shard", *_MODEL_PARALLEL) if kind in draft.degrees}
    per_node, experts = (
        draft.effective("gpus_per_node") or Workload(model="").gpus_per_node,
        draft.degrees.get("expert", 1),
    )
    if draft.is_hybrid and gpus and gpus > per_node and gpus % per_node == 0:
        degrees.setdefault("ddp", gpus // per_node)
    fixed = math.prod(degree for kind, degree in degrees.items() if kind != outer)
    if gpus is None:
        sharing_experts = degrees.get("context", 1) * (degrees.get("ddp", 1) if draft.sharding else 1)
        gpus = fixed * degrees.get(outer, experts // math.gcd(experts, sharing_experts))
        if outer not in degrees and (draft.sharding or fixed > 1):
            draft.is_count_assumed = True
    if gpus % fixed:
        asked = ", ".join(f"{kind} {degree}" for kind, degree in degrees.items() if kind != outer and degree > 1)
        raise WorkloadError(
            f"The config's parallel degrees ({asked}) need a multiple of {fixed} GPUs, and there are {gpus}. "
            "Change --gpus, or set other degrees with --parallel."
        )
    if degrees.get(outer, gpus // fixed) != gpus // fixed:
        draft.warnings.append(
            f"The config's data-parallel degree of {degrees[outer]} became {gpus // fixed}, to use all {gpus} GPUs"
        )
    sized = {kind: degree for kind, degree in degrees.items() if degree > 1 and kind != outer}
    sized |= {"expert": experts} if experts > 1 else {}
    outer_kind = draft.sharding or "ddp"
    if not sized:
        return {"gpus": gpus, "parallel": draft.sharding}
    spelled = ",".join(f"{kind}={degree}" for kind, degree in ({outer_kind: gpus // fixed} | sized).items())
    return {"gpus": gpus, "parallel": spelled}


def _precision(draft: Draft, mesh: Mesh, checkpoint_dtype: str | None) -> str | None:
    """Return the precision, or None where the files leave it to the model."""
    loaded = draft.loaded or DTYPE_NAMES.get(checkpoint_dtype or "")
    trains_all = not draft.effective("lora")
    is_zero = (mesh.sharding or "").startswith("zero") or (draft.uses_deepspeed and "parallel" not in draft.given)
    if is_zero:  # DeepSpeed casts the model to its own dtype, and keeps an fp32 copy of what trains
        dtype = draft.mixed or (loaded if draft.trainer == "plain" else "fp32")
        return f"mixed-{dtype}" if dtype in ("bf16", "fp16") else dtype
    if draft.trainer == "torchtitan" and draft.mixed and loaded == "fp32":
        if mesh.shard * mesh.context > 1:
            return f"mixed-{draft.mixed}"
        if mesh.tensor * mesh.pipeline > 1 and not draft.is_count_assumed:
            draft.assumptions.append("Without FSDP, torchtitan runs tensor or pipeline parallelism in fp32")
            return "fp32"
        return f"mixed-{draft.mixed}" if mesh.tensor * mesh.pipeline > 1 else f"amp-{draft.mixed}"
    # Under FSDP's mixed precision, accelerate upcasts the weights that train.
    if trains_all and (draft.upcasts_trained or (draft.mixed and mesh.sharding == "fsdp")):
        loaded = "fp32"
    if draft.mixed:
        return draft.mixed if loaded in ("bf16", "fp16") else f"amp-{draft.mixed}"
    return "tf32" if loaded == "fp32" and draft.allows_tf32 else loaded


def _accumulation(draft: Draft, global_batch: int, key: str, mesh: Mesh) -> int:
    at_once = (draft.effective("batch") or 1) * draft.options.get("microbatches", 1) * mesh.replicas
    if global_batch % at_once:
        draft.warnings.append(
            f"{key} is no multiple of the {at_once} samples that the GPUs take at once, so the trainer would refuse it"
        )
    return max(round(global_batch / at_once), 1)


def _fold_accumulation(draft: Draft, options: dict[str, Any]) -> None:
    """Leave one run of a pipeline in a step, since its micro-batches are all that a workload can accumulate."""
    if "microbatches" in options and (runs := options.pop("accumulate", 1)) > 1:
        draft.assumptions.append(f"A step is one run of the pipeline; the config makes {runs} before each update")


def _kept_under(mesh: Mesh, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options without those that belong to a kind of parallelism that --parallel has replaced."""
    void = {
        *(() if mesh.sharding == "fsdp" else ("keep_gathered",)),
        *(() if mesh.tensor > 1 else ("sequence_parallel",)),
        *(() if mesh.pipeline > 1 else _PIPELINE_OPTIONS),
    }
    kept = {name: value for name, value in options.items() if name not in void}
    if mesh.pipeline == 1 and "microbatches" in options:
        kept["accumulate"] = options["microbatches"] * options.get("accumulate", 1)
    can_offload = {"activations": True, "optimizer": mesh.sharding, "weights": mesh.policy.parameters.is_sharded}
    return kept | {"offload": tuple(name for name in options.get("offload", ()) if can_offload[name])}


def _changed_habits(draft: Draft) -> tuple[str, ...]:
    """Return the habits that differ from the trainer's own, as --habit spells them."""
    workload = Workload(model="", trainer=draft.trainer)
    usual = {name: value for group in GROUPS for name, value in asdict(group.of(workload)).items()}
    return tuple(habit_text(name, value) for name, value in draft.habits.items() if value != usual[name])
