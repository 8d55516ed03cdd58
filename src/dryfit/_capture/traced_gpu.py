"""The GPU that a run is traced for, and the record of which other GPUs would choose the same kernels."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

from dryfit._capture.log import Log
from dryfit._hardware.gpus import KERNEL_FAMILIES, Gpu
from dryfit._ir.trace import KernelChoice

Answer = TypeVar("Answer", bound=Hashable)


class TracedGpu:
    def __init__(
        self,
        gpu: Gpu,
        log: Log,
        *,
        fused_attention: bool = True,
        is_compiled: bool = False,
        has_transformer_engine: bool = False,
    ) -> None:
        self.log = log
        self.fused_attention = fused_attention
        self.is_compiled = is_compiled  # whether the real run has all of its code under torch.compile
        self.has_transformer_engine = has_transformer_engine  # it calls cuDNN for more shapes than torch does
        self.called_sdpa = False
        self.attention_backends: dict[Hashable, Any] = {}  # as chosen so far, by call
        self._gpu = gpu
        self._same_on = self._alike_on = tuple(KERNEL_FAMILIES)
        self._bandwidth_gbs: float | None = None

    def choose(
        self, rule: Callable[[int], Answer], category: Callable[[Answer], Hashable] = lambda answer: answer
    ) -> Answer:
        """Apply a rule to this GPU's compute capability, and note which families would have answered otherwise.

        Families whose answers differ but share a `category` count as alike.
        """
        answers = {family: rule(capability) for family, capability in KERNEL_FAMILIES.items()}
        answer = answers[self._gpu.kernel_family]
        self._same_on = tuple(family for family in self._same_on if answers[family] == answer)
        self._alike_on = tuple(family for family in self._alike_on if category(answers[family]) == category(answer))
        return answer

    def bandwidth_gbs(self) -> float:
        """Return the memory bandwidth, and note that the trace now depends on it."""
        self._bandwidth_gbs = self._gpu.bandwidth_gbs
        return self._bandwidth_gbs

    def hold_for_this_gpu_only(self) -> None:
        """Note that the model's own code asked which GPU it has, so that any other may run other ops."""
        self.choose(lambda capability: capability)
        self.bandwidth_gbs()

    def kernel_choice(self) -> KernelChoice:
        return KernelChoice(self._gpu.kernel_family, self._same_on, self._alike_on, self._bandwidth_gbs)


TRACED_GPU: ContextVar[TracedGpu] = ContextVar("traced_gpu")
