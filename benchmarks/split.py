"""Compares the balance of dryfit's splits with that of the usual methods, and times the search.

python benchmarks/split.py
"""

import csv
import json
import statistics
import tempfile
import time
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from accelerate import infer_auto_device_map
from accelerate.utils import get_balanced_memory
from torch import nn

import dryfit
from dryfit._models.architectures import builtin_models

RESULTS = Path(__file__).parent / "results/split.csv"
MODELS = {
    "gpt2": "transformer.h",
    "gpt2-xl": "transformer.h",
    "llama-3.2-1b": "model.layers",
    "llama-3-8b": "model.layers",
}


def accelerates_flops(name, trace, parts):
    """Return each GPU's FLOPs under accelerate's device_map="balanced", on GPUs with room to spare."""
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**builtin_models()[name]["config"])
        model = transformers.AutoModelForCausalLM.from_config(config)
    whole = list(model._no_split_modules)
    with patch("torch.cuda.device_count", return_value=parts):
        memory = get_balanced_memory(model, dict.fromkeys(range(parts), 2**40), no_split_module_classes=whole)
        device_map = infer_auto_device_map(model, memory, no_split_module_classes=whole)
    work = {layer.name: layer.forward_flops for layer in dryfit.profile(trace).layers}
    return [sum(work[module] for module in device_map if device_map[module] == gpu) for gpu in range(parts)]


def evenness():
    for name, blocks in MODELS.items():
        trace = dryfit.trace(name, mode="infer")
        layers = sum(module.name.rpartition(".")[0] == blocks for module in trace.modules)
        for parts in (4, 8):
            ways = {
                "equal block counts": {"at": [f"{blocks}.{round(layers * k / parts)}" for k in range(1, parts)]},
                "dryfit --whole-blocks": {"parts": parts, "whole_blocks": True},
                "dryfit": {"parts": parts},
            }
            flops = {way: [s.forward_flops for s in dryfit.split(trace, **ways[way]).stages] for way in ways}
            for way, work in ({"accelerate balanced": accelerates_flops(name, trace, parts)} | flops).items():
                yield "heaviest over mean", name, parts, way, round(max(work) * parts / sum(work), 3)


def against_the_measured_pipeline():
    """Compare with NeuSight's one pipeline run (Lee et al. 2025), which is in no fit.

    It took 1.598 s for a batch of 4 as one micro-batch.
    """
    speed = dryfit.speed(
        "gpt2-large", gpu="a100-sxm-40gb", parallel="pipeline=4", batch=4, attention="eager", optimizer="none"
    )
    yield "predicted over measured", "gpt2-large", 4, "dryfit", round(speed.step_seconds / 1.598, 3)


def search_seconds():
    with torch.device("meta"):
        plain = nn.Sequential(*(nn.Linear(256 + 64 * (k % 7), 256 + 64 * ((k + 1) % 7)) for k in range(1000)))
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(builtin_models()["llama-3.2-1b"]["config"] | {"num_hidden_layers": 1000}))
        traces = {
            "1,000 linear layers": dryfit.trace(plain, input="256", mode="infer"),
            "Llama of 1,000 blocks": dryfit.trace(config, mode="infer"),
        }
    for name, trace in traces.items():
        for by in ("flops", "time", "memory"):
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                dryfit.split(trace, parts=64, by=by)
                seconds.append(time.perf_counter() - start)
            yield "seconds", name, 64, f"--by {by}", round(statistics.median(seconds), 2)


if __name__ == "__main__":
    with RESULTS.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("figure", "model", "parts", "way", "value"))
        for row in chain(evenness(), against_the_measured_pipeline(), search_seconds()):
            print(*row, sep="\t")
            writer.writerow(row)
