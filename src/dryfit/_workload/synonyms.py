"""The names that trainers use for an option's values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class Synonyms:
    """Other names for an option's values. Case and the difference between - and _ do not matter.

    `same` maps each value to the names that mean it. `near` maps names that are refused to the advice for them.
    Several names are separated by spaces.
    """

    same: Mapping[str, str]
    near: Mapping[str, str] = field(default_factory=dict)

    def canonical(self, value: Any, choices: Iterable[str]) -> Any:
        """Return the value with each synonym replaced. A value may list several names, with commas or degrees."""
        if isinstance(value, list | tuple):
            return [self.canonical(item, choices) for item in value]
        is_dtype = type(value).__module__ == "torch"
        if not (isinstance(value, str) or is_dtype):
            return value
        known = {_key(choice): choice for choice in choices} | self._values
        return re.sub(r"[^,=\s]+", lambda name: known.get(_key(name[0]), name[0]), str(value))

    def advice(self, value: Any) -> str | None:
        """Return what to use instead, if the value is only near one that dryfit has."""
        used = set(map(_key, re.split(r"[,=\s]", value))) if isinstance(value, str) else set()
        return next((text for names, text in self.near.items() if used & set(map(_key, names.split()))), None)

    @cached_property
    def _values(self) -> dict[str, str]:
        return {_key(name): value for value, names in self.same.items() for name in (value, *names.split())}


def _key(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("torch.")


MODES = Synonyms({"train": "training", "infer": "inference", "generate": "generation"})
PRECISIONS = Synonyms(
    {
        "fp32": "float32 32-true",
        "amp-fp16": "16-mixed fp16-mixed",
        "amp-bf16": "bf16-mixed",
        "fp16": "float16 16-true",
        "bf16": "bfloat16 bf16-true pure_bf16",
    },
    near={
        "16 half": "it may mean fp32 weights under autocast or 16-bit weights. Use amp-fp16 or fp16",
        "amp mixed": "it names no dtype. Use amp-bf16 or amp-fp16",
    },
)
OPTIMIZERS = Synonyms(
    {
        "adamw": "adamw_torch",
        "adamw-fused": "adamw_torch_fused fused_adam FusedAdam",
        "adamw-8bit": "adamw_bnb_8bit adamw_8bit AdamW8bit",
        "paged-adamw-8bit": "PagedAdamW8bit",
    },
    near={
        "paged_adamw_32bit": "its state can move to the host. The nearest is adamw-fused, which keeps it on the GPU",
        "adamw_torch_8bit adamw_torch_4bit": "torchao's state has another layout. The nearest is adamw-8bit",
        "lion_8bit paged_lion_8bit": "it has one moment where Adam has two. adamw-8bit takes more, and so is safe",
        "lion lion_32bit paged_lion_32bit": "it has one moment, as sgd-momentum has, which is the nearest",
        "adamw_apex_fused adamw_anyprecision": "its buffers are not torch's. The nearest is adamw-fused",
    },
)
ATTENTIONS = Synonyms(
    {"sdpa": "flash_attention_2 flash fa2"},  # sdpa runs FlashAttention-2 wherever that library can run
    near={"flash_attention_3 flash_attention_4 fa3 flex_attention xformers": "its kernels differ. The nearest is sdpa"},
)
QUANTS = Synonyms(
    {"nf4": "4bit bnb-4bit load_in_4bit", "int8": "8bit bnb-8bit load_in_8bit"},
    near={
        "int4": "that could be gptq or awq, whose buffers differ",
        "fp4": "that could be one of several formats. bitsandbytes' takes as much room as nf4",
    },
)
LORA_TARGETS = Synonyms({"all-linear": "all_linear"})
PARALLEL_KINDS = Synonyms(
    {
        "fsdp": "fsdp2 full_shard",
        "zero1": "zero-1 deepspeed_stage_1",
        "zero2": "zero-2 deepspeed_stage_2",
        "zero3": "zero-3 deepspeed_stage_3",
        "tensor": "tp",
        "context": "cp",
        "expert": "ep",
        "pipeline": "pp",
    },
    near={"shard_grad_op": "it keeps the weights gathered through a step. Use fsdp with --keep-gathered"},
)
TRAINERS = Synonyms({"transformers": "hf trainer", "llamafactory": "llama-factory", "megatron": "megatron-lm"})

OFFLOADS = Synonyms({"weights": "params parameters", "optimizer": "optim", "activations": "activation"})

SCHEDULES = Synonyms({"interleaved": "Interleaved1F1B"})
