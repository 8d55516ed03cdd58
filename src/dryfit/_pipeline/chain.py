"""Computes the time and memory of any run of a model's pieces on any stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dryfit._base.errors import WorkloadError
from dryfit._estimate.memory import Footprint, capacity_of, footprint_of
from dryfit._estimate.replay import ops_in_replay
from dryfit._estimate.timing.collectives import Nodes
from dryfit._hardware.gpus import Gpu
from dryfit._ir.flops import matrix_flops
from dryfit._ir.program import Program
from dryfit._ir.trace import FORWARD_PHASES, Trace
from dryfit._pipeline.buffers import Buffers, buffers_of
from dryfit._pipeline.cuts import Cuts
from dryfit._pipeline.in_flight import scheduled_passes
from dryfit._pipeline.peak_bound import PeakBound
from dryfit._pipeline.piece_times import Link, PieceTimes, times_of
from dryfit._pipeline.pieces import Floats, Indices, Pieces, SharedRangeSum, running_total
from dryfit._pipeline.stages import StageBuilder
from dryfit._pipeline.timetable import PipelineSchedule
from dryfit._pipeline.traffic import Traffic, traffic_of
from dryfit._transform.compiling.compiled import CUT_BLOCKS_FACT
from dryfit._transform.program import as_stored, loop_of
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import mesh_of


@dataclass
class PieceCosts:
    """The time, traffic and memory of the pieces on one kind of GPU, each computed on first use.

    Different GPUs may pick different kernels, but they share the cuts.
    """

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
        """Return the step of the whole model, without a pipeline."""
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
    def peak_bound(self) -> PeakBound:
        return PeakBound(self.pieces, self.buffers, self.undivided, self.gpu)

    @cached_property
    def stages(self) -> StageBuilder:
        return StageBuilder(self.pieces, self.traffic, self.buffers)


class Chain:
    """A model as a sequence of pieces, with the GPU of each stage, before the cuts are chosen.

    `stages` has a trace and a GPU for each stage. If there are more than `most_cuts` candidate cuts, only those between
    repeated blocks are kept.
    """

    def __init__(
        self,
        stages: Sequence[tuple[Trace, Gpu]],
        *,
        whole_blocks: bool = False,
        most_cuts: float = math.inf,
        stored: Trace | None = None,
        as_trainer_cuts: bool = False,
    ) -> None:
        self.captured = stages[0][0]
        self.workload = workload = self.captured.workload
        self.mesh, self.schedule = mesh_of(workload), PipelineSchedule.of(workload)
        # Tensor, context and expert parallelism and FSDP work on a block at a time.
        splits_blocks = self.mesh.tensor * self.mesh.context * self.mesh.expert > 1
        self.whole_blocks = whole_blocks or splits_blocks or self.mesh.policy.gradients.is_sharded
        self.whole_blocks |= workload.trainer == "megatron"  # whose stages are made of whole layers
        self.cuts = Cuts(self.captured)
        habit = SplittingHabits.of(workload).pipeline_cuts if as_trainer_cuts and not workload.at else "balanced"
        even = self.cuts.even(self.schedule.chunks, counts_ends=habit != "even") if habit != "balanced" else None
        self.is_cut_evenly = even is not None
        offered = even or self._candidate_cuts(most_cuts)
        if workload.compile and any(map(self.cuts.is_inside_block, offered)):
            stored, stages = (
                None,
                [(replace(trace, facts={**trace.facts, CUT_BLOCKS_FACT: True}), gpu) for trace, gpu in stages],
            )
        kinds = {gpu: trace for trace, gpu in reversed(stages)}
        by_kind = {gpu: PieceCosts(Pieces(stored or as_stored(trace), offered), gpu) for gpu, trace in kinds.items()}
        self.stage_costs = [by_kind[gpu] for _, gpu in stages]
        self.pieces = self.stage_costs[0].pieces
        self.ops_replayed = 0
        self._link_seconds: dict[tuple[Link, bool], Floats] = {}
        self._footprints: dict[tuple[int, tuple[range, ...]], Footprint] = {}

    def _candidate_cuts(self, most_cuts: float) -> list[int]:
        """Return the modules that a cut may stand before: those of --at, or else every allowed one."""
        workload, chunks = self.workload, self.schedule.chunks
        if workload.at:
            if len(workload.at) != chunks - 1:
                raise WorkloadError(
                    f"--at names {len(workload.at)} cuts, and {chunks} parts have {chunks - 1}. Make them agree."
                )
            return self.cuts.named(workload.at, whole_blocks=self.whole_blocks)
        offered = self.cuts.candidates(whole_blocks=self.whole_blocks)
        prefers_blocks = len(offered) > most_cuts or workload.compile  # a cut inside a block would break its graph
        if prefers_blocks and chunks <= len(fewer := self.cuts.candidates(whole_blocks=True)) < len(offered):
            self.whole_blocks = True
            return fewer
        if len(offered) < chunks - 1:
            where = "between whole blocks" if self.whole_blocks else "before a module that is called once"
            raise WorkloadError(
                f"{workload.model} has {len(offered)} places to cut {where}, so it makes {len(offered) + 1} "
                f"parts at most, and not {chunks}. Ask for fewer."
            )
        return offered

    def costs_of(self, chunk: int) -> PieceCosts:
        """Return the pieces' costs on the GPU that runs this chunk."""
        return self.stage_costs[chunk % self.schedule.stages]

    @cached_property
    def flops(self) -> tuple[Floats, Floats]:
        """Return running totals of forward and of backward FLOPs, before tensor parallelism divides them."""
        trace = self.captured
        of_op = self.pieces.of_op if self.pieces.trace is trace else self.pieces.assign(trace.ops)
        counts = {kernel: matrix_flops(kernel) for kernel in {op.kernel for op in trace.ops}}
        halves = [[0] * self.pieces.count, [0] * self.pieces.count]  # in whole numbers, as `profile` counts
        for op, piece in zip(trace.ops, of_op, strict=True):
            if count := counts[op.kernel]:
                halves[op.phase not in FORWARD_PHASES][piece] += count * round(2 * trace.repeats(op.phase))
        return running_total(halves[0]) / 2, running_total(halves[1]) / 2

    @cached_property
    def params(self) -> SharedRangeSum:
        """Return the parameter counts of runs of pieces. A tied weight counts once in each run."""
        stored = zip(self.pieces.trace.parameters, self.captured.parameters, strict=True)
        return SharedRangeSum(
            self.pieces.count, ((self.pieces.holders[p.storage], whole.spec.numel) for p, whole in stored)
        )

    def link(self, chunk: int, other_chunk: int) -> Link:
        """Return the link between the stages that run two chunks."""
        stages = chunk % self.schedule.stages, other_chunk % self.schedule.stages
        first, second = (stage * self.mesh.gpus // self.mesh.pipeline for stage in stages)
        gpus = self.stage_costs[stages[0]].gpu, self.stage_costs[stages[1]].gpu
        return Link.between(gpus, (first, second), Nodes.of(self.workload))

    def sending_seconds(self, chunk: int, starts: Indices, ends: Indices) -> tuple[Floats, Floats]:
        """Return the time that a chunk spends sending in forward, and in backward or in all of decoding.

        A stage does nothing else while it sends.
        """
        forward = self._link_seconds_by_cut(chunk, chunk + 1, False)[ends]
        if self.workload.mode == "generate":
            return forward, self._link_seconds_by_cut(chunk, chunk + 1, True)[ends] * (
                (self.workload.new_tokens or 1) - 1
            )
        if self.workload.mode == "train":
            return forward, self._link_seconds_by_cut(chunk, chunk - 1, True)[starts]
        return forward, np.zeros_like(forward)

    def _link_seconds_by_cut(self, chunk: int, receiver: int, is_later: bool) -> Floats:
        """Return the time to send across each cut: in forward, or with `is_later` in backward or one decode step."""
        link, costs = self.link(chunk, receiver), self.stage_costs[0]
        if (link, is_later) not in self._link_seconds:
            nbytes = costs.traffic.forward_bytes
            if is_later:
                nbytes = costs.decode_bytes if self.workload.mode == "generate" else costs.traffic.gradient_bytes
            self._link_seconds[link, is_later] = link.seconds_by_cut(nbytes)
        return self._link_seconds[link, is_later]

    def seconds(self, chunk: int, starts: Indices, ends: Indices) -> tuple[Floats, Floats]:
        """Return one micro-batch's time in forward, and in backward or all of decoding. Sending is included."""
        times, (forward, later) = self.costs_of(chunk).times, self.sending_seconds(chunk, starts, ends)
        return times.forward[ends] - times.forward[starts] + forward, times.later[ends] - times.later[starts] + later

    def program(self, stage: int, chunks: Sequence[range]) -> Program:
        """Return a stage's step for the memory replay, with its micro-batches in the order of the schedule."""
        return loop_of(
            self.stage_costs[stage].stages.trace_of(chunks),
            in_flight=partial(scheduled_passes, schedule=self.schedule, stage=stage),
        )

    def footprint(self, stage: int, chunks: tuple[range, ...]) -> Footprint:
        """Return the peak memory of a stage that runs these chunks. Each distinct stage is replayed once."""
        if (stage, chunks) not in self._footprints:
            program = self.program(stage, chunks)
            self._footprints[stage, chunks] = footprint_of(program, self.stage_costs[stage].gpu)
            self.ops_replayed += ops_in_replay(program)
        return self._footprints[stage, chunks]
