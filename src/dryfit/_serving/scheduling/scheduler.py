"""Decides what each step computes: whom it admits, how it cuts prompts, and whom it preempts."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.scheduling.blocks import Blocks
from dryfit._serving.scheduling.lane import Lane
from dryfit._serving.scheduling.likely_answers import LikelyAnswers
from dryfit._serving.scheduling.policy import Policy
from dryfit._serving.scheduling.request import Request
from dryfit._serving.step import Chunk


class Scheduler:
    """A step is `compose`, then `decode` and `start_answers`. A finished request holds its place until `release`."""

    def __init__(self, policy: Policy, pool: CachePool, shared_prefix_tokens: int, *, has_room_for_all: bool) -> None:
        self.policy = policy
        self.lanes = [Lane(number) for number in range(policy.stages)]
        self.blocks = Blocks(pool, policy.stages)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, None] = {}  # in the order of admission
        self.prefilled: list[Request] = []  # whose prompts end in the step that was composed last
        self.has_preempted = False  # in that step
        self._prefilling: Request | None = None
        self._is_full = False  # nobody is admitted until somebody leaves
        self._tickets = 0
        self._block_tokens = pool.block_tokens
        self._prefix_tokens = shared_prefix_tokens if policy.caches_prefixes else 0
        self._is_tight = not has_room_for_all  # or else blocks need no counting
        self._grows = self._is_tight and policy.admission != "answer"
        self._likely = LikelyAnswers() if self._is_tight and policy.admission == "likely answers" else None
        is_all_full = {group.kind for group in pool.groups} == {"full"}
        self._finds_own_blocks = policy.caches_prefixes and is_all_full and not self._likely

    def compose(self, lane: Lane, now: float) -> tuple[int, Sequence[Chunk]]:
        """Return the decodes and the chunks of prompts of a lane's next step."""
        self.has_preempted = False
        has_prompts = self._prefilling or (self.waiting and not self._is_full)
        if not self.policy.mixes_prefill_and_decode:
            if has_prompts and (chunks := self._chunks(self.policy.step_tokens, 0, now)):
                return 0, chunks
            has_prompts = False
        growth = self._make_room(lane, now) if self._grows else 0
        if not has_prompts:
            return lane.decodes, ()
        return lane.decodes, self._chunks(self.policy.step_tokens - lane.decodes, growth, now)

    def quiet_steps(self, lanes: Sequence[Lane], most: int) -> int:
        """Return how many steps these lanes can all decode before a request finishes or the blocks run out."""
        for lane in lanes:
            most = min(most, lane.steps_to_next_finish())
        if not self._grows:
            return most
        blocks = self.blocks
        for lane in lanes:
            most = blocks.steps_of_even_growth(lane, most)

        def growth(steps: int) -> int:
            return sum([blocks.growth(lane, steps) for lane in lanes])

        return most if growth(most) <= blocks.free else bisect_right(range(most), blocks.free, key=growth) - 1

    def decode(self, lane: Lane, steps: int) -> list[Request]:
        """Run a lane's decodes for so many steps, and return the requests that finish."""
        if self._grows:
            self.blocks.grow(lane, steps)
            if self._likely and not self.has_preempted:
                self._likely.decay(steps)
        finished = lane.advance(steps)
        for request in finished:
            self._leave(request, lane)
        return finished

    def start_answers(self, lane: Lane, end_seconds: float) -> list[Request]:
        """Give the prompts that ended in this step a token, and return the requests that it finishes."""
        finished = []
        for request in self.prefilled:
            if not request.generated_tokens:
                request.first_token_seconds = end_seconds
            request.generated_tokens += 1
            if request.generated_tokens == request.answer_tokens:
                finished.append(request)
                continue
            lane.join(request)
            if self._grows:
                self.blocks.start_growing(request, lane)
        self.prefilled.clear()
        if self.blocks.footprint.windows and not self._likely:  # the chunk's blocks before the window are free again
            self._is_full = False
        return finished

    def release(self, request: Request, now: float) -> None:
        if request.ticket:
            del self.running[request]
            self.blocks.release(request)
            request.ticket = 0
            request.running_seconds += now
            self._is_full = False

    def _chunks(self, budget_tokens: int, growth_blocks: int, now: float) -> list[Chunk]:
        """Spend a budget on prompts, but leave the blocks that the step's decodes will take."""
        chunks = []
        while budget_tokens > 0:
            request = self._prefilling or self._admit(budget_tokens, growth_blocks, now)
            if request is None:
                break
            cached_tokens, known_tokens = request.computed_tokens, request.prompt_tokens + request.generated_tokens
            tokens = min(known_tokens - cached_tokens, budget_tokens)
            needed = self.blocks.needed(request, cached_tokens + tokens, tokens) if self._grows else 0
            if needed > self.blocks.free - growth_blocks:
                self._preempt(request, now)
                break
            request.computed_tokens += tokens
            if needed or request.shared_blocks:
                self.blocks.take(request, needed)
            chunks.append(Chunk(tokens, cached_tokens))
            budget_tokens -= tokens
            self._prefilling = request if request.computed_tokens < known_tokens else None
            if self._prefilling is None:
                self.prefilled.append(request)
        return chunks

    def _admit(self, budget_tokens: int, growth_blocks: int, now: float) -> Request | None:
        if not self.waiting or self.has_preempted:
            return None
        request, policy = self.waiting[0], self.policy
        if len(self.running) >= policy.max_running:
            self._is_full = True
            return None
        may_hit = self._prefix_tokens or request.left_blocks
        cached_tokens = self._cached_tokens(request, growth_blocks) if may_hit else 0
        if not policy.chunks_prompts and request.known_tokens - cached_tokens > budget_tokens:
            return None
        if self._is_tight and not self._find_room(request, cached_tokens, budget_tokens, growth_blocks):
            self._is_full = policy.admission != "first chunk"  # a later step's first chunk may be smaller
            return None
        self.waiting.popleft()
        self.running[request] = None
        self._tickets += 1
        request.ticket, request.computed_tokens = self._tickets, cached_tokens
        request.running_seconds -= now
        if request.left_blocks:
            self.blocks.reclaim(request, growth_blocks)
        if not request.preemptions:
            request.admitted_seconds = now
        return request

    def _cached_tokens(self, request: Request, growth_blocks: int) -> int:
        """Return the whole blocks that a prefill may skip. It computes one token at least, for the logits."""
        size = self._block_tokens
        request.shared_blocks = min(self._prefix_tokens, request.prompt_tokens - 1) // size
        blocks = min(request.shared_blocks, self.blocks.prefix_blocks)
        if request.left_blocks:
            blocks += self.blocks.surviving_blocks(request, growth_blocks)
        return min(blocks, (request.known_tokens - 1) // size) * size

    def _find_room(self, request: Request, cached_tokens: int, budget_tokens: int, growth_blocks: int) -> bool:
        blocks, admission, tokens = self.blocks, self.policy.admission, request.known_tokens
        free = blocks.free - growth_blocks
        if admission == "answer":
            if (needed := blocks.needed(request, tokens + request.allowed_tokens)) > free:
                return False
            blocks.take(request, needed)
            return True
        if admission == "first chunk":
            tokens = min(tokens, cached_tokens + budget_tokens)
        elif self._likely and self.running:
            tokens += self._likely.tokens_to_keep(request, self.running, self.lanes, self.prefilled)
        elif self._likely:
            self._likely.reset()
        chunk_tokens = min(request.known_tokens - cached_tokens, self.policy.step_tokens, tokens - cached_tokens)
        return blocks.needed(request, tokens, chunk_tokens) <= free

    def _make_room(self, lane: Lane, now: float) -> int:
        """Preempt the newest requests until the lane's decodes have their blocks, and return how many they take."""
        while (growth := self.blocks.growth(lane, 1)) > self.blocks.free:
            self._preempt(next(reversed(self.running)), now)
        if self._likely and self.has_preempted:
            self._likely.raise_after_retraction(self.running, self.lanes)
        return growth

    def _preempt(self, request: Request, now: float) -> None:
        self.has_preempted = True
        if request.lane is not None:
            self._leave(request, self.lanes[request.lane])
        if request is self._prefilling:
            self._prefilling = None
        if request.generated_tokens < request.answer_tokens:  # or else its last step is in flight
            if self._finds_own_blocks:
                self.blocks.leave_cached(request)
            request.preemptions += 1
            (self.waiting.append if self._likely else self.waiting.appendleft)(request)
        self.release(request, now)

    def _leave(self, request: Request, lane: Lane) -> None:
        lane.leave(request)
        if self._grows:
            self.blocks.stop_growing(request, lane)
