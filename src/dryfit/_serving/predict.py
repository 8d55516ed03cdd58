"""The one way to a figure about serving: it joins the cache's capacity, the time of steps and the scheduler."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from dryfit._serving.capacity.capacity import Capacity, capacity_of
from dryfit._serving.capacity.pools import requests_held
from dryfit._serving.capacity.starting import startable
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import MAX_RATE, Load
from dryfit._serving.scheduling.outcome import Outcome
from dryfit._serving.scheduling.policy import policy_of
from dryfit._serving.scheduling.simulate import simulate, simulate_trial
from dryfit._serving.step import StepTimes
from dryfit._serving.timing.ranges import Spreads, spreads
from dryfit._serving.timing.step_times import step_times


class Range(NamedTuple):
    low: float
    high: float


class Server:
    """A replica that has started for requests of a load's lengths. It raises a DryfitError if it would not.

    `replica` has the settings that its command must give, and `running` has all that the engine then runs with.
    """

    def __init__(self, model: ServedModel, replica: Replica, load: Load) -> None:
        self.model = model
        self.replica = startable(model, replica, load.longest_request_tokens, load.longest_prompt_tokens)
        request_tokens = round(load.mean_prompt_tokens + load.mean_answer_tokens)
        self.capacity: Capacity = capacity_of(model, self.replica, request_tokens)
        self.held_requests = self.capacity.max_concurrency  # whole ones, with a shared prefix stored once
        if load.shared_prefix_tokens and policy_of(self.replica, self.capacity.pool, load).caches_prefixes:
            prefix_tokens = min(load.shared_prefix_tokens, int(load.mean_prompt_tokens) - 1)
            self.held_requests = int(requests_held(self.capacity.pool, request_tokens, prefix_tokens))
        self.running = self.replica.with_settings(self.capacity.settings)
        self._predictions: dict[tuple[object, ...], Prediction] = {}

    @cached_property
    def times(self) -> StepTimes:
        return step_times(self.model, self.running)

    @cached_property
    def spreads(self) -> Spreads:
        return spreads(self.model, self.running)

    @property
    def most_running(self) -> int:
        """How many whole requests it runs at once."""
        return max(min(self.held_requests, self.running.settings.max_seqs or 1), 1)

    def under(self, load: Load) -> "Prediction":
        """Predict a load whose lengths are those that the server was started for."""
        key = (load.concurrency, load.rate, load.requests)
        if key not in self._predictions:
            outcome = simulate(load, self.running, self.capacity.pool, self.times)
            self._predictions[key] = Prediction(self, load, outcome)
        return self._predictions[key]

    def trial(self, load: Load, requests: int) -> Outcome:
        """Run a load's first arrivals. It prunes a search, and is never shown."""
        return simulate_trial(load, self.running, self.capacity.pool, self.times, requests)


@dataclass(frozen=True)
class Prediction:
    """How one replica bears a load, with the ranges of its means."""

    server: Server
    load: Load
    outcome: Outcome

    @property
    def ttft_range(self) -> Range:
        return self._latency_range(self.outcome.ttft_seconds, self.server.spreads.ttft, self._slow.ttft_seconds)

    @property
    def tpot_range(self) -> Range:
        return self._latency_range(self.outcome.tpot_seconds, self.server.spreads.tpot, self._slow.tpot_seconds)

    @property
    def throughput_range(self) -> Range:
        central, spread = self.outcome.output_tokens_per_second, self.server.spreads.throughput
        if self.load.rate and self.outcome.is_sustained:  # then the arrivals set it, for as long as it keeps up
            return Range(central if self.is_safely_sustained else central / spread, central)
        return Range(central / spread, central * spread)

    @property
    def is_safely_sustained(self) -> bool:
        return self.outcome.is_sustained and self._slow.is_sustained

    def _latency_range(self, central: float, spread: float, slow: float) -> Range:
        queued = slow * self.server.spreads.throughput if self.load.rate else 0
        return Range(central / spread, max(central * spread, queued))

    @property
    def _slow(self) -> Outcome:
        """The outcome if steps are as slow as their range allows, on a clock that is slowed as much.

        On that clock only the arrivals are faster. Near the greatest rate, the queue grows by far more than the steps.
        """
        if not self.load.rate or not self.outcome.is_sustained:
            return self.outcome
        rate = min(self.load.rate * self.server.spreads.throughput, MAX_RATE)
        return self.server.under(replace(self.load, rate=rate)).outcome
