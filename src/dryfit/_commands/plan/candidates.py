"""The table that a search works on: a row for each strategy on each machine, with bounds on its cost and memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.billing import Billing
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.machines import Machine, machines_of
from dryfit._commands.plan.space import strategies_of
from dryfit._estimate.memory import Footprint
from dryfit._estimate.scratch import context_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._predict.pass_table import Floats
from dryfit._predict.predictor import SPARE_MEMORY, Predictor, suited_precision
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy import Strategy
from dryfit._predict.strategy_table import StrategyTable
from dryfit._predict.uneven import is_uneven
from dryfit._workload.workload import Workload

_FULLNESS_OF_NO_CUTS = 1.15  # stands in for a pipeline that no cuts would make fit


class _CardRows(NamedTuple):
    """The rows of one kind of GPU in nodes of one size, on one network."""

    rows: slice
    base: Workload
    table: StrategyTable


class Candidates:
    """`least` holds lower bounds on each row's scores, and `guessed` what the search orders the rows by."""

    def __init__(self, job: Job, predictor: Predictor, offers: Mapping[str, Sequence[Offer]]) -> None:
        self.job, self.offers = job, offers
        self.machines: list[Machine] = []
        self.strategies: list[Strategy] = []
        self.rows_of_card: dict[str, range] = {}
        self.refusals: dict[str, str] = {}  # why a card has no rows
        self._groups: list[_CardRows] = []
        self._is_adapter = predictor.session.is_adapter
        self._summaries, self._strategies_of = SharedSummaries(predictor), cache(partial(strategies_of, job))
        for name, own_offers in offers.items():
            try:
                self._add_card(predictor.session.gpus[name], own_offers)
            except DryfitError as error:
                self.refusals[name] = str(error)

        self.batches = predictor.session.batches(job.workload) if is_uneven(job.workload) else None
        count, samples_per_row = len(self.strategies), self.batches.samples_per_row if self.batches else 1
        self.gpus = np.array([machine.gpus for machine in self.machines], float)
        self.has_price = np.array([machine.offer is not None for machine in self.machines], bool)
        self.billing = Billing(job, self.machines, [strategy.samples * samples_per_row for strategy in self.strategies])
        self.is_pipeline = np.array([strategy.mesh.pipeline > 1 for strategy in self.strategies], bool)
        self.limit_bytes = np.concatenate([np.zeros(0), *map(self._limits_of, self._groups)])
        self.least, self.guessed = np.zeros((3, count)), np.zeros((3, count))
        self.least_fullness, self.guessed_fullness = np.zeros(count), np.zeros(count)
        self._memory_corrections = np.ones(count)
        self._rollout_seconds, self._has_own_rollout = np.zeros(count), np.zeros(count, bool)
        self.is_traced, self.can_run = np.zeros(count, bool), np.zeros(count, bool)
        for group in self._groups:
            self._read_bounds(group)

    def _add_card(self, gpu: Gpu, offers: Sequence[Offer]) -> None:
        asked, first_row = self.job.workload, len(self.strategies)
        suited = suited_precision(asked, gpu, is_adapter=self._is_adapter)
        precision = asked.precision if "precision" in self.job.pinned else suited
        base = asked.replace(gpu=gpu.id, precision=precision)
        gpu.check_supports(base)
        machines = machines_of(self.job, gpu, offers)
        if not machines:
            raise DryfitError("No listed instance has that many, nor do machines that join")
        by_nodes: defaultdict[tuple[int, float | None], list[tuple[Machine, Strategy]]] = defaultdict(list)
        for machine in machines:
            for strategy in self._strategies_of(machine.gpus, machine.gpus_per_node):
                by_nodes[machine.gpus_per_node, machine.network_gbits].append((machine, strategy))
        if not by_nodes:
            raise DryfitError(f"A global batch of {self.job.global_batch} cannot be shared that way")
        for (gpus_per_node, network), rows in by_nodes.items():
            in_nodes = base.replace(gpus_per_node=gpus_per_node, network=network)
            strategies = [strategy for _, strategy in rows]
            span = slice(len(self.strategies), len(self.strategies) + len(rows))
            self._groups.append(_CardRows(span, in_nodes, StrategyTable(self._summaries, in_nodes, strategies)))
            self.machines += (machine for machine, _ in rows)
            self.strategies += strategies
        self.rows_of_card[gpu.id] = range(first_row, len(self.strategies))

    def _limits_of(self, group: _CardRows) -> Floats:
        gpu, is_training = self.machines[group.rows.start].gpu, group.base.mode == "train"
        context_of = cache(lambda mesh: context_bytes(gpu, mesh, is_training))
        contexts = np.array([context_of(strategy.mesh) for strategy in self.strategies[group.rows]])
        limits: Floats = np.maximum((1 - SPARE_MEMORY) * gpu.usable_bytes - contexts, 1)
        return limits

    def _read_bounds(self, group: _CardRows) -> None:
        rows, table = group.rows, group.table
        self.least[:, rows] = self.billing.scores(rows, table.least.seconds, table.least.joules)
        self.guessed[:, rows] = self.billing.scores(
            rows, table.guessed.seconds + self._rollout_seconds[rows], table.guessed.joules
        )
        self.least_fullness[rows] = table.least.nbytes / self.limit_bytes[rows]
        self.guessed_fullness[rows] = table.guessed.nbytes * self._memory_corrections[rows] / self.limit_bytes[rows]
        self.is_traced[rows], self.can_run[rows] = table.is_traced, table.can_run

    def _group_of(self, row: int) -> _CardRows:
        return next(group for group in self._groups if row < group.rows.stop)

    def workload(self, row: int) -> Workload:
        return self.strategies[row].applied_to(self._group_of(row).base)

    def predicted_together(self, row: int) -> tuple[list[int], Workload]:
        """Return the rows that share this one's prediction, and the workload to predict.

        Outside training, replicas never meet. A pipeline's links depend on how many lie between its stages.
        """
        group, strategy = self._group_of(row), self.strategies[row]
        if group.base.mode == "train" or strategy.mesh.pipeline > 1 or strategy.mesh.in_one_process:
            return [row], self.workload(row)

        def one_replica(strategy: Strategy) -> Strategy:
            return strategy._replace(mesh=strategy.mesh._replace(replicate=1))

        alone = one_replica(strategy)
        numbered = enumerate(self.strategies[group.rows], group.rows.start)
        rows = [number for number, other in numbered if other.batch == alone.batch and one_replica(other) == alone]
        return rows, alone.applied_to(group.base)

    def failure(self, row: int) -> str | None:
        """Return why a row's pass or loop cannot run, if that is known."""
        group = self._group_of(row)
        return group.table.failure(row - group.rows.start)

    def tighten(self, row: int) -> None:
        """Trace a pass, to tighten the bounds of this row and of all that run the same one."""
        group = self._group_of(row)
        group.table.tighten(row - group.rows.start, self.limit_bytes[row])
        self._read_bounds(group)

    def learn_from_misfit(self, row: int, footprint: Footprint | None) -> None:
        """Raise the guessed memory of the rows like this one, which looked smaller than it was."""
        group, kind = self._group_of(row), _kind_of(self.strategies[row])
        fullness = footprint.peak_reserved_bytes / self.limit_bytes[row] if footprint else _FULLNESS_OF_NO_CUTS
        is_alike = [_kind_of(strategy) == kind for strategy in self.strategies[group.rows]]
        self._memory_corrections[group.rows][is_alike] *= max(fullness / self.guessed_fullness[row], 1)
        self._read_bounds(group)

    def learn_rollout(self, row: int, step_seconds: float) -> None:
        """Add what a GRPO step took beyond its guess, which is mostly generation, to the guesses of the card's rows.

        The rows of one mesh generate the same completions, whatever their batch. Another mesh takes its share of them.
        """
        group, mesh = self._group_of(row), self.strategies[row].mesh
        seconds = max(step_seconds - group.table.guessed.seconds[row - group.rows.start], 0)
        meshes = [strategy.mesh for strategy in self.strategies[group.rows]]
        shares = np.minimum([mesh.replicas / other.replicas for other in meshes], 1)
        is_alike = np.array([other == mesh for other in meshes])
        learned, is_own = self._rollout_seconds[group.rows], self._has_own_rollout[group.rows]
        learned[is_alike] = np.minimum(learned[is_alike], seconds) if self._has_own_rollout[row] else seconds
        is_own |= is_alike
        if not mesh.policy.parameters.is_sharded:  # gathering the weights slows generation down
            np.maximum(learned, seconds * shares, out=learned, where=~is_own)
        self._read_bounds(group)

    def count_passes(self, rows: NDArray[np.intp]) -> int:
        """Return how many different passes these rows run, with each kind of GPU counted apart."""
        is_wanted = np.isin(np.arange(len(self.strategies)), rows)
        return sum(len(np.unique(group.table.pass_numbers[is_wanted[group.rows]])) for group in self._groups)


def _kind_of(strategy: Strategy) -> tuple[object, ...]:
    mesh = strategy.mesh
    return mesh.tensor, mesh.sharding, mesh.pipeline > 1, strategy.settings and strategy.settings.offload
