"""Reads a config of axolotl, in today's spellings and in those of its FSDP1 releases."""

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import builtin_gpus
from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.arguments import read_checkpointing_kwargs, read_loop
from dryfit._trainer_configs.readers.axolotl_kernels import read_kernels
from dryfit._trainer_configs.readers.fsdp import read_trainer_fsdp
from dryfit._trainer_configs.readers.objectives import read_dpo, read_grpo, read_vllm
from dryfit._trainer_configs.readers.shared import (
    data_set_names,
    note_evaluation,
    read_four_bits,
    read_lora_targets,
    read_modules_to_save,
    read_optimizer,
)
from dryfit._workload.lora_targets import ALL_LINEAR

# Each value of `rl`, with the objective that runs the same passes and whether it has a reference.
_OBJECTIVES = {
    **dict.fromkeys(("dpo", "ipo", "kto"), ("dpo", True)),
    **dict.fromkeys(("orpo", "simpo"), ("dpo", False)),
    **dict.fromkeys(("grpo", "gdpo", "ebft"), ("grpo", True)),
    "no": ("sft", True),
}
_EXCHANGES = {"ulysses": "all-to-all", "allgather": "gather", "alltoall": "ring"}


def read_axolotl(keys: Keys, draft: Draft) -> None:
    draft.name_model(keys, "base_model_config", "base_model")
    draft.revision = keys.text("revision_of_model", "model_revision")
    draft.tokenizer = keys.text("tokenizer_config")
    draft.data_sets += data_set_names(keys.raw("datasets", "pretraining_dataset"))
    _read_batches(keys, draft)
    read_optimizer(keys, draft, "optimizer")
    _read_precision(keys, draft)
    _read_adapter(keys, draft)
    _read_recomputation(keys, draft)
    _read_objective(keys, draft)
    read_kernels(keys, draft)
    _read_parallelism(keys, draft)
    read_loop(keys, draft)


