"""A lower bound on any stage's peak memory, quick enough to try on every run of pieces.

It follows the bytes alive in the undivided pass, less what the pieces outside the stage had made. It leaves out the
allocator's rounding and kernels' scratch, which only a replay of the stage can add.
"""

import numpy as np

from dryfit._estimate.scratch import cublas_workspace_bytes, uses_cublas
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY
from dryfit._pipeline.buffers import Buffers
from dryfit._pipeline.cuts import FIRST_PASS
from dryfit._pipeline.pieces import Floats, Held, Indices, Pieces, running_total
from dryfit._pipeline.timetable import Order


class _RangeMax:
    """Row r holds the maximum of each run of 2^r values, and any run is covered by two of those."""

    def __init__(self, values: list[int]) -> None:
        rows = [np.array(values, float)]
        while 2 ** len(rows) <= len(values):
            rows.append(np.maximum(rows[-1], np.roll(rows[-1], -(2 ** (len(rows) - 1)))))
        self._rows = np.stack(rows)

    def between(self, starts: Indices, ends: Indices) -> Floats:
        row = np.frexp(ends - starts)[1] - 1
        highest: Floats = np.maximum(self._rows[row, starts], self._rows[row, ends - (1 << row)])
        return highest


class _Curves:
    """Bytes alive over one micro-batch's passes, by piece, for the storages that have a size in `sizes`."""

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


class PeakFloor:
    def __init__(self, pieces: Pieces, buffers: Buffers, undivided: Program, gpu: Gpu) -> None:
        trace = pieces.trace
        self._order, self._workload = Order.of(trace.workload), trace.workload
        self._buffers = buffers
        sizes = [0 if s in pieces.shared_gradients else kept.gpu_bytes for s, kept in enumerate(trace.storages)]
        roles = [storage.role for storage in trace.storages]
        self._curves = _Curves(pieces, [size * (role != "gradient") for size, role in zip(sizes, roles, strict=True)])
        keeps_whole_gradients = self._order.has_backward and not undivided.mesh.policy.gradients.is_sharded
        self._with_gradients = _Curves(pieces, sizes) if keeps_whole_gradients else self._curves

        lasting, gradient_bytes, update_bytes = _training_bytes(undivided)
        holders = [pieces.holders[parameter.storage] for parameter in trace.parameters]
        stored = undivided.trace.parameters  # sharded, where FSDP applies
        trained = np.array([p.spec.nbytes * p.spec.requires_grad for p in stored], float)
        shares = trained / max(trained.sum(), 1) * (1 - 1e-9)
        weights = np.array([undivided.trace.storages[parameter.storage].nbytes for parameter in stored], float)
        others = [(pieces.holders[s], sizes[s]) for s in trace.resident if roles[s] == "buffer"]
        self._resident = Held(
            pieces.count, [*zip(holders, weights + lasting * shares, strict=True), *others, *_workspaces(pieces, gpu)]
        )
        self._share = Held(pieces.count, zip(holders, shares, strict=True))
        self._gradient_bytes, self._update_bytes = gradient_bytes, update_bytes

    def _in_flight(self, chunk: int) -> int:
        is_interleaved = self._order.chunks_per_stage > 1
        return 1 if is_interleaved or not self._order.has_backward else self._order.forwards_before_backward(chunk)

    def additive(self, chunk: int) -> Floats:
        """A looser bound, as a running total."""
        return self._resident.unshared + (self._in_flight(chunk) - 1) * self._curves.kept

    def between(self, chunk: int, starts: Indices, ends: Indices) -> Floats:
        curves, microbatches, in_flight = self._curves, self._order.microbatches, self._in_flight(chunk)
        peak = curves.forward_peak(starts, ends)
        if self._order.has_backward:
            share, kept = self._share.between(starts, ends), curves.kept[ends] - curves.kept[starts]
            gradients = share * self._gradient_bytes
            # Whether gradients exist already while the most micro-batches are in flight.
            is_steady = self._workload.keep_grads or microbatches > in_flight
            moments = [
                (in_flight - 1) * kept + peak + gradients * is_steady,
                (in_flight - 1) * kept + self._with_gradients.backward_peak(starts, ends),
                gradients + share * self._update_bytes,
            ]
            if is_steady or microbatches > 1:
                moments.append((in_flight - 2 + is_steady) * kept + curves.backward_peak(starts, ends) + gradients)
            peak = np.maximum.reduce(moments)
        return self._resident.between(starts, ends) + self._buffers.between(starts, ends) + peak


def _training_bytes(undivided: Program) -> tuple[int, int, int]:
    """The whole model's optimizer state with DDP's buckets, its gradients, and the optimizer's temporaries."""
    trace = undivided.trace
    state = sum(storage.gpu_bytes for storage in trace.storages if storage.role == "optimizer")
    buckets = sum(trace.storages[s].nbytes for s in trace.resident if trace.storages[s].role == "gradient")
    gradients = {op.writes[0] for op in trace.ops if op.kernel is GRADIENT_READY}
    update = [s for op in undivided.later_step[-1].ops if op.phase == "optimizer" for s in op.allocates]
    gradient_bytes, update_bytes = (sum(trace.storages[s].nbytes for s in own) for own in (gradients, update))
    return state + buckets, gradient_bytes, update_bytes


def _workspaces(pieces: Pieces, gpu: Gpu) -> list[tuple[tuple[int, ...], float]]:
    """One for each thread that multiplies matrices."""
    ops = pieces.trace.ops
    products = {kernel for kernel in {op.kernel for op in ops} if uses_cublas(kernel)}
    threads: dict[bool, set[int]] = {}
    for op, piece in zip(ops, pieces.of_op, strict=True):
        if op.kernel in products:
            threads.setdefault(op.phase == "backward", set()).add(piece)
    return [(tuple(sorted(holders)), cublas_workspace_bytes(gpu)) for holders in threads.values()]
