"""What a result of DPO or GRPO says of how it was modelled."""

from collections.abc import Iterator

from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.objectives import Reference, builds_whole_logits
from dryfit._workload.workload import Workload

_REFERENCES: dict[Reference, str] = {
    "model": "The reference is a frozen second model",
    "base": "The reference is the same model with its adapters off, and so needs no weights of its own",
    "adapters": "The reference is the same model with a frozen copy of its adapters",
}


def objective_warnings(workload: Workload) -> Iterator[str]:
    habits, name = ObjectiveHabits.of(workload), workload.objective.upper()
    is_trls = not builds_whole_logits(workload) and (habits.vllm == "off" or workload.objective == "dpo")
    checked = "; they were compared only with dry runs of TRL's trainer" if is_trls else ""
    yield f"No run on a GPU has checked the figures for {name}{checked}"
    if workload.objective == "grpo" and habits.vllm != "off":
        yield (
            "vLLM's time is that of its matrix products and attention alone, with room for all completions at once. "
            "Sampling, scheduling and copying the weights to it are left out, so a real step takes longer"
        )


def objective_assumptions(workload: Workload, reference: Reference | None) -> Iterator[str]:
    habits = ObjectiveHabits.of(workload)
    owner = "LLaMA-Factory 0.9" if workload.trainer == "llamafactory" else "TRL 1.20"
    logits = "from whole fp32 logits" if builds_whole_logits(workload) else "in tiles"
    yield f"{workload.objective.upper()} runs as in {owner}, with log-probabilities computed {logits}"
    if workload.objective == "dpo":
        yield "A sample is a pair of rows. Both are taken at the batch's full length, with every token scored"
    else:
        yield "A sample is a prompt and one completion, taken at its cap (--new-tokens); rates count its tokens"
        yield from _of_generation(workload, habits)
    if reference:
        yield _REFERENCES[reference]
    elif habits.reference == "precomputed":
        yield "The reference's log-probabilities are computed before training, in one forward pass that is not timed"


def _of_generation(workload: Workload, habits: ObjectiveHabits) -> Iterator[str]:
    count = habits.steps_per_generation
    at_once = f"the completions of {f'{count:,} micro-batches' if count else 'a whole step'} at once"
    if habits.vllm == "off":
        yield f"The model itself generates {at_once}, beside the optimizer's state"
    elif habits.vllm == "colocate":
        when = "while it does" if habits.vllm_sleep else "all the time"
        yield f"vLLM generates {at_once}, and holds {habits.vllm_memory_share:.0%} of the GPU {when}"
    else:
        yield (
            f"A vLLM server generates {at_once}, as fast as the training GPUs would. "
            "Its own GPUs are neither counted nor priced"
        )
    yield "Reward functions and reward models are not counted, in memory or in time"
