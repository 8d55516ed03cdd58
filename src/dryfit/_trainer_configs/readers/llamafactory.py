"""Reads a config of LLaMA-Factory."""

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.arguments import read_liger_config, read_training_arguments, set_fused_kernels
from dryfit._trainer_configs.readers.shared import read_attention, read_four_bits, read_modules_to_save
from dryfit._workload.lora_targets import ALL_LINEAR

_RANK = 8
_STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "dpo", "rm": "dpo", "ppo": "ppo"}
_ATTENTIONS = {"auto": None, "disabled": "eager", "sdpa": "sdpa", "fa2": "fa2", "fa3": "fa3", "yes": "fa2", "no": None}
_TRAINING_KEYS = ("stage", "do_train", "dataset", "output_dir", "per_device_train_batch_size")


def read_llamafactory(keys: Keys, draft: Draft) -> None:
    if keys.has("export_dir", "infer_backend") and not keys.has(*_TRAINING_KEYS):
        raise WorkloadError(
            f"{keys.label} exports or serves a model, and trains none. Pass the config of the training."
        )
    if keys.switch("do_train") is False or (keys.switch("do_predict") and not keys.switch("do_train")):
        draft.warnings.append(f"{keys.label} lacks do_train: true, so it trains nothing. The figures are for training")
    draft.name_model(keys, "model_name_or_path")
    draft.revision = keys.text("model_revision")
    draft.data_sets += keys.names("dataset")
    draft.set(seq=keys.count("cutoff_len"))
    _read_stage(keys, draft)
    _read_method(keys, draft)
    read_training_arguments(keys, draft)
    if keys.switch("use_muon"):
        draft.set(optimizer="muon")
    _read_precision(keys, draft)
    _read_recomputation(keys, draft)
    read_attention(keys, draft, "flash_attn", keys.choice(_ATTENTIONS, "flash_attn"))
    read_liger_config(keys, draft, may_fuse_loss=True)
    if keys.switch("enable_liger_kernel"):
        set_fused_kernels(draft, norms=True, rotary=True, activations=True)
        if draft.effective("objective") == "sft":  # the other stages need the logits
            draft.set(loss_kernel="fused-linear")


def _read_stage(keys: Keys, draft: Draft) -> None:
    objective, stage = keys.choice(_STAGES, "stage") or "sft", (keys.text("stage") or "sft").lower()
    if objective == "ppo":
        if "objective" not in draft.given:
            raise WorkloadError(
                f"{keys.label}: stage: ppo is not modelled, as it adds a value and a reward model. "
                "--objective grpo gives the nearest figures, which are too low."
            )
        objective = draft.given["objective"]
    draft.set(objective=objective)
    if stage in ("kto", "rm"):
        draft.not_modelled(keys, "stage", instead="the figures are those of DPO's paired batches")
    if objective == "dpo" and (stage == "rm" or keys.text("pref_loss") in ("orpo", "simpo")):
        draft.set_habits(reference="none")
    elif objective == "dpo" and keys.text("ref_model"):
        draft.set_habits(reference="model")
        draft.assumptions.append("ref_model is taken to be as large as the model that trains")
    is_packed = keys.switch("packing")
    draft.set(packing=bool(keys.switch("neat_packing") or (stage == "pt" if is_packed is None else is_packed)))
    if stage == "pt":
        draft.set_habits(packer="wrapped")


def _read_method(keys: Keys, draft: Draft) -> None:
    method = keys.choice({name: name for name in ("lora", "full", "freeze", "oft")}, "finetuning_type") or "lora"
    rank, targets = keys.count("lora_rank", most=2**16) or _RANK, keys.names("lora_target")
    draft.set(
        lora=rank if method in ("lora", "oft") else None,
        lora_targets=ALL_LINEAR if targets == ["all"] else targets or None,
        lora_dropout=keys.number("lora_dropout", below=1),
    )
    read_modules_to_save(keys, draft, "additional_target")
    if method == "freeze":
        draft.not_modelled(keys, "finetuning_type", instead="the figures are for training every layer, and too high")
    if method == "oft":
        draft.not_modelled(keys, "finetuning_type", instead=f"LoRA of rank {rank} stands in for it")

    bits, library = keys.count("quantization_bit", most=8), keys.text("quantization_method") or "bnb"
    if bits and bits > 4:
        draft.set(quant="int8")
    elif bits:
        read_four_bits(keys, draft, "quantization_type", is_double=keys.switch("double_quantization") is not False)
    if bits and library not in ("bnb", "bitsandbytes"):
        draft.not_modelled(keys, "quantization_method", instead=f"bitsandbytes' {draft.options['quant']} stands in")
    elif bits not in (None, 4, 8):
        raise keys.fault("quantization_bit", should="be 4 or 8 for bitsandbytes")


def _read_precision(keys: Keys, draft: Draft) -> None:
    """Read the dtypes. The weights load as the checkpoint has them, and those that train become fp32."""
    draft.upcasts_trained = not keys.switch("pure_bf16")
    if not draft.upcasts_trained:
        draft.loaded = "bf16"
        draft.set_habits(adapter_dtype="model")
    if keys.switch("fp8"):
        draft.set(fp8="tensorwise")
        draft.set_habits(
            fp8_all_gather=keys.switch("fp8_enable_fsdp_float8_all_gather"),
            fp8_library="transformer-engine" if keys.text("fp8_backend") == "te" else None,
        )


def _read_recomputation(keys: Keys, draft: Draft) -> None:
    """Read checkpointing, which LLaMA-Factory switches on itself, whatever Trainer's key says."""
    is_trainers = keys.switch("activation_checkpointing", "gradient_checkpointing")
    if not draft.options.get("recompute"):
        draft.set(checkpointing=bool(is_trainers or not keys.switch("disable_gradient_checkpointing")))
    draft.set_habits(reentrant=keys.switch("use_reentrant_gc"))
    if keys.switch("use_unsloth_gc") and draft.effective("checkpointing"):
        draft.offload("activations")
