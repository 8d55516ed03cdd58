"""Reads measured runs of serving engines, and describes each as a user of `dryfit serve` would."""

import csv
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dryfit._hardware.gpus import find_gpu
from dryfit._predict.session import ModelSession
from dryfit._serving.engines import engine_of
from dryfit._serving.formats import with_default_cache
from dryfit._serving.model.read import served_model
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica, Settings
from dryfit._serving.scheduling.load import Lengths, Load

COLUMNS = {"tpot": ("tpot_ms", 1e-3), "ttft": ("ttft_ms", 1e-3), "throughput": ("output_tokens_per_second", 1)}
# A sweep's rows are not independent. So many are drawn from each source, model and card, and weigh as much as four.
MOST_DRAWN, GROUP_WEIGHT = 16, 4
# Runs that give only the usual gap between tokens do not give their prompts. With few requests, those matter little.
_GAP_PROMPT_TOKENS, _GAP_MOST_REQUESTS, _GAP_WEIGHT, _GAPS_DRAWN = 500, 130, 0.3, 6


@dataclass(frozen=True, eq=False)
class Run:
    row: dict[str, str]
    model: ServedModel
    replica: Replica
    load: Load
    measured: dict[str, float]
    weight: float

    @property
    def is_gap(self) -> bool:
        """Whether it measures one step that only decodes. Such runs are fitted, and not scored."""
        return self.row["statistic"] == "median_itl"


def read_model(config: Path) -> ServedModel:
    return served_model(ModelSession(str(config), None, None, None, {}))


def _count(text: str) -> int | None:
    return int(float(text)) if text else None


def _is_usable(row: dict[str, str]) -> bool:
    if row["statistic"] == "median_itl":
        return (
            row["expert_parallel"] == "1" and "chat" in row["notes"] and float(row["concurrency"]) <= _GAP_MOST_REQUESTS
        )
    return row["flags"] in ("", "queued") and "disable-cuda-graph" not in row["notes"]


def _replica(row: dict[str, str], model: ServedModel) -> Replica:
    release, gpu = re.match(r"\d+\.\d+", row["engine_version"]), find_gpu(row["gpu"])
    replica = Replica(
        engine_of(row["engine"], release and release[0]),
        gpu,
        *(_count(row[f"{kind}_parallel"]) or 1 for kind in ("tensor", "pipeline", "expert")),
        dtype="bfloat16" if gpu.bf16_tflops else "float16",
        quant=None if "16" in row["weight_dtype"] else row["weight_dtype"],
        has_fp8_cache=row["kv_dtype"] == "fp8",
        settings=Settings(None, _count(row["max_num_batched_tokens"]), _count(row["max_num_seqs"])),
    )
    return with_default_cache(model, replica)[0]


def _load(row: dict[str, str]) -> Load:
    lengths = (Lengths(_count(row["input_tokens"]) or _GAP_PROMPT_TOKENS, _count(row["output_tokens"])),)
    users, requests = _count(row["concurrency"]), _count(row["num_requests"])
    if row["load"] == "saturated":
        return Load(lengths)
    if row["request_rate"] and row["load"] not in ("closed", "burst"):
        return Load(lengths, rate=float(row["request_rate"]), requests=requests)
    return Load(lengths, concurrency=users, requests=users if row["load"] == "burst" else requests)


def _group(row: dict[str, str]) -> tuple[str, str, str]:
    return row["dataset"], row["config"], row["gpu"]


def read_runs(file: Path, model_named: Callable[[str], ServedModel]) -> Iterator[Run]:
    with file.open(newline="") as stream:
        rows = list(filter(_is_usable, csv.DictReader(stream)))
    rows.sort(key=lambda row: (_group(row), hashlib.md5(repr(row | {"notes": ""}).encode()).digest()))
    for (_, config, _), alike in itertools.groupby(rows, _group):
        drawn, model = list(alike)[:MOST_DRAWN], model_named(config)
        is_gap = drawn[0]["statistic"] == "median_itl"
        drawn = drawn[:_GAPS_DRAWN] if is_gap else drawn
        weight = min(GROUP_WEIGHT / len(drawn), 1) * (_GAP_WEIGHT if is_gap else 1)
        for row in drawn:
            measured = {name: float(row[column]) * unit for name, (column, unit) in COLUMNS.items() if row[column]}
            if is_gap:
                measured = {"tpot": measured["tpot"]}
            yield Run(row, model, _replica(row, model), _load(row), measured, weight)
