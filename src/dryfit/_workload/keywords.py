"""The workload's options as keywords, for type checkers. tests/generated.py writes this file."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict


class WorkloadOptions(TypedDict, total=False):
    """The workload's flags as keywords. None means the same as leaving one out."""

    revision: str | None
    mode: Literal["train", "infer", "generate"] | None
    batch: int | None
    seq: int | None
    image: int | None
    images: int | None
    audio: float | None
    input: str | Sequence[str] | None
    new_tokens: int | None
    precision: Literal["fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16", "mixed-fp16", "mixed-bf16"] | None
    optimizer: Literal["adamw", "adamw-fused", "adamw-8bit", "paged-adamw-8bit", "adam", "adafactor", "muon", "sgd", "sgd-momentum", "none"] | None  # fmt: skip  # noqa: E501
    gpu: str | None
    hardware: str | os.PathLike[str] | None
    gpus: int | None
    gpus_per_node: int | None
    network: float | None
    parallel: str | None
    microbatches: int | None
    schedule: Literal["gpipe", "1f1b", "interleaved"] | None
    chunks: int | None
    at: str | Sequence[str] | None
    attention: Literal["eager", "sdpa"] | None
    checkpointing: bool | None
    accumulate: int | None
    channels_last: bool | None
    compile: bool | None
    lora: int | None
    lora_targets: str | Sequence[str] | None
    quant: Literal["nf4", "nf4-double", "int8", "fp8", "gptq", "awq", "q0f16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f32_1"] | None  # fmt: skip  # noqa: E501
    chunked_loss: bool | None
    keep_grads: bool | None
    trainer: Literal["plain", "transformers", "trl", "axolotl", "llamafactory", "torchtitan", "megatron"] | None
    config: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    objective: Literal["sft", "dpo", "grpo"] | None
    habit: str | Sequence[str] | None
    data: str | os.PathLike[str] | None
    tokenizer: str | os.PathLike[str] | None
    mean_seq: int | None
    packing: bool | None
    keep_gathered: bool | None
    sequence_parallel: bool | None
    recompute: str | None
    offload: str | Sequence[str] | None
    fp8: Literal["tensorwise", "rowwise", "mxfp8"] | None
    loss_kernel: Literal["plain", "chunked", "fused-linear", "in-place", "compiled"] | None
    fused_kernels: bool | None
    lora_dropout: float | None
    no_cache: bool | None
