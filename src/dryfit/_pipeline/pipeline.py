"""A chain with its cuts chosen: the time of its step, and its fullest stage."""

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
from dryfit._pipeline.balance import Division, Measure, fitting_division, footprints, least_full_division
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.timetable import Turn, play
from dryfit._results.speed import Speed

_WARNED_BUBBLE = 0.4


class Pipeline:
    """A model cut into stages. The cuts are the best that fit, or else those that come nearest to fitting."""

    def __init__(self, chain: Chain, by: Measure | None = None) -> None:
        self.chain = chain
        self.by: Measure = by or ("flops" if chain.workload.gpu is None else "time")

    @cached_property
    def fitting_division(self) -> Division | None:
        return fitting_division(self.chain, self.by)

    @cached_property
    def division(self) -> Division:
        return self.fitting_division or least_full_division(self.chain)

    @cached_property
    def chunks(self) -> list[range]:
        return self.division.chunks

    @cached_property
    def cuts(self) -> list[str]:
        """The names of the modules that the cuts stand before."""
        return [self.chain.cuts.name(self.chain.pieces.cuts[bound - 1]) for bound in self.division.bounds[1:-1]]

    @cached_property
    def footprints(self) -> list[Footprint]:
        return footprints(self.chain, self.division)

    @cached_property
    def fullest_stage(self) -> int:
        fullness = [(not footprint.fits, footprint.peak_allocated_bytes) for footprint in self.footprints]
        return fullness.index(max(fullness))

    def fullest_program(self) -> Program:
        stage, stages = self.fullest_stage, self.chain.order.stages
        program = self.chain.program(stage, self.chunks[stage::stages])
        notes = (f"The figures are for stage {stage} of 0 to {stages - 1}, the fullest", self._cut_note())
        trace = replace(program.trace, assumptions=self.chain.cards[stage].undivided.trace.assumptions)
        return replace(program, trace=trace.assuming(*notes, *self.assumptions()))

    @cached_property
    def seconds(self) -> tuple[list[float], list[float]]:
        """Each chunk's, for one micro-batch: forward, and backward or all of decoding."""
        pairs = [self.chain.seconds(k, np.array(c.start), np.array(c.stop)) for k, c in enumerate(self.chunks)]
        return [float(forward) for forward, _ in pairs], [float(later) for _, later in pairs]

    @cached_property
    def turn_ends(self) -> dict[Turn, float]:
        return play(self.chain.order, *self.seconds)

    @cached_property
    def _passes_seconds(self) -> float:
        """Until the last micro-batch is through. Each new token goes round the stages before the next can begin."""
        later, order = self.seconds[1], self.chain.order
        decoding = 0 if order.has_backward else max(sum(later), order.microbatches * max(later))
        return max(self.turn_ends.values()) + decoding

    @property
    def bubble(self) -> float:
        order = self.chain.order
        busy = order.microbatches * math.fsum(self.seconds[0] + self.seconds[1])
        return max(1 - busy / (order.stages * self._passes_seconds), 0.0)

    @cached_property
    def step_seconds(self) -> float:
        """After its last turn a stage sums its tied gradients with the others', and then updates its weights."""
        chain, stages = self.chain, self.chain.order.stages
        done = [0.0] * stages
        for turn, end in self.turn_ends.items():
            done[turn.chunk % stages] = max(done[turn.chunk % stages], end)
        trained = [0] * stages
        for parameter in chain.pieces.trace.parameters:
            if not (parameter.spec.requires_grad and chain.order.has_backward):
                continue
            holders = self.stages_of(chain.pieces.holders[parameter.storage])
            for stage in holders:
                trained[stage] += parameter.spec.nbytes
            if len(holders) > 1:
                summing = chain.link(holders[0], holders[-1]).seconds(parameter.spec.nbytes, "all_reduce")
                summed = max(done[stage] for stage in holders) + summing
                done = [summed if stage in holders else end for stage, end in enumerate(done)]
        total = sum(p.spec.nbytes for p in chain.pieces.trace.parameters if p.spec.requires_grad) or 1
        closing = (card.times.closing_seconds * own / total for card, own in zip(chain.cards, trained, strict=True))
        return max(self._passes_seconds, *(end + more for end, more in zip(done, closing, strict=True)))

    def stages_of(self, pieces: Sequence[int]) -> list[int]:
        return sorted({self.chunk_of_piece[piece] % self.chain.order.stages for piece in pieces})

    @cached_property
    def chunk_of_piece(self) -> list[int]:
        return [number for number, chunk in enumerate(self.chunks) for _ in chunk]

    @property
    def samples_per_step(self) -> int:
        return self.chain.workload.micro_batch * self.chain.mesh.replicas * self.chain.order.microbatches

    @cached_property
    def spread(self) -> tuple[float, list[str]]:
        """The factor to either end of the range, and the warnings that go with the step's time."""
        chain, on_links = self.chain, dict[str, float]()
        for number, chunk in enumerate(self.chunks):
            link = chain.link(number, number + 1 if number + 1 < len(self.chunks) else number - 1)
            kind = link_kind_of(link.kernel("broadcast", 0), link.gpu, link.gpus_per_node)
            sending = sum(chain.sending_seconds(number, np.array(chunk.start), np.array(chunk.stop)))
            on_links[kind] = on_links.get(kind, 0) + float(sending) / math.fsum(self.seconds[0] + self.seconds[1])
        speeds = [card.times.undivided for card in chain.cards]
        spread = max(speed.step_seconds_high / speed.step_seconds for speed in speeds)
        spread, doubts = pipeline_range(spread, on_links) if chain.order.stages > 1 else (spread, [])
        if self.bubble > _WARNED_BUBBLE and chain.order.has_backward:
            doubts.append(f"The GPUs wait for each other {self.bubble:.0%} of the time; more --microbatches help")
        return spread, list(dict.fromkeys([*(warning for speed in speeds for warning in speed.warnings), *doubts]))

    def speed(self) -> Speed:
        """Its breakdowns are of the average GPU, whose waiting counts as communication."""
        chain, order, seconds = self.chain, self.chain.order, self.step_seconds
        whole, gpu = chain.cards[0].times.undivided, chain.cards[0].gpu
        passes = 1 if order.has_backward else order.microbatches  # an undivided training step has them all
        share = min(passes / order.stages, seconds / whole.step_seconds)

        def with_waiting(parts: Mapping[Any, float], name: str) -> dict[Any, float]:
            scaled = {key: spent * share for key, spent in parts.items()}
            return scaled | {name: scaled.get(name, 0.0) + seconds - whole.step_seconds * share}

        by_bound = with_waiting(whole.seconds_by_bound, "communication")
        by_kind = with_waiting(whole.seconds_by_kind, "communication")
        (spread, warnings), samples = self.spread, self.samples_per_step
        prefill_seconds, later_tokens = max(self.turn_ends.values()), (chain.workload.new_tokens or 1) - 1
        figures = {
            **step_figures(seconds, spread, samples),
            "tokens_per_second": whole.tokens_per_second
            and whole.tokens_per_second / whole.samples_per_second * samples / seconds,
            "first_token_seconds": whole.first_token_seconds and prefill_seconds,
            "next_token_seconds": (seconds - prefill_seconds) / later_tokens if later_tokens else None,
            "bound": max(by_bound, key=by_bound.__getitem__),
            "mfu": whole.mfu * whole.step_seconds * passes / order.stages / seconds,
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
        return f"The pipeline is cut before {', '.join(shown)}; `dryfit split` shows each stage"

    def assumptions(self) -> list[str]:
        notes = ["Stages keep a buffer for each micro-batch that they receive, as torch.distributed.pipelining does"]
        if self.chain.mesh.policy.gradients.is_sharded:
            notes.append(
                "Gradients are sharded after every micro-batch. By default torch's pipelines keep them and the weights "
                "whole until the step ends, which needs about what zero1 does"
            )
        if self.chain.order.chunks_per_stage > 1 and not self.chain.workload.at:
            notes.append("Under interleaving the cuts balance the chunks, and not each stage's sum of them")
        return notes
