"""The habits that decide the dtypes and kernels of forward and backward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer

AdapterDtype = Literal["fp32", "model", "model-if-quantized"]
ChunkedKind = Literal["recomputed", "tiles", "upcast", "sequence"]
Layers = Literal["transformers", "torchtitan", "megatron", "nanotron"]

_TRAINER = {"autocast": True, "kv_cache": False}


@dataclass(frozen=True)
class PassHabits(Habits):
    title = "Dtypes and kernels"
    autocast: Annotated[bool, Option("16-bit weights run under autocast too, as with Trainer's bf16.")] = False
    adapter_dtype: Annotated[AdapterDtype, Option("The dtype of LoRA's adapters.")] = "fp32"
    kbit_upcast: Annotated[
        bool, Option("What is not quantized becomes fp32, as in peft's prepare_model_for_kbit_training.")
    ] = False
    quantized_experts: Annotated[
        bool, Option("bitsandbytes quantizes stacked experts too, as it did when transformers 4 made each a module.")
    ] = False
    reentrant: Annotated[bool, Option("Checkpointing is torch's reentrant kind.")] = False
    kv_cache: Annotated[bool, Option("A model that fills a key-value cache by default does so in training.")] = True
    layers: Annotated[Layers, Option("Whose code the norms, rotary embeddings and attention follow.")] = "transformers"
    chunked_kind: Annotated[ChunkedKind, Option("Which loss --loss-kernel chunked means.")] = "recomputed"
    loss_chunks: Annotated[int, Field(ge=1, le=1024), Option("The chunks of the upcast and sequence losses.")] = 8
    cut_cross_entropy: Annotated[
        bool, Option("--loss-kernel fused-linear means cut cross-entropy, and not Liger's kernel.")
    ] = False
    fused_norms: Annotated[bool, Option("--fused-kernels includes the norms.")] = True
    fused_rotary: Annotated[bool, Option("--fused-kernels includes rotary embeddings.")] = True
    fused_activations: Annotated[bool, Option("--fused-kernels includes gated activations.")] = True
    fused_lora: Annotated[bool, Option("A block's projections and their adapters run as axolotl's kernels.")] = False

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        "transformers": _TRAINER,
        "trl": _TRAINER | {"adapter_dtype": "model-if-quantized", "chunked_kind": "tiles"},
        "axolotl": _TRAINER | {"chunked_kind": "upcast", "fused_lora": True},
        "llamafactory": _TRAINER | {"reentrant": True},
        "torchtitan": {"kv_cache": False, "layers": "torchtitan", "adapter_dtype": "model", "chunked_kind": "tiles"},
        "megatron": {"kv_cache": False, "layers": "megatron", "adapter_dtype": "model"},
    }
    of_nanotron: ClassVar[Mapping[str, Any]] = {"layers": "nanotron", "fused_activations": False}
