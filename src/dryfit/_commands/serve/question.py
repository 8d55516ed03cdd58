"""What `serve` is asked: a load, the limits that it must be served within, and what may be chosen."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dryfit._commands.serve.rentals import Rental, holds
from dryfit._commands.serve.splits import Splitting
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._serving.formats import with_default_cache
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.predict import Prediction, Server
from dryfit._serving.replica import Engine, Quant, Replica, Settings
from dryfit._serving.scheduling.load import Load

MAX_REPLICAS = 10_000
BRIEF_WAIT_SECONDS = 10


class Limits(NamedTuple):
    """What a deployment must keep. It must also sustain the rate."""

    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    with_margin: bool = False  # at the slow end of the ranges
    without_queue: bool = False  # the requests of all users run at once, or else wait only briefly

    @property
    def has_latency(self) -> bool:
        return bool(self.ttft_seconds or self.tpot_seconds)

    def usage(self, prediction: Prediction) -> float:
        """Return the largest share of a limit that a prediction takes. Above 1 it misses that limit."""
        outcome = prediction.outcome
        if not outcome.is_sustained:
            return math.inf
        usage = self.usage_by(outcome.ttft_seconds, outcome.tpot_seconds)
        if self.without_queue and (users := prediction.load.concurrency or 0) > prediction.server.most_running:
            usage = max(usage, min(users / prediction.server.most_running, outcome.ttft_seconds / BRIEF_WAIT_SECONDS))
        if self.with_margin and usage <= 1:
            slow = self.usage_by(prediction.ttft_range.high, prediction.tpot_range.high)
            return slow if prediction.is_safely_sustained else math.inf
        return usage

    def usage_by(self, ttft_seconds: float, tpot_seconds: float) -> float:
        pairs = ((ttft_seconds, self.ttft_seconds), (tpot_seconds, self.tpot_seconds))
        return max((seconds / limit for seconds, limit in pairs if limit), default=0.0)

    def for_means_on(self, server: Server) -> "Limits":
        """Return the limits that the means must keep, if the slow ends of their ranges must keep these."""
        if not self.with_margin:
            return self
        spreads, (ttft_seconds, tpot_seconds, *_) = server.spreads, self
        return Limits(ttft_seconds and ttft_seconds / spreads.ttft, tpot_seconds and tpot_seconds / spreads.tpot)

    def are_met_by(self, prediction: Prediction) -> bool:
        return self.usage(prediction) <= 1


class Card(NamedTuple):
    gpu: Gpu
    offers: Sequence[Offer]  # none, if it is one's own


class Candidate(NamedTuple):
    """Replicas on their machines. `prediction` is of the busiest one."""

    prediction: Prediction
    replicas: int
    rental: Rental

    @property
    def replica(self) -> Replica:
        return self.prediction.server.replica


@dataclass(frozen=True)
class Question:
    """`dtype` is None for the checkpoint's own, and `settings` holds those that are pinned."""

    model: ServedModel
    load: Load
    limits: Limits
    cards: Mapping[str, Card]
    splitting: Splitting
    engine: Engine
    names_card: bool = False
    settings: Settings = Settings()  # noqa: RUF009  (a named tuple cannot change)
    dtype: str | None = None
    quant: Quant | None = None
    has_fp8_cache: bool | None = None  # None leaves it to the engine

    @property
    def is_pinned(self) -> bool:
        """Whether the card and its count are given."""
        return self.names_card and self.splitting.gpus is not None

    @property
    def has_load(self) -> bool:
        return bool(self.load.concurrency or self.load.rate)

    @property
    def most_replicas(self) -> int:
        return min(filter(None, (self.load.concurrency, self.load.requests, MAX_REPLICAS)))

    def set_ups(self) -> Iterator[Replica]:
        """Yield each card with each split, with only the pinned settings."""
        splits = self.splitting.splits(has_experts=any(layer.experts for layer in self.model.layers))
        for gpu, offers in self.cards.values():
            for split in splits:
                if self.is_pinned or not offers or any(holds(offer, split.gpus) for offer in offers):
                    formats = (self._dtype_on(gpu), self.quant, bool(self.has_fp8_cache))
                    replica = Replica(self.engine, gpu, *split, *formats, self.settings)
                    yield with_default_cache(self.model, replica)[0] if self.has_fp8_cache is None else replica

    def _dtype_on(self, gpu: Gpu) -> str:
        """Left to themselves, engines run a checkpoint in 16 bits, and in fp16 on a card that has no bf16."""
        if self.dtype:
            return self.dtype
        return "float16" if self.model.dtype == "float16" or not gpu.bf16_tflops else "bfloat16"

    def busy_replicas(self, candidate: Candidate) -> float:
        """Return how many of the busiest replica all of them amount to, since users may not divide evenly."""
        users, share = self.load.concurrency, candidate.prediction.load.concurrency
        return users / share if users and share and not self.load.rate else candidate.replicas

    def cost(self, candidate: Candidate) -> float:
        """Return what is minimized: the cost of an hour for a given load, and else that of a token."""
        if self.has_load:
            return candidate.rental.cost
        return candidate.rental.cost / candidate.replicas / candidate.prediction.outcome.output_tokens_per_second
