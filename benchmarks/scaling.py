"""Checks that dryfit's time and memory grow linearly, by running each job at a large usual size and at ten times that.

./run python benchmarks/scaling.py

Time is the processor's, the least of three runs. Memory is the peak that Python allocated, in a run of its own.
"""

import csv
import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import dryfit

RESULTS = Path(__file__).parent / "results/scaling.csv"
Job = Callable[[], object]


def config(folder: Path, layers: int) -> Path:
    settings = {"model_type": "llama", "num_hidden_layers": layers, "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder / "config.json"


def shown(folder: Path, text: str) -> Job:
    (folder / "file").write_text(text)
    return lambda: dryfit.show(folder / "file", output=folder / "page.html")


def tracing(folder: Path, layers: int) -> Job:
    model = config(folder, layers)
    return lambda: dryfit.memory(model, no_cache=True)


def saved_trace(folder: Path, layers: int) -> Job:
    dryfit.trace(config(folder, layers), output=folder / "trace", no_cache=True)
    return lambda: dryfit.speed(folder / "trace", gpu="h100")


def saved_result(folder: Path, layers: int) -> Job:
    return shown(folder, dryfit.memory(config(folder, layers), no_cache=True).to_json())


def manifest(folder: Path, layers: int) -> Job:
    dryfit.weights.plan(config(folder, layers), quant="q4f16_1", manifest=folder / "manifest")
    return shown(folder, (folder / "manifest").read_text())


def memory_log(folder: Path, samples: int) -> Job:
    return shown(folder, "".join(f"{500 + index % 520 * 0.37 + index % 520 % 9}\n" for index in range(samples)))


def benchmark_log(folder: Path, runs: int) -> Job:
    return shown(
        folder, "".join(f"$ run {n}\nForward:\n--- 100 samples in {1 + n % 7} seconds ---\n" for n in range(runs))
    )


def throughput_table(folder: Path, rows: int) -> Job:
    lines = (
        f"{1 + n % 8}x Card {n // 8},{1 + n % 8},300,{900 + n},{100 + n % 97},{50 + n % 31}\n" for n in range(rows)
    )
    return shown(folder, "name_gpu,num_gpu,watt,price,a,b\n" + "".join(lines))


def price_list(folder: Path, rows: int) -> Job:
    return shown(
        folder, "gpu,instance,price\n" + "".join(f"RTX 4090,i{n},{0.3 + n % 50 / 100:.2f}\n" for n in range(rows))
    )


def info_file(folder: Path, parts: int) -> Job:
    lists = {name: [1 + n % 5 for n in range(parts)] for name in ("flops", "times", "params")}
    return shown(folder, json.dumps({"shapes": [[1, 0, 64]] * (parts + 1)} | lists))


SIZES = {
    tracing: (32, "layers"),
    saved_trace: (32, "layers"),
    saved_result: (32, "layers"),
    manifest: (80, "layers"),
    memory_log: (50_000, "samples"),
    benchmark_log: (1000, "runs"),
    throughput_table: (1000, "rows"),
    price_list: (10_000, "rows"),
    info_file: (1000, "parts"),
}


def cost(job: Job) -> tuple[float, int]:
    seconds = []
    for _ in range(3):
        started = time.process_time()
        job()
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    job()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak_bytes


def main() -> None:
    with RESULTS.open("w", newline="") as file, tempfile.TemporaryDirectory() as folder:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["job", "size", "seconds", "megabytes", "time_at_ten_times", "memory_at_ten_times"])
        for prepare, (size, unit) in SIZES.items():
            (seconds, nbytes), (more_seconds, more_bytes) = (cost(prepare(Path(folder), n)) for n in (size, 10 * size))
            figures = (
                f"{seconds:.2f}",
                f"{nbytes / 1e6:.1f}",
                f"{more_seconds / seconds:.1f}",
                f"{more_bytes / nbytes:.1f}",
            )
            writer.writerow(row := [prepare.__name__.replace("_", " "), f"{size} {unit}", *figures])
            print(*row, sep="\t", flush=True)


if __name__ == "__main__":
    main()
