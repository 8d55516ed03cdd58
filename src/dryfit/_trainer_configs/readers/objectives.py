"""Reads the keys of TRL's DPO and GRPO, which axolotl passes on under the same names."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys
from dryfit._workload.objectives import DEFAULT_COMPLETION_TOKENS


def read_dpo(keys: Keys, draft: Draft) -> None:
    if keys.switch("precompute_ref_log_probs"):
        draft.set_habits(reference="precomputed")
    if keys.switch("reference_free"):
        draft.set_habits(reference="none")
    if keys.switch("disable_dropout") is False:
        draft.set_habits(disable_dropout=False)


def read_grpo(keys: Keys, draft: Draft, prompt_length: int | None) -> None:
    completion_length = keys.count("max_completion_length", most=2**20) or DEFAULT_COMPLETION_TOKENS
    draft.set(seq=prompt_length, new_tokens=completion_length)
    if prompt_length is None and not draft.given.keys() & {"seq", "data"}:
        length = draft.effective("seq")
        draft.assumptions.append(f"No key limits the prompts, so they have {length} tokens at most; --seq changes that")
    draft.generation_batch = keys.count("generation_batch_size")
    draft.set_habits(
        kl_beta=keys.number("beta"),
        generations=keys.count("num_generations", least=2, most=2**16),
        steps_per_generation=keys.count("steps_per_generation", most=2**16),
        iterations=keys.count("num_iterations", most=2**10),
        disable_dropout=keys.switch("disable_dropout") or None,
    )
    mode = keys.choice({"colocate": "colocate", "server": "server"}, "vllm_mode")
    if keys.switch("use_vllm"):
        draft.set_habits(vllm=mode or ("server" if draft.trainer == "axolotl" else "colocate"))
    if draft.habits.get("vllm") == "colocate":
        draft.set_habits(vllm_sleep=keys.switch("vllm_enable_sleep_mode"))


def read_vllm(keys: Keys, draft: Draft, prefix: str) -> None:
    """Read the size of a vLLM that shares the training GPUs."""
    if draft.habits.get("vllm") == "colocate":
        draft.set_habits(
            vllm_memory_share=keys.number(f"{prefix}gpu_memory_utilization", least=0.001, below=1),
            vllm_tensor_parallel=keys.count(f"{prefix}tensor_parallel_size", most=1024),
        )
