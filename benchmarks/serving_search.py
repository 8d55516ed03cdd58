"""Measures the search of `serve`: its time beside importing transformers, and its answers beside an exhaustive search.

python benchmarks/serving_search.py speed
python benchmarks/serving_search.py quality
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
REQUESTS = "--seq 1000 --new-tokens 300"
TIMED = [
    f"serve llama-3-70b {REQUESTS} --concurrency 50 --ttft 2s --tpot 50ms",
    f"serve llama-3-70b {REQUESTS} --rate 10 --ttft 2s --tpot 50ms",
    f"serve llama-3-70b {REQUESTS}",
]
PRICES = {"l40s": {1: 0.86, 2: 1.72}, "a100-sxm-80gb": {2: 2.98}, "h200-sxm": {1: 4.5, 2: 9.0}}
QUESTIONS = 24
MOST_REPLICAS = 16


def run(arguments, cache_folder):
    """Return a command's CPU seconds and its peak memory in GB."""
    environment = os.environ | {"DRYFIT_CACHE_DIR": cache_folder}
    child = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def speed():
    """Yield each command's time with an empty cache, over that of the import."""
    for command in TIMED:
        with tempfile.TemporaryDirectory() as folder:
            importing, _ = run(["-c", "from transformers import LlamaForCausalLM"], folder)
            seconds, gigabytes = run(["-m", "dryfit", *command.split()], folder)
        figures = {"import_seconds": importing, "seconds": seconds, "over_import": seconds / importing}
        yield {"command": command} | {name: round(x, 2) for name, x in (figures | {"peak_gb": gigabytes}).items()}


def quality():
    """Yield how much more each card's deployment costs than the cheapest of all, for seeded random questions."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from exhaustive_serving import least_cost_by_card, question_of
    from served_models import GPT_OSS, LLAMA_8B, LLAMA_70B, NEMOTRON, QWEN3_MOE

    from dryfit._commands.serve.search import cheapest_by_card
    from dryfit._commands.serve.servers import Servers

    rng = random.Random(1)
    for number in range(QUESTIONS):
        model = rng.choice([LLAMA_8B, LLAMA_70B, QWEN3_MOE, GPT_OSS, NEMOTRON])
        lengths = rng.choice([(128, 128), (1000, 300), (4000, 100)])
        loads = [{"concurrency": rng.choice([8, 40, 150])}] * 4 + [{"rate": rng.choice([1, 4])}, {}]
        asked = {"ttft": rng.choice([None, 0.5, 2]), "tpot": rng.choice([0.025, 0.05, 0.1]), **loads[number % 6]}
        asked["engine"] = rng.choice(["vllm", "vllm", "sglang", "trtllm"])
        cards = PRICES if "concurrency" in asked else dict([rng.choice(list(PRICES.items()))])
        question = question_of(model, cards, lengths, **asked)
        found = {best.replica.gpu.id: question.cost(best) for best in cheapest_by_card(question, Servers(question))}
        for card, least in least_cost_by_card(question, MOST_REPLICAS).items():
            yield {
                "model": model.name,
                "prompt_tokens": lengths[0],
                "answer_tokens": lengths[1],
                "options": " ".join(f"{name}={value}" for name, value in asked.items() if value),
                "card": card,
                "excess": round(found[card] / least - 1, 4) if card in found else "not found",
            }


if __name__ == "__main__":
    with (RESULTS / f"serving_search_{sys.argv[1]}.csv").open("w", buffering=1) as file:
        writer = None
        for row in {"speed": speed, "quality": quality}[sys.argv[1]]():
            if writer is None:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                writer.writeheader()
            writer.writerow(row)
            print(*row.values(), sep="\t", flush=True)
