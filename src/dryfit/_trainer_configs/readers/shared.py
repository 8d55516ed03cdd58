"""Reads the values that several trainers spell alike: optimizers, attention, dtypes and LoRA's targets."""

import re

from dryfit._trainer_configs.draft import Draft, Dtype
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.settling import DTYPE_NAMES

_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_apex_fused": "adamw-fused",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_8bit": "adamw-8bit",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "adafactor": "adafactor",
    "muon": "muon",
    "sgd": "sgd",
}
_DTYPES: dict[str, Dtype | None] = {
    **DTYPE_NAMES,
    **{f"torch.{name}": dtype for name, dtype in DTYPE_NAMES.items()},
    **{dtype: dtype for dtype in DTYPE_NAMES.values()},
    "auto": None,
}
_MODULE_NAME = re.compile(r"[\w.]+")
_FLASH_ATTENTION = (
    "flash_attention_2",
    "fa2",
    "flash",
    "kernels-community/flash-attn",
    "kernels-community/flash-attn2",
)


def read_optimizer(keys: Keys, draft: Draft, *names: str) -> None:
    """Read an optimizer by Trainer's name for it. For one that dryfit lacks, the AdamW of like state stands in."""
    if (name := keys.text(*names)) is None:
        return
    optimizer = _OPTIMIZERS.get(name.lower())
    if optimizer is None:
        optimizer = "adamw-8bit" if any(width in name for width in ("8bit", "4bit", "fp8")) else "adamw-fused"
        is_wider = "32bit" in name or "ademamix" in name or "came" in name
        if "optimizer" not in draft.given:
            caveat = "the real state may be larger" if is_wider else "the real state may differ"
            draft.not_modelled(keys, *names, instead=f"{optimizer} stands in for it, and {caveat}")
    draft.set(optimizer=optimizer)


def read_attention(keys: Keys, draft: Draft, name: str, kernel: str | None) -> None:
    """Read attention's kernel, which the key `name` chooses. sdpa runs FlashAttention-2 where that library runs."""
    if kernel is None:
        return
    draft.set(attention="eager" if kernel == "eager" else "sdpa")
    if kernel not in ("eager", "sdpa"):
        draft.set_habits(varlen_attention=True)
        if kernel not in _FLASH_ATTENTION and "attention" not in draft.given:
            draft.not_modelled(
                keys, name, instead="FlashAttention-2 stands in for it, with like memory and other speed"
            )


def read_dtype(keys: Keys, draft: Draft, *names: str) -> None:
    if keys.has(*names):
        draft.loaded = keys.choice(_DTYPES, *names)


def read_lora_targets(keys: Keys, draft: Draft, *names: str) -> None:
    """Read peft's `target_modules`: a list, all-linear, or a regular expression."""
    draft.set(lora_targets=keys.names(*names) or None)


def read_modules_to_save(keys: Keys, draft: Draft, *names: str) -> None:
    modules = keys.names(*names)
    if not all(_MODULE_NAME.fullmatch(module) for module in modules):
        raise keys.fault(*names, should="name modules, such as lm_head")
    if modules and draft.effective("lora"):
        draft.set_habits(modules_to_save=",".join(modules))


def read_four_bits(keys: Keys, draft: Draft, type_key: str, *, is_double: bool) -> None:
    """Read bitsandbytes' 4-bit settings. fp4 has the sizes and kernels of nf4."""
    keys.choice({"nf4": "nf4", "fp4": "fp4"}, type_key)
    draft.set(quant="nf4-double" if is_double else "nf4")


def note_evaluation(keys: Keys, draft: Draft, batch_key: str, default_batch: int) -> None:
    """Say that evaluation is left out, where its batch is larger than that of training."""
    batch = keys.count(batch_key) or default_batch
    if batch > (draft.effective("batch") or 1):
        draft.assumptions.append(f"Evaluation is not counted, and its batch of {batch} is larger than training's")


def data_set_names(entries: object) -> list[str]:
    """Return the files or Hub ids in a list of data sets, each of which is a name or has `path` or `data_files`."""
    names = []
    for entry in entries if isinstance(entries, list) else [entries]:
        named = entry.get("data_files") or entry.get("path") or entry.get("id") if isinstance(entry, dict) else entry
        names += [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
    return names
