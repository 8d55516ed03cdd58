"""Computes a lower bound on a stage's peak memory, quickly enough to try on every run of pieces.

The bound is the live bytes of the undivided pass, less those that pieces outside the stage allocated. It leaves out the
allocator's rounding and kernels' scratch, which only a replay of the stage can add.
"""

from collections import Counter

import numpy as np

from dryfit._estimate.scratch import cublas_workspace_bytes, uses_cublas
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY
from dryfit._pipeline.buffers import Buffers
from dryfit._pipeline.cuts import FIRST_PASS
from dryfit._pipeline.pieces import Floats, Indices, Pieces, SharedRangeSum, running_total
from dryfit._pipeline.timetable import PipelineSchedule
from dryfit._transform.program import has_even_update


class _RangeMax:
    """A sparse table for range-maximum queries.

    Row r holds the maximum of each run of 2^r values, and two such runs cover any range.
    """

    def __init__(self, values: list[int]) -> None:
        rows = [np.array(values, float)]
        while 2 ** len(rows) <= len(values):
            rows.append(np.maximum(rows[-1], np.roll(rows[-1], -(2 ** (len(rows) - 1)))))
        self._rows = np.stack(rows)

    def between(self, starts: Indices, ends: Indices) -> Floats:
        row = np.frexp(ends - starts)[1] - 1
        highest: Floats = np.maximum(self._rows[row, starts], self._rows[row, ends - (1 << row)])
        return highest


class _LiveBytes:
    """The live bytes in each piece over one micro-batch's forward and backward. `sizes` gives each storage's bytes."""

    def __init__(self, pieces: Pieces, sizes: list[int]) -> None:
        count, makers = pieces.count, pieces.of_storage
        forward_peaks, backward_peaks = [0] * count, [0] * count
        at_cut = [0] * (count + 1)  # alive as forward passes each cut
        from_later = [0] * (count + 1)  # made after each cut, and alive as backward passes it
        by_maker, kept = [0] * count, None
        alive, later, current = 0, 0, count - 1
        for op, piece in zip(pieces.trace.ops, pieces.of_op, strict=True):
            is_backward = op.phase in BACKWARD_PHASES
            if is_backward:
                kept = kept or list(by_maker)
                while current > piece:
                    later += by_maker[current]
                    from_later[current], current = later, current - 1
            elif op.phase not in FIRST_PASS:
                break
            for storage in op.allocates:
                alive += sizes[storage]
                by_maker[piece] += sizes[storage]
            peaks = backward_peaks if is_backward else forward_peaks
            peaks[piece] = max(peaks[piece], alive)
            for storage in op.frees:
                if storage in makers:
                    alive -= sizes[storage]
                    by_maker[makers[storage]] -= sizes[storage]
                    later -= sizes[storage] if makers[storage] > current else 0
            if not is_backward:
                at_cut[piece + 1] = alive
        self.kept = running_total(kept or [0] * count)  # for backward
        self._forward, self._backward = _RangeMax(forward_peaks), _RangeMax(backward_peaks)
        self._at_cut: Floats = np.array(at_cut, float)
        self._from_later: Floats = np.array(from_later, float)

    def forward_peak(self, starts: Indices, ends: Indices) -> Floats:
        return self._forward.between(starts, ends) - self._at_cut[starts]

    def backward_peak(self, starts: Indices, ends: Indices) -> Floats:
        return self._backward.between(starts, ends) - self.kept[starts] - self._from_later[ends]


