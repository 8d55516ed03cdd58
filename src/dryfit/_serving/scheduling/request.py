"""One request, and what has become of it."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    answer_tokens: int
    allowed_tokens: int  # of the answer; all that an engine knows of its length
    sent_seconds: float = 0.0
    admitted_seconds: float = 0.0  # the first time
    first_token_seconds: float = 0.0
    finished_seconds: float = 0.0
    running_seconds: float = 0.0  # for which it held cache
    preemptions: int = 0

    # While it decodes, its lane counts for it, and these two stay as they were when it joined.
    generated_tokens: int = 0
    computed_tokens: int = 0
    lane: int | None = None
    joined_at_step: int = 0
    ticket: int = 0  # of its latest admission; 0 while it is not running

    held_blocks: int = 0  # its own, when it was last counted
    shared_blocks: int = 0  # of the common prefix
    left_blocks: int = 0  # that it left in the prefix cache when it was preempted
    evicted_from: int = 0  # the count of blocks ever taken at which those begin to be overwritten

    @property
    def known_tokens(self) -> int:
        """What a prefill computes: after a preemption, the answer so far too."""
        return self.prompt_tokens + self.generated_tokens
