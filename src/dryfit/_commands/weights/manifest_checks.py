"""Checks a manifest against itself and against the config, without opening a shard."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._commands.weights.architecture import architecture_of
from dryfit._commands.weights.cache import WeightCache
from dryfit._commands.weights.checkpoint import stays_inside
from dryfit._commands.weights.configs import CHAT_CONFIG_NAME, ORIGIN_NAME, ChatConfig, check_fetched, is_present
from dryfit._commands.weights.layout import Layout
from dryfit._commands.weights.manifest import (
    BFLOAT16_MANIFEST_NAMES,
    MANIFEST_NAMES,
    RENAMED_DTYPES,
    SHARD_FORMAT,
    Manifest,
    ManifestShard,
    read_manifest,
    stored_bytes,
)
from dryfit._commands.weights.result import Problem, ProblemKind
from dryfit._commands.weights.weight import first_difference
from dryfit._report import units
from dryfit._transform.cache_schemes import CACHE_SCHEMES, Array

Fault = tuple[ProblemKind, str | None, str]  # with the tensor and the message


def problems_in(file: str, faults: Iterator[Fault]) -> list[Problem]:
    return [Problem(kind=kind, file=file, tensor=tensor, message=message) for kind, tensor, message in faults]


def manifest_problems(cache: WeightCache, layout: Layout | None) -> list[Problem]:
    name = cache.manifest_path.name
    problems = [problem for shard in cache.manifest.shards for problem in problems_in(shard.path, _in_shard(shard))]
    problems += problems_in(name, _across_shards(cache.manifest))
    problems += problems_in(name, _against_layout(cache, layout) if layout else _unpaired(cache))
    problems += problems_in(CHAT_CONFIG_NAME, _in_chat_config(cache.chat))
    problems += problems_in(ORIGIN_NAME, _against_origin(cache, layout)) if layout else []
    for twin in (*MANIFEST_NAMES, *BFLOAT16_MANIFEST_NAMES) if name in MANIFEST_NAMES else ():
        if twin != name and is_present(cache.folder / twin):
            problems += problems_in(twin, _against_other_manifest(cache, twin))
    return problems


def _in_shard(shard: ManifestShard) -> Iterator[Fault]:
    if not stays_inside(shard.path):
        yield "path", None, "Its dataPath leaves the folder, so it was not opened"
    if shard.format != SHARD_FORMAT:
        yield "manifest", None, f"Its format is {shard.format!r}, and runtimes read only {SHARD_FORMAT}"
    furthest = None
    for record in sorted(shard.records, key=lambda record: (record.offset, record.end)):
        needed = stored_bytes(record.shape, record.dtype, record.format)
        if needed is None:
            yield "record", record.name, f"Its dtype {record.dtype!r} is not known"
        elif needed != record.nbytes:
            array = _spelled(Array(record.shape, record.dtype))
            yield "record", record.name, f"It has {record.nbytes:,} bytes, but {array} takes {needed:,}"
        if record.format is None:
            yield "record", record.name, "It has no format, which every runtime needs"
        if record.end > shard.nbytes:
            yield "overrun", record.name, f"It overruns the shard: it ends at byte {record.end:,} of {shard.nbytes:,}"
        if furthest is not None and record.nbytes and record.offset < furthest.end:
            yield "overlap", record.name, f"It overlaps {furthest.name} from byte {record.offset:,}"
        if furthest is None or record.end > furthest.end:
            furthest = record


def _across_shards(manifest: Manifest) -> Iterator[Fault]:
    records = manifest.records
    if not records:
        yield "manifest", None, "It lists no tensor"
    for name, count in Counter(record.name for record in records).items():
        if count > 1:
            yield "repeat", name, f"The name is repeated: it stands {count} times"
    for path, count in Counter(shard.path for shard in manifest.shards).items():
        if count > 1:
            yield "repeat", None, f"The shard {path} is repeated: it stands {count} times"
    if (stated := (manifest.metadata or {}).get("ParamSize", len(records))) != len(records):
        yield "manifest", None, f"ParamSize is {stated}, but it lists {len(records)} tensors"


def _in_chat_config(chat: ChatConfig) -> Iterator[Fault]:
    inner = (chat.settings or {}).get("vocab_size")
    if None not in (inner, chat.vocab_size) and inner != chat.vocab_size:
        yield "config", None, f"Its vocab_size is {chat.vocab_size}, but that of its model_config is {inner!r}"


def _against_layout(cache: WeightCache, layout: Layout) -> Iterator[Fault]:
    held, expected, quant = cache.arrays, layout.arrays, layout.scheme.name
    for name, array in expected.items():
        if name not in held:
            yield "config", name, f"The config calls for it in {quant}, as {_spelled(array)}, but it is not listed"
        elif held[name] != array:
            yield "config", name, f"It is {_spelled(held[name])}; the config calls for {_spelled(array)} in {quant}"
    for name in held:
        if name not in expected:
            yield "config", name, f"The config has no place for it in {quant}"


def _against_origin(cache: WeightCache, layout: Layout) -> Iterator[Fault]:
    """Check that the origin file's config describes these weights, since `unpack` writes it beside them."""
    if cache.origin is None or cache.is_plain or cache.given_config:
        return
    try:
        weights = architecture_of(ORIGIN_NAME, cache.origin.config).weights()
    except DryfitError as error:
        yield "config", None, str(error)
        return
    if name := first_difference(weights, layout.weights):
        yield "config", name, f"Its config and {CHAT_CONFIG_NAME} disagree on it. Correct one, or remove this file"


