"""Measures how often `show` finds the steps of a memory log, on models that played no part in its design.

./run python benchmarks/log_steps.py

The logs are dryfit's own predicted timelines, since few real ones are public. A log of one step is right with none.
"""

import csv
import tempfile
from collections import Counter
from pathlib import Path

import dryfit

RESULTS = Path(__file__).parent / "results/log_steps.csv"
MODELS = {
    "santacoder": {"seq": 256},
    "qwen3-8b": {"seq": 512, "checkpointing": True},
    "mixtral-8x7b": {"seq": 128},
    "uniskip": {"batch": 16},
    "torchvision:densenet121": {"batch": 16, "optimizer": "sgd-momentum"},
    "torchvision:mobilenet_v3_large": {"batch": 64, "precision": "amp-bf16"},
    "torchvision:swin_t": {"batch": 4, "keep_grads": True},
    "timm:efficientnet_b0": {"batch": 1},
    "timm:mixer_b16_224": {"batch": 32, "gpus": 2},
    "timm:regnety_032": {"batch": 8},
}
TRAINING_ONLY = ("checkpointing", "keep_grads")


def main() -> None:
    verdicts: Counter[str] = Counter()
    with RESULTS.open("w", newline="") as file, tempfile.TemporaryDirectory() as folder:
        writer, log = csv.writer(file, lineterminator="\n"), Path(folder, "log.csv")
        writer.writerow(["model", "mode", "steps", "samples_per_step", "found", "verdict"])
        for model, options in MODELS.items():
            for mode in ("train", "infer"):
                given = {name: value for name, value in options.items() if mode == "train" or name not in TRAINING_ONLY}
                dryfit.memory(model, mode=mode, steps=10, mib_csv=log, **given)
                lines = log.read_text().splitlines()
                length = len(lines) // 10
                for steps in (1, 2, 3, 10):
                    log.write_text("\n".join(lines[: steps * length]))
                    found = dryfit.show(log).samples_per_step
                    verdict = "right" if found == (length if steps > 1 else None) else "wrong" if found else "missed"
                    writer.writerow([model, mode, steps, length, found, verdict])
                    verdicts[verdict] += 1
    print(dict(verdicts))


if __name__ == "__main__":
    main()
