"""Calibrates this machine, and then predicts and measures a training step of ten models.

    python benchmarks/calibration.py

The calibration runs single layers and no model, and none of these ten was used in designing it. Your own saved
calibration is left alone.
"""

import csv
import os
import statistics
import tempfile
import time
from pathlib import Path

import dryfit

RESULTS = Path(__file__).parent / "results/calibration.csv"
MODELS = {
    "torchvision:resnet50": {"batch": 8},
    "torchvision:vgg11": {"batch": 4},
    "torchvision:densenet121": {"batch": 4},
    "torchvision:mobilenet_v3_large": {"batch": 16},
    "timm:convnext_tiny": {"batch": 4},
    "timm:swin_tiny_patch4_window7_224": {"batch": 4},
    "timm:vit_small_patch16_224": {"batch": 8},
    "gpt2": {"batch": 2, "seq": 128},
    "bert-base": {"batch": 4, "seq": 64},
    "uniskip": {"batch": 16},
}


def rows(models):
    for name, options in models.items():
        predicted = dryfit.speed(name, gpu="local", **options)
        measured = dryfit.bench(name, phase="step", time_budget=4, **options)
        (run,), machine = measured.runs, measured.machine
        yield {
            "model": name,
            "flags": " ".join(measured.workload.flags()),
            "predicted_seconds": round(predicted.step_seconds, 4),
            "measured_seconds": round(run.median_seconds, 4),
            "error": round(predicted.step_seconds / run.median_seconds - 1, 3),
            "in_range": predicted.step_seconds_low <= run.median_seconds <= predicted.step_seconds_high,
            "machine": f"{machine.name}, {machine.threads} threads, torch {machine.versions['torch']}",
        }


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"] = folder
        start = time.perf_counter()
        calibration = dryfit.calibrate()
        print(f"{len(calibration.probes)} probes in {time.perf_counter() - start:.0f} s", *calibration.warnings)
        results = list(rows(MODELS))
    with RESULTS.open("w") as file:
        writer = csv.DictWriter(file, results[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(results)
    print(RESULTS.read_text())
    errors = sorted(abs(row["error"]) for row in results)
    print(f"median error {statistics.median(errors):.1%}, worst {errors[-1]:.1%}")


if __name__ == "__main__":
    main()
