"""A model's pieces on a row of cards: what any run of them costs on any stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dryfit._base.errors import WorkloadError
from dryfit._estimate.memory import Footprint, capacity_of, footprint_of
from dryfit._estimate.replay import ops_in_replay
from dryfit._hardware.gpus import Gpu
from dryfit._ir.flops import matrix_flops
from dryfit._ir.program import Program
from dryfit._ir.trace import FORWARD_PHASES, Trace
from dryfit._pipeline.buffers import Buffers, buffers_of
from dryfit._pipeline.cuts import Cuts
from dryfit._pipeline.in_flight import scheduled_passes
from dryfit._pipeline.peak_floor import PeakFloor
from dryfit._pipeline.piece_times import Link, PieceTimes, times_of
from dryfit._pipeline.pieces import Floats, Held, Indices, Pieces, running_total
from dryfit._pipeline.stages import Stages
from dryfit._pipeline.timetable import Order
from dryfit._pipeline.traffic import Traffic, traffic_of
from dryfit._transform.program import as_stored, loop_of
from dryfit._workload.mesh import mesh_of


@dataclass
class OnCard:
    """The pieces as one kind of card runs them. Cards may pick different kernels, but they share the cuts."""

    pieces: Pieces
    gpu: Gpu

    @cached_property
    def traffic(self) -> Traffic:
        return traffic_of(self.pieces, "prefill" if self.pieces.trace.workload.mode == "generate" else "forward")

    @cached_property
    def decode_bytes(self) -> Floats:
        return traffic_of(self.pieces, "first_decode").forward_bytes

    @cached_property
    def buffers(self) -> Buffers:
        return buffers_of(self.pieces, self.traffic)

    @cached_property
    def undivided(self) -> Program:
        return loop_of(self.pieces.trace)

    @cached_property
    def capacity_bytes(self) -> int:
        return capacity_of(self.undivided, self.gpu)

    @cached_property
    def times(self) -> PieceTimes:
        trace = self.pieces.trace
        return times_of(
            self.pieces, loop_of(trace, fusing=True) if trace.workload.compile else self.undivided, self.gpu
        )

    @cached_property
    def peak_floor(self) -> PeakFloor:
        return PeakFloor(self.pieces, self.buffers, self.undivided, self.gpu)

    @cached_property
    def stages(self) -> Stages:
        return Stages(self.pieces, self.traffic, self.buffers)


class Chain:
    """`cards` has a trace and a GPU for each stage. Past `most_cuts`, only those between blocks are on offer."""

    def __init__(
        self,
        cards: Sequence[tuple[Trace, Gpu]],
        *,
        whole_blocks: bool = False,
        most_cuts: float = math.inf,
        stored: Trace | None = None,
    ) -> None:
        self.captured = cards[0][0]
        self.workload = workload = self.captured.workload
        self.mesh, self.order = mesh_of(workload), Order.of(workload)
        # Tensor parallelism and FSDP work on a block at a time.
        self.whole_blocks = whole_blocks or self.mesh.tensor > 1 or self.mesh.policy.gradients.is_sharded
        self.cuts = Cuts(self.captured)
        offered = self._offered_cuts(most_cuts)
        kinds = {gpu: trace for trace, gpu in reversed(cards)}
        by_kind = {gpu: OnCard(Pieces(stored or as_stored(trace), offered), gpu) for gpu, trace in kinds.items()}
        self.cards = [by_kind[gpu] for _, gpu in cards]
        self.pieces = self.cards[0].pieces
        self.ops_replayed = 0
        self._link_seconds: dict[tuple[Link, bool], Floats] = {}
        self._footprints: dict[tuple[int, tuple[range, ...]], Footprint] = {}

    def _offered_cuts(self, most_cuts: float) -> list[int]:
        workload, chunks = self.workload, self.order.chunks
        if workload.at:
            if len(workload.at) != chunks - 1:
                raise WorkloadError(
                    f"--at names {len(workload.at)} cuts, and {chunks} parts have {chunks - 1}. Make them agree."
                )
            return self.cuts.named(workload.at, whole_blocks=self.whole_blocks)
        offered = self.cuts.on_offer(whole_blocks=self.whole_blocks)
        if len(offered) > most_cuts and chunks <= len(fewer := self.cuts.on_offer(whole_blocks=True)) < len(offered):
            self.whole_blocks = True
            return fewer
        if len(offered) < chunks - 1:
            where = "between whole blocks" if self.whole_blocks else "before a module that is called once"
            raise WorkloadError(
                f"{workload.model} has {len(offered)} places to cut {where}, so it makes {len(offered) + 1} "
                f"parts at most, and not {chunks}. Ask for fewer."
            )
        return offered

    def card(self, chunk: int) -> OnCard:
        return self.cards[chunk % self.order.stages]

    @cached_property
    def flops(self) -> tuple[Floats, Floats]:
        """Running totals for forward and for backward, of the whole model and not of one tensor-parallel rank."""
        trace = self.captured
        of_op = self.pieces.of_op if self.pieces.trace is trace else self.pieces.assign(trace.ops)
        counts = {kernel: matrix_flops(kernel) for kernel in {op.kernel for op in trace.ops}}
        halves = [[0] * self.pieces.count, [0] * self.pieces.count]  # in whole numbers, as `profile` counts
        for op, piece in zip(trace.ops, of_op, strict=True):
            if count := counts[op.kernel]:
                halves[op.phase not in FORWARD_PHASES][piece] += count * round(2 * trace.repeats(op.phase))
        return running_total(halves[0]) / 2, running_total(halves[1]) / 2

    @cached_property
    def params(self) -> Held:
        stored = zip(self.pieces.trace.parameters, self.captured.parameters, strict=True)
        return Held(self.pieces.count, ((self.pieces.holders[p.storage], whole.spec.numel) for p, whole in stored))

    def link(self, chunk: int, other_chunk: int) -> Link:
        stages = chunk % self.order.stages, other_chunk % self.order.stages
        first, second = (stage * self.mesh.replicas * self.mesh.tensor for stage in stages)
        gpus = self.cards[stages[0]].gpu, self.cards[stages[1]].gpu
        return Link.between(gpus, (first, second), self.workload.gpus_per_node)

    def sending_seconds(self, chunk: int, starts: Indices, ends: Indices) -> tuple[Floats, Floats]:
        """In forward, and in backward or in all of decoding. A stage does nothing else while it sends."""
        forward = self._on_link(chunk, chunk + 1, False)[ends]
        if self.workload.mode == "generate":
            return forward, self._on_link(chunk, chunk + 1, True)[ends] * ((self.workload.new_tokens or 1) - 1)
        if self.workload.mode == "train":
            return forward, self._on_link(chunk, chunk - 1, True)[starts]
        return forward, np.zeros_like(forward)

    def _on_link(self, chunk: int, receiver: int, is_later: bool) -> Floats:
        link, card = self.link(chunk, receiver), self.cards[0]
        if (link, is_later) not in self._link_seconds:
            nbytes = card.traffic.forward_bytes
            if is_later:
                nbytes = card.decode_bytes if self.workload.mode == "generate" else card.traffic.gradient_bytes
            self._link_seconds[link, is_later] = link.seconds_by_cut(nbytes)
        return self._link_seconds[link, is_later]

    def seconds(self, chunk: int, starts: Indices, ends: Indices) -> tuple[Floats, Floats]:
        """For one micro-batch, sending included: forward, and backward or all of decoding."""
        times, (forward, later) = self.card(chunk).times, self.sending_seconds(chunk, starts, ends)
        return times.forward[ends] - times.forward[starts] + forward, times.later[ends] - times.later[starts] + later

    def program(self, stage: int, chunks: Sequence[range]) -> Program:
        return loop_of(
            self.cards[stage].stages.trace_of(chunks),
            in_flight=partial(scheduled_passes, order=self.order, stage=stage),
        )

    def footprint(self, stage: int, chunks: tuple[range, ...]) -> Footprint:
        if (stage, chunks) not in self._footprints:
            program = self.program(stage, chunks)
            self._footprints[stage, chunks] = footprint_of(program, self.cards[stage].gpu)
            self.ops_replayed += ops_in_replay(program)
        return self._footprints[stage, chunks]
