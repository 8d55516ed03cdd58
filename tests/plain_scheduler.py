"""The engines' scheduling rules, run one step and one request at a time, to check the fast simulation against."""

import math
from dataclasses import dataclass
from itertools import cycle


@dataclass(eq=False)
class Plain:
    prompt: int
    answer: int
    sent: float
    arrives: float
    first_token: float = 0.0
    finished: float = 0.0
    computed: int = 0
    generated: int = 0
    lane: int | None = None
    last_chunk: int = 1
    preemptions: int = 0


class PlainEngine:
    """A preempted request is computed again whole, but for the common prefix."""

    def __init__(self, policy, pool, prefix, times):
        self.policy, self.pool, self.times = policy, pool, times
        self.prefix, self.cached_prefix = prefix if policy.caches_prefixes else 0, 0
        self.waiting, self.running = [], []
        self.share, self.is_full = 0.7, False

    def shared(self, request):
        return min(self.prefix, request.prompt - 1) // self.pool.block_tokens

    def blocks(self, request, tokens, chunk=1):
        size, blocks = self.pool.block_tokens, 0
        if self.policy.admission == "answer":
            tokens, chunk = request.prompt + request.answer, 1
        for kind, window in self.pool.groups:
            whole = math.ceil(tokens / size)
            if kind == "full":
                blocks += whole - min(self.shared(request), self.cached_prefix, tokens // size)
            else:
                blocks += 1 if kind == "state" else min(whole, math.ceil((window + chunk - 2) / size) + 1)
        return blocks

    def free(self, decoding=()):
        held = sum(self.blocks(r, r.computed + (r in decoding), r.last_chunk) for r in self.running)
        return self.pool.blocks - held - self.cached_prefix * sum(kind == "full" for kind, _ in self.pool.groups)

    def preempt(self):
        request = self.running.pop()
        self.is_full = False
        if request.generated < request.answer:
            request.lane, request.computed, request.preemptions = None, 0, request.preemptions + 1
            self.waiting.insert(len(self.waiting) if self.policy.admission == "likely answers" else 0, request)

    def admits(self, request, hit, budget, decoding, this_step):
        policy, tokens = self.policy, request.prompt + request.generated
        new = tokens - hit
        if self.is_full or len(self.running) == policy.max_running or (new > budget and not policy.chunks_prompts):
            return False
        if policy.admission == "first chunk":
            tokens = min(tokens, hit + budget)
        if policy.admission == "likely answers" and self.running:
            tokens += int(self.share * sum(r.answer - r.generated for r in self.running if r.lane is not None))
            tokens += sum(r.answer - r.generated for r in (request, *this_step))
        elif policy.admission == "likely answers":
            self.share = 0.7
        fits = self.blocks(request, tokens, min(new, policy.step_tokens, tokens - hit)) <= self.free(decoding)
        self.is_full = not fits and policy.admission == "likely answers"
        return fits

    def prefill(self, decoding, may_admit):
        chunks, budget = {}, self.policy.step_tokens - len(decoding)
        while budget > 0:
            unread = [r for r in self.running if r.lane is None and r.generated < r.answer and r not in chunks]
            request = unread[0] if unread else None
            if request is None:
                if not (self.waiting and may_admit):
                    break
                hit = min(self.shared(self.waiting[0]), self.cached_prefix) * self.pool.block_tokens
                if not self.admits(self.waiting[0], hit, budget, decoding, chunks):
                    break
                self.running.append(request := self.waiting.pop(0))
                request.computed = hit
            tokens = request.last_chunk = min(request.prompt + request.generated - request.computed, budget)
            request.computed += tokens
            if self.free(decoding) < 0:
                self.preempt()
                break
            whole_blocks = request.computed // self.pool.block_tokens
            self.cached_prefix = max(self.cached_prefix, min(self.shared(request), whole_blocks))
            chunks[request], budget = (tokens, request.computed - tokens), budget - tokens
        return chunks

    def compose(self, lane):
        if not self.policy.mixes_prefill_and_decode and (chunks := self.prefill([], may_admit=True)):
            return [], chunks
        before = len(self.running)
        while self.free(decoding := [r for r in self.running if r.lane == lane]) < 0:
            self.preempt()
        if self.policy.mixes_prefill_and_decode:
            return decoding, self.prefill(decoding, may_admit=len(self.running) == before)
        if len(self.running) < before:
            left = [r for r in self.running if r.lane is not None]
            self.share = min(sum(r.generated + 20 for r in left) / (sum(r.answer for r in left) + 1), 1)
        elif decoding:
            self.share = max(self.share - 0.7 * 0.86 / 600, 0.7 * 0.14)
        return decoding, {}

    def run(self, due, users):
        """Return the requests, for `due` times and lengths of which so many may be in flight."""
        due, sent, coming, in_flight, now = list(due), [], [], [], 0.0
        stage_free, lane_ready = [0.0] * self.policy.stages, [0.0] * self.policy.stages

        def send(now):
            seconds, (prompt, answer) = due.pop(0)
            seconds = max(seconds, now)
            sent.append(Plain(prompt, answer, seconds, seconds + self.times.admission_seconds(prompt)))
            coming.append(sent[-1])

        for _ in range(min(users or len(due), len(due))):
            send(0.0)
        lanes = cycle(range(self.policy.stages))
        while True:
            lane = next(lanes)
            if not (self.running or self.waiting or any(finished for _, finished in in_flight)):
                if not coming:
                    return sent
                now, in_flight = max(now, min(r.arrives for r in coming)), []
            self.waiting += sorted((r for r in coming if r.arrives <= now), key=lambda r: r.arrives)
            coming[:] = [r for r in coming if r.arrives > now]
            decoding, chunks = self.compose(lane)
            end = 0.0
            if decoding or chunks:
                context = sum(r.computed + 1 for r in decoding) / max(len(decoding), 1)
                seconds = self.times.step_seconds(len(decoding), context, list(chunks.values()))
                end = max(now, lane_ready[lane])
                for stage, free in enumerate(stage_free):
                    end = stage_free[stage] = lane_ready[lane] = max(end, free) + seconds
            for request in decoding:
                request.computed += 1
            sampled = decoding + [r for r in chunks if r.computed == r.prompt + r.generated]
            for request in sampled:
                request.first_token = request.first_token or end
                request.generated += 1
                request.lane = lane if request.generated < request.answer else None
                request.last_chunk = request.last_chunk if request.generated == request.answer else 1
            in_flight.append((end, [r for r in sampled if r.generated == r.answer]))
            if len(in_flight) == self.policy.steps_in_flight:
                end, finished = in_flight.pop(0)
                now = max(now, end)
                for request in finished:
                    request.finished = end
                    if request in self.running:
                        self.running.remove(request)
                        self.is_full = False
                    if due:
                        send(end)
