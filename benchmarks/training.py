"""Sets dryfit beside published runs of real trainers: memory, the verdict, speed and its range.

./run python benchmarks/training.py SHARED [--only PATTERN]

SHARED has the measurements and `score.py`, which says which rows count and which keywords describe each. No constant
is fitted to these runs, but the mechanisms were found by reading the errors of the development rows. The others were
held out: after the first four of each trainer, model and card in the scorer's order, every second row.
"""

import argparse
import csv
import importlib
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import dryfit

RESULTS = Path(__file__).resolve().parent / "results/training.csv"
SETTINGS = ("framework", "model", "gpu", "gpus", "parallel", "micro_batch", "accumulate", "seq", "checkpointing")
Row = dict[str, Any]


def scorer(shared: Path) -> Any:
    sys.path.insert(0, str(shared))
    return importlib.import_module("score")


def scorable_rows(shared: Path) -> Iterator[Row]:
    """Yield the rows in the scorer's own order, which it is asked for with a figure that needs no prediction."""
    score = scorer(shared)
    name, counts, columns, _ = score.KINDS["training"]
    score.KINDS["order"] = (name, counts, columns, lambda *_: [("nothing", 1, lambda: 1)])
    places: Counter[object] = Counter()
    for row in (result["row"] for result in score.scored("order", score.DATA / name, None)):
        places[group := (*map(row.get, columns), "context" in row["parallel"])] += 1
        yield row | {"held_out": places[group] > 4 and places[group] % 2 == 1}


def compared(shared: Path, row: Row) -> Row:
    score = scorer(shared)
    model, options = score.model_named(row["model"], score.DATA / "training/runs.csv"), score.training_options(row)
    measured = {name: value for name, value, _ in score.training(row, score.DATA / "training/runs.csv")}
    result = {name: row[name] for name in (*SETTINGS, "held_out")}
    memory = dryfit.memory(model, **options, remedies=False, expandable_segments="expandable segments" in row["notes"])
    result["fits"] = memory.fits
    if "memory" in measured:
        peak_bytes = memory.peak_allocated_bytes if row["peak_allocated_bytes"] else memory.peak_reserved_bytes
        result["memory_error"] = round(peak_bytes / measured["memory"] - 1, 4)
    if "speed" in measured:
        speed = dryfit.speed(model, **options)
        ratio = speed.samples_per_second * options["seq"] / options["gpus"] / measured["speed"]
        result["speed_error"] = round(ratio - 1, 4)
        result["in_range"] = speed.step_seconds_low <= ratio * speed.step_seconds <= speed.step_seconds_high
    if row["framework"] == "nanotron":  # which the scorer's keywords take for Megatron
        own = dryfit.memory(model, **options, remedies=False, habit="megatron_variant=nanotron")
        result["memory_error_as_nanotron"] = round(own.peak_reserved_bytes / measured["memory"] - 1, 4)
    if peer := re.search(r"SimuMax predicts ([\d.]+) ms, ([\d.]+) GiB", row["notes"]):
        result["simumax_speed_error"] = round(float(row["step_s"]) / (float(peer[1]) / 1e3) - 1, 4)
        result["simumax_memory_error"] = round(float(peer[2]) * 2**30 / measured["memory"] - 1, 4)
    return result


def errors_text(results: Sequence[Row], column: str) -> str:
    errors = sorted(abs(result[column]) for result in results if column in result)
    if not errors:
        return ""
    return (
        f"{statistics.median(errors):.1%} / {errors[min(int(0.9 * len(errors)), len(errors) - 1)]:.1%} ({len(errors)})"
    )


def report(results: Sequence[Row]) -> None:
    for label, is_held_out in (("held out", True), ("development", False)):
        part = [result for result in results if result["held_out"] == is_held_out]
        for framework in (*sorted({result["framework"] for result in part}), "all"):
            some = [result for result in part if framework in ("all", result["framework"])]
            print(f"{label:12}{framework:11} memory {errors_text(some, 'memory_error'):22}", end="")
            print(f" speed {errors_text(some, 'speed_error')}")
        print(f"  nanotron as itself: {errors_text(part, 'memory_error_as_nanotron')}")
        low = sorted(result["memory_error"] for result in part if result.get("memory_error", 0) < 0)
        beyond = ", ".join(f"{sum(error < -share for error in low)} by over {share:.0%}" for share in (0.02, 0.05, 0.1))
        print(f"  memory too low in {len(low)}: {beyond}; at worst {min(low, default=0):.1%}")
        print(f"  called too large: {sum(not result['fits'] for result in part)} of {len(part)}")
        timed = [result["in_range"] for result in part if "in_range" in result]
        print(f"  inside the range: {sum(timed)} of {len(timed)}")
    both = [result for result in results if "simumax_speed_error" in result]
    for name, prefix in (("dryfit", ""), ("SimuMax", "simumax_")):
        print(name, *(f"{kind} {errors_text(both, f'{prefix}{kind}_error')}" for kind in ("memory", "speed")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--only", help="a pattern for the trainer and the model; the rows are then not kept")
    asked = parser.parse_args()
    wanted = [r for r in scorable_rows(asked.shared) if re.search(asked.only or "", f"{r['framework']} {r['model']}")]
    with ProcessPoolExecutor(2) as pool:
        found = list(pool.map(partial(compared, asked.shared), wanted))
    report(found)
    if not asked.only:
        with RESULTS.open("w", newline="") as out:
            writer = csv.DictWriter(out, dict.fromkeys(name for one in found for name in one), lineterminator="\n")
            writer.writeheader()
            writer.writerows(found)
