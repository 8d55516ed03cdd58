"""Many strategies on one kind of GPU, with the bounds and guesses that a search needs before it predicts any."""

from collections.abc import Mapping, Sequence

import numpy as np

from dryfit._lengths.batches import Shape
from dryfit._predict.bounds import StepFigures, lower_bounds
from dryfit._predict.guesses import guessed_passes, guessed_steps
from dryfit._predict.loop_table import loop_figures
from dryfit._predict.pass_table import Floats, Mask, PassFigures, PassTable
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy import Pass, Strategy
from dryfit._predict.uneven import is_uneven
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
        self._timed, self._shares = self._timed_tables(summaries, strategies)
        self._offloads = np.array(["activations" in (s.settings or base).offload for s in strategies])
        numbers = {one: number for number, one in enumerate(self._passes.passes)}
        self.pass_numbers = np.array([numbers[one] for one in passes])
        self._loops, self._loop_failures = loop_figures(summaries, base, strategies, self._passes)
        self._has_loop = ~np.isin(np.arange(len(passes)), list(self._loop_failures))
        self._update()

    def _timed_tables(
        self, summaries: SharedSummaries, strategies: Sequence[Strategy]
    ) -> tuple[list[PassTable], Floats]:
        """Return a table for each shape that the steps are a mixture of, and each strategy's shares of them."""
        if not is_uneven(self._base):
            return [self._passes], np.ones((1, len(strategies)))
        batches = summaries.predictor.session.batches(self._base)
        shares = np.array([batches.shares_on(s.mesh, s.batch, s.microbatches) for s in strategies]).T
        longest, used = Shape(batches.longest_row_tokens), np.flatnonzero(shares.any(axis=1))
        tables = [
            self._passes if shape == longest else PassTable(summaries, self._base, self._passes.passes, shape)
            for shape in (batches.shapes[number] for number in used)
        ]
        return tables, shares[used]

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
            and not self._offloads[row]
            and self._guessed_passes.kept_bytes[other] > _FAR_TOO_LARGE * limit_bytes
            and not (table.is_traced[other] or other in table.failures)
        )
        traced = next(smaller, number)
        table.trace(traced)
        for timed, shares in zip(self._timed, self._shares, strict=True):
            may_fit = table.known.kept_bytes[traced] < limit_bytes or self._offloads[row]
            if timed is not table and traced == number and may_fit and shares[row] and table.is_traced[number]:
                timed.trace(number)
        self._update()

    def _update(self) -> None:
        base, gpu, table, numbers = self._base, self._gpu, self._passes, self.pass_numbers
        tables, blocks = dict.fromkeys([table, *self._timed]), float(self._loops.blocks.max())
        guesses = {each: guessed_passes(base, each, blocks) for each in tables}
        self._guessed_passes = guesses[table]
        self.least = self._mixed({t: lower_bounds(base, gpu, self._loops, self._by_row(t.least())) for t in tables})
        guessed = self._mixed({t: guessed_steps(base, gpu, self._loops, self._by_row(guesses[t])) for t in tables})
        self.guessed = StepFigures(*np.maximum(guessed, self.least))
        self.is_traced = table.is_traced[numbers]
        self.can_run = self._has_loop & ~np.isin(numbers, list(table.failures))

    def _by_row(self, passes: PassFigures) -> PassFigures:
        """Return each strategy's pass. At best, offloading takes all that it keeps for backward off the GPU."""
        one = passes.rows(self.pass_numbers)
        moved_bytes, stays = one.kept_bytes * self._offloads, ~self._offloads
        return one._replace(
            peak_bytes=one.peak_bytes - moved_bytes,
            kept_bytes=one.kept_bytes * stays,
            block_kept_bytes=one.block_kept_bytes * stays,
        )

    def _mixed(self, steps: Mapping[PassTable, StepFigures]) -> StepFigures:
        seconds, joules, _ = (np.array([steps[timed] for timed in self._timed]) * self._shares[:, None]).sum(axis=0)
        return StepFigures(seconds, joules, steps[self._passes].nbytes)
