"""One running copy of an engine: its GPUs, the formats of its tensors, and its settings."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dryfit._hardware.gpus import Gpu

EngineName = Literal["vllm", "sglang", "trtllm"]
Quant = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]

TITLES: dict[EngineName, str] = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}


class Engine(NamedTuple):
    name: EngineName
    version: tuple[int, int]

    @property
    def release(self) -> str:
        return f"{self.version[0]}.{self.version[1]}"

    @property
    def title(self) -> str:
        return f"{TITLES[self.name]} {self.release}"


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

    def with_settings(self, settings: Settings) -> "Replica":
        return replace(self, settings=settings)
