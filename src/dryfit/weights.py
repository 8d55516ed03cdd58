"""Quantized weight caches for MLC and WebLLM. Each `dryfit weights` command is a function here."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidateAs

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError
from dryfit._base.files import write_atomically
from dryfit._base.text_file import read_text
from dryfit._commands.weights.find_source import Place, find_config, find_source, local_path
from dryfit._commands.weights.options import (
    ConfigSource,
    Force,
    KeepNames,
    Legacy,
    Threads,
    check_chartless_destination,
    default_threads,
    listed,
)
from dryfit._commands.weights.result import Evaluation, ManifestSummary, Method, Packed, Unpacked, Verified, WeightPlan
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, Output
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._transform.cache_schemes import CACHE_SCHEMES, find_scheme
from dryfit._workload.option import Option

__all__ = [
    "Evaluation",
    "ManifestSummary",
    "Packed",
    "Unpacked",
    "Verified",
    "WeightPlan",
    "eval",
    "pack",
    "plan",
    "unpack",
    "verify",
]

_SCHEMES = ", ".join(CACHE_SCHEMES)
_EVAL_TOKENS = 4096
_Revision = Annotated[str | None, Option("The branch, tag or commit of a Hugging Face id.", default="main")]
_Methods: Any = Annotated[list[Method], BeforeValidator(listed)]

# Each function imports its own work, so that no other command waits for it.


@command()
def plan(
    model: Place,
    *,
    quant: Annotated[str | None, Option(f"{_SCHEMES}.", default="compare them all")] = None,
    revision: _Revision = None,
    legacy: Legacy = False,
    manifest: Annotated[Destination, Option("Write the manifest, without md5s.", metavar="FILE", group=OUTPUT)] = None,
    output: Output = None,
) -> WeightPlan:
    """List every tensor and shard of a cache, from the config alone. Without `quant`, compare all schemes."""
    from dryfit._commands.weights.planning import plan_cache

    check_destinations(output, manifest, inputs=[model])
    if manifest is not None and quant is None:
        raise WorkloadError("--manifest describes one scheme. Add --quant, such as --quant q4f16_1.")
    scheme = None if quant is None else find_scheme(quant, legacy=legacy)
    result, planned = plan_cache(str(model), find_config(model, revision), scheme, legacy)
    if manifest is not None and planned is not None:
        write_atomically(manifest, planned.to_json())
    write_output(output, result)
    return result


@command()
@collector_paused()
def pack(
    model: Place,
    directory: Place,
    *,
    quant: Annotated[str, Option(f"{_SCHEMES}.")],
    method: Annotated[Method, Option("refined loses less; mlc matches MLC's converter bit for bit.")] = "refined",
    revision: _Revision = None,
    legacy: Legacy = False,
    keep_names: KeepNames = False,
    conv_template: Annotated[
        str | None, Option("chatml, llama-3, llama-2, phi-3, zephyr or LM.", default="as the tokenizer's")
    ] = None,
    threads: Threads = None,
    force: Force = False,
    output: Output = None,
) -> Packed:
    """Quantize a model into a cache, which is written atomically.

    `method="mlc"` matches MLC's converter bit for bit.
    """
    from dryfit._commands.weights.conversations import check_conversation
    from dryfit._commands.weights.packing import cache_replacement_rule, pack_cache

    check_destinations(output, inputs=[model, directory])
    scheme, target = find_scheme(quant, legacy=legacy), local_path(directory)
    if keep_names and (legacy or conv_template):
        raise WorkloadError(
            f"--keep-names makes a plain cache. Drop it, or {'--legacy' if legacy else '--conv-template'}."
        )
    check_conversation(conv_template)
    cache_replacement_rule(force, model).check(target)  # before any download
    source = find_source(model, revision, keep_names=keep_names)
    result = pack_cache(
        source, target, scheme, method, threads or default_threads(), conversation=conv_template, force=force
    )
    write_output(output, result)
    return result


@command()
def verify(directory: Place, *, model: ConfigSource = None, threads: Threads = None, output: Output = None) -> Verified:
    """Check a cache, given its folder or manifest, and list every problem. `model` supplies a missing config."""
    from dryfit._commands.weights.cache import open_cache
    from dryfit._commands.weights.verifying import verify_cache

    check_chartless_destination(output, directory, model)
    cache = open_cache(local_path(directory), None if model is None else find_config(model))
    result = verify_cache(cache, threads or default_threads())
    write_output(output, result)
    return result


@command()
def unpack(
    directory: Place, destination: Place, *, model: ConfigSource = None, force: Force = False, output: Output = None
) -> Unpacked:
    """Decode a cache into a folder of safetensors that transformers loads."""
    from dryfit._commands.weights.cache import open_cache
    from dryfit._commands.weights.unpacking import model_replacement_rule, unpack_cache
    from dryfit._commands.weights.verifying import verified_layout

    check_chartless_destination(output, directory, destination, model)
    cache = open_cache(local_path(directory), None if model is None else find_config(model))
    model_replacement_rule(force, cache, model).check(local_path(destination))  # before the shards are hashed
    result = unpack_cache(cache, verified_layout(cache, default_threads()), local_path(destination), force=force)
    write_output(output, result)
    return result


@command()
def eval(
    model: Place,
    *directories: Place,
    text: Annotated[Place | None, Option("UTF-8 text for perplexity and KL.", metavar="FILE")] = None,
    quant: Annotated[
        str | Sequence[str] | None, Option("Schemes to pack and evaluate, with commas.", metavar="NAMES", repeats=True)
    ] = None,
    method: Annotated[
        str | Sequence[str] | None,
        ValidateAs(_Methods, list),
        Option("refined, mlc, or refined,mlc.", default="refined", metavar="NAMES", repeats=True),
    ] = None,
    revision: _Revision = None,
    legacy: Legacy = False,
    keep_names: KeepNames = False,
    tokens: Annotated[
        int | None, Field(ge=2, le=2**24), Option("How much of the text to use.", default=str(_EVAL_TOKENS))
    ] = None,
    window: Annotated[
        int | None, Field(ge=2, le=2**20), Option("Tokens that the model sees at once.", default="512")
    ] = None,
    output: Output = None,
) -> Evaluation:
    """Measure the quality that caches lose against `model`.

    It evaluates the caches in `directories`, and packs a temporary one for each `quant` and `method`.

    `text` is the path of a file to measure perplexity and KL on. Without it, only the weights are compared.
    """
    from dryfit._commands.weights.cache import open_cache
    from dryfit._commands.weights.evaluating import evaluate

    check_destinations(output, inputs=[model, text, directories])
    methods: list[Any] = listed(method) or ["refined"]
    schemes = [find_scheme(name, legacy=legacy) for name in listed(quant)]
    trials = [(scheme, each) for scheme in schemes for each in (methods if scheme.bits else methods[:1])]
    if not trials and not directories:
        raise WorkloadError("There is nothing to evaluate. Name a cache after MODEL, or add --quant q4f16_1,q3f16_1.")
    if not trials and (method or legacy or keep_names):
        raise WorkloadError("--method, --legacy and --keep-names say how to pack. Add --quant, or drop them.")
    if legacy and keep_names:
        raise WorkloadError("--keep-names makes a plain cache. Drop it, or --legacy.")
    if text is None and (tokens or window):
        raise WorkloadError("--tokens and --window apply to a text. Add --text FILE.")
    sample = None if text is None else read_text(local_path(text))
    caches = [open_cache(local_path(directory)) for directory in directories]
    result = evaluate(
        functools.cache(lambda is_plain: find_source(model, revision, keep_names=is_plain)),
        caches,
        trials,
        keep_names=keep_names,
        text=sample,
        tokens=tokens or _EVAL_TOKENS,
        window=window,
        threads=default_threads(),
    )
    write_output(output, result)
    return result
