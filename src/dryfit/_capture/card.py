"""The card that a run is traced for, and which other cards the trace also holds for."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar

from dryfit._capture.log import Log
from dryfit._hardware.gpus import KERNEL_FAMILIES, Gpu
from dryfit._ir.trace import KernelChoice

Answer = TypeVar("Answer", bound=Hashable)


class Card:
    def __init__(self, gpu: Gpu, log: Log, *, fused_attention: bool = True) -> None:
        self.log = log
        self.fused_attention = fused_attention
        self._gpu = gpu
        self._same_on = self._alike_on = tuple(KERNEL_FAMILIES)
        self._bandwidth_gbs: float | None = None

    def choose(
        self, rule: Callable[[int], Answer], gist: Callable[[Answer], Hashable] = lambda answer: answer
    ) -> Answer:
        """Applies a rule of the compute capability, and notes which families would have answered otherwise."""
        answers = {family: rule(capability) for family, capability in KERNEL_FAMILIES.items()}
        answer = answers[self._gpu.kernel_family]
        self._same_on = tuple(family for family in self._same_on if answers[family] == answer)
        self._alike_on = tuple(family for family in self._alike_on if gist(answers[family]) == gist(answer))
        return answer

    def bandwidth_gbs(self) -> float:
        self._bandwidth_gbs = self._gpu.bandwidth_gbs
        return self._bandwidth_gbs

    def kernel_choice(self) -> KernelChoice:
        return KernelChoice(self._gpu.kernel_family, self._same_on, self._alike_on, self._bandwidth_gbs)


CARD: ContextVar[Card] = ContextVar("card")
