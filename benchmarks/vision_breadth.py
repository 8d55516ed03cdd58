"""Traces forward and backward of one model from each family in timm and torchvision.

    HF_HUB_OFFLINE=1 ./run python benchmarks/vision_breadth.py [--only PATTERN] [--jobs 2]

A model passes when it traces, counts as many parameters as torch does for the same model, has forward and backward
FLOPs, and has no uncounted op.
"""

import argparse
import csv
import re
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
import torchvision

import dryfit

RESULTS = Path(__file__).parent / "results/vision_breadth.csv"


def cases() -> list[tuple[str, str]]:
    found = [("timm", timm.list_models(module=family)[0]) for family in timm.list_modules()]
    families = {
        torchvision.models.get_model_builder(name).__module__: name for name in torchvision.models.list_models()
    }
    found += [("torchvision", name) for family, name in families.items() if "quantization" not in family]
    return list(dict.fromkeys(found))


def build_plainly(group: str, name: str) -> torch.nn.Module:
    """Build the reference model without dryfit."""
    if group == "torchvision":
        task = torchvision.models.get_model_builder(name).__module__.split(".")[2]
        options = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
        return torchvision.models.get_model(name, **options)
    try:
        with torch.device("meta"):
            return timm.create_model(name)
    except (RuntimeError, NotImplementedError):  # it reads a value while it is built
        return timm.create_model(name)


def check(case: tuple[str, str]) -> dict[str, object]:
    group, name = case
    warnings.simplefilter("ignore")
    row: dict[str, object] = {"group": group, "model": name, "outcome": "pass", "seconds": "", "cause": ""}
    try:
        reference = build_plainly(group, name)
    except Exception as error:
        return row | {"outcome": "does not build", "cause": " ".join(repr(error).split())[:160]}
    started = time.perf_counter()
    try:
        profile = dryfit.profile(f"{group}:{name}", mode="train", batch=2)
    except dryfit.DryfitError as error:
        return row | {"outcome": "fails", "cause": str(error).split(" Check ")[0][:300]}
    row["seconds"] = round(time.perf_counter() - started, 1)
    expected = sum(parameter.numel() for parameter in reference.parameters())
    if profile.params != expected:
        return row | {"outcome": "fails", "cause": f"{profile.params} parameters for {expected}"}
    if profile.uncounted_ops or not (profile.forward_flops and profile.backward_flops):
        return row | {"outcome": "fails", "cause": f"uncounted: {' '.join(profile.uncounted_ops)}"}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="a pattern of model names; the results file is then left alone")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.only or "", case[1])]
    rows = []
    with ProcessPoolExecutor(options.jobs) as pool:
        for row in pool.map(check, chosen):
            rows.append(row)
            if row["outcome"] != "pass":
                print(row["model"], row["outcome"], row["cause"], sep=" | ", flush=True)
    tried = Counter(row["group"] for row in rows if row["outcome"] != "does not build")
    passed = Counter(row["group"] for row in rows if row["outcome"] == "pass")
    for group in tried:
        print(f"{group}: {passed[group]} of {tried[group]}")
    print(f"all: {passed.total()} of {tried.total()} = {passed.total() / tried.total():.1%}")
    print(f"torch {torch.__version__}, torchvision {torchvision.__version__}, timm {timm.__version__}")
    if not options.only:
        with RESULTS.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
