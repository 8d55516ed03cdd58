"""One replica under one load: how many requests it can run at once, and a run of its engine."""

import math
from collections.abc import Iterator, Sequence

from dryfit._base.errors import WorkloadError
from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.scheduling.blocks import Footprint
from dryfit._serving.scheduling.clients import Clients
from dryfit._serving.scheduling.engine_loop import EngineLoop
from dryfit._serving.scheduling.load import Lengths, Load
from dryfit._serving.scheduling.outcome import Steps
from dryfit._serving.scheduling.policy import Policy
from dryfit._serving.scheduling.request import Request
from dryfit._serving.scheduling.scheduler import Scheduler
from dryfit._serving.step import Chunk, StepTimes

MAX_SIMULATED_USERS = 50_000
MAX_STEPS_OF_A_PROMPT = 4096


class Server:
    def __init__(
        self, load: Load, policy: Policy, pool: CachePool, times: StepTimes, record: list[Steps] | None = None
    ) -> None:
        self.load, self.policy, self.pool, self.times, self.record = load, policy, pool, times, record
        self._footprint = footprint = Footprint(pool)
        prefix_tokens = load.shared_prefix_tokens if policy.caches_prefixes else 0
        whole_blocks = min(prefix_tokens, int(load.mean_prompt_tokens) - 1) // pool.block_tokens
        self._cached_tokens = whole_blocks * pool.block_tokens
        self._prefix_blocks = whole_blocks * footprint.full_groups
        longest = load.longest_request_tokens
        self._peak_blocks = footprint.blocks(longest, min(longest, policy.step_tokens))
        if prefix_tokens and len(load.lengths) > 1:  # the prefix stays, even beside a request with a shorter prompt
            unused_tokens = max(prefix_tokens - min(load.lengths).prompt_tokens, 0)
            self._peak_blocks += -(-unused_tokens // pool.block_tokens) * footprint.full_groups
        if load.longest_prompt_tokens > MAX_STEPS_OF_A_PROMPT * policy.step_tokens:
            raise WorkloadError(
                f"A prompt of {load.longest_prompt_tokens:,} tokens would take over {MAX_STEPS_OF_A_PROMPT:,} steps of "
                f"{policy.step_tokens:,}, which is the most that is simulated. Raise --max-batched-tokens."
            )
        if self._peak_blocks > pool.blocks:
            raise WorkloadError(
                f"A request of {longest:,} tokens needs {self._peak_blocks:,} blocks of cache, and there are "
                f"{pool.blocks:,}. Shorten it, or use more memory."
            )

    def run(
        self, due: Iterator[tuple[float, Lengths]], users: int | None, awaited: int, first_shares: Sequence[float] = ()
    ) -> list[Request]:
        """Run until the first `awaited` requests are answered, and return them."""
        most_running = min(users or math.inf, self.policy.max_running)
        if (users or 0) > MAX_SIMULATED_USERS or awaited > 10 * MAX_SIMULATED_USERS:
            raise WorkloadError(
                f"One replica would hold tens of thousands of requests, and {MAX_SIMULATED_USERS:,} is the most "
                "that is simulated. Lower --max-seqs."
            )
        has_room = (most_running + 1) * self._peak_blocks <= self.pool.blocks
        scheduler = Scheduler(self.policy, self.pool, self.load.shared_prefix_tokens, has_room_for_all=has_room)
        clients = Clients(due, users, awaited, self.times.admission_seconds, first_shares)
        EngineLoop(scheduler, clients, self.times, self.record).run()
        return clients.sent[:awaited]

    def admission_seconds(self, request: Request) -> float:
        return self.times.admission_seconds(request.prompt_tokens)

    def most_running(self, *, when_grown: bool = False) -> int:
        """Return about how many requests run at once under a long queue: as they are admitted, or half answered."""
        load, policy = self.load, self.policy
        prompt, answer = load.running_lengths if when_grown else (load.mean_prompt_tokens, load.mean_answer_tokens)
        tokens = prompt + (answer if policy.admission == "answer" else answer / 2 if when_grown else 0)
        own_blocks = self._footprint.blocks(math.ceil(tokens)) - self._prefix_blocks
        most = min(policy.max_running, (self.pool.blocks - self._prefix_blocks) / max(own_blocks, 1))
        if policy.mixes_prefill_and_decode:  # each step starts only so many, and each stays for its answer
            computed_tokens = load.mean_prompt_tokens - self._cached_tokens + load.mean_answer_tokens - 1
            steps = load.mean_answer_tokens * policy.stages + policy.steps_in_flight
            most = min(most, policy.step_tokens / computed_tokens * steps + 1)
        return max(int(most), 1)

    def queue_filling_users(self, *, counts_preempted: bool) -> int:
        """Return enough users to keep the queue from running dry, and perhaps to hold all requests that have begun."""
        running, admitted = self.most_running(when_grown=True), self.most_running()
        is_even = len(self.load.lengths) == 1  # or else the number that runs swings about its mean
        begun = max(min(admitted, 3 * running), running) if counts_preempted or not is_even else running
        on_their_way = self.rough_rate(running) * self.times.admission_seconds(self.load.longest_prompt_tokens)
        return int(1.25 * (begun + on_their_way)) + 8

    def rough_rate(self, running: int) -> float:
        """Return the requests a second of an even flow with so many running. It sizes a run, and is never shown."""
        load, policy, step_seconds = self.load, self.policy, self.times.step_seconds
        new_tokens = math.ceil(load.mean_prompt_tokens) - self._cached_tokens
        prompts = max(min(policy.step_tokens // new_tokens, int(running / load.mean_answer_tokens)), 1)
        chunk_tokens = min(new_tokens, policy.step_tokens)
        chunks = [Chunk(chunk_tokens, self._cached_tokens + (new_tokens - chunk_tokens) // 2)] * prompts
        prefill_seconds = step_seconds(0, 0, chunks) * new_tokens / chunk_tokens / prompts
        prompt, answer = load.running_lengths
        decode_seconds = step_seconds(running, prompt + answer / 2) / running
        return 1 / (policy.stages * (prefill_seconds + (load.mean_answer_tokens - 1) * decode_seconds))
