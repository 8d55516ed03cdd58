"""Requests that decode together. They all grow by a token a step, so one counter stands for them all."""

from heapq import heappop, heappush

from dryfit._serving.scheduling.request import Request


class Lane:
    """A pipeline has one lane for each stage, since a request's next step must wait for its last."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.step = 0
        self.decodes = 0
        self.context_tokens = 0  # that the next step reads, over all requests
        self.remaining_tokens = 0
        self.ready_seconds = 0.0
        self._finishes: list[tuple[int, int, Request]] = []  # a heap of the step, the ticket and the request

    def join(self, request: Request) -> None:
        remaining = request.answer_tokens - request.generated_tokens
        request.lane, request.joined_at_step = self.number, self.step
        self.decodes += 1
        self.context_tokens += request.computed_tokens + 1
        self.remaining_tokens += remaining
        heappush(self._finishes, (self.step + remaining, request.ticket, request))

    def leave(self, request: Request) -> None:
        """Take a request out, and bring its own counts up to date."""
        steps = self.step - request.joined_at_step
        request.lane = None
        request.computed_tokens += steps
        request.generated_tokens += steps
        self.decodes -= 1
        self.context_tokens -= request.computed_tokens + 1
        self.remaining_tokens -= request.answer_tokens - request.generated_tokens

    def steps_to_next_finish(self) -> int:
        finishes = self._finishes
        while finishes[0][1] != finishes[0][2].ticket:  # it was preempted
            heappop(finishes)
        return finishes[0][0] - self.step

    def advance(self, steps: int) -> list[Request]:
        """Decode so many steps, and return the requests that the last one finishes."""
        self.step += steps
        self.context_tokens += steps * self.decodes
        self.remaining_tokens -= steps * self.decodes
        finishes, finished = self._finishes, []
        while finishes and finishes[0][0] <= self.step:
            _, ticket, request = heappop(finishes)
            if ticket == request.ticket:
                finished.append(request)
        return finished
