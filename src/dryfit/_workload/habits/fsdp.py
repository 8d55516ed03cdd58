"""The habits of FSDP and of offloading."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer, Workload

if TYPE_CHECKING:
    from dryfit._workload.mesh import Mesh

_ACCELERATE = {"fsdp_sync_each_batch": False, "fsdp_whole_in_pipelines": True, "fsdp_loads_on_gpu": True}


@dataclass(frozen=True)
class FsdpHabits(Habits):
    title = "FSDP and offload"
    fsdp_version: Annotated[int, Field(ge=1, le=2), Option("1 is FullyShardedDataParallel, and 2 is fully_shard.")] = 2
    fsdp_inside_checkpoints: Annotated[
        bool,
        Option(
            "Reentrant checkpoints wrap FSDP1's units, as before transformers 4.52. With adapters, each block's input "
            "and its gradient then stay until backward ends."
        ),
    ] = False
    fsdp_reduce_fp32: Annotated[bool, Option("FSDP reduces gradients in fp32, whatever it computes in.")] = False
    fsdp_sync_each_batch: Annotated[
        bool, Option("FSDP shards the gradients after every micro-batch. Otherwise they stay whole until the last.")
    ] = True
    fsdp_whole_in_pipelines: Annotated[
        bool, Option("A pipeline's stage gathers its weights and reduces its gradients once a step, as torch's does.")
    ] = False
    fsdp_frozen_fp32: Annotated[bool, Option("Under mixed-*, the shards of frozen weights are fp32 too.")] = False
    fsdp_shards_4bit: Annotated[
        bool, Option("4-bit weights are stored as floats (bnb_4bit_quant_storage), so that FSDP can shard them.")
    ] = True
    fsdp_loads_on_gpu: Annotated[
        bool, Option("A quantized model is loaded whole on each GPU before FSDP shards it, as transformers does.")
    ] = False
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
        "axolotl": _ACCELERATE | {"offload_streams": True, "fsdp_loads_on_gpu": False},
        "llamafactory": _ACCELERATE | {"offloaded_activations": "checkpoints"},
        "torchtitan": dict.fromkeys(
            ("fsdp_reduce_fp32", "fsdp_whole_in_pipelines", "fsdp_frozen_fp32", "offload_streams"), True
        ),
        "megatron": {"offload_streams": True},
    }


def exchanges_once_a_step(workload: Workload, mesh: "Mesh") -> bool:
    """Return whether FSDP runs in a pipeline that keeps its weights and gradients whole for all micro-batches."""
    return mesh.sharding == "fsdp" and mesh.pipeline > 1 and FsdpHabits.of(workload).fsdp_whole_in_pipelines
