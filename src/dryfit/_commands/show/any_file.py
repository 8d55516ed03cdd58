"""Detects a file's format from its content, and reads it as a result."""

import os
from pathlib import Path

from dryfit._base.collector import collector_paused
from dryfit._base.errors import DryfitError
from dryfit._base.files import name_of
from dryfit._base.text_file import FilePath, read_text
from dryfit._commands.bench.log_file import looks_like_benchmark_log, parse_benchmark_log
from dryfit._commands.catalog.api import hardware_of
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.rank.api import ranking_of_table
from dryfit._commands.rank.throughput_table import looks_like_throughput
from dryfit._commands.show.result_kinds import KINDS
from dryfit._commands.show.serving.bench_file import looks_like_serve_bench, parse_serve_bench
from dryfit._commands.show.summaries import memory_log_summary, parts_summary
from dryfit._commands.weights.configs import ChatConfig
from dryfit._commands.weights.manifest import BFLOAT16_MANIFEST_NAMES, MANIFEST_NAMES, parse_manifest
from dryfit._hardware.gpus import builtin_gpus
from dryfit._hardware.hardware_file import gpus_in, looks_like_gpus
from dryfit._hardware.price_file import PriceList, looks_like_prices, prices_in
from dryfit._ir import trace_file
from dryfit._ir.trace_file import parse_trace
from dryfit._models.info_file import looks_like_parts_info, parse_parts_info
from dryfit._results.base import Answer
from dryfit._results.result_file import parse_result, saved_format
from dryfit._tables.json_file import json_in
from dryfit._tables.memory_log import parse_memory_log
from dryfit._transform.quantize import quantize

_KNOWN = (
    "a result or a trace of dryfit's, an info.json, a memory log, a weight manifest, a benchmark log, the JSON of "
    "`vllm bench serve`, or a table with a header such as step,allocated_mib; name_gpu,MODEL; "
    "gpu,usd_per_hour; or id,like,watts"
)


def result_in(path: FilePath, samples_per_step: int | None = None) -> Answer:
    """Read a file as a result. For a folder, read the manifest or the info.json in it."""
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a very long name)
        path = _first_in(Path(path), (*MANIFEST_NAMES, "info.json"))
    with collector_paused():
        return _parse_any(path, read_text(path), samples_per_step)


def _parse_any(path: FilePath, text: str, samples_per_step: int | None) -> Answer:
    name, saved = name_of(path), saved_format(text)
    if saved == trace_file.FORMAT:
        return profile_of(quantize(parse_trace(path, text)))
    if saved == "dryfit-origin" or '"conv_template"' in text:  # these only accompany a manifest
        json_in(path, text, as_config=dict)
        return _manifest_summary(_first_in(Path(path).parent, MANIFEST_NAMES))
    if saved:
        return parse_result(path, text, KINDS)
    if looks_like_serve_bench(text):
        return parse_serve_bench(name, text)
    if '"dataPath"' in text:
        return _manifest_summary(Path(path), text)
    if looks_like_parts_info(text):
        return parts_summary(name, parse_parts_info(path, text))
    if '"model_type"' in text:
        raise DryfitError(f"{path} is a model's config. Give it to `dryfit profile`, `memory` or `plan`.")
    if looks_like_benchmark_log(text):
        return parse_benchmark_log(name, text)
    if looks_like_throughput(text):
        return ranking_of_table(path, text)
    if looks_like_prices(text):
        prices = prices_in(path, text, builtin_gpus())
        priced = {offer.gpu for offer in prices.offers}
        return hardware_of((gpu for gpu in builtin_gpus().values() if gpu.id in priced), prices)
    if looks_like_gpus(text):
        return hardware_of(gpus_in(path, text), PriceList())
    if (log := parse_memory_log(path, text)) is not None:
        summary = memory_log_summary(name, log.allocated_bytes, log.steps, samples_per_step)
        notes = {"assumptions": log.assumptions + summary.assumptions, "warnings": log.warnings + summary.warnings}
        return summary.model_copy(update=notes)
    raise DryfitError(f"{path} is in no format that dryfit reads. Give {_KNOWN}.")


def _first_in(folder: Path, names: tuple[str, ...]) -> Path:
    found = next((folder / name for name in names if (folder / name).is_file()), None)
    if found is None:
        raise DryfitError(f"The folder {folder} has no {' or '.join(names)}. Name the file to show.")
    return found


def _manifest_summary(path: Path, text: str | None = None) -> Answer:
    """Summarize a manifest. The config beside it is used only if the manifest has a standard name."""
    from dryfit._commands.weights.cache import WeightCache, open_cache
    from dryfit._commands.weights.manifest_summary import manifest_summary

    if text is None or path.name in (*MANIFEST_NAMES, *BFLOAT16_MANIFEST_NAMES):
        return manifest_summary(open_cache(path))
    return manifest_summary(WeightCache(path, parse_manifest(path, text), ChatConfig(), None, None))
