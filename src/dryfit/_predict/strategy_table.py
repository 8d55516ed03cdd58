"""Many strategies on one kind of GPU, with the bounds and guesses that a search needs before it predicts any."""

from collections.abc import Sequence

import numpy as np

from dryfit._predict.bounds import StepFigures, lower_bounds
from dryfit._predict.guesses import guessed_passes, guessed_steps
from dryfit._predict.loop_table import loop_figures
from dryfit._predict.pass_table import Mask, PassTable
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy import Pass, Strategy
from dryfit._workload.workload import Workload

_FAR_TOO_LARGE = 1.2  # times the memory


class StrategyTable:
    """`base` names the GPU, its precision and the size of its nodes. Every column has a row for each strategy."""

    least: StepFigures
    guessed: StepFigures
    is_traced: Mask
    can_run: Mask

    def __init__(self, summaries: SharedSummaries, base: Workload, strategies: Sequence[Strategy]) -> None:
        self._base, self._gpu = base, summaries.predictor.session.gpu(base)
        passes = [Pass.of(strategy, base) for strategy in strategies]
        self._passes = PassTable(summaries, base, list(set(passes)))
        numbers = {one: number for number, one in enumerate(self._passes.passes)}
        self.pass_numbers = np.array([numbers[one] for one in passes])
        self._loops, self._loop_failures = loop_figures(summaries, base, strategies, self._passes)
        self._has_loop = ~np.isin(np.arange(len(passes)), list(self._loop_failures))
        self._update()

    def failure(self, row: int) -> str | None:
        """Return why a strategy cannot run, if that is known."""
        return self._loop_failures.get(row) or self._passes.failures.get(self.pass_numbers[row])

    def tighten(self, row: int, limit_bytes: float) -> None:
        """Trace a strategy's pass. If it looks far too large, trace a smaller batch first, which may rule it out."""
        table, number = self._passes, self.pass_numbers[row]
        smaller = (
            other
            for other in range(number)
            if table.passes[other] == table.passes[number]._replace(batch=table.passes[other].batch)
            and self._guessed_passes.kept_bytes[other] > _FAR_TOO_LARGE * limit_bytes
            and not (table.is_traced[other] or other in table.failures)
        )
        table.trace(next(smaller, number))
        self._update()

    def _update(self) -> None:
        base, gpu, table, numbers = self._base, self._gpu, self._passes, self.pass_numbers
        self._guessed_passes = guessed_passes(base, table, float(self._loops.blocks.max()))
        self.least = lower_bounds(base, gpu, self._loops, table.least().rows(numbers))
        guessed = guessed_steps(base, gpu, self._loops, self._guessed_passes.rows(numbers))
        self.guessed = StepFigures(*np.maximum(guessed, self.least))
        self.is_traced = table.is_traced[numbers]
        self.can_run = self._has_loop & ~np.isin(numbers, list(table.failures))