class PeakBound:
    """A lower bound on the peak allocated bytes of any chunk."""

    def __init__(self, pieces: Pieces, buffers: Buffers, undivided: Program, gpu: Gpu) -> None:
        trace = pieces.trace
        self._schedule, self._workload = PipelineSchedule.of(trace.workload), trace.workload
        self._buffers = buffers
        sizes = [0 if s in pieces.shared_gradients else kept.gpu_bytes for s, kept in enumerate(trace.storages)]
        roles = [storage.role for storage in trace.storages]
        self._live_bytes = _LiveBytes(
            pieces, [0 if role == "gradient" else size for size, role in zip(sizes, roles, strict=True)]
        )
        lasting, gradient_bytes, update_bytes = _training_bytes(undivided)
        keeps_whole_gradients = gradient_bytes and not undivided.mesh.policy.gradients.is_sharded
        self._with_gradients = _LiveBytes(pieces, sizes) if keeps_whole_gradients else self._live_bytes

        holders = [pieces.holders[parameter.storage] for parameter in trace.parameters]
        stored = undivided.trace.parameters  # sharded, where FSDP applies
        trained = np.array([p.spec.nbytes if p.spec.requires_grad else 0 for p in stored], float)
        shares = trained / max(trained.sum(), 1) * (1 - 1e-9)
        weights = np.array([undivided.trace.storages[parameter.storage].gpu_bytes for parameter in stored], float)
        weights += np.array([lasting.pop(parameter.name, 0) for parameter in stored], float)
        others = [(pieces.holders[s], sizes[s]) for s in trace.resident if roles[s] == "buffer"]
        self._resident = SharedRangeSum(
            pieces.count,
            [*zip(holders, weights + lasting.total() * shares, strict=True), *others, *_workspaces(pieces, gpu)],
        )
        self._share = SharedRangeSum(pieces.count, zip(holders, shares, strict=True))
        self._gradient_bytes, self._update_bytes = gradient_bytes, update_bytes

    def _in_flight(self, chunk: int) -> int:
        """Return a lower bound on how many micro-batches' activations a chunk holds at once."""
        is_interleaved = self._schedule.chunks_per_stage > 1
        return (
            1 if is_interleaved or not self._schedule.has_backward else self._schedule.forwards_before_backward(chunk)
        )

    def additive(self, chunk: int) -> Floats:
        """Return a looser bound as a running total over pieces, which is the form that the partitioner prunes with."""
        return self._resident.unshared + (self._in_flight(chunk) - 1) * self._live_bytes.kept

    def between(self, chunk: int, starts: Indices, ends: Indices) -> Floats:
        """Return the bound for each run of pieces from `starts` to `ends`, if it were this chunk."""
        live_bytes, microbatches, in_flight = self._live_bytes, self._schedule.microbatches, self._in_flight(chunk)
        peak = live_bytes.forward_peak(starts, ends)
        if self._schedule.has_backward:
            share, kept = self._share.between(starts, ends), live_bytes.kept[ends] - live_bytes.kept[starts]
            gradients = share * self._gradient_bytes
            # Whether gradients exist already while the most micro-batches are in flight.
            is_steady = self._workload.keep_grads or microbatches > in_flight
            moments = [
                (in_flight - 1) * kept + peak + (gradients if is_steady else 0),
                (in_flight - 1) * kept + self._with_gradients.backward_peak(starts, ends),
                gradients + share * self._update_bytes,
            ]
            if is_steady or microbatches > 1:
                others_in_flight = in_flight - 1 if is_steady else in_flight - 2
                moments.append(others_in_flight * kept + live_bytes.backward_peak(starts, ends) + gradients)
            peak = np.maximum.reduce(moments)
        return self._resident.between(starts, ends) + self._buffers.between(starts, ends) + peak


def _training_bytes(undivided: Program) -> tuple[Counter[str], int, int]:
    """Return the model's bytes of optimizer state with standing buckets, of gradients, and of the update's temporaries.

    The first are by the name of their parameter, or under some other name if they belong to all.
    """
    trace, storages = undivided.trace, undivided.trace.storages
    lasting: Counter[str] = Counter()
    resident = set(trace.resident)
    for number, storage in enumerate(storages):
        if storage.role == "optimizer" or (storage.role == "gradient" and number in resident):
            lasting[trace.labels[number].name if number in trace.labels else ""] += storage.gpu_bytes
    first_pass = undivided.first_step[0].ops
    gradients = {op.writes[0] for op in first_pass if op.kernel is GRADIENT_READY} - resident
    gradients.difference_update(storage for op in first_pass for storage in op.frees)
    live_bytes = update_bytes = 0
    for op in undivided.later_step[-1].ops if has_even_update(trace.workload) else ():
        live_bytes += sum(storages[s].gpu_bytes for s in op.allocates)
        update_bytes = max(update_bytes, live_bytes)
        live_bytes -= sum(storages[s].gpu_bytes for s in op.frees)
    return lasting, sum(storages[s].gpu_bytes for s in gradients), update_bytes


def _workspaces(pieces: Pieces, gpu: Gpu) -> list[tuple[tuple[int, ...], float]]:
    """Return the pieces that use each cuBLAS workspace, and its bytes. Forward and backward have one each."""
    ops = pieces.trace.ops
    products = {kernel for kernel in {op.kernel for op in ops} if uses_cublas(kernel)}
    threads: dict[bool, set[int]] = {}
    for op, piece in zip(ops, pieces.of_op, strict=True):
        if op.kernel in products:
            threads.setdefault(op.phase == "backward", set()).add(piece)
    return [(tuple(sorted(holders)), cublas_workspace_bytes(gpu)) for holders in threads.values()]
