"""Times several benchmarks round-robin, so that a machine's drift affects them equally."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from dryfit._runtime.noise import MIN_TIMINGS, is_stable

Clock = Callable[[], float]
Work = Callable[[], object]

MAX_TIMINGS = 2000
_TURN_SECONDS = 0.05  # quick work is timed several times in a turn
_WARM_UP_SECONDS = 0.2
_WARM_UP_CALLS = 5
_MIN_SECONDS = 1e-9  # below a coarse clock's tick


def timed(work: Work, clock: Clock, synchronize: Callable[[], None]) -> float:
    synchronize()
    start = clock()
    work()
    synchronize()
    return max(clock() - start, _MIN_SECONDS)


@dataclass
class Timer:
    """The timings of one benchmark.

    `prepare` runs once. It returns a factory of context managers that yield the work, and entering one is not timed.
    """

    prepare: Callable[[], Callable[[], AbstractContextManager[Work]]]
    build_seconds: float = 0.0
    first_pass_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)
    is_done: bool = False
    is_out_of_memory: bool = False
    ready: Callable[[], AbstractContextManager[Work]] | None = None


@dataclass
class Sweep:
    """A round-robin run of timers. `agree` gives all ranks the same time, so that they stop at the same call."""

    clock: Clock
    budget_seconds: float
    synchronize: Callable[[], None] = lambda: None
    agree: Callable[[float], float] = lambda seconds: seconds
    is_out_of_memory: Callable[[BaseException], bool] = lambda error: isinstance(error, MemoryError)
    after_out_of_memory: Callable[[], None] = lambda: None
    after_round: Callable[[], None] = lambda: None

    def run(self, timers: Sequence[Timer]) -> None:
        """Time until every median is stable or its budget is spent. Stable timers go on, to cover the same period."""
        for timer in timers:
            self._guarded(self._build_and_warm_up, timer)
        while active := [timer for timer in timers if not timer.is_done]:
            for timer in active:
                self._guarded(self._take_turn, timer)
            all_stable = all(timer.is_done or is_stable(timer.seconds) for timer in active)
            for timer in active:
                is_spent = sum(timer.seconds) >= self.budget_seconds or len(timer.seconds) >= MAX_TIMINGS
                timer.is_done |= all_stable or (is_spent and len(timer.seconds) >= MIN_TIMINGS)
            self.after_round()

    def timed(self, work: Work) -> float:
        return self.agree(timed(work, self.clock, self.synchronize))

    def _guarded(self, action: Callable[[Timer], None], timer: Timer) -> None:
        try:
            action(timer)
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            self.after_out_of_memory()
            timer.is_done = timer.is_out_of_memory = True
            timer.ready, timer.seconds = None, []

    def _build_and_warm_up(self, timer: Timer) -> None:
        def build() -> None:
            timer.ready = timer.prepare()

        timer.build_seconds = self.timed(build)
        assert timer.ready is not None
        with timer.ready() as work:
            timer.first_pass_seconds = self.timed(work)
            spent, calls = 0.0, 0
            while spent < min(_WARM_UP_SECONDS, self.budget_seconds / 4) and calls < _WARM_UP_CALLS:
                spent, calls = spent + self.timed(work), calls + 1

    def _take_turn(self, timer: Timer) -> None:
        assert timer.ready is not None
        with timer.ready() as work:
            spent = 0.0
            for _ in range(MAX_TIMINGS // 20):
                timer.seconds.append(self.timed(work))
                if (spent := spent + timer.seconds[-1]) >= min(_TURN_SECONDS, self.budget_seconds / 10):
                    break
