"""The passes that one GPU's strategies run, with lower bounds that tighten as the passes are traced."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import DryfitError
from dryfit._estimate.speed import POWER_SHARES
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import costs_of_kernels
from dryfit._lengths.batches import Shape
from dryfit._predict.pass_summary import PassSummary
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy import Pass
from dryfit._workload.workload import Workload

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_TRIES = 3  # of the smallest batches, before a failure is put down to all of them


class PassFigures(NamedTuple):
    """Columns with a row for each pass. The bytes are those of `PassBytes`."""

    forward_seconds: Floats  # on the compute stream; in generation, of prefill and all decoding
    backward_seconds: Floats
    host_seconds: Floats
    busy_joules: Floats  # beyond what a waiting GPU would use
    peak_bytes: Floats
    kept_bytes: Floats
    block_kept_bytes: Floats
    largest_bytes: Floats
    handed_on_bytes: Floats

    def rows(self, numbers: NDArray[np.intp]) -> "PassFigures":
        return PassFigures(*(column[numbers] for column in self))


class PassTable:
    """`base` names the GPU and its precision. A pass that cannot run gets its reason in `failures`.

    `known` has figures for the passes that `is_traced` marks. The first row to be `is_sampled` may have been traced
    for a GPU that picks other kernels, so it serves only for guesses.
    """

    def __init__(
        self, summaries: SharedSummaries, base: Workload, passes: Sequence[Pass], shape: Shape | None = None
    ) -> None:
        self.passes, self.failures = sorted(passes, key=lambda one: (one[:-1], repr(one.variant))), dict[int, str]()
        columns = np.array([one[:-1] for one in self.passes], float).T
        self.batch, self.checkpointing, self.tensor, self.gathers_in_16_bits, self.chunked_loss = columns
        variants = list(dict.fromkeys(one.variant for one in self.passes))
        self.variant = np.array([variants.index(one.variant) for one in self.passes], float)
        self.context = np.array([one.variant.context for one in self.passes], float)
        self.recomputed_share = np.array([_recomputed_share(one, base) for one in self.passes])
        self._shape = shape
        self.is_traced, self.is_sampled = np.zeros(len(passes), bool), np.zeros(len(passes), bool)
        self.known = PassFigures(*np.zeros((len(PassFigures._fields), len(passes))))
        self._summaries, self._base, self._gpu = summaries, base, summaries.predictor.session.gpu(base)
        self.least_seconds_per_sample = 0.0
        self._sample()

    def any_with_weights_of(self, wanted: Pass) -> PassSummary:
        """Return the summary of some pass that has this one's tensor degree and precision, and so its weights."""
        alike, reasons = [one for one in self.passes if one.weights == wanted.weights], []
        for one in sorted(alike, key=lambda one: one.chunked_loss)[:_TRIES]:
            found = self._summaries.any_gpus_pass(one, self._base, self._shape)
            if isinstance(found, PassSummary):
                return found
            reasons.append(found)
        raise DryfitError(reasons[0])

    def _sample(self) -> None:
        """Start from the plainest pass at its two smallest batches."""
        order = (-self.gathers_in_16_bits, self.chunked_loss, self.recomputed_share, self.tensor * self.context)
        first = np.lexsort(order)[0]
        plainest, is_whole = self.passes[first], self.tensor[first] * self.context[first] == 1
        rows = [row for row, one in enumerate(self.passes) if one == plainest._replace(batch=one.batch)]
        found: list[tuple[int, PassSummary]] = []
        for row in rows[:_TRIES]:
            if len(found) < 2:
                summary = self._summaries.any_gpus_pass(self.passes[row], self._base, self._shape)
                found += [(row, summary)] if isinstance(summary, PassSummary) else []
        if found:
            self._read(*found[-1])
        obeys_peak_rate = not (self._gpu.calibration or self._gpu.correction)
        if len(found) == 2 and is_whole and not self.recomputed_share[first] and obeys_peak_rate:
            # Two batches part the FLOPs of a sample from those that all samples share.
            (small, small_flops), (large, large_flops) = ((self.batch[r], s.least_product_flops) for r, s in found)
            flops = min((large_flops - small_flops) / (large - small), large_flops / large, small_flops / small)
            peak_rate, _ = Device(self._gpu).matrix_rate(self._base.compute_dtype, allows_tf32=True)
            self.least_seconds_per_sample = max(flops, 0) / peak_rate

    def trace(self, row: int) -> None:
        """Trace a pass for this GPU, and time its kernels."""
        try:
            summary = self._summaries.predictor.summary(self._workload(row))
        except DryfitError as error:  # batch norm, for one, cannot train on a single sample
            self.failures[row] = str(error)
        else:
            self._read(row, summary)
            self.is_traced[row] = True

    def _workload(self, row: int) -> Workload:
        return self._summaries.workload_of(self.passes[row], self._base, self._shape)

    def _read(self, row: int, summary: PassSummary) -> None:
        workload = self._workload(row)
        self._summaries.predictor.effort.spend("time_kernels", len(summary.runs), once_for=workload)
        forward_seconds = backward_seconds = host_seconds = powered_seconds = 0.0
        for kernel, cost in costs_of_kernels(summary.runs, workload, self._gpu, fitted_constants()).items():
            forward_runs, backward_runs = summary.runs[kernel]
            seconds = cost.collective_seconds or cost.time.seconds
            forward_seconds += forward_runs * seconds
            backward_seconds += backward_runs * seconds
            host_seconds += (forward_runs + backward_runs) * cost.host_seconds
            power_share = POWER_SHARES["compute" if cost.time.is_compute_bound else "memory"] - POWER_SHARES["host"]
            powered_seconds += (forward_runs + backward_runs) * cost.time.seconds * power_share
        figures = (forward_seconds, backward_seconds, host_seconds, powered_seconds * self._gpu.watts, *summary.nbytes)
        for column, figure in zip(self.known, figures, strict=True):
            column[row] = figure
        self.is_sampled[row] = True

    def least(self) -> PassFigures:
        """Return lower bounds. Those of a pass that was not traced hold whatever kernels it would run.

        Its products take their FLOPs at the peak rate, it keeps no less than a smaller batch does, and checkpointing
        makes it no faster.
        """
        least = PassFigures(*np.where(self.is_traced, self.known, 0.0))
        untraced, traced = ~self.is_traced, np.flatnonzero(self.is_traced)
        least.forward_seconds[untraced] = (self.least_seconds_per_sample * self.batch / (self.tensor * self.context))[
            untraced
        ]

        def equal(column: Floats) -> Mask:
            is_equal: Mask = column[:, None] == column[traced]
            return is_equal

        is_alike = equal(self.tensor) & equal(self.gathers_in_16_bits) & equal(self.chunked_loss) & untraced[:, None]
        is_alike &= equal(self.variant)
        is_smaller = is_alike & equal(self.checkpointing) & (self.batch[:, None] > self.batch[traced])
        for column in (least.kept_bytes, least.block_kept_bytes):
            np.maximum(column, np.where(is_smaller, column[traced], 0).max(axis=1, initial=0), out=column)
        np.maximum(least.peak_bytes, least.kept_bytes, out=least.peak_bytes)
        rows, twins = np.nonzero(is_alike & equal(self.batch) & (self.checkpointing[traced] == 0))
        for column in (least.forward_seconds, least.backward_seconds, least.host_seconds, least.busy_joules):
            column[rows] = column[traced[twins]]
        return least


def _recomputed_share(one: Pass, base: Workload) -> float:
    """Return about how much of its forward a pass recomputes, for guesses."""
    return 1.0 if one.checkpointing else 0.5 if (one.variant.settings or base).recompute else 0.0
