"""Reads a TOML config of torchtitan, with the tables of its earlier releases too."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys, shown
from dryfit._trainer_configs.settling import DTYPE_NAMES

_SCHEDULES = {"1f1b": "1f1b", "gpipe": "gpipe", "interleaved1f1b": "interleaved"}
_FP8_RECIPES = {"tensorwise": "tensorwise", "rowwise": "rowwise", "rowwise_with_gw_hp": "rowwise"}


def read_torchtitan(keys: Keys, draft: Draft) -> None:
    model, training = keys.table("model"), keys.table("training")
    draft.model = f"torchtitan:{model.text('name') or 'llama3'}/{model.text('flavor') or 'debugmodel'}"
    draft.model_key = "model.name and model.flavor"
    draft.data_sets += filter(None, [training.text("dataset_path", "dataset")])
    draft.set(batch=training.count("local_batch_size", "batch_size"), seq=training.count("seq_len"))
    if (global_batch := training.count("global_batch_size", least=-1) or -1) > 0:
        draft.global_batch = global_batch, training.said("global_batch_size")
    draft.loaded = training.choice(DTYPE_NAMES, "dtype") or "fp32"
    gathered = training.choice(DTYPE_NAMES, "mixed_precision_param") or "bf16"
    draft.mixed = None if gathered == "fp32" else gathered
    draft.set_habits(fsdp_reduce_fp32=training.choice(DTYPE_NAMES, "mixed_precision_reduce") in (None, "fp32"))
    if training.switch("enable_cpu_offload"):
        draft.offload("optimizer", "weights")
    _read_optimizer(keys.table("optimizer"), draft)
    _read_recomputation(keys.table("activation_checkpoint"), draft)
    _read_compile(keys.table("compile"), training, draft)
    _read_converters(keys, model, draft)
    # Before there was a table for them, the degrees stood in two others.
    tables = [training, keys.table("experimental"), keys.table("parallelism")]
    for table in tables:
        _read_parallelism(table, draft)
    for table in tables:
        _read_pipeline(table, draft)


def _read_optimizer(keys: Keys, draft: Draft) -> None:
    name = keys.choice({"AdamW": "adamw", "Adam": "adam"}, "name") or "adamw"
    is_fused = (keys.text("implementation") or "fused") == "fused" and keys.switch("fused") is not False
    draft.set(optimizer="adamw-fused" if is_fused else name)


def _read_recomputation(keys: Keys, draft: Draft) -> None:
    modes = ("selective", "full", "none", "memory_budget")
    mode, option = keys.choice({mode: mode for mode in modes}, "mode") or "selective", keys.text("selective_ac_option")
    if mode != "selective":
        draft.set(checkpointing=mode == "full", recompute="none")
    elif option == "op":
        draft.set(recompute="selective")
    elif (every := keys.count("selective_ac_option", most=9999) or 2) == 1:
        draft.set(checkpointing=True, recompute="none")
    else:
        draft.set(recompute=f"every={every}")
    if mode == "memory_budget":
        draft.not_modelled(keys, "mode", instead="the figures are for no recomputation, and memory is too high")


def _read_compile(keys: Keys, training: Keys, draft: Draft) -> None:
    components = keys.names("components") if keys.has("components") else ["model", "loss"]
    if keys.switch("enable") or training.switch("compile"):
        draft.set(compile="model" in components, loss_kernel="compiled" if "loss" in components else None)


def _read_converters(keys: Keys, model: Keys, draft: Draft) -> None:
    """Read fp8. Its tables have no effect unless `model.converters` names them."""
    old, linear = keys.table("float8"), keys.table("quantize").table("linear")
    float8 = linear.table("float8") if linear.has("float8") else old
    converters = model.names("converters") + (["float8"] if old.switch("enable_float8_linear") else [])
    for converter in converters:
        if converter in ("float8", "quantize.linear.float8"):
            draft.set(fp8=float8.choice(_FP8_RECIPES, "recipe_name") or "tensorwise")
            draft.set_habits(fp8_all_gather=float8.switch("enable_fsdp_float8_all_gather"))
        elif converter in ("mx", "quantize.linear.mx"):
            draft.set(fp8="mxfp8")
        else:
            draft.warnings.append(f"model.converters: {shown(converter)} is not modelled, and may change the speed")


def _read_parallelism(keys: Keys, draft: Draft) -> None:
    draft.sharding = "fsdp"
    draft.set_degrees(
        shard=keys.count("data_parallel_shard_degree", "data_parallel_degree", least=-1),
        ddp=keys.count("data_parallel_replicate_degree"),
        tensor=keys.count("tensor_parallel_degree"),
        context=keys.count("context_parallel_degree"),
        pipeline=keys.count("pipeline_parallel_degree"),
        expert=keys.count("expert_parallel_degree"),
    )
    if draft.degrees.get("tensor", 1) > 1:
        draft.set(sequence_parallel=True)
    draft.set_habits(
        async_tensor_parallel=keys.switch("enable_async_tensor_parallel"),
        context_exchange=keys.choice({"allgather": "gather", "alltoall": "ring"}, "context_parallel_rotate_method"),
    )
    policies = {"default": None, "always": False, "never": True}
    draft.set(keep_gathered=keys.choice(policies, "fsdp_reshard_after_forward"))


def _read_pipeline(keys: Keys, draft: Draft) -> None:
    """Read a pipeline, which cuts the local batch into micro-batches."""
    size, name = keys.count("pipeline_parallel_microbatch_size") or 1, keys.text("pipeline_parallel_schedule")
    if (keys.count("pipeline_parallel_degree") or 1) == 1:
        return
    local_batch = draft.options.get("batch") or 8
    count = keys.count("pipeline_parallel_microbatches") or max(local_batch // size, 1)
    schedule = _SCHEDULES.get((name or "1f1b").lower())
    if schedule is None:
        draft.not_modelled(keys, "pipeline_parallel_schedule", instead="interleaved 1F1B stands in for it")
    draft.set(batch=max(local_batch // count, 1), microbatches=count, schedule=schedule or "interleaved")
    draft.options.setdefault("keep_gathered", True)  # by default, nothing is resharded under a pipeline
