"""Predicts the step time and the fullest stage of a pipeline, after choosing its cuts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dryfit._estimate.memory import Footprint
from dryfit._estimate.speed import joules_of, step_figures
from dryfit._estimate.timing.collectives import link_kind_of
from dryfit._estimate.timing.uncertainty import pipeline_range
from dryfit._ir.program import Program
from dryfit._pipeline.balance import BalanceMetric, StagePartition, fitting_partition, footprints, least_full_partition
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.timetable import Action, simulate
from dryfit._results.speed import Speed

_WARNED_BUBBLE = 0.4


class Pipeline:
    """A model cut into stages. The cuts are the best that fit, or else those that come nearest to fitting."""

    def __init__(self, chain: Chain, by: BalanceMetric | None = None) -> None:
        self.chain = chain
        self.by: BalanceMetric = by or ("flops" if chain.workload.gpu is None else "time")

    @cached_property
    def fitting_partition(self) -> StagePartition | None:
        return fitting_partition(self.chain, self.by)

    @cached_property
    def partition(self) -> StagePartition:
        return self.fitting_partition or least_full_partition(self.chain)

    @cached_property
    def chunks(self) -> list[range]:
        return self.partition.chunks

    @cached_property
    def cuts(self) -> list[str]:
        """Return the names of the modules that the cuts stand before."""
        return [self.chain.cuts.name(self.chain.pieces.cuts[bound - 1]) for bound in self.partition.bounds[1:-1]]

    @cached_property
    def footprints(self) -> list[Footprint]:
        return footprints(self.chain, self.partition)

    @cached_property
    def fullest_stage(self) -> int:
        """Return the stage with the highest peak. A stage that does not fit ranks above any that does."""
        fullness = [(not footprint.fits, footprint.peak_allocated_bytes) for footprint in self.footprints]
        return fullness.index(max(fullness))

    def programs(self) -> list[Program]:
        """Return each stage's program."""
        stages = self.chain.schedule.stages
        return [self.chain.program(stage, self.chunks[stage::stages]) for stage in range(stages)]

    def fullest_program(self) -> Program:
        """Return the fullest stage's program, with the pipeline's assumptions attached."""
        stage, stages = self.fullest_stage, self.chain.schedule.stages
        program = self.chain.program(stage, self.chunks[stage::stages])
        notes = (f"The figures are for stage {stage} of 0 to {stages - 1}, the fullest", self._cut_note())
        trace = replace(program.trace, assumptions=self.chain.stage_costs[stage].undivided.trace.assumptions)
        return replace(program, trace=trace.assuming(*notes, *self.assumptions()))

    @cached_property
    def seconds(self) -> tuple[list[float], list[float]]:
        """Return each chunk's time for one micro-batch: in forward, and in backward or all of decoding."""
        pairs = [self.chain.seconds(k, np.array(c.start), np.array(c.stop)) for k, c in enumerate(self.chunks)]
        return [float(forward) for forward, _ in pairs], [float(later) for _, later in pairs]

    @cached_property
    def action_end_seconds(self) -> dict[Action, float]:
        return simulate(self.chain.schedule, *self.seconds)

    @cached_property
    def _passes_seconds(self) -> float:
        """Return the time until the last micro-batch finishes.

        In generation, each new token passes through every stage before the next can begin.
        """
        later, schedule = self.seconds[1], self.chain.schedule
        decoding = 0 if schedule.has_backward else max(sum(later), schedule.microbatches * max(later))
        return max(self.action_end_seconds.values()) + decoding

    @property
    def bubble(self) -> float:
        """Return the share of the passes' time for which the average stage is idle."""
        schedule = self.chain.schedule
        busy = schedule.microbatches * math.fsum(self.seconds[0] + self.seconds[1])
        return max(1 - busy / (schedule.stages * self._passes_seconds), 0.0)

    @cached_property
    def step_seconds(self) -> float:
        """Return the time of a whole step.

        After its last action, a stage all-reduces the gradients of tied weights and then updates its weights.
        """
        chain, stages = self.chain, self.chain.schedule.stages
        done = [0.0] * stages
        for action, end in self.action_end_seconds.items():
            done[action.chunk % stages] = max(done[action.chunk % stages], end)
        trained = [0] * stages
        for parameter in chain.pieces.trace.parameters:
            if not (parameter.spec.requires_grad and chain.schedule.has_backward):
                continue
            holders = self.stages_of(chain.pieces.holders[parameter.storage])
            for stage in holders:
                trained[stage] += parameter.spec.nbytes
            if len(holders) > 1:
                summing = chain.link(holders[0], holders[-1]).seconds(parameter.spec.nbytes, "all_reduce")
                summed = max(done[stage] for stage in holders) + summing
                done = [summed if stage in holders else end for stage, end in enumerate(done)]
        total = sum(p.spec.nbytes for p in chain.pieces.trace.parameters if p.spec.requires_grad) or 1
        closing = (
            costs.times.step_end_seconds * own / total for costs, own in zip(chain.stage_costs, trained, strict=True)
        )
        return max(self._passes_seconds, *(end + more for end, more in zip(done, closing, strict=True)))

    def stages_of(self, pieces: Sequence[int]) -> list[int]:
        """Return the stages that run any of these pieces."""
        return sorted({self.chunk_of_piece[piece] % self.chain.schedule.stages for piece in pieces})

    @cached_property
    def chunk_of_piece(self) -> list[int]:
        return [number for number, chunk in enumerate(self.chunks) for _ in chunk]

    @property
    def samples_per_step(self) -> int:
        return self.chain.workload.micro_batch * self.chain.mesh.replicas * self.chain.schedule.microbatches

    @cached_property
    def spread(self) -> tuple[float, list[str]]:
        """Return the factor from the step time to either end of its range, and the warnings about that time."""
        chain, on_links = self.chain, dict[str, float]()
        for number, chunk in enumerate(self.chunks):
            link = chain.link(number, number + 1 if number + 1 < len(self.chunks) else number - 1)
            kind = link_kind_of(link.kernel("broadcast", 0), link.gpu, link.nodes.gpus)
            sending = sum(chain.sending_seconds(number, np.array(chunk.start), np.array(chunk.stop)))
            on_links[kind] = on_links.get(kind, 0) + float(sending) / math.fsum(self.seconds[0] + self.seconds[1])
        speeds = [costs.times.undivided for costs in chain.stage_costs]
        spread = max(speed.step_seconds_high / speed.step_seconds for speed in speeds)
        spread, range_warnings = pipeline_range(spread, on_links) if chain.schedule.stages > 1 else (spread, [])
        if self.bubble > _WARNED_BUBBLE and chain.schedule.has_backward:
            range_warnings.append(
                f"The GPUs wait for each other {self.bubble:.0%} of the time; more --microbatches help"
            )
        return spread, list(
            dict.fromkeys([*(warning for speed in speeds for warning in speed.warnings), *range_warnings])
        )

    def speed(self) -> Speed:
        """Return the pipeline's speed.

        The breakdowns are for the average GPU, whose idle time counts as communication.
        """
        chain, schedule, seconds = self.chain, self.chain.schedule, self.step_seconds
        whole, gpu = chain.stage_costs[0].times.undivided, chain.stage_costs[0].gpu
        passes = 1 if schedule.has_backward else schedule.microbatches  # an undivided training step has them all
        share = min(passes / schedule.stages, seconds / whole.step_seconds)

        def with_waiting(parts: Mapping[Any, float], name: str) -> dict[Any, float]:
            scaled = {key: spent * share for key, spent in parts.items()}
            return scaled | {name: scaled.get(name, 0.0) + seconds - whole.step_seconds * share}

        by_bound = with_waiting(whole.seconds_by_bound, "communication")
        by_kind = with_waiting(whole.seconds_by_kind, "communication")
        (spread, warnings), samples = self.spread, self.samples_per_step
        prefill_seconds, later_tokens = max(self.action_end_seconds.values()), (chain.workload.new_tokens or 1) - 1
        figures = {
            **step_figures(seconds, spread, samples),
            "tokens_per_second": whole.tokens_per_second
            and whole.tokens_per_second / whole.samples_per_second * samples / seconds,
            "first_token_seconds": whole.first_token_seconds and prefill_seconds,
            "next_token_seconds": (seconds - prefill_seconds) / later_tokens if later_tokens else None,
            "bound": max(by_bound, key=by_bound.__getitem__),
            "mfu": whole.mfu * whole.step_seconds * passes / schedule.stages / seconds,
            "joules_per_sample": chain.mesh.gpus * joules_of(gpu, by_bound) / samples,
            "bubble": self.bubble,
            "seconds_by_phase": with_waiting(whole.seconds_by_phase, "pipeline"),
            "seconds_by_kind": dict(sorted(by_kind.items(), key=lambda item: -item[1])),
            "seconds_by_bound": by_bound,
        }
        return whole.model_copy(
            update=figures
            | {
                "warnings": warnings,
                "assumptions": [*whole.assumptions, self._cut_note(), *self.assumptions()],
                "basis": whole.basis | {"bubble": "predicted"},
            }
        )

    def _cut_note(self) -> str:
        shown = self.cuts if len(self.cuts) < 9 else [*self.cuts[:3], "...", self.cuts[-1]]
        if self.chain.is_cut_evenly:
            return f"The pipeline is cut evenly, before {', '.join(shown)}; `dryfit split` finds better cuts for --at"
        return f"The pipeline is cut before {', '.join(shown)}; `dryfit split` shows each stage"

    def assumptions(self) -> list[str]:
        notes = ["Stages keep a buffer for each micro-batch that they receive, as torch.distributed.pipelining does"]
        if self.chain.workload.trainer == "megatron":
            notes = [
                "Stages are balanced, where Megatron gives each the same count of layers unless it is told otherwise"
            ]
        if self.chain.mesh.policy.gradients.is_sharded:
            notes.append(
                "Gradients are sharded after every micro-batch. By default torch's pipelines keep them and the weights "
                "whole until the step ends, which needs about what zero1 does"
            )
        if self.chain.schedule.chunks_per_stage > 1 and not (self.chain.workload.at or self.chain.is_cut_evenly):
            notes.append("Under interleaving the cuts balance the chunks, and not each stage's sum of them")
        return notes
