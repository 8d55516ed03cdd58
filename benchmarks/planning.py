"""How long `plan` takes beside importing transformers, and how its sketches compare with full estimates.

python benchmarks/planning.py speed
python benchmarks/planning.py sketches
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

from dryfit._commands.plan import api as planning
from dryfit._commands.plan.space import Job
from dryfit._hardware.price_file import known_prices
from dryfit._predict.session import ModelSession

RESULTS = Path(__file__).parent / "results"
PLAN = [sys.executable, "-m", "dryfit", "plan", "llama-3-70b", "--seq", "4096", "--tokens", "1e9"]
JOBS = [
    ("llama-3-8b", {"seq": 2048}, 64),
    ("llama-3-8b", {"seq": 4096, "lora": 16, "quant": "nf4"}, 16),
    ("gpt2-large", {}, 128),
    ("bert-large", {"seq": 128, "compile": True}, 256),
    ("timm:vit_large_patch16_224", {}, 256),
    ("torchvision:resnet50", {}, 256),
    ("t5-small", {}, 128),
    ("llama-3.2-3b", {"mode": "generate", "seq": 512}, None),
    ("qwen3-30b-a3b", {"mode": "infer", "seq": 1024}, None),
]


def speed():
    def seconds(command, folder):
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"DRYFIT_CACHE_DIR": folder}, check=True, capture_output=True)
        return time.perf_counter() - start

    commands = {
        "import": [sys.executable, "-c", "from transformers import LlamaForCausalLM"],
        "first plan": PLAN,
        "repeat with a budget": [*PLAN, "--budget", "2000"],
    }
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append([seconds(command, folder) for command in commands.values()])
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        yield {"command": name, "seconds": round(median, 2), "over_import": round(median / medians[0], 2)}


def sketches():
    """Set-ups drawn from those that the memory bound lets through. A bound holds if its ratio is 1 or more."""
    for model, options, global_batch in JOBS:
        session = ModelSession(model, None, None, None, options)
        job = Job(session.reference_trace(shallow=True).workload, session.pinned, global_batch, None, max_gpus=32)
        offers = planning._offers_by_card(
            session, known_prices(None, False, session.gpus).offers, None, planning._Options()
        )
        search = planning._search(session, job, offers)
        for candidate in random.Random(1).sample(search.candidates.everything(), 8):
            search.candidates.time(candidate)
            estimated, workload = search.score(candidate), search.candidates.workload(candidate.machine, candidate.way)
            search.retrace(candidate)
            outcome, is_safe = candidate.outcome, candidate.is_safe
            yield {
                "model": model,
                "flags": " ".join(workload.flags()),
                "counted_safe": is_safe,
                "fits": outcome.fits,
                "memory_over_bound": round(outcome.peak_reserved_bytes / candidate.need.least_bytes, 3),
                "memory_over_estimate": round(outcome.peak_reserved_bytes / candidate.estimated_bytes, 3),
                "time_over_bound": outcome.fits and round(outcome.step_seconds / candidate.pace.least_seconds, 3),
                "time_over_estimate": outcome.fits and round(search.score(candidate).time / estimated.time, 3),
            }


if __name__ == "__main__":
    with (RESULTS / f"planning_{sys.argv[1]}.csv").open("w") as file:
        writer = None
        for row in {"speed": speed, "sketches": sketches}[sys.argv[1]]():
            if writer is None:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                writer.writeheader()
            writer.writerow(row)
            print(*row.values(), sep="\t", flush=True)
