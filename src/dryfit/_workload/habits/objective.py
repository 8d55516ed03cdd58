"""The habits of DPO and GRPO. Their defaults are TRL's, whose loops the plain trainer follows too."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option


@dataclass(frozen=True)
class ObjectiveHabits(Habits):
    title = "DPO and GRPO"
    reference: Annotated[
        Literal["auto", "model", "precomputed", "none"],
        Option(
            "Where DPO and GRPO get the reference's log-probabilities. auto is a frozen second model, or under LoRA "
            "the model with its adapters off; none is a loss without a reference, such as ORPO or SimPO."
        ),
    ] = "auto"
    disable_dropout: Annotated[
        bool | None, Option("Turn off all dropout, the adapters' too.", default="true in DPO, false in GRPO")
    ] = None
    kl_beta: Annotated[float, Field(ge=0), Option("GRPO's beta. Above 0 it needs a reference.")] = 0.0
    generations: Annotated[int, Field(ge=2, le=2**16), Option("GRPO's completions for each prompt.")] = 8
    steps_per_generation: Annotated[
        int | None,
        Field(ge=1, le=2**16),
        Option("The micro-batches that GRPO generates at once.", default="those of one optimizer step"),
    ] = None
    iterations: Annotated[int, Field(ge=1, le=2**10), Option("How often GRPO trains on each completion.")] = 1
    vllm: Annotated[
        Literal["off", "colocate", "server"],
        Option("Whether GRPO generates with vLLM, on the training GPUs or on others."),
    ] = "off"
    vllm_memory_share: Annotated[
        float, Field(gt=0, lt=1), Option("The share of each GPU's memory that a colocated vLLM takes.")
    ] = 0.3
    vllm_sleep: Annotated[bool, Option("A colocated vLLM gives its memory back while the model trains.")] = False
    vllm_tensor_parallel: Annotated[
        int, Field(ge=1, le=1024), Option("The GPUs that share one colocated vLLM's copy of the weights.")
    ] = 1
