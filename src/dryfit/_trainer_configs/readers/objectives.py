"""Reads the keys of TRL's DPO and GRPO, which axolotl passes on under the same names."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys

COMPLETION_LENGTH = 512
_PROMPT_LENGTH = 512  # TRL's default, for as long as it cut prompts


def read_dpo(keys: Keys, draft: Draft) -> None:
    if keys.switch("precompute_ref_log_probs"):
        draft.set_habits(reference="precomputed")
    if keys.switch("reference_free"):
        draft.set_habits(reference="none")
    if keys.switch("disable_dropout") is False:
        draft.set_habits(disable_dropout=False)


def read_grpo(keys: Keys, draft: Draft, prompt_length: int | None) -> None:
    completion = keys.count("max_completion_length") or COMPLETION_LENGTH
    draft.set(seq=(prompt_length or _PROMPT_LENGTH) + completion)
    if prompt_length is None and "seq" not in draft.given:
        draft.assumptions.append(f"No key limits the prompts, so they have {_PROMPT_LENGTH} tokens; --seq changes that")
    draft.set_habits(
        kl_beta=keys.number("beta"),
        generations=keys.count("num_generations", least=2, most=2**16),
        steps_per_generation=keys.count("steps_per_generation", most=2**16),
        iterations=keys.count("num_iterations", most=2**10),
        disable_dropout=keys.switch("disable_dropout") or None,
    )
    mode = keys.choice({"colocate": "colocate", "server": "server"}, "vllm_mode")
    if keys.switch("use_vllm"):
        draft.set_habits(
            vllm=mode or ("server" if draft.trainer == "axolotl" else "colocate"),
            vllm_memory_share=keys.number("vllm_gpu_memory_utilization", least=0.001, below=1),
            vllm_sleep=keys.switch("vllm_enable_sleep_mode"),
        )
