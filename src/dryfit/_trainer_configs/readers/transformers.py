"""Reads a config of transformers' Trainer, with the model's keys as its example scripts and TRL spell them."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.arguments import read_liger_config, read_training_arguments
from dryfit._trainer_configs.readers.shared import (
    read_attention,
    read_dtype,
    read_four_bits,
    read_lora_targets,
    read_modules_to_save,
)

_PEFT_RANK = 8


def read_transformers(keys: Keys, draft: Draft) -> None:
    read_model_arguments(keys, draft, default_rank=_PEFT_RANK)
    read_training_arguments(keys, draft)
    read_liger_config(keys, draft, may_fuse_loss=True)
    draft.set(seq=keys.count("block_size", "max_seq_length", "max_length", "model_max_length"))
    if keys.has("block_size"):  # the scripts that have this key cut one stream of tokens into blocks
        draft.set(packing=True)
    if keys.switch("pad_to_max_length"):
        draft.set_habits(pad_to="cap")
    if not draft.effective("seq"):
        draft.assumptions.append(f"{keys.label} gives no length, so the model's default holds; --seq sets one")
    draft.data_sets += filter(None, [keys.text("train_file", "dataset_name")])


def read_model_arguments(keys: Keys, draft: Draft, default_rank: int) -> None:
    draft.name_model(keys, "model_name_or_path", "model_name", "model_id", "config_name")
    draft.revision, draft.tokenizer = keys.text("model_revision"), keys.text("tokenizer_name", "tokenizer_name_or_path")
    for table in (keys, keys.table("model_init_kwargs")):
        read_dtype(table, draft, "dtype", "torch_dtype")
        read_attention(table, draft, "attn_implementation", table.text("attn_implementation"))
        draft.set_habits(kv_cache=table.switch("use_cache"))
    if keys.switch("use_flash_attention_2"):
        read_attention(keys, draft, "use_flash_attention_2", "flash_attention_2")

    uses_peft, rank = keys.switch("use_peft", "use_lora"), keys.count("lora_r", "lora_rank", most=2**16)
    if uses_peft or (rank and uses_peft is None and draft.trainer == "transformers"):
        draft.set(lora=rank or default_rank)
    elif rank and uses_peft is None and "lora" not in draft.given:
        draft.warnings.append(
            f"{keys.said('lora_r', 'lora_rank')} has no effect without use_peft, so all weights train"
        )
    draft.set(lora_dropout=keys.number("lora_dropout", below=1))
    read_lora_targets(keys, draft, "lora_target_modules", "target_modules")
    read_modules_to_save(keys, draft, "lora_modules_to_save", "modules_to_save")

    is_double = bool(keys.switch("use_bnb_nested_quant", "bnb_4bit_use_double_quant"))
    storage = keys.text("bnb_4bit_quant_storage") or "uint8"
    if keys.switch("load_in_4bit"):
        read_four_bits(keys, draft, "bnb_4bit_quant_type", is_double=is_double)
        draft.set_habits(fsdp_shards_4bit="float" in storage)
    if keys.switch("load_in_8bit"):
        if keys.switch("load_in_4bit"):
            raise keys.fault("load_in_8bit", should="be false while load_in_4bit is true")
        draft.set(quant="int8")