def _unpaired(cache: WeightCache) -> Iterator[Fault]:
    """Check that codes and scales come in pairs with matching shapes, which holds for any architecture."""
    held, scheme = cache.arrays, CACHE_SCHEMES.get(cache.quant or "")
    if scheme is None:
        return
    stems = [name.rpartition(".")[0] for name in held if name.endswith((".q_weight", ".q_scale"))]
    for stem in dict.fromkeys(stems):
        codes, scales = held.get(f"{stem}.q_weight"), held.get(f"{stem}.q_scale")
        if codes is None or scales is None:
            missing = "q_scale" if codes else "q_weight"
            yield "config", f"{stem}.{missing}", "It is not listed, though the other half of its pair is"
            continue
        ratios = [wide / max(narrow, 1) for wide, narrow in zip(codes.shape, scales.shape, strict=False)]
        if not scheme.bits or scales.dtype != scheme.dtype or sorted(ratios)[-2:] != [1, scheme.words_per_group]:
            pair = f"Codes of {_spelled(codes)} with scales of {_spelled(scales)}"
            yield "config", f"{stem}.q_weight", f"{pair} are not the config's {scheme.name}"


def _against_other_manifest(cache: WeightCache, name: str) -> Iterator[Fault]:
    """Check that another manifest in the folder agrees with this one."""
    try:
        check_fetched(cache.folder / name)
        twin = read_manifest(cache.folder / name)
    except DryfitError as error:
        yield "manifest", None, str(error)
        return
    expected = cache.manifest.as_bfloat16() if name in BFLOAT16_MANIFEST_NAMES else cache.manifest
    if twin.shards != expected.shards:
        yield "manifest", None, f"It differs from {cache.manifest_path.name}, and some runtimes read this one"


def runtime_warnings(cache: WeightCache) -> Iterator[str]:
    """Yield warnings about things that leave the weights intact but may break a runtime or its answers."""
    chat, today, old = cache.chat, *MANIFEST_NAMES
    if cache.manifest_path.name == old and not (cache.folder / today).exists():
        yield f"Runtimes since late 2025 read only {today}. Copy {old} to that name"
    for path in (cache.manifest_path, cache.folder / CHAT_CONFIG_NAME):
        if is_present(path) and not _is_plain_json(path):
            yield f"Runtimes cannot read {path.name}. Save it as JSON alone, in UTF-8"
    if cache.manifest.metadata is None:
        yield "The manifest has no metadata, which TVM's Python loader needs"
    for dtype in sorted({record.dtype for record in cache.manifest.records} & set(RENAMED_DTYPES)):
        yield f"Runtimes since March 2025 call {dtype} {RENAMED_DTYPES[dtype]}. Rename it in the manifest"
    if missing := [name for name in chat.tokenizer_files if not (stays_inside(name) and _is_there(cache, name))]:
        yield f"{CHAT_CONFIG_NAME} lists tokenizer files that the folder lacks: {', '.join(missing)}"
    ends = chat.eos_token_id
    if ends and chat.stop_token_ids and set(ends).isdisjoint(chat.stop_token_ids):
        yield (
            f"conv_template stops on the token ids {chat.stop_token_ids}, but the model ends on {ends}, so answers "
            "may run on or break off. Correct stop_token_ids"
        )


def _is_plain_json(path: Path) -> bool:
    """Return whether a runtime can parse the file. dryfit also accepts UTF-16, titles and code fences."""
    try:
        json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return False
    return True


def _is_there(cache: WeightCache, name: str) -> bool:
    return os.path.isfile(cache.folder / name)  # noqa: PTH113  (Path.is_file raises for a very long name)


def _spelled(array: Array) -> str:
    return f"{units.shape(array.shape)} {array.dtype}"
