"""One running copy of an engine: its GPUs, the formats of its tensors, and its settings."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from dryfit._hardware.gpus import Gpu

EngineName = Literal["vllm", "sglang", "trtllm"]
Quant = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]


class Engine(NamedTuple):
    name: EngineName
    version: tuple[int, int]


class Settings(NamedTuple):
    """An engine's limits. None leaves one to the engine."""

    max_model_len: int | None = None
    max_batched_tokens: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None  # as this engine means it


@dataclass(frozen=True)
class Replica:
    engine: Engine
    gpu: Gpu
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1  # divides `tensor`, and adds no GPUs
    dtype: str = "bfloat16"  # of activations, and of weights that are not quantized
    quant: Quant | None = None
    has_fp8_cache: bool = False
    settings: Settings = Settings()  # noqa: RUF009  (a named tuple cannot change)

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline
