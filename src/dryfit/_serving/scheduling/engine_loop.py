"""Runs a scheduler against the clock, as an engine's main loop does.

A step is composed when there is room for one more in flight. With overlapped scheduling that is when the step before
it starts, so a request that arrives during step 1 is first seen by step 3:

    composed   2         3         4
    GPU        |-- 1 ----|-- 2 ----|-- 3 ----|
    arrival         ^

Steps that only decode are not composed one by one: a run of them is priced by its first and its last.
"""

import math
from collections import deque
from collections.abc import Sequence
from heapq import heappop
from itertools import cycle

from dryfit._serving.scheduling.clients import Clients
from dryfit._serving.scheduling.lane import Lane
from dryfit._serving.scheduling.outcome import Steps
from dryfit._serving.scheduling.request import Request
from dryfit._serving.scheduling.scheduler import Scheduler
from dryfit._serving.step import Chunk, StepTimes

# A step's time is only near linear in its context, so a run adds at most half to that, or else this many tokens.
_LINEAR_TOKENS = 128


class EngineLoop:
    def __init__(self, scheduler: Scheduler, clients: Clients, times: StepTimes, record: list[Steps] | None) -> None:
        self._scheduler, self._clients, self._record = scheduler, clients, record
        self._step_seconds = times.step_seconds
        self._now = 0.0
        self._stage_free_seconds = [0.0] * scheduler.policy.stages
        self._in_flight: deque[tuple[float, Sequence[Request]]] = deque()  # each step's end, and whom it finishes

    def run(self) -> None:
        scheduler, clients, in_flight = self._scheduler, self._clients, self._in_flight
        arrivals, stages, depth = clients.arrivals, scheduler.policy.stages, scheduler.policy.steps_in_flight
        quiet_turns = 0  # in a row, in which nothing changed but contexts
        for lane in cycle(scheduler.lanes):
            if not (scheduler.running or scheduler.waiting):
                self._now = max(self._now, self._idle_until())
            while arrivals[0][0] <= self._now:
                scheduler.waiting.append(heappop(arrivals)[2])
                clients.on_arrival()
                quiet_turns = 0
            decodes, chunks = scheduler.compose(lane, self._now)
            if chunks or scheduler.has_preempted:
                finished, quiet_turns = self._step(lane, decodes, chunks), -1
            elif not decodes:
                finished = []
                in_flight.append((0.0, finished))
            elif stages == 1 and not (scheduler.waiting and in_flight and in_flight[0][1]):
                finished = self._decode_run(lane)
            else:
                finished = self._step(lane, decodes, chunks)
            quiet_turns = 0 if finished else quiet_turns + 1
            if len(in_flight) == depth:
                self._read_back()
                if not clients.unfinished:
                    return
            if stages > 1 and quiet_turns > depth and self._skip_rounds():
                quiet_turns = 0

    def _idle_until(self) -> float:
        while self._in_flight:
            self._read_back()
        return self._clients.arrivals[0][0]

    def _read_back(self) -> None:
        end_seconds, finished = self._in_flight.popleft()
        if end_seconds > self._now:
            self._now = end_seconds
        for request in finished:
            self._scheduler.release(request, self._now)
            self._clients.on_answer(request, end_seconds)

    def _step(self, lane: Lane, decodes: int, chunks: Sequence[Chunk]) -> list[Request]:
        context_tokens = lane.context_tokens / decodes if decodes else 0.0
        seconds = self._step_seconds(decodes, context_tokens, chunks) if decodes or chunks else 0.0
        free = self._stage_free_seconds
        end = start = max(self._now, free[0], lane.ready_seconds)
        for stage, free_seconds in enumerate(free):
            end = free[stage] = max(end, free_seconds) + seconds
        lane.ready_seconds = end
        if self._record is not None and (decodes or chunks):
            self._record.append(Steps(1, decodes, context_tokens, tuple(chunks), start, seconds))
        finished = self._scheduler.decode(lane, 1) if decodes else []
        if chunks:
            finished += self._scheduler.start_answers(lane, end)
        self._in_flight.append((end, finished))
        return finished

    def _decode_run(self, lane: Lane) -> list[Request]:
        """Decode until a request finishes, the blocks run out, or a step would see a new request."""
        scheduler, decodes = self._scheduler, lane.decodes
        context_tokens = lane.context_tokens / decodes
        start = max(self._now, self._stage_free_seconds[0])
        overlap = scheduler.policy.steps_in_flight - 1
        if self._in_flight and self._in_flight[0][1]:
            self._read_back()  # its users ask again, which may end the run
        # Step n + 1 is composed when n steps have ended, or n - 1 with overlap.
        gap_seconds = self._clients.arrivals[0][0] - start
        first_seconds = self._step_seconds(decodes, context_tokens)
        steps, slope = 1, 0.0
        if gap_seconds > 0:
            most = max(int(context_tokens) // 2, _LINEAR_TOKENS)
            if gap_seconds < most * first_seconds:
                most = math.ceil(gap_seconds / first_seconds) + overlap
            if most > 1 and (steps := scheduler.quiet_steps((lane,), most)) > 1:
                slope = (self._step_seconds(decodes, context_tokens + steps - 1) - first_seconds) / (steps - 1)
                if steps - overlap > 2 and gap_seconds < steps * (first_seconds + slope * steps):
                    steps = min(steps, _steps_to_fill(gap_seconds, first_seconds, slope) + overlap)
        mean_seconds = first_seconds + slope * (steps - 1) / 2
        end = self._stage_free_seconds[0] = lane.ready_seconds = start + steps * mean_seconds
        if self._record is not None:
            self._record.append(Steps(steps, decodes, context_tokens + (steps - 1) / 2, (), start, mean_seconds))
        if overlap and steps > 1:
            self._in_flight.clear()
            self._now = end - first_seconds - slope * (steps - 1)
        finished = scheduler.decode(lane, steps)
        self._in_flight.append((end, finished))
        return finished

    def _skip_rounds(self) -> bool:
        """Move a pipeline's timetable on by whole rounds, in which every lane waits for the slowest to come round."""
        scheduler, free = self._scheduler, self._stage_free_seconds
        lanes = [lane for lane in scheduler.lanes if lane.decodes]
        if not lanes:
            return False
        contexts = [lane.context_tokens / lane.decodes for lane in lanes]

        def lane_seconds(rounds: int) -> list[float]:
            pairs = zip(lanes, contexts, strict=True)
            return [self._step_seconds(lane.decodes, tokens + (rounds - 1) / 2) for lane, tokens in pairs]

        rounds = scheduler.quiet_steps(lanes, max(int(min(contexts)) // 2, _LINEAR_TOKENS)) - 1
        if rounds < 1:
            return False
        seconds = lane_seconds(rounds)
        if (rounds_to_arrival := (self._clients.arrivals[0][0] - self._now) / (len(free) * max(seconds))) < rounds:
            if (rounds := int(rounds_to_arrival)) < 1:
                return False
            seconds = lane_seconds(rounds)
        shift = rounds * len(free) * max(seconds)
        for lane, tokens, each in zip(lanes, contexts, seconds, strict=True):
            if self._record is not None:
                self._record.append(Steps(rounds, lane.decodes, tokens + (rounds - 1) / 2, (), self._now, each))
            scheduler.decode(lane, rounds)
            lane.ready_seconds += shift
        self._now += shift
        free[:] = [free_seconds + shift for free_seconds in free]
        for _ in range(len(self._in_flight)):
            self._in_flight.append((self._in_flight.popleft()[0] + shift, ()))
        return True


def _steps_to_fill(seconds: float, first_seconds: float, slope: float) -> int:
    """Return the fewest steps that last so long, if each takes `slope` longer than the one before."""
    linear = first_seconds - slope / 2
    return math.ceil(2 * seconds / (linear + math.sqrt(max(linear**2 + 2 * slope * seconds, 0))))
