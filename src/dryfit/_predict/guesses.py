"""Guesses that put a search's candidates in order. They rule nothing out, and are never shown.

A poor guess costs only time: the search predicts a candidate that turns out worse, or reaches a good one later. The
constants are rough medians of what `predict` says of transformers.
"""

import numpy as np

from dryfit._estimate.timing.collectives import Nodes
from dryfit._hardware.gpus import Gpu
from dryfit._pipeline.piece_times import Link
from dryfit._predict import bounds
from dryfit._predict.bounds import StepFigures
from dryfit._predict.loop_table import LoopFigures
from dryfit._predict.pass_table import Floats, PassFigures, PassTable
from dryfit._workload.workload import Workload

_BATCH_EXPONENT = 0.96  # of time, since a larger batch is a little more efficient
_HOPED_MFU = 0.17  # of the samples that a larger batch adds, at the least
_CASTING_SLOWDOWN, _CASTING_GROWTH = 1.04, 1.03  # of casting fp32 weights, which FSDP gathers in 16 bits
_UNSPLIT_TIME, _UNSPLIT_BYTES = 0.13, 0.2  # the shares of a pass that tensor parallelism does not divide
_KEPT_BY_CHECKPOINTING = 0.05  # of the activations, in a model with no blocks to go by
_CHUNKING_SLOWDOWN, _LOGITS_AT_PEAK = 1.05, 2.8
_TIME_OVER_BOUND = 1.005
_WASTE, _PIPELINE_WASTE = 1.06, 1.08  # the allocator's
_GRADIENT_BUFFERS, _GATHER_BUFFERS = 3, 2.5  # of the largest block's size, which sharding keeps on its streams
_EXTRA_BLOCKS, _EXTRA_WHOLE_BLOCKS = 0.3, 0.7  # on the heaviest stage, by where the cuts may be
_BUBBLE_LEFT_BY_OVERLAP = 0.25
_LARGE_MESSAGE_BYTES = 2**26


def guessed_passes(base: Workload, table: PassTable, blocks: float) -> PassFigures:
    """Return each pass's own figures if it was traced, and else those of the most similar one, scaled."""
    sampled = np.flatnonzero(table.is_sampled)
    if not len(sampled):
        return table.known

    def change(column: Floats) -> Floats:
        difference: Floats = column[:, None] - column[sampled]
        return difference

    # Going back from tensor parallelism, checkpointing or chunks is far less sure than going towards them.
    doublings, recomputing = change(np.log2(table.tensor)), change(table.recomputed_share)
    chunking = change(table.chunked_loss)
    distance = (
        np.abs(change(np.log2(table.batch)))
        + 1.5 * np.abs(change(table.gathers_in_16_bits))
        + 1.0 * (change(table.variant) != 0)
        + np.where(doublings < 0, -30, 8) * doublings
        + np.where(recomputing < 0, -30, 2.5) * recomputing
        + np.where(chunking < 0, -30, 2) * chunking
    )
    nearest = sampled[distance.argmin(axis=1)]
    known = table.known.rows(nearest)
    tokens = table.batch / table.context
    batches, ranks = tokens / tokens[nearest], table.tensor / table.tensor[nearest]
    casts = table.gathers_in_16_bits[nearest] - table.gathers_in_16_bits
    recomputes = table.recomputed_share - table.recomputed_share[nearest]

    growth = batches**_BATCH_EXPONENT
    if (
        base.mode != "train" and table.least_seconds_per_sample
    ):  # a small batch is far less efficient, above all in decoding
        added_seconds = (table.batch - table.batch[nearest]) * table.least_seconds_per_sample / table.tensor[nearest]
        hoped = 1 + added_seconds / _HOPED_MFU / np.maximum(known.forward_seconds + known.backward_seconds, 1e-12)
        growth = np.where(batches > 1, np.minimum(growth, hoped), growth)
    time = growth * _CASTING_SLOWDOWN**casts * (_UNSPLIT_TIME + (1 - _UNSPLIT_TIME) / ranks)
    unsplit_size = batches * _CASTING_GROWTH**casts
    size = unsplit_size * (_UNSPLIT_BYTES + (1 - _UNSPLIT_BYTES) / ranks)
    # The loss holds the largest storage, which is the logits, for backward, and makes two more like it.
    chunks = table.chunked_loss > table.chunked_loss[nearest]
    logits = np.where(chunks, np.minimum(known.largest_bytes, known.kept_bytes), 0)
    known = known._replace(
        kept_bytes=known.kept_bytes - logits,
        peak_bytes=np.maximum(known.peak_bytes - _LOGITS_AT_PEAK * logits, known.kept_bytes - logits),
    )
    time = time * np.where(chunks, _CHUNKING_SLOWDOWN, 1)
    checkpoints = blocks * known.handed_on_bytes if blocks else _KEPT_BY_CHECKPOINTING * known.kept_bytes
    least_kept = checkpoints + np.where(table.chunked_loss, 0, known.largest_bytes)
    given_up = np.maximum(recomputes, 0) / np.maximum(1 - table.recomputed_share[nearest], 1e-9)
    kept = given_up * least_kept + (1 - given_up) * known.kept_bytes
    kept = kept * np.where(table.checkpointing > 0, unsplit_size, size)
    working = known.peak_bytes - known.kept_bytes + np.where(recomputes > 0, known.kept_bytes / max(blocks, 1), 0)
    return PassFigures(
        known.forward_seconds * time,
        (known.backward_seconds + recomputes * known.forward_seconds) * time,
        known.host_seconds * (1 + recomputes / 3),
        known.busy_joules * time,
        kept + working * size,
        kept,
        known.block_kept_bytes * size,
        known.largest_bytes * size,
        known.handed_on_bytes * batches,
    )


