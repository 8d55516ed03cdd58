"""Evaluates caches against their source.

A scheme is evaluated by packing it, so the figures are those of real files.
"""

import shutil
from collections.abc import Callable, Sequence

from dryfit._base.errors import DryfitError
from dryfit._base.folders import scratch_folder
from dryfit._commands.weights.cache import WeightCache, open_cache
from dryfit._commands.weights.head import head_adjustments
from dryfit._commands.weights.layout import Layout
from dryfit._commands.weights.packing import pack_cache
from dryfit._commands.weights.planning import workload_of
from dryfit._commands.weights.result import CacheQuality, Evaluation, Method
from dryfit._commands.weights.source import SourceModel
from dryfit._commands.weights.unpacking import unpack_cache
from dryfit._commands.weights.verifying import verified_layout
from dryfit._commands.weights.weight_error import layout_from, weight_errors
from dryfit._results.base import basis_of
from dryfit._transform.cache_schemes import CacheScheme

_WORST_COUNT = 5
_FEW_TOKENS = 1000
_UNRELATED_ERROR = 0.5  # three bits lose a quarter


def evaluate(
    open_source: Callable[[bool], SourceModel],
    caches: Sequence[WeightCache],
    trials: Sequence[tuple[CacheScheme, Method]],
    *,
    keep_names: bool,
    text: str | None,
    tokens: int,
    window: int | None,
    threads: int,
) -> Evaluation:
    """Evaluate the given caches, and a temporary one for each trial.

    `open_source(is_plain)` returns the model under its own tensor names, or under MLC's.
    """
    layouts = [verified_layout(cache, threads) for cache in caches]  # before any download
    source = open_source(keep_names if trials else caches[0].is_plain)
    given = [(c, layout_from(open_source(c.is_plain), c, layout)) for c, layout in zip(caches, layouts, strict=True)]
    try:
        with scratch_folder() as scratch:
            predictions = None
            if text is not None:
                from dryfit._commands.weights.predictions import Predictions

                predictions = Predictions(source, text, tokens, window, scratch)

            def quality_of(name: str, cache: WeightCache, layout: Layout) -> CacheQuality:
                quality = _weight_quality(name, open_source(cache.is_plain), cache, layout)
                if predictions is None:
                    return quality
                unpack_cache(cache, layout, scratch / "model")
                quality = quality.model_copy(update=predictions.compare(scratch / "model", name))
                shutil.rmtree(scratch / "model")
                return quality

            qualities = [quality_of(str(cache.folder), cache, layout) for cache, layout in given]
            for scheme, method in trials:
                pack_cache(source, scratch / "cache", scheme, method, threads, force=True)
                cache = open_cache(scratch / "cache")
                qualities.append(
                    quality_of(f"{scheme.name} {method}", cache, layout_from(source, cache, cache.expected_layout()))
                )
    except OSError as error:
        raise DryfitError(f"Cannot use the temporary folder: {error.strerror or error}. Set TMPDIR.") from error

    assumptions, warnings = [], list(source.warnings)
    if predictions is not None:
        assumptions.append("Activations are float32 here; a runtime that computes in float16 adds some error")
        if predictions.tokens < _FEW_TOKENS:
            warnings.append(f"{predictions.tokens:,} tokens are few, and another text may rank the caches otherwise")
    warnings += [
        f"{quality.name} is further from the source than quantizing explains. Was it packed from another model?"
        for quality in qualities
        if quality.relative_rmse > _UNRELATED_ERROR
    ]
    measured = ("relative_rmse", "worst_tensors", "source_perplexity", "perplexity", "kl", "top_token_agreement")
    quants = {quality.quant for quality in qualities}
    return Evaluation(
        workload=workload_of(source.name, quants.pop() if len(quants) == 1 else None),
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(counted=("source_bytes", "nbytes", "bits_per_param", "tokens"), measured=measured),
        source_bytes=source.nbytes,
        source_perplexity=predictions.source_perplexity if predictions else None,
        tokens=predictions.tokens if predictions else 0,
        window=predictions.window if predictions else None,
        caches=qualities,
    )


def _weight_quality(name: str, source: SourceModel, cache: WeightCache, layout: Layout) -> CacheQuality:
    """Return the quality figures that need no text: size and weight error."""
    method = cache.origin.method if cache.origin else None
    adjustments = head_adjustments(source, layout.scheme) if method == "refined" else {}
    overall, errors = weight_errors(source, cache, layout, adjustments)
    return CacheQuality(
        name=name,
        quant=layout.scheme.name,
        method=method,
        nbytes=cache.manifest.nbytes,
        bits_per_param=layout.bits_per_param,
        relative_rmse=overall,
        worst_tensors=errors[:_WORST_COUNT],
    )
