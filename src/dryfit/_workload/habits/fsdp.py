"""The habits of FSDP and of offloading."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer

_ACCELERATE = {"fsdp_sync_each_batch": False}


@dataclass(frozen=True)
class FsdpHabits(Habits):
    fsdp_version: Annotated[int, Field(ge=1, le=2), Option("1 is FullyShardedDataParallel, and 2 is fully_shard.")] = 2
    fsdp_reduce_fp32: Annotated[bool, Option("FSDP reduces gradients in fp32, whatever it computes in.")] = False
    fsdp_sync_each_batch: Annotated[
        bool, Option("FSDP shards the gradients after every micro-batch. Otherwise they stay whole until the last.")
    ] = True
    fsdp_shards_4bit: Annotated[
        bool, Option("4-bit weights are stored as floats (bnb_4bit_quant_storage), so that FSDP can shard them.")
    ] = True
    fsdp_pin_memory: Annotated[bool, Option("FSDP pins the shards and gradients that it offloads.")] = True
    offloaded_activations: Annotated[
        Literal["all", "checkpoints"],
        Option("What --offload activations moves: all that backward needs, or the inputs of recomputed blocks."),
    ] = "all"
    offload_streams: Annotated[
        bool, Option("Activations are copied on a stream of their own, beside the computation.")
    ] = False

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        "transformers": _ACCELERATE | {"offloaded_activations": "checkpoints"},
        "trl": _ACCELERATE | {"offload_streams": True},
        "axolotl": _ACCELERATE | {"offload_streams": True},
        "llamafactory": _ACCELERATE | {"offloaded_activations": "checkpoints"},
        "torchtitan": {"fsdp_reduce_fp32": True, "offload_streams": True},
        "megatron": {"offload_streams": True},
    }
