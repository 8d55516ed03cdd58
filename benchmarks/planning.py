"""Measures `plan`: its time beside importing transformers, its bounds, and its answers beside a proof.

python benchmarks/planning.py speed [CONFIG.json]   # the config is of a very large model, such as DeepSeek-R1
python benchmarks/planning.py bounds
python benchmarks/planning.py quality
"""

import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
ROUNDS = 3
TIMED = [
    "plan gpt2 --tokens 1e9",
    "plan llama-3-70b --seq 4096 --tokens 1e9",
    "memory qwen3-8b --gpu a100 --lora 16 --precision bf16 --find-max-seq",
]
JOBS = [
    ("llama-3-8b", {"seq": 2048}, 64),
    ("llama-3-8b", {"seq": 4096, "lora": 16, "quant": "nf4"}, 16),
    ("gpt2-large", {}, 128),
    ("bert-large", {"seq": 128, "compile": True}, 256),
    ("timm:vit_large_patch16_224", {}, 256),
    ("torchvision:resnet50", {}, 256),
    ("t5-small", {}, 128),
    ("llama-3.2-3b", {"mode": "generate", "seq": 512}, None),
    ("qwen3-30b-a3b", {"mode": "generate", "seq": 512, "new_tokens": 128}, None),
]


def run(arguments, cache_folder):
    """Return a command's seconds and its peak memory in GB, which includes what this process held."""
    start = time.perf_counter()
    environment = os.environ | {"DRYFIT_CACHE_DIR": cache_folder}
    child = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def speed(*large_configs):
    """Yield the median of several rounds. Each round times the import, a run with an empty cache, and a repeat."""
    for command in [*TIMED, *(f"plan {config} --tokens 1e9" for config in large_configs)]:
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                importing, _ = run(["-c", "from transformers import LlamaForCausalLM"], folder)
                (first, gigabytes), (repeat, _) = (run(["-m", "dryfit", *command.split()], folder) for _ in range(2))
            rounds.append((importing, first, first / importing, repeat / importing, gigabytes))
        names = ("import_seconds", "seconds", "over_import", "repeat_over_import", "peak_gb")
        medians = (round(statistics.median(column), 2) for column in zip(*rounds, strict=True))
        yield {
            "command": " ".join(Path(word).name for word in command.split()),
            **dict(zip(names, medians, strict=True)),
        }


def bounds():
    """Yield random strategies' predictions over their bounds. A bound holds if its ratio is 1 or more."""
    from dryfit._base.errors import DryfitError
    from dryfit._commands.plan.job import Job
    from dryfit._commands.plan.space import strategies_of
    from dryfit._predict.predictor import Predictor, suited_precision
    from dryfit._predict.session import ModelSession
    from dryfit._predict.shared_summaries import SharedSummaries
    from dryfit._predict.strategy_table import StrategyTable

    rng = random.Random(1)
    for model, options, global_batch in JOBS:
        session = ModelSession(model, None, None, None, options)
        asked, predictor = session.reference_trace(folded=True).workload, Predictor(session)
        for card, gpus in (("h100-sxm", 16), ("rtx-4090", 4)):
            base = asked.replace(gpu=card, precision=suited_precision(asked, session.gpus[card]))
            strategies = strategies_of(Job(asked, session.pinned, global_batch, None), gpus, 8)
            table = StrategyTable(SharedSummaries(predictor), base, strategies)
            rows = [row for row, strategy in enumerate(strategies) if table.can_run[row] and strategy.batch <= 512]
            for row in rng.sample(rows, 5):
                untraced_seconds = table.least.seconds[row]
                table.tighten(row, float("inf"))
                try:
                    prediction = predictor.prediction(workload := strategies[row].applied_to(base))
                    seconds, nbytes = prediction.speed().step_seconds, prediction.footprint().peak_allocated_bytes
                except DryfitError:  # more stages than there are places to cut
                    continue
                yield {
                    "model": model,
                    "flags": " ".join(workload.flags()),
                    "time_over_first_bound": round(seconds / untraced_seconds, 3),
                    "time_over_bound": round(seconds / table.least.seconds[row], 3),
                    "memory_over_bound": round(nbytes / table.least.nbytes[row], 3),
                }


def each_cards_best(plan):
    return [plan.best, *(row for row in plan.plans if row.gpu != plan.best.gpu)]


def quality():
    """Yield how much more the default search's rows cost than those that --exact proves best."""
    import dryfit

    for model, options, global_batch in JOBS[:-1]:
        job = options | {"global_batch": global_batch, "max_gpus": 8, "provider": "lambda,nebius"}
        found, proved = (each_cards_best(dryfit.plan(model, exact=exact, **job)) for exact in (False, True))
        least = {row.gpu: row.usd_per_million_samples for row in proved}
        excess = [row.usd_per_million_samples / least[row.gpu] - 1 for row in found]
        yield {
            "model": model,
            "options": " ".join(f"{name}={value}" for name, value in options.items()),
            "cards": len(proved),
            "cards_found": len(found),
            "best_excess": round(min(row.usd_per_million_samples for row in found) / min(least.values()) - 1, 4),
            "median_excess": round(statistics.median(excess), 4),
            "worst_excess": round(max(excess), 4),
        }


if __name__ == "__main__":
    with (RESULTS / f"planning_{sys.argv[1]}.csv").open("w", buffering=1) as file:
        writer = None
        for row in {"speed": speed, "bounds": bounds, "quality": quality}[sys.argv[1]](*sys.argv[2:]):
            if writer is None:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                writer.writeheader()
            writer.writerow(row)
            print(*row.values(), sep="\t", flush=True)
