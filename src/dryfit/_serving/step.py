"""What a scheduler asks of the time model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Chunk(NamedTuple):
    """The part of one prompt that a step computes."""

    tokens: int
    cached_tokens: int  # before it


class StepTimes(Protocol):
    def step_seconds(self, decodes: int, mean_context_tokens: float, chunks: Sequence[Chunk] = ()) -> float:
        """Return the time from one step's start to the next one's, with the engine's own overheads.

        Under pipeline parallelism it is the slowest stage's time, and a step passes through every stage.
        """

    def admission_seconds(self, prompt_tokens: int) -> float:
        """Return what a request's first token waits for outside the steps: HTTP, tokenizing and streaming."""
