"""The habits of gradients and the optimizer's step, DeepSpeed's settings among them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer


def _as_number(value: object) -> object:
    """DeepSpeed's files write whole numbers as 5e8."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


Elements = Annotated[int, Field(ge=0, le=10**15)]
_Scientific = BeforeValidator(_as_number)
DEEPSPEED_HABITS = frozenset(
    {"reduce_bucket_size", "overlap_comm", "contiguous_gradients", "round_robin_gradients", "sub_group_size"}
    | {"prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance"}
)
MEGATRON_HABITS = frozenset({"gradient_accumulation_fusion", "overlap_grad_reduce"})
_ON_TRAINER = {"clips_gradients": True, "embedding_state_32bit": True}


@dataclass(frozen=True)
class UpdateHabits(Habits):
    """DeepSpeed's sizes count elements, and have its names and defaults. `auto` is what Trainer fills in."""

    title = "Gradients and the optimizer"
    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        **dict.fromkeys(("transformers", "trl", "axolotl", "llamafactory"), _ON_TRAINER),
        **{key: {"clips_gradients": True} for key in ("torchtitan", "megatron")},
    }
    of_nanotron: ClassVar[Mapping[str, Any]] = {"gradient_accumulation_fusion": False}

    clips_gradients: Annotated[bool, Option("Gradients are clipped by their norm before each update.")] = False
    embedding_state_32bit: Annotated[bool, Option("8-bit Adam keeps the state of embeddings in 32 bits.")] = False
    ddp_bucket_cap_mb: Annotated[float, Field(gt=0, le=2**20), Option("The MiB in one of DDP's buckets.")] = 25

    reduce_bucket_size: Annotated[
        Elements | Literal["auto"], _Scientific, Option("DeepSpeed: elements of gradients reduced at once.")
    ] = 500_000_000
    overlap_comm: Annotated[
        bool | None, Option("DeepSpeed: gradients are reduced beside backward.", default="in stage 3")
    ] = None
    contiguous_gradients: Annotated[bool, Option("DeepSpeed: gradients are copied into a standing bucket.")] = True
    round_robin_gradients: Annotated[
        bool, Option("ZeRO-1 and 2: all ranks own a part of each bucket, and so offload gradients at the same time.")
    ] = False
    sub_group_size: Annotated[Elements, _Scientific, Option("ZeRO-3: elements updated at once.")] = 10**9
    prefetch_bucket_size: Annotated[
        Elements | Literal["auto"], _Scientific, Option("ZeRO-3: elements gathered ahead of their use.")
    ] = 50_000_000
    param_persistence_threshold: Annotated[
        Elements | Literal["auto"], _Scientific, Option("ZeRO-3: tensors of at most so many elements stay gathered.")
    ] = 100_000
    max_live_parameters: Annotated[
        Elements, _Scientific, Option("ZeRO-3: nothing is prefetched while so many elements are gathered.")
    ] = 10**9
    max_reuse_distance: Annotated[
        Elements, _Scientific, Option("ZeRO-3: a weight stays gathered if it is used again within so many elements.")
    ] = 10**9

    gradient_accumulation_fusion: Annotated[
        bool, Option("Megatron: linear layers add their weights' gradients straight to the fp32 buffer.")
    ] = True
    overlap_grad_reduce: Annotated[bool, Option("Megatron: gradients are reduced beside the last backward.")] = False