def _read_batches(keys: Keys, draft: Draft) -> None:
    batch, per_gpu = keys.count("micro_batch_size"), keys.count("batch_size")
    accumulate = keys.count("gradient_accumulation_steps") or (per_gpu and max(per_gpu // (batch or 1), 1))
    is_packed = keys.switch("sample_packing")
    draft.set(batch=batch, accumulate=accumulate, seq=keys.count("sequence_len"), packing=is_packed)
    if keys.switch("pad_to_sequence_len") and not is_packed:
        draft.set_habits(pad_to="cap")
    if not is_packed and (keys.is_auto("batch_flattening") or keys.switch("batch_flattening")):
        draft.set_habits(pad_to="none")
    draft.set_habits(
        pad_multiple=keys.count("pad_to_multiple_of", most=2**20),
        overlong=keys.choice({"drop": "drop", "truncate": "truncate", "raise": "drop"}, "excess_length_strategy"),
    )
    if keys.number("val_set_size") or keys.raw("test_datasets"):
        note_evaluation(keys, draft, "eval_batch_size", batch or 1)


def _read_precision(keys: Keys, draft: Draft) -> None:
    """Read the dtypes. `bf16` and `fp16` load 16-bit weights and autocast; `bfloat16` and `float16` only load them."""
    fp16 = None if keys.is_auto("fp16") else keys.switch("fp16")
    is_auto = keys.is_auto("bf16") or not keys.has("bf16")
    if is_auto and _lacks_bf16(draft):
        is_auto, fp16 = False, fp16 is not False and not keys.switch("float16")
    bf16 = not fp16 if is_auto else not keys.is_auto("bf16") and keys.switch("bf16")
    draft.mixed = "bf16" if bf16 else "fp16" if fp16 else None
    is_half = keys.switch("float16") or keys.switch("load_in_8bit")
    draft.loaded = "bf16" if keys.switch("bfloat16") else draft.mixed or ("fp16" if is_half else "fp32")
    is_tf32_auto = keys.is_auto("tf32") or not keys.has("tf32")
    draft.allows_tf32 = not _lacks_bf16(draft) if is_tf32_auto else bool(keys.switch("tf32"))
    if keys.text("model_quantization_config") and not dequantizes(keys):
        draft.not_modelled(keys, "model_quantization_config", instead="the weights are as the checkpoint has them")
    recipes = {"tensorwise": "tensorwise", "rowwise": "rowwise", "rowwise_with_gw_hp": "rowwise"}
    recipe = keys.table("fp8_config").choice(recipes, "recipe")
    if keys.switch("fp8"):
        draft.set(fp8=recipe or "tensorwise")
        draft.set_habits(fp8_all_gather=keys.switch("fp8_enable_fsdp_float8_all_gather"))


def _lacks_bf16(draft: Draft) -> bool:
    """Return whether --gpu names a card from before bf16 and tf32, which came together."""
    gpu = builtin_gpus().get(draft.given.get("gpu", ""))
    return gpu is not None and not gpu.bf16_tflops


def dequantizes(keys: Keys) -> bool:
    """Return whether a quantized checkpoint is expanded as it loads."""
    return bool(keys.table("model_quantization_config_kwargs").switch("dequantize"))


def _read_adapter(keys: Keys, draft: Draft) -> None:
    adapter, rank = keys.text("adapter"), keys.count("lora_r", most=2**16)
    if adapter in ("lora", "qlora"):
        if rank is None and "lora" not in draft.given:
            raise WorkloadError(f"{keys.label} has adapter: {adapter}, and no lora_r. Add it, or give --lora RANK.")
        draft.set(lora=rank)
    elif adapter not in (None, "no"):
        draft.set(lora=rank)
        draft.not_modelled(keys, "adapter", instead=f"the figures are for {'LoRA' if rank else 'full training'}")
    elif rank and "lora" not in draft.given:
        draft.warnings.append(f"{keys.said('lora_r')} has no effect without adapter, so all weights train")
    draft.set(lora_dropout=keys.number("lora_dropout", below=1))
    read_lora_targets(keys, draft, "lora_target_modules")
    read_modules_to_save(keys, draft, "lora_modules_to_save")
    if keys.switch("lora_target_linear"):
        draft.set(lora_targets=ALL_LINEAR)
    if keys.switch("load_in_4bit"):
        settings = keys.table("bnb_config_kwargs")
        is_double = settings.switch("bnb_4bit_use_double_quant") is not False
        read_four_bits(settings, draft, "bnb_4bit_quant_type", is_double=is_double)
    elif keys.switch("load_in_8bit"):
        draft.set(quant="int8")
    elif adapter == "qlora" and not keys.has("gptq") and "quant" not in draft.given:
        raise keys.fault("adapter", should="be lora, unless load_in_4bit is true")


def _read_recomputation(keys: Keys, draft: Draft) -> None:
    is_old_offload = keys.text("gradient_checkpointing") in ("offload", "offload_disk", "unsloth")
    draft.set(checkpointing=is_old_offload or keys.switch("gradient_checkpointing"))
    read_checkpointing_kwargs(keys.table("gradient_checkpointing_kwargs"), draft)
    selective = keys.values.get("selective_checkpointing")
    if isinstance(selective, dict):
        keys.table("selective_checkpointing")  # its finer keys are reported one by one
    if isinstance(selective, dict) or keys.switch("selective_checkpointing"):
        draft.set(checkpointing=False, recompute="selective")

    # The releases that had `unsloth` recomputed every block, and offloaded its input.
    mode = "hidden_states" if keys.text("gradient_checkpointing") == "unsloth" else keys.text("activation_offloading")
    if not (is_old_offload or mode in ("legacy", "disk", "hidden_states") or keys.switch("activation_offloading")):
        return
    draft.offload("activations")
    if mode == "hidden_states":
        draft.set_habits(offloaded_activations="checkpoints")
    elif draft.effective("lora"):  # with an adapter, axolotl offloads instead of recomputing
        draft.set(checkpointing=False)
    if mode == "legacy":
        draft.set_habits(offload_streams=False)
    if mode == "disk":
        draft.not_modelled(keys, "activation_offloading", instead="the activations are taken to stay in host memory")


def _read_objective(keys: Keys, draft: Draft) -> None:
    objective, has_reference = keys.choice(_OBJECTIVES, "rl") or _OBJECTIVES["no"]
    draft.set(objective=objective)
    if keys.text("rl") in ("kto", "ebft"):
        draft.not_modelled(keys, "rl", instead=f"the figures are those of {objective.upper()}")
    if not has_reference:
        draft.set_habits(reference="none")
    if draft.effective("objective") == "dpo":
        read_dpo(keys, draft)
    if draft.effective("objective") == "grpo":
        read_grpo(keys.table("trl"), draft, keys.count("max_prompt_len") or draft.effective("seq"))
        read_vllm(keys.table("vllm"), draft, "")


def _read_parallelism(keys: Keys, draft: Draft) -> None:
    read_trainer_fsdp(keys, draft, is_on=bool(keys.values.get("fsdp_config")))
    loading = ("cpu_ram_efficient_loading", "fsdp_cpu_ram_efficient_loading")
    if draft.sharding and not keys.table("fsdp_config").switch(*loading):
        draft.set_habits(fsdp_loads_on_gpu=True)
    if draft.sharding and draft.habits.get("fsdp_version") == 1:
        draft.warnings.append(
            "The figures are for FSDP1, as the config has it. axolotl 0.21 takes only fsdp_version: 2, and no fsdp list"
        )
    context = keys.table("context_parallel")
    draft.set_degrees(
        shard=keys.count("dp_shard_size"),
        ddp=keys.count("dp_replicate_size"),
        context=keys.count("context_parallel_size", "sequence_parallel_degree") or context.count("size"),
        tensor=keys.count("tensor_parallel_size"),
        expert=keys.count("expert_parallel_size"),
    )
    if draft.degrees.get("shard", 1) > 1:
        draft.sharding = "fsdp"
    backend = "ulysses" if keys.has("deepspeed") else context.text("backend")
    if draft.degrees.get("context", 1) > 1:
        exchange = _EXCHANGES.get(backend or "") or _EXCHANGES.get(context.text("rotate_method") or "")
        draft.set_habits(context_exchange=exchange)
