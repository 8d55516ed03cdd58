"""Reads the keys of transformers' TrainingArguments, which TRL and LLaMA-Factory inherit."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.deepspeed import read_inline_deepspeed
from dryfit._trainer_configs.readers.fsdp import read_parallelism_config, read_trainer_fsdp
from dryfit._trainer_configs.readers.shared import note_evaluation, read_optimizer

_EVALUATION_BATCH = 8


def read_training_arguments(keys: Keys, draft: Draft) -> None:
    draft.set(
        batch=keys.count("per_device_train_batch_size", "per_gpu_train_batch_size"),
        accumulate=keys.count("gradient_accumulation_steps"),
    )
    read_optimizer(keys, draft, "optim")
    if keys.switch("adafactor"):
        draft.set(optimizer="adafactor")
    if keys.switch("bf16") and keys.switch("fp16"):
        raise keys.fault("fp16", should="be false while bf16 is true")
    draft.mixed = "bf16" if keys.switch("bf16") else "fp16" if keys.switch("fp16") else None
    draft.allows_tf32 = bool(keys.switch("tf32"))
    draft.set(checkpointing=keys.switch("activation_checkpointing", "gradient_checkpointing"))
    draft.spells_checkpointing_as_before = keys.has("gradient_checkpointing")
    read_checkpointing_kwargs(keys.table("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"), draft)
    draft.set(compile=keys.switch("torch_compile"))
    if keys.has("torch_compile_backend", "torch_compile_mode"):
        draft.set(compile=True)
    draft.set_habits(kv_cache=keys.switch("use_cache"))
    if keys.text("train_sampling_strategy") == "group_by_length":
        draft.set_habits(group_by_length=True)
    if keys.text("eval_strategy", "evaluation_strategy") not in (None, "no"):
        note_evaluation(keys, draft, "per_device_eval_batch_size", _EVALUATION_BATCH)
    read_trainer_fsdp(keys, draft)
    read_parallelism_config(keys.table("parallelism_config"), draft)
    read_loop(keys, draft)


def read_loop(keys: Keys, draft: Draft) -> None:
    """Read the keys that axolotl spells as Trainer does. DeepSpeed's come last, as they may be "auto"."""
    if (norm := keys.number("max_grad_norm", least=-1)) is not None:
        draft.set_habits(clips_gradients=norm > 0)
    draft.set_habits(
        group_by_length=keys.switch("group_by_length") or None,
        ddp_bucket_cap_mb=keys.count("ddp_bucket_cap_mb", most=2**20),
        fsdp_sync_each_batch=_accumulation_kwargs(keys).switch("sync_each_batch"),
    )
    read_inline_deepspeed(keys, draft)


def read_checkpointing_kwargs(keys: Keys, draft: Draft) -> None:
    is_reentrant, every, offloads = keys.switch("use_reentrant"), keys.count("every_n_layers"), keys.switch("offload")
    if not draft.effective("checkpointing"):
        return
    draft.set_habits(reentrant=is_reentrant)
    if every and every > 1:
        draft.set(checkpointing=False, recompute=f"every={every}")
    if offloads:
        draft.offload("activations")
        draft.set_habits(offloaded_activations="checkpoints")


def read_liger_config(keys: Keys, draft: Draft, *, may_fuse_loss: bool) -> None:
    """Read `use_liger_kernel`, whose patch fuses the norms, rotary embeddings, activations and loss by default."""
    kernels = keys.table("liger_kernel_config")
    norms, rotary = kernels.switch("rms_norm"), kernels.switch("rope")
    activations, in_place = kernels.switch("swiglu", "geglu"), kernels.switch("cross_entropy")
    fuses_loss = kernels.switch("fused_linear_cross_entropy") is not False
    if not keys.switch("use_liger_kernel", "use_liger"):
        return
    set_fused_kernels(draft, norms is not False, rotary is not False, activations is not False)
    if may_fuse_loss and (in_place or fuses_loss):
        draft.set(loss_kernel="in-place" if in_place else "fused-linear")


def set_fused_kernels(draft: Draft, norms: bool, rotary: bool, activations: bool) -> None:
    if norms or rotary or activations:
        draft.set(fused_kernels=True)
        draft.set_habits(fused_norms=norms, fused_rotary=rotary, fused_activations=activations)


def _accumulation_kwargs(keys: Keys) -> Keys:
    if isinstance(keys.values.get("accelerator_config"), str):  # the name of a file, which is reported as unread
        return Keys(keys.label, {})
    return keys.table("accelerator_config").table("gradient_accumulation_kwargs")
