"""Builds the report for a manifest's summary."""

import statistics

from dryfit._commands.weights.result import ManifestSummary
from dryfit._commands.weights.view import BRIEF_SHARDS, draw_shards, exact_size, shard_table
from dryfit._report import units
from dryfit._report.document import Document, document_of_file
from dryfit._report.views import view_of


@view_of(ManifestSummary)
def manifest_document(summary: ManifestSummary) -> Document:
    document = document_of_file(summary, "weight cache")
    document.headline = [
        ("Scheme", (summary.quant or "unknown") + (", in the format from before March 2024" if summary.legacy else "")),
        ("Size", exact_size(summary.nbytes)),
    ]
    if summary.params and summary.bits_per_param:
        document.headline.append(("Parameters", f"{summary.params:,}, at {summary.bits_per_param:.3f} bits each"))
    if summary.bits_per_param_if_tied:
        document.headline.append(
            ("", f"{summary.bits_per_param_if_tied:.3f} bits each if the head is tied, and counts once")
        )
    document.headline.append(("Holds", f"{summary.tensor_count:,} tensors in {summary.shard_count:,} shards"))
    if sizes := sorted(shard.nbytes for shard in summary.shards):
        least, median, most = map(units.size, (sizes[0], statistics.median(sizes), sizes[-1]))
        document.headline.append(("Shards", f"{least} to {most}, with a median of {median}"))
        document.tables, document.brief_tables = (
            [shard_table(summary.shards)],
            [shard_table(summary.shards, BRIEF_SHARDS)],
        )
        document.chart = lambda axes: draw_shards(axes, summary.shards)
    document.records = [shard.to_dict() for shard in summary.shards]
    return document
