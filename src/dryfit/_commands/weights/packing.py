"""Packs a checkpoint into a cache."""

import re
import time
from functools import partial
from pathlib import Path

from dryfit._base.folders import staged_folder
from dryfit._commands.weights.chat_config import chat_config_of
from dryfit._commands.weights.configs import CHAT_CONFIG_NAME, ORIGIN_NAME, Origin, json_text
from dryfit._commands.weights.conversations import PLAIN
from dryfit._commands.weights.encoding import Band, RecordBlock, bands_of, encode
from dryfit._commands.weights.head import head_adjustments
from dryfit._commands.weights.layout import lay_out
from dryfit._commands.weights.manifest import BFLOAT16_MANIFEST_NAMES, MANIFEST_NAMES, Manifest
from dryfit._commands.weights.planning import format_notes, shards_of, workload_of
from dryfit._commands.weights.result import Method, Packed
from dryfit._commands.weights.shards import write_shards
from dryfit._commands.weights.source import SourceModel
from dryfit._commands.weights.target_folder import ReplacementRule, check_room
from dryfit._commands.weights.tokenizer_files import TOKENIZER_NAME, Tokenizer, copy_tokenizer
from dryfit._models.hub import COMPANION_FILES, TOKENIZER_FILES
from dryfit._report.progress import progress
from dryfit._results.base import basis_of
from dryfit._tables.json_file import validated_as
from dryfit._transform.cache_schemes import CacheScheme

_OWN_FILES = {
    *MANIFEST_NAMES,
    *BFLOAT16_MANIFEST_NAMES,
    CHAT_CONFIG_NAME,
    ORIGIN_NAME,
    *TOKENIZER_FILES,
    *COMPANION_FILES,
}
_SIGNED_NOTE = (
    "Scales may be negative and the top code is used. MLC's decoder accepts both, which was checked on its CPU "
    "kernels only; --method mlc uses neither"
)
_HEAD_NOTE = (
    "The head is centred and takes over part of the final norm's gain. Probabilities are the same, but raw "
    "logits shift, which a repetition_penalty other than 1 feels"
)


def _is_cache_file(name: str) -> bool:
    return name in _OWN_FILES or bool(re.fullmatch(r"params_shard_\d+\.bin", name))


def cache_replacement_rule(force: bool, model: object) -> ReplacementRule:
    """Return when `pack` may replace a folder: only if it has the origin file that dryfit writes."""
    return ReplacementRule(force, _is_cache_file, lambda folder: (folder / ORIGIN_NAME).is_file(), inputs=[model])


def pack_cache(
    source: SourceModel,
    target: Path,
    scheme: CacheScheme,
    method: Method,
    threads: int,
    *,
    conversation: str | None = None,
    force: bool = False,
) -> Packed:
    started, refines = time.perf_counter(), method == "refined"
    layout = lay_out(source.weights(legacy=scheme.legacy), scheme)
    manifest = layout.manifest()

    with staged_folder(target, cache_replacement_rule(force, source.folder).check) as folder:
        check_room(target, folder, manifest.nbytes)
        adjustments = head_adjustments(source, scheme) if refines else {}
        bands = [
            band
            for stored in layout.stored
            for band in bands_of(stored, source.tensors, scheme, adjustments.get(stored.weight.name))
        ]
        with progress(f"Packing {scheme.name}", sum(band.source_bytes for band in bands)) as advance:

            def blocks_of(band: Band) -> list[RecordBlock]:
                blocks = encode(band, scheme, refines)
                advance(band.source_bytes)
                return blocks

            describe = partial(_describe, source, folder, scheme, method, conversation)
            manifest, (texts, assumptions, warnings) = write_shards(
                folder, manifest, bands, blocks_of, threads, describe
            )
        # The manifests come last, so that even the hidden folder of a killed run does not pass for a cache.
        for name, text in (texts | _manifest_texts(manifest)).items():
            (folder / name).write_text(text, encoding="utf-8")
        files = sorted(path.name for path in folder.iterdir())

    is_quantized = any(stored.is_quantized for stored in layout.stored)
    if scheme.bits and not is_quantized:
        warnings.append("Nothing was quantized: no matrix has a name that ends in .weight")
    if refines and is_quantized and not scheme.is_asymmetric:
        assumptions.append(_SIGNED_NOTE)
    if adjustments:
        assumptions.append(_HEAD_NOTE)
    return Packed(
        workload=workload_of(source.name, scheme.name),
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(counted=("params", "source_bytes", "nbytes", "bits_per_param"), measured=("seconds",)),
        directory=str(target),
        method=method,
        legacy=scheme.legacy,
        params=layout.params,
        source_bytes=source.nbytes,
        nbytes=manifest.nbytes,
        bits_per_param=layout.bits_per_param,
        seconds=time.perf_counter() - started,
        threads=threads,
        shards=shards_of(manifest),
        files=files,
    )


def _describe(
    source: SourceModel, folder: Path, scheme: CacheScheme, method: Method, conversation: str | None
) -> tuple[dict[str, str], list[str], list[str]]:
    """Copy the tokenizer to `folder`. Return the text of each config file by name, with assumptions and warnings."""
    stated_tokenizer = copy_tokenizer(source.folder, folder)
    assumptions, warnings = format_notes([scheme], source.config.get("model_type")), list(source.warnings)
    origin, texts = Origin(quant=scheme.name, method=method, config=dict(source.config)), {}
    if source.architecture is None:
        origin.plain_tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in sorted(source.tensors.items())}
        warnings.append(f"This is a plain cache: TVM loads it, but it has no {CHAT_CONFIG_NAME} for MLC or WebLLM")
    else:
        tokenizer = validated_as(Tokenizer, source.folder / TOKENIZER_NAME, stated_tokenizer)
        chat, chat_warnings = chat_config_of(source.folder, tokenizer, source.architecture, scheme, conversation)
        texts[CHAT_CONFIG_NAME] = json_text(chat)
        warnings += chat_warnings
        if conversation is None and (guess := chat["conv_template"]["name"]) != PLAIN:
            assumptions.append(
                f"The chat template is taken to be {guess}, by its markers; --conv-template overrides it"
            )
    return texts | {ORIGIN_NAME: json_text(dict(origin))}, assumptions, warnings


def _manifest_texts(manifest: Manifest) -> dict[str, str]:
    texts = dict.fromkeys(MANIFEST_NAMES, manifest.to_json())
    if any(record.stored_dtype == "bfloat16" for record in manifest.records):
        texts = dict.fromkeys(BFLOAT16_MANIFEST_NAMES, manifest.as_bfloat16().to_json()) | texts
    return texts
