"""What the loop around the pass takes on one kind of GPU, for each of many strategies."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dryfit._base.errors import DryfitError
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import KernelCost, costs_of_kernels
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Kernel
from dryfit._predict.loop_summary import STRETCHES, UPDATE, LoopBytes, LoopSummary
from dryfit._predict.pass_summary import Blocks, PassSummary
from dryfit._predict.pass_table import Floats, PassTable
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy import Pass, Settings, Strategy
from dryfit._workload.mesh import Mesh
from dryfit._workload.workload import Workload

_MERGED_COPY_SLACK = 0.9  # an outline copies a block's weights in one kernel, where the program has one for each
_SMALLER_PRODUCT_SLACK = 0.7  # a product with more rows may get a better kernel


class LoopFigures(NamedTuple):
    """Columns with a row for each strategy. Seconds and bytes are those of a rank that has the undivided model."""

    busy_seconds: Floats  # on the compute stream, with a column for each stretch of the step
    link_seconds: Floats  # of the collectives that each stretch waits for
    resident_bytes: Floats  # the fields of `LoopBytes`
    gradient_bytes: Floats
    least_bytes: Floats
    update_bytes: Floats
    blocks: Floats  # the fields of `Blocks`
    identical_blocks: Floats
    block_weight_share: Floats
    block_weight_bytes: Floats
    root_weight_bytes: Floats
    stages: Floats
    gpus: Floats
    tensor: Floats
    shards_gradients: Floats
    shards_parameters: Floats
    microbatches: Floats
    in_flight: Floats  # the micro-batches that each stage keeps at once; infinite past the last stage


def loop_figures(
    summaries: SharedSummaries, base: Workload, strategies: Sequence[Strategy], passes: PassTable
) -> tuple[LoopFigures, dict[int, str]]:
    """Return the figures, and the reason for each strategy whose loop cannot be built."""
    keys = [(s.mesh, s.microbatches > 1, s.settings and s.settings.of_loop()) for s in strategies]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    loops, failures = _summarized(summaries, base, list(numbers), passes)

    distinct = {id(loop): loop for _, loop in loops.values()}
    kernels = dict.fromkeys(entry.kernel for loop in distinct.values() for entry in loop.kernels)
    costs = costs_of_kernels(kernels, base, summaries.predictor.session.gpu(base), fitted_constants())
    seconds = {identity: _seconds_of(loop, costs) for identity, loop in distinct.items()}
    decoding_seconds = cache(partial(_least_decoding_seconds, summaries, base))
    table = np.zeros((len(numbers), 2 * STRETCHES + len(LoopBytes._fields) + len(Blocks._fields)))
    for number, (summary, loop) in loops.items():
        table[number] = [*seconds[id(loop)], *loop.nbytes, *summary.blocks]
        table[number, UPDATE] += decoding_seconds(summary)
    meshes = [
        (mesh.pipeline, mesh.gpus, mesh.tensor, mesh.policy.gradients.is_sharded, mesh.policy.parameters.is_sharded)
        for mesh, *_ in numbers
    ]
    rows = [numbers[key] for key in keys]
    busy, link, others = np.split(np.hstack([table, meshes])[rows].T, [STRETCHES, 2 * STRETCHES])
    stages, microbatches = np.array([(s.mesh.pipeline, s.microbatches) for s in strategies], float).T
    figures = LoopFigures._make([busy, link, *others, microbatches, _in_flight(base, stages, microbatches)])
    return figures, {row: failures[number] for row, number in enumerate(rows) if number in failures}


def _summarized(
    summaries: SharedSummaries, base: Workload, loops: list[tuple[Mesh, bool, Settings | None]], passes: PassTable
) -> tuple[dict[int, tuple[PassSummary, LoopSummary]], dict[int, str]]:
    found, failures, by_weights = {}, {}, dict[object, PassSummary]()
    for number, (mesh, accumulates, settings) in enumerate(loops):
        looping = Strategy(mesh, False, 1, 1 + accumulates, settings=settings)
        one = Pass.of(looping, base)
        try:
            if one.weights not in by_weights:
                by_weights[one.weights] = passes.any_with_weights_of(one)
            summary = by_weights[one.weights]
            if mesh.pipeline > summary.whole_modules:
                raise DryfitError(f"{base.model} has too few modules for {mesh.pipeline} stages.")
            found[number] = summary, summaries.loop(summary, base, looping)
        except DryfitError as error:
            failures[number] = str(error)
    return found, failures


def _least_decoding_seconds(summaries: SharedSummaries, base: Workload, smallest: PassSummary) -> float:
    """Return the least time of a step's generation under GRPO, given the pass with the smallest batch.

    More completions take no fewer launches and no less time in products with weights, however short their prompts.
    """
    if not smallest.decoding_runs:
        return 0.0
    workload = smallest.trace.workload.replace(gpu=base.gpu)  # another GPU's attention may take more launches
    runs = summaries.predictor.summary(workload).decoding_runs
    costs = costs_of_kernels(runs, workload, summaries.predictor.session.gpu(base), fitted_constants())
    products = (kernel for kernel in runs if kind_of(kernel) == "matmul" and "bmm" not in kernel.name)
    on_host = sum(count * costs[kernel].host_seconds for kernel, count in runs.items())
    return max(on_host, _SMALLER_PRODUCT_SLACK * sum(runs[kernel] * costs[kernel].time.seconds for kernel in products))


def _seconds_of(loop: LoopSummary, costs: dict[Kernel, KernelCost]) -> list[float]:
    """Return each stretch's time on the compute stream, and then each one's on the link."""
    contention = fitted_constants()["collectives"]["contention"]
    busy, link = [0.0] * STRETCHES, [0.0] * STRETCHES
    for stretch, kernel, runs, overlaps, is_awaited in loop.kernels:
        if offloading := costs[kernel].offload_seconds:  # a copy that overlaps may be hidden wholly
            busy[stretch] += 0 if overlaps else runs * offloading
            continue
        seconds = runs * (costs[kernel].collective_seconds or _MERGED_COPY_SLACK * costs[kernel].time.seconds)
        busy[stretch] += seconds * contention if overlaps else seconds
        link[stretch] += seconds if overlaps and is_awaited else 0
    return busy + link


def _in_flight(base: Workload, stages: Floats, microbatches: Floats) -> Floats:
    stages_left = stages - np.arange(stages.max())[:, None]
    alternates = base.mode == "train" and base.schedule != "gpipe"
    return np.where(stages_left > 0, np.minimum(stages_left, microbatches) if alternates else microbatches, np.inf)
