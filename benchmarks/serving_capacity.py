"""Sets the predicted cache beside engines' start-up reports, each predicted with its whole model left out of the fit.

    python benchmarks/serving_capacity.py MEASUREMENTS

MEASUREMENTS holds serving/kv_capacity.csv, serving/serving_runs.csv and configs/. It prints the constants of
working_memory.py as fitted to all reports, the error of each term, how often the cache is overestimated, and any
measured run that dryfit would refuse to start. serving_blocks.py checks the paging against vLLM's own code.
"""

import csv
import re
import statistics
import sys
from functools import cache
from pathlib import Path

import numpy as np

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._predict.session import ModelSession
from dryfit._serving.capacity.capacity import Sizing
from dryfit._serving.capacity.starting import startable
from dryfit._serving.capacity.working_memory import FITTED, Overheads
from dryfit._serving.engines import engine_of
from dryfit._serving.formats import with_default_cache
from dryfit._serving.model.read import served_model
from dryfit._serving.replica import Replica, Settings

RESULTS = Path(__file__).parent / "results/serving_capacity.csv"
GIB, REQUEST_TOKENS = 2**30, 640
TERMS = {
    "weights": "weights_gib",
    "peak": "activation_peak_gib",
    "non_torch": "non_torch_gib",
    "graphs": "cuda_graph_gib",
    "cache": "kv_gib",
}
SPELLINGS = {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "fp8": "fp8", "w8a8": "int8", "w4a16": "int4", "4bit": "int4"}
WITHOUT_TOWERS = re.compile("gemma-3|Llama-4")  # the reports load encoders that these configs lack


@cache
def model_of(name):
    return served_model(ModelSession(str(Path(sys.argv[1], "configs", f"{name}.json")), None, None, None, {}))


def rows_of(name):
    with Path(sys.argv[1], "serving", name).open(newline="") as stream:
        return list(csv.DictReader(stream))


def count(row, column):
    return int(float(row[column])) if row.get(column) else None


def replica_of(row, quant, dtype="bfloat16"):
    release, fraction = re.match(r"\d+\.\d+", row["engine_version"]), row.get("gpu_memory_utilization")
    limits = (count(row, column) for column in ("max_model_len", "max_num_batched_tokens", "max_num_seqs"))
    replica = Replica(
        engine_of(row["engine"], release and release[0]),
        find_gpu(row["gpu"]),
        *(count(row, f"{kind}_parallel") or 1 for kind in ("tensor", "pipeline", "expert")),
        dtype=dtype,
        quant=quant,
        has_fp8_cache=row["kv_dtype"] == "fp8",
        settings=Settings(*limits, float(fraction) if fraction else None),
    )
    return with_default_cache(model_of(row["config"]), replica)[0]


def predicted(row, overheads):
    """Return each term in GiB. A report is of the first pipeline stage."""
    name = f"{row['model']} {row['quantization']}".lower()
    replica = replica_of(row, next((SPELLINGS[word] for word in SPELLINGS if word in name), None), row["dtype"])
    budget = Sizing(model_of(row["config"]), replica, REQUEST_TOKENS, overheads).fit(replica.settings).budgets[0]
    working = budget.working
    terms = (budget.weight_bytes, working.peak_bytes, working.non_torch_bytes, working.graph_bytes, budget.cache_bytes)
    return dict(zip(TERMS, np.array(terms) / GIB, strict=True))


def fitted(rows):
    """Each constant adds linearly to one term, so this is least squares, in which all models weigh alike."""
    zero = Overheads(*[0] * len(FITTED))
    slopes, targets = [], []
    for row in rows:
        weight = sum(other["config"] == row["config"] for other in rows) ** -0.5
        base, raised = predicted(row, zero), [predicted(row, zero._replace(**{name: 1})) for name in zero._fields]
        for term in ("peak", "non_torch", "graphs"):
            if row[TERMS[term]]:
                slopes.append([weight * (each[term] - base[term]) for each in raised])
                targets.append(weight * (float(row[TERMS[term]]) - base[term]))
    return Overheads(*np.linalg.lstsq(np.array(slopes), np.array(targets))[0])


def left_out(rows):
    for config in dict.fromkeys(row["config"] for row in rows):
        overheads = fitted([row for row in rows if row["config"] != config])
        for row in (row for row in rows if row["config"] == config):
            terms = predicted(row, overheads)
            result = {key: row[key] for key in ("config", "gpu", "engine_version", "tensor_parallel", "quantization")}
            for term, column in TERMS.items():
                result[f"{term}_error_gib"] = round(terms[term] - float(row[column]), 3) if row[column] else None
            yield result | {"cache_error": round(terms["cache"] / float(row["kv_gib"]) - 1, 4)}


def summary(errors, form):
    sizes = sorted(map(abs, errors))
    figures = {"median": statistics.median(sizes), "p90": sizes[int(0.9 * len(sizes))], "worst": sizes[-1]}
    return f"{len(sizes)} reports, " + ", ".join(f"{name} {value:{form}}" for name, value in figures.items())


def refusals(runs):
    for row in runs:
        replica = replica_of(row, None if "16" in row["weight_dtype"] else row["weight_dtype"])
        prompt_tokens = count(row, "input_tokens") or 1
        try:
            startable(model_of(row["config"]), replica, prompt_tokens + count(row, "output_tokens"), prompt_tokens)
        except WorkloadError as error:
            yield str(error)


def main():
    needed = ("kv_gib", "engine_version", "gpu_memory_utilization")
    rows = [row for row in rows_of("kv_capacity.csv") if all(map(row.get, needed))]
    rows = [row for row in rows if not WITHOUT_TOWERS.search(row["config"])]
    for name, value, in_use in zip(Overheads._fields, fitted(rows), FITTED, strict=True):
        print(f"{name}: {value:.4g} MiB fitted, {in_use:g} in use")
    results = list(left_out(rows))
    print(f"With each of {len({row['config'] for row in rows})} models left out:")
    for term in TERMS:
        errors = [result[f"{term}_error_gib"] for result in results if result[f"{term}_error_gib"] is not None]
        print(f"  {term}, GiB: {summary(errors, '.2f')}")
    print(f"  cache: {summary([result['cache_error'] for result in results], '.1%')}")
    too_large = [result for result in results if result["cache_error"] > 0]
    most_gib, most = (max((each[key] for each in too_large), default=0) for key in ("cache_error_gib", "cache_error"))
    print(f"  overestimated in {len(too_large)} reports, by at most {most_gib:.2f} GiB and {most:.1%}")
    runs = rows_of("serving_runs.csv")
    refused = list(refusals(runs))
    print(f"{len(refused)} of {len(runs):,} measured runs are refused", *dict.fromkeys(refused), sep="\n")
    with RESULTS.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, results[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(results)


if __name__ == "__main__":
    main()
