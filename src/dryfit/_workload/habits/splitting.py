"""The habits of tensor, sequence, context and expert parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer

ContextExchange = Literal["ring", "gather", "all-to-all"]
PipelineCuts = Literal["balanced", "even", "even-with-ends"]


@dataclass(frozen=True)
class SplittingHabits(Habits):
    title = "Tensor, context and expert parallelism"
    regather_inputs: Annotated[
        bool, Option("Under sequence parallelism a layer saves its slice of the input, and backward gathers it again.")
    ] = False
    async_tensor_parallel: Annotated[
        bool, Option("The gathers and scatters of sequence parallelism overlap the products beside them.")
    ] = False
    context_exchange: Annotated[
        ContextExchange,
        Option("Context parallelism passes keys and values round a ring, gathers them, or trades tokens for heads."),
    ] = "gather"
    expert_load: Annotated[
        float,
        Field(ge=1, le=1024),
        Option("The tokens that the busiest rank's experts get under expert parallelism, as a multiple of the mean."),
    ] = 1.25
    pipeline_cuts: Annotated[
        PipelineCuts,
        Option(
            "Stages are balanced by time, get equal numbers of blocks, or count the model's two ends as blocks too."
        ),
    ] = "balanced"
    megatron_variant: Annotated[
        Literal["megatron-lm", "nanotron"], Option("The program that --trainer megatron stands for.")
    ] = "megatron-lm"

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        "megatron": {"regather_inputs": True, "context_exchange": "all-to-all", "pipeline_cuts": "even"},
        "torchtitan": {"pipeline_cuts": "even-with-ends"},
    }
    # Its own source gathers again, but the published runs hold as much as if it did not.
    of_nanotron: ClassVar[Mapping[str, Any]] = {"regather_inputs": False, "context_exchange": "ring"}
