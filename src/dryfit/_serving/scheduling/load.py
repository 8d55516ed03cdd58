"""The requests that a server gets: how long they are, and when they come."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from dryfit._base.errors import WorkloadError

MAX_USERS = 1_000_000
MAX_REQUESTS = 1_000_000_000
MAX_RATE = 1_000_000
MAX_REQUEST_TOKENS = 2**24


class Lengths(NamedTuple):
    prompt_tokens: int
    answer_tokens: int


@dataclass(frozen=True)
class Load:
    """With neither `concurrency` nor `rate`, the engine is kept full. With both, arrivals wait for a free user."""

    lengths: tuple[Lengths, ...]  # one for all requests, or those that each is drawn from
    shared_prefix_tokens: int = 0  # of the prompt
    concurrency: int | None = None  # users who each wait for their answer, and then ask again
    rate: float | None = None  # Poisson arrivals a second
    requests: int | None = None  # in all; None is a server that has been running for long
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, most in (
            ("--concurrency", self.concurrency, MAX_USERS),
            ("--requests", self.requests, MAX_REQUESTS),
            ("--rate", self.rate, MAX_RATE),
        ):
            if value is not None and not 0 < value <= most:
                raise WorkloadError(f"{flag} is {value:,}. Give a number above 0 and up to {most:,}.")
        if min(map(min, self.lengths), default=0) < 1:
            raise WorkloadError("A request needs a prompt and an answer. Give --seq and --new-tokens of 1 or more.")
        if self.longest_request_tokens > MAX_REQUEST_TOKENS:
            raise WorkloadError(
                f"A request has {self.longest_request_tokens:,} tokens, and the limit is {MAX_REQUEST_TOKENS:,}. "
                "Lower --seq or --new-tokens."
            )
        if not 0 <= self.shared_prefix_tokens <= self.longest_prompt_tokens:
            raise WorkloadError(
                f"--shared-prefix is {self.shared_prefix_tokens:,}, and is a part of the prompt. "
                f"Give 0 to {self.longest_prompt_tokens:,}, or a longer prompt."
            )

    @cached_property
    def mean_prompt_tokens(self) -> float:
        return sum(prompt for prompt, _ in self.lengths) / len(self.lengths)

    @cached_property
    def mean_answer_tokens(self) -> float:
        return sum(answer for _, answer in self.lengths) / len(self.lengths)

    @cached_property
    def running_lengths(self) -> tuple[float, float]:
        """The mean prompt and answer of the requests in a step, among which long answers stay longer."""
        total = sum(answer for _, answer in self.lengths)
        prompts = sum(prompt * answer for prompt, answer in self.lengths)
        return prompts / total, sum(answer * answer for _, answer in self.lengths) / total

    @cached_property
    def longest_prompt_tokens(self) -> int:
        return max(prompt for prompt, _ in self.lengths)

    @cached_property
    def longest_request_tokens(self) -> int:
        return max(map(sum, self.lengths))

    @cached_property
    def lengths_by_size(self) -> list[Lengths]:
        return sorted(self.lengths, key=sum)

    def on_one_of(self, replicas: int) -> Self:
        """Return the share of the busiest of so many replicas, behind a balancer that deals requests evenly."""
        if replicas == 1:
            return self
        return replace(
            self,
            concurrency=self.concurrency and math.ceil(self.concurrency / replicas),
            rate=self.rate and self.rate / replicas,
            requests=self.requests and math.ceil(self.requests / replicas),
        )
