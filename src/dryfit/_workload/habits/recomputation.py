"""The habits that decide what backward recomputes, what is compiled, and how fp8 runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer

SelectivePolicy = Literal["products", "alternate-products", "attention", "modules"]
MEGATRON_MODULES = ("core_attn", "mlp", "moe", "moe_act", "shared_experts", "layernorm", "mla_up_proj")
_MODULE = f"({'|'.join(MEGATRON_MODULES)})"


@dataclass(frozen=True)
class RecomputationHabits(Habits):
    title = "Recomputation, compile and fp8"
    selective_policy: Annotated[
        SelectivePolicy,
        Option(
            "What --recompute selective keeps: the outputs of attention and all matrix products, of attention and "
            "every other product, or of attention alone; or all that lies outside recompute_modules."
        ),
    ] = "products"
    recompute_modules: Annotated[
        str,
        Field(pattern=rf"^{_MODULE}(,{_MODULE})*$"),
        Option(f"What the policy `modules` recomputes, named with commas: {', '.join(MEGATRON_MODULES)}."),
    ] = "core_attn"
    recomputed_block: Annotated[
        Literal["first", "last"], Option("Which of each N blocks --recompute every=N recomputes.")
    ] = "first"
    compile_scope: Annotated[
        Literal["model", "blocks"], Option("Whether --compile takes the whole model, or each block by itself.")
    ] = "model"
    fp8_library: Annotated[Literal["torchao", "transformer-engine"], Option("Whose layers run --fp8.")] = "torchao"
    fp8_all_gather: Annotated[bool, Option("FSDP gathers weights in fp8, under --fp8 tensorwise.")] = False

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        "axolotl": {"selective_policy": "attention"},
        "torchtitan": {"selective_policy": "alternate-products", "recomputed_block": "last", "compile_scope": "blocks"},
        "megatron": {"selective_policy": "modules", "fp8_library": "transformer-engine"},
    }
