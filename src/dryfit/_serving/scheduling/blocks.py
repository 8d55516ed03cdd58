"""Counts the cache's blocks as requests take them and give them back."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from heapq import heappop, heappush

from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.scheduling.lane import Lane
from dryfit._serving.scheduling.request import Request


class Footprint:
    """The blocks that one request needs, over all groups of layers."""

    def __init__(self, pool: CachePool) -> None:
        self.block_tokens = pool.block_tokens
        self.full_groups = sum(group.kind == "full" for group in pool.groups)
        self.state_groups = sum(group.kind == "state" for group in pool.groups)
        self.windows = list(
            Counter(group.window_tokens or 1 for group in pool.groups if group.kind == "sliding").items()
        )

    def blocks(self, tokens: int, chunk_tokens: int = 1) -> int:
        """Return the blocks of so many tokens, of which the step computes the last `chunk_tokens`."""
        whole = -(-tokens // self.block_tokens)
        blocks = whole * self.full_groups + self.state_groups
        for window_tokens, groups in self.windows:
            blocks += groups * min(whole, self.window_blocks(window_tokens + chunk_tokens - 1))
        return blocks

    def window_blocks(self, window_tokens: int) -> int:
        """A window seldom begins where a block does, and is counted as if it never did."""
        return -(-(window_tokens - 1) // self.block_tokens) + 1


class _Growth:
    """When the decodes of one lane take new blocks, for groups that stop growing at one length.

    A request takes a block once in `block_tokens` steps, at a phase of its own. With the phases sorted, a bisection
    counts the blocks of any number of steps.
    """

    def __init__(self, groups: int, block_tokens: int, most_blocks: float) -> None:
        self._groups, self._block_tokens, self._most_tokens = groups, block_tokens, most_blocks * block_tokens
        self._phases: list[int] = []
        self._phase_of: dict[int, int] = {}  # by ticket
        self.stops: list[tuple[int, int]] = []  # a heap of the step and the ticket

    def add(self, request: Request, step: int) -> None:
        if request.computed_tokens < self._most_tokens:
            phase = self._phase_of[request.ticket] = (step - request.computed_tokens) % self._block_tokens
            insort(self._phases, phase)
            if self._most_tokens < math.inf:
                heappush(self.stops, (step + int(self._most_tokens) - request.computed_tokens, request.ticket))

    def remove(self, ticket: int) -> None:
        if (phase := self._phase_of.pop(ticket, None)) is not None:
            del self._phases[bisect_right(self._phases, phase) - 1]

    def stop_at(self, step: int) -> None:
        while self.stops and (self.stops[0][0] <= step or self.stops[0][1] not in self._phase_of):
            self.remove(heappop(self.stops)[1])

    def blocks(self, start: int, end: int) -> int:
        size, phases = self._block_tokens, self._phases
        whole = (end // size - start // size) * len(phases)
        return self._groups * (whole + bisect_left(phases, end % size) - bisect_left(phases, start % size))


class Blocks:
    """The common prefix is held once, and stays. Only groups of full attention share it."""

    def __init__(self, pool: CachePool, lanes: int) -> None:
        self.footprint = footprint = Footprint(pool)
        self.free = pool.blocks
        self.prefix_blocks = 0  # of the common prefix, as far as it is computed, in one group
        self._ever_taken = 0
        limits = [(footprint.full_groups, math.inf)] if footprint.full_groups else []
        limits += [(groups, footprint.window_blocks(window)) for window, groups in footprint.windows]
        self._growths = [[_Growth(groups, pool.block_tokens, most) for groups, most in limits] for _ in range(lanes)]

    def needed(self, request: Request, tokens: int, chunk_tokens: int = 1) -> int:
        """Return the blocks that a request must take to hold so many tokens."""
        footprint = self.footprint
        shared = min(request.shared_blocks, self.prefix_blocks, tokens // footprint.block_tokens)
        return footprint.blocks(tokens, chunk_tokens) - shared * footprint.full_groups - request.held_blocks

    def take(self, request: Request, blocks: int) -> None:
        """Give a request more blocks, or fewer. What it has computed of the common prefix passes to the pool."""
        self.free -= blocks
        self._ever_taken += max(blocks, 0)
        request.held_blocks += blocks
        if request.shared_blocks > self.prefix_blocks:
            computed = min(request.shared_blocks, request.computed_tokens // self.footprint.block_tokens)
            request.held_blocks -= max(computed - self.prefix_blocks, 0) * self.footprint.full_groups
            self.prefix_blocks = max(computed, self.prefix_blocks)

    def release(self, request: Request) -> None:
        self.free += request.held_blocks
        request.held_blocks = 0

    def leave_cached(self, request: Request) -> None:
        """Note what a preempted request may find again. Free blocks are reused oldest first, and its own last first."""
        whole = request.computed_tokens // self.footprint.block_tokens
        request.left_blocks = max(whole - request.shared_blocks, 0)
        unusable = request.held_blocks - request.left_blocks * self.footprint.full_groups
        request.evicted_from = self._ever_taken + self.free + unusable

    def surviving_blocks(self, request: Request, growth_blocks: int) -> int:
        """Return how many of them are left once this step's decodes have taken theirs."""
        evicted = -(-max(self._ever_taken + growth_blocks - request.evicted_from, 0) // self.footprint.full_groups)
        return max(request.left_blocks - evicted, 0)

    def reclaim(self, request: Request, growth_blocks: int) -> None:
        """Note that a request took its own blocks back, which overwrites nobody's."""
        self._ever_taken -= self.surviving_blocks(request, growth_blocks) * self.footprint.full_groups
        request.left_blocks = 0

    def start_growing(self, request: Request, lane: Lane) -> None:
        if self.footprint.windows:
            self.take(request, self.needed(request, request.computed_tokens))
        for growth in self._growths[lane.number]:
            growth.add(request, lane.step)

    def stop_growing(self, request: Request, lane: Lane) -> None:
        request.held_blocks += self.needed(request, request.computed_tokens)
        for growth in self._growths[lane.number]:
            growth.remove(request.ticket)

    def growth(self, lane: Lane, steps: int) -> int:
        """Return the blocks that a lane takes in its next steps, which must not pass `steps_of_even_growth`."""
        blocks = 0
        for growth in self._growths[lane.number]:
            blocks += growth.blocks(lane.step, lane.step + steps)
        return blocks

    def steps_of_even_growth(self, lane: Lane, steps: int) -> int:
        """Return how many of these steps pass before a request fills its window."""
        for growth in self._growths[lane.number]:
            if growth.stops:
                steps = min(steps, growth.stops[0][0] - lane.step)
        return steps

    def grow(self, lane: Lane, steps: int) -> None:
        for growth in self._growths[lane.number]:
            blocks = growth.blocks(lane.step, lane.step + steps)
            self.free -= blocks
            self._ever_taken += blocks
            if growth.stops:
                growth.stop_at(lane.step + steps)
