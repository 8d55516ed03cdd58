"""The search and the timetable, apart from any model."""

import math
from itertools import combinations, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from dryfit._pipeline.partition import Limit, PartitionProblem, best_partition
from dryfit._pipeline.pieces import running_total
from dryfit._pipeline.timetable import PipelineSchedule, simulate


@settings(max_examples=300)
@given(st.data())
def test_the_partition_is_the_best_of_all(data):
    """On unlike cards, with a cost at each cut and a limit, and with small whole numbers so that ties are common."""
    count = data.draw(st.integers(1, 9))
    runs = data.draw(st.integers(1, count))

    def numbers(size, most):
        return np.array(data.draw(st.lists(st.integers(0, most), min_size=size, max_size=size)), float)

    work, held = running_total(numbers(count, 6)), running_total(numbers(count, 3))
    link, traffic = numbers(count + 1, data.draw(st.sampled_from([0, 8]))), numbers(count + 1, 3)
    slowness, room = 1 + numbers(runs, data.draw(st.integers(0, 2))), 3 + numbers(runs, 9)

    def cost(run, start, end):
        return np.where(
            held[end] - held[start] <= room[run], slowness[run] * (work[end] - work[start]) + link[end], np.inf
        )

    def score(bounds):
        costs = [float(cost(run, *ends)) for run, ends in enumerate(pairwise(bounds))]
        return max(costs), sum(value**2 for value in costs), sum(traffic[bound] for bound in bounds[1:-1])

    best = min(score([0, *cuts, count]) for cuts in combinations(range(1, count), runs - 1))
    found = best_partition(
        PartitionProblem(cost, [work * slow for slow in slowness], traffic, [Limit(held, r) for r in room])
    )
    assert found is None if best[0] == math.inf else score(found.bounds) == best


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 2), (4, 8), (3, 12)])
def test_equal_stages_take_the_textbook_time(schedule, chunks, stages, microbatches):
    """Narayanan et al. 2021: the bubble is (stages - 1) passes, over the chunks that a stage has."""
    order = PipelineSchedule(schedule, stages, chunks, microbatches, True)
    ends = simulate(order, [1 / chunks] * order.chunks, [2 / chunks] * order.chunks)
    assert max(ends.values()) == pytest.approx(3 * (microbatches + (stages - 1) / chunks))


@pytest.mark.parametrize(("stages", "chunks", "microbatches"), [(2, 2, 4), (4, 2, 8), (4, 3, 10), (4, 2, 3), (3, 2, 1)])
def test_interleaving_follows_torchs_own_order(stages, chunks, microbatches):
    def stage(index):
        return SimpleNamespace(stage_index=index, num_stages=stages * chunks, group_size=stages, group_rank=0)

    theirs = ScheduleInterleaved1F1B([stage(chunk * stages) for chunk in range(chunks)], microbatches).pipeline_order
    for rank in range(stages):
        expected = [(a.stage_index, a.microbatch_index, a.computation_type.value == "B") for a in theirs[rank] if a]
        assert PipelineSchedule("interleaved", stages, chunks, microbatches, True).actions(rank) == expected


@given(st.sampled_from(["gpipe", "1f1b", "interleaved"]), st.integers(2, 4), st.integers(1, 3), st.randoms())
def test_no_turn_overlaps_another_or_starts_before_its_input(schedule, stages, rounds, random):
    order = PipelineSchedule(schedule, stages, 1 + (schedule == "interleaved"), stages * rounds, True)
    seconds = [[random.uniform(0.1, 1) for _ in range(order.chunks)] for _ in "fb"]
    ends = simulate(order, *seconds)
    starts = {turn: end - seconds[turn.is_backward][turn.chunk] for turn, end in ends.items()}
    paths = [
        [(chunk, number, False) for chunk in range(order.chunks)]
        + [(chunk, number, True) for chunk in reversed(range(order.chunks))]
        for number in range(order.microbatches)
    ]
    for sequence in [*paths, *map(order.actions, range(stages))]:
        assert all(ends[earlier] <= starts[later] + 1e-9 for earlier, later in pairwise(sequence))
