"""Reads a config of TRL's scripts. The script that runs it is not in the file, so its keys must tell the objective."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.accelerate import read_launch
from dryfit._trainer_configs.readers.arguments import read_liger_config, read_training_arguments
from dryfit._trainer_configs.readers.objectives import read_dpo, read_grpo, read_vllm
from dryfit._trainer_configs.readers.shared import data_set_names
from dryfit._trainer_configs.readers.transformers import read_model_arguments

_RANK = 16
_GRPO_KEYS = ("num_generations", "reward_funcs", "reward_weights", "use_vllm", "vllm_mode", "reward_model_name_or_path")
_DPO_KEYS = ("beta", "precompute_ref_log_probs", "max_prompt_length", "rpo_alpha", "ld_alpha", "f_divergence_type")
_SFT_LOSSES = {"nll", "dft", "chunked_nll"}
_GRPO_LOSSES = {"grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"}
_PREFERENCE_WORDS = ("dpo", "prefer", "binarized")


def read_trl(keys: Keys, draft: Draft) -> None:
    draft.loaded = "fp32"
    read_model_arguments(keys, draft, default_rank=_RANK)
    if keys.has("torch_dtype") and not keys.has("dtype") and draft.loaded != "fp32":
        draft.warnings.append(
            "torch_dtype was read as dtype. TRL 1.20 no longer has that key, and would load fp32 weights: rename it"
        )
    read_training_arguments(keys, draft)
    if draft.mixed is None and keys.switch("bf16") is None:
        draft.mixed = "bf16"
    read_liger_config(keys, draft, may_fuse_loss=False)
    if keys.switch("activation_offloading"):
        draft.offload("activations")
    if "expandable_segments:True" in str(keys.raw("env")):
        draft.set_habits(expandable_segments=True)
    _read_data_sets(keys, draft)
    read_launch(keys, draft)

    draft.set(objective=_objective(keys, draft))
    if draft.effective("objective") == "grpo":
        read_grpo(keys, draft, prompt_length=keys.count("max_prompt_length"))
        read_vllm(keys, draft, "vllm_")
        return
    if draft.effective("objective") == "dpo":
        read_dpo(keys, draft)
    draft.set(seq=keys.count("max_length", "max_seq_length"))
    if keys.values.get("max_length", True) is None and not draft.options.get("seq") and "seq" not in draft.given:
        draft.warnings.append(
            "max_length is empty, so TRL cuts no sample, and 1024 is only a guess; --seq gives the longest"
        )
    _read_batching(keys, draft)


def _objective(keys: Keys, draft: Draft) -> str:
    losses = set(keys.names("loss_type"))
    if (
        keys.has(*_GRPO_KEYS)
        or losses & _GRPO_LOSSES
        or (keys.has("max_completion_length") and not keys.has("max_length"))
    ):
        return "grpo"
    if keys.has(*_DPO_KEYS) or losses - _SFT_LOSSES:
        return "dpo"
    names = " ".join([keys.label.rpartition("/")[2], *draft.data_sets]).lower()
    if "objective" not in draft.given and any(word in names for word in (*_PREFERENCE_WORDS, "grpo")):
        draft.warnings.append(f"No key of {keys.label} belongs to DPO or GRPO, so it was read as SFT; --objective says")
    return "sft"


def _read_batching(keys: Keys, draft: Draft) -> None:
    is_packed, is_wrapped = keys.switch("packing"), keys.text("packing_strategy") == "wrapped"
    draft.set(packing=is_packed)
    if is_packed and is_wrapped:
        draft.set_habits(packer="wrapped")
    if keys.switch("padding_free") or (is_packed and not is_wrapped):
        draft.set_habits(pad_to="none")
    if not keys.is_auto("pad_to_multiple_of"):
        draft.set_habits(pad_multiple=keys.count("pad_to_multiple_of", most=2**20))


def _read_data_sets(keys: Keys, draft: Draft) -> None:
    draft.data_sets += filter(None, [keys.text("dataset_name", "dataset_id_or_path")])
    mixture = keys.raw("datasets", "dataset_mixer", "dataset_mixture")
    entries = mixture.get("datasets", list(mixture)) if isinstance(mixture, dict) else mixture
    draft.data_sets += data_set_names(entries)