def guessed_steps(base: Workload, gpu: Gpu, loop: LoopFigures, one: PassFigures) -> StepFigures:
    """Return what each strategy's step probably takes."""
    seconds = _seconds(base, gpu, loop, one) * _TIME_OVER_BOUND
    return StepFigures(seconds, bounds.step_joules(gpu, loop, one, seconds), _bytes(base, loop, one))


def _heaviest_share(loop: LoopFigures) -> Floats:
    cuts_whole_blocks = (loop.tensor > 1) | (loop.shards_gradients > 0)
    extra_blocks = np.where(cuts_whole_blocks, _EXTRA_WHOLE_BLOCKS, _EXTRA_BLOCKS)
    return 1 / loop.stages + extra_blocks / np.maximum(loop.blocks, loop.stages)


def _seconds(base: Workload, gpu: Gpu, loop: LoopFigures, one: PassFigures) -> Floats:
    # No work hides the collectives of one block, nor about half of those for what lies outside the blocks.
    weight_bytes = np.maximum(loop.root_weight_bytes + loop.blocks * loop.block_weight_bytes, 1)
    exposed_seconds = loop.link_seconds * (loop.root_weight_bytes / 2 + loop.block_weight_bytes) / weight_bytes
    whole = bounds.undivided_seconds(base, loop._replace(busy_seconds=loop.busy_seconds + exposed_seconds), one)
    heaviest = _heaviest_share(loop)
    filling = bounds.pass_seconds(one) * (1 - heaviest)
    bubble = filling if bounds.fills_and_drains(base) else _BUBBLE_LEFT_BY_OVERLAP * filling
    within, across = (Link(gpu, far, Nodes.of(base)).seconds(_LARGE_MESSAGE_BYTES) for far in (False, True))
    send = one.handed_on_bytes / _LARGE_MESSAGE_BYTES * np.where(loop.gpus > base.gpus_per_node, across, within)
    sends = (loop.microbatches + loop.stages) * (2 if base.mode == "train" else 1)
    return np.where(loop.stages > 1, whole * heaviest + bubble + sends * send, whole)


def _bytes(base: Workload, loop: LoopFigures, one: PassFigures) -> Floats:
    unit_bytes = np.maximum(loop.block_weight_bytes, loop.root_weight_bytes / 2)
    sharding = unit_bytes * (_GRADIENT_BUFFERS * loop.shards_gradients + _GATHER_BUFFERS * loop.shards_parameters)
    if base.mode != "train":
        sharding = unit_bytes * _GATHER_BUFFERS * loop.shards_parameters

    held, share = bounds.held_bytes(base, loop), _heaviest_share(loop)
    first = held * share + one.kept_bytes * loop.in_flight[0] / loop.stages
    last = held * share + one.peak_bytes - one.kept_bytes * (1 - loop.in_flight.min(axis=0) / loop.stages)
    gathered = np.maximum(loop.least_bytes - loop.resident_bytes - loop.gradient_bytes, 0)
    buffers = 2 * loop.microbatches * one.handed_on_bytes + gathered
    divided = np.maximum.reduce([first, last, loop.update_bytes * share]) + buffers
    return np.where(loop.stages > 1, divided * _PIPELINE_WASTE, bounds.undivided_bytes(loop, one) * _WASTE) + sharding
