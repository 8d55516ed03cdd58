"""Builds the report for the `weights` commands' results."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from dryfit._commands.weights.result import Evaluation, Packed, Shard, Unpacked, Verified, WeightPlan
from dryfit._report import units
from dryfit._report.charts import PALETTE, draw_columns
from dryfit._report.document import Document, Table, document_for, shortened
from dryfit._report.views import view_of
from dryfit._results.base import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BRIEF_SHARDS = 24


def _document(result: Result, topic: str, *flags: str, legacy: bool = False) -> Document:
    document = document_for(result, topic)
    quant = ("--quant", result.workload.quant) if result.workload.quant else ()
    document.subtitle = " ".join((*quant, *flags, *(["--legacy"] if legacy else [])))
    return document


def exact_size(nbytes: int) -> str:
    return f"{units.size(nbytes)} ({nbytes:,} bytes)"


def _without_layer_number(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


@view_of(WeightPlan)
def plan_document(plan: WeightPlan) -> Document:
    document = _document(plan, "weight cache", legacy=plan.legacy)
    document.headline = [("Parameters", f"{plan.params:,}")]
    if plan.nbytes is None:
        rows = [
            [
                s.quant,
                *map(units.size, (s.nbytes, s.memory_bytes)),
                f"{s.bits_per_param:.3f}",
                f"{s.tensor_count:,}",
                f"{s.shard_count:,}",
            ]
            for s in plan.schemes
        ]
        document.tables = [Table("", ["Scheme", "On disk", "In memory", "Bits a parameter", "Tensors", "Shards"], rows)]
        document.records = [scheme.to_dict() for scheme in plan.schemes]
        document.chart = lambda axes: _draw_sizes(axes, {s.quant: s.nbytes for s in plan.schemes})
        return document
    document.headline += [
        ("Size", f"{exact_size(plan.nbytes)}, {plan.bits_per_param:.3f} bits a parameter"),
        ("Holds", f"{len(plan.tensors):,} tensors in {len(plan.shards):,} shards"),
    ]
    document.tables = [_tensor_table(plan), shard_table(plan.shards)]
    document.brief_tables = [_folded_tensor_table(plan), shard_table(plan.shards, BRIEF_SHARDS)]
    document.records = [tensor.to_dict() for tensor in plan.tensors]
    by_weight: Counter[str] = Counter()
    for tensor in plan.tensors:
        by_weight[_without_layer_number(tensor.weight)] += tensor.nbytes
    document.chart = lambda axes: _draw_sizes(axes, dict(by_weight.most_common(12)), ", the largest weights")
    return document


def shard_table(shards: list[Shard], limit: int | None = None) -> Table:
    rows = [[shard.path, f"{shard.nbytes:,}", f"{shard.tensor_count:,}"] for shard in shards[:limit]]
    rest = len(shards) - len(rows)
    return Table("", ["Shard", "Bytes", "Tensors"], rows, caption=f"And {rest:,} more." if rest else "")


def _tensor_table(plan: WeightPlan) -> Table:
    rows = [
        [t.name, t.weight, units.shape(t.shape), t.dtype, t.shard, f"{t.offset:,}", f"{t.nbytes:,}"]
        for t in plan.tensors
    ]
    columns = ["Tensor", "Of", "Shape", "Dtype", "Shard", "Offset", "Bytes"]
    if plan.legacy:  # whose tensors are only numbered
        return Table("", columns, rows, range(5))
    return Table("", [columns[0], *columns[2:]], [[row[0], *row[2:]] for row in rows], range(4))


def _folded_tensor_table(plan: WeightPlan) -> Table:
    kinds = Counter(
        (_without_layer_number(t.weight if plan.legacy else t.name), units.shape(t.shape), t.dtype, t.nbytes)
        for t in plan.tensors
    )
    rows = [[*kind, f"{count:,}", units.size(count * nbytes)] for (*kind, nbytes), count in sorted(kinds.items())]
    caption = "--json and -o list every tensor with its shard and offset."
    return Table("", ["Tensor", "Shape", "Dtype", "Count", "Size"], rows, range(3), caption)


def _draw_sizes(axes: "Axes", sizes: dict[str, int], remark: str = "") -> None:
    bars = axes.barh(
        range(len(sizes)), [n / 2**20 for n in sizes.values()], color=PALETTE[0], tick_label=list(map(shortened, sizes))
    )
    axes.bar_label(bars, [units.size(nbytes) for nbytes in sizes.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"MiB on disk{remark}")


def draw_shards(axes: "Axes", shards: list[Shard]) -> None:
    draw_columns(axes, [shard.nbytes / 2**20 for shard in shards], PALETTE[0])
    axes.set(xlabel="Shard", ylabel="MiB")


@view_of(Packed)
def pack_document(packed: Packed) -> Document:
    document = _document(packed, f"packed into {packed.directory}", "--method", packed.method, legacy=packed.legacy)
    shard_names = {shard.path for shard in packed.shards}
    document.headline = [
        ("Size", f"{exact_size(packed.nbytes)}, {packed.bits_per_param:.3f} bits a parameter"),
        ("Source", f"{units.size(packed.source_bytes)}, {packed.params:,} parameters"),
        ("Time", f"{units.duration(packed.seconds)} with --threads {packed.threads}"),
        ("Shards", f"{len(packed.shards):,}"),
        ("Beside them", ", ".join(name for name in packed.files if name not in shard_names)),
    ]
    document.records = [shard.to_dict() for shard in packed.shards]
    document.chart = lambda axes: draw_shards(axes, packed.shards)
    return document


@view_of(Verified)
def verify_document(verified: Verified) -> Document:
    document = _document(verified, "sound" if verified.ok else "faulty")
    document.headline = [
        ("Manifest", verified.manifest),
        ("Tensors", f"{verified.tensor_count:,}, {units.size(verified.nbytes)}"),
        ("Shards", f"{verified.shard_count:,}, with {verified.hashed_shard_count:,} checked by md5"),
        ("Problems", f"{len(verified.problems):,}" if verified.problems else "none"),
    ]
    rows = [[p.file, p.kind, f"{p.tensor}: {p.message}" if p.tensor else p.message] for p in verified.problems]
    document.tables = [Table("", ["File", "Kind", "Problem"], rows, range(3))] if rows else []
    document.records = [problem.to_dict() for problem in verified.problems]
    return document


@view_of(Unpacked)
def unpack_document(unpacked: Unpacked) -> Document:
    document = _document(unpacked, f"unpacked into {unpacked.directory}")
    document.headline = [
        ("Tensors", f"{unpacked.tensor_count:,} in {unpacked.dtype}, {units.size(unpacked.nbytes)}"),
        ("Files", ", ".join(unpacked.files)),
    ]
    document.records = [{"file": name} for name in unpacked.files]
    return document


def _perplexity(value: float) -> str:
    return units.digits(value, 4) if value < 1e6 else f"{value:.2e}"


@view_of(Evaluation)
def eval_document(evaluation: Evaluation) -> Document:
    document = _document(evaluation, "what quantization loses")
    document.headline = [("Source", units.size(evaluation.source_bytes))]
    columns = ["Cache", "Size", "Bits", "Weight error"]
    rows = [
        [
            c.name if c.name.startswith(c.quant) else f"{c.name} ({c.quant})",
            units.size(c.nbytes),
            f"{c.bits_per_param:.2f}",
            f"{c.relative_rmse:.2%}",
        ]
        for c in evaluation.caches
    ]
    caption = "Weight error is the norm of the error over that of the weights."
    if evaluation.source_perplexity is None:
        caption += " Add --text FILE for perplexity and KL, which it does not foretell."
    else:
        text = f"on {evaluation.tokens:,} tokens in windows of {evaluation.window:,}"
        document.headline.append(("Its perplexity", f"{_perplexity(evaluation.source_perplexity)} {text}"))
        columns += ["Perplexity", "KL", "±", "Same top token"]
        caption += " KL is from the source, in nats a token, with its standard error."
        for row, c in zip(rows, evaluation.caches, strict=True):
            spread = "" if c.kl_standard_error is None else f"{c.kl_standard_error:.4f}"
            row += [_perplexity(c.perplexity or 0), f"{c.kl:.4f}", spread, f"{c.top_token_agreement:.1%}"]
    worst = [
        ["" if place else cache.name, error.name, f"{error.relative_rmse:.2%}", f"{error.max_error:.3g}"]
        for cache in evaluation.caches
        for place, error in enumerate(cache.worst_tensors[: None if len(evaluation.caches) == 1 else 3])
    ]
    document.tables = [
        Table("", columns, rows, caption=caption),
        Table("Worst tensors", ["Cache", "Tensor", "Weight error", "Largest error"], worst, (0, 1)),
    ]
    document.records = [cache.model_dump(exclude={"worst_tensors"}) for cache in evaluation.caches]
    document.chart = lambda axes: _draw_quality(axes, evaluation)
    return document


def _draw_quality(axes: "Axes", evaluation: Evaluation) -> None:
    has_text = evaluation.source_perplexity is not None
    losses = [(cache, cache.kl or 0 if has_text else cache.relative_rmse) for cache in evaluation.caches]
    bars = axes.barh(
        range(len(losses)),
        [loss for _, loss in losses],
        color=[PALETTE[0] if cache.method == "refined" else PALETTE[1] for cache, _ in losses],
        tick_label=[f"{shortened(cache.name)}\n{units.size(cache.nbytes)}" for cache, _ in losses],
    )
    labels = [
        f"{loss:.4f}, perplexity {_perplexity(c.perplexity)}" if c.perplexity else f"{loss:.2%}" for c, loss in losses
    ]
    axes.bar_label(bars, labels, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    if not has_text:
        axes.xaxis.set_major_formatter("{x:.1%}")
    source = f"KL from the source, whose perplexity is {_perplexity(evaluation.source_perplexity or 0)}"
    axes.set_xlabel(source if has_text else "Weight error")
