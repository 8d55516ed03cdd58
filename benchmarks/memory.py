"""Compares dryfit's and MemTracker's predicted peaks with public measurements. Nothing here is fitted.

./run python benchmarks/memory.py MEASUREMENTS --samples SAMPLES
"""

import argparse
import csv
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torchvision
import transformers
from textbook_gpt import TextbookGpt
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn.functional import cross_entropy

import dryfit

RESULTS = Path(__file__).parent / "results/memory.csv"
PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class Row(NamedTuple):
    name: str
    target: float | None  # None for a row that is shown although it cannot be rebuilt exactly
    measured_bytes: float
    predicted_bytes: int | None
    peer_bytes: int | None = None
    note: str = ""


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.open()))


def classes_loss(scores):
    scores = scores.flatten(0, -2)
    return cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64))


def holding_outputs(loss: Callable) -> Callable:
    """Wrap a loss to keep the outputs until the next forward returns, as a loop with an `outputs` variable does."""
    held = []

    def keep(outputs):
        held[:] = [outputs]
        return loss(outputs)

    return keep


def without_autocast(forward: Callable) -> Callable:
    def run(*args):
        with torch.autocast("cuda", enabled=False):
            return forward(*args)

    return run


def memtracker_peak(build: Callable, example: torch.Tensor, loss: Callable, optimizer: Callable | None) -> int:
    """Return MemTracker's peak in the second step. It runs on the meta device, as it must without a GPU."""
    with torch.device("meta"):
        model = build()
    step = optimizer(model.parameters(), foreach=True) if optimizer else None
    example, tracker = example.to("meta"), MemTracker()
    tracker.track_external(model, example, *filter(None, [step]))
    with tracker:
        for _ in range(2):
            tracker.reset_mod_stats()
            model.zero_grad()
            loss(model(example)).backward()
            if step:
                step.step()
    return tracker.get_tracker_snapshot("peak")[torch.device("meta")]["Total"]


def peak_rows(measurements: Path) -> Iterator[Row]:
    for row in read(measurements / "memory/peaks.csv"):
        name, measured = row["id"], int(row["bytes"])
        if name.startswith("pythia"):
            yield Row(name, None, measured, None, note="holds only for transformers 4.42, whose model differs")
            continue
        if name.startswith("resnet") and "MixedPrecision" in row["parallel_options"]:
            yield Row(name, None, measured, None, note="FSDP1 casts batch norm's inputs to fp32; FSDP2 does not")
            continue
        options = {
            "precision": "amp-fp16" if row["autocast"] != "none" else PRECISIONS[row["param_dtype"]],
            "optimizer": optimizer_of(row),
            "gpu": {"A100": "a100-sxm-80gb", "L40S": "l40s"}.get(row["gpu"], "t4" if "2060" in row["gpu"] else None),
            "checkpointing": row["checkpointing"] != "none",
            "keep_grads": "old grads live" in row["loop"],
            "gpus": int(row["world_size"]),
        }
        if row["parallel"] == "fsdp1":
            options["parallel"] = "zero2" if "SHARD_GRAD_OP" in row["parallel_options"] else "fsdp"
            options["precision"] = "amp-fp16" if "MixedPrecision" in row["parallel_options"] else "fp32"
        build, example, loss = workload_of(row)
        with torch.device("meta"):
            model = build()
        if row["autocast"] == "none" and options["precision"] == "amp-fp16":  # FSDP's 16-bit weights, and no more
            model.forward = without_autocast(model.forward)
        kept = "outputs still referenced" in row["loop"] or "logits kept" in row["loop"]
        result = dryfit.memory(model, args=(example,), loss=holding_outputs(loss) if kept else loss, **options)
        is_allocated = row["metric"] == "max_memory_allocated"
        peer = None
        if row["parallel"] == "none" and is_allocated:
            optimizer = {"adam": torch.optim.Adam, "sgd-momentum": partial(torch.optim.SGD, momentum=0.9)}
            typed = partial(lambda build, dtype: build().to(dtype), build, getattr(torch, row["param_dtype"]))
            peer = memtracker_peak(typed, example, loss, optimizer.get(options["optimizer"]))
        target = 0.02 if row["confidence"] == "high" and row["parallel"] != "fsdp1" and is_allocated else 0.05
        predicted = result.peak_allocated_bytes if is_allocated else result.peak_reserved_bytes
        yield Row(name, target, measured, predicted, peer, "" if is_allocated else "reserved")


def optimizer_of(row: dict[str, str]) -> str:
    text = row["optimizer"].lower()
    return "adamw-fused" if "fused" in text else "sgd-momentum" if "momentum" in text else text.split()[0]


def workload_of(row: dict[str, str]) -> tuple[Callable, torch.Tensor, Callable]:
    batch = int(row["batch_per_gpu"])
    if row["image_size"]:
        classes = 10 if "Linear(1024, 10)" in row["model_config"] else 1000
        images = torch.empty(batch, 3, int(row["image_size"]), int(row["image_size"]), device="meta")
        return partial(torchvision.models.get_model, row["model"], num_classes=classes), images, classes_loss
    tokens = torch.full((batch, int(row["seq_len"])), 5)
    if row["model"].startswith("Albert"):
        sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
        config = transformers.AlbertConfig(**sizes, attn_implementation=row["attention"])
        return partial(transformers.AlbertForMaskedLM, config), tokens, lambda outputs: outputs.logits.sum()
    attention = "sdpa" if "sdpa" in row["attention"] else "stored mask" if "stored" in row["attention"] else "new mask"
    return partial(TextbookGpt, attention, "nn.LayerNorm" in row["model_config"]), tokens, classes_loss


def finetune_rows(measurements: Path) -> Iterator[Row]:
    # That script keeps its adapters in bf16 and uses dropout, unlike --lora. Both ways are shown.
    targets = ["q_proj", "k_proj", "v_proj", "up_proj", "down_proj", "gate_proj"]
    with torch.device("meta"):
        llama_2_7b = transformers.LlamaForCausalLM(transformers.LlamaConfig())
        adapted = peft.get_peft_model(llama_2_7b, peft.LoraConfig(r=64, lora_dropout=0.1, target_modules=targets))
    adapted.to(torch.bfloat16)
    for row in read(measurements / "memory/finetune_fsdp_qlora.csv"):
        tokens = torch.full((int(row["batch_per_gpu"]), int(row["seq"])), 5)
        estimate = partial(
            dryfit.memory,
            kwargs={"input_ids": tokens, "labels": tokens, "use_cache": False},
            precision="bf16",
            checkpointing=True,
            quant="nf4" if row["method"] == "qlora" else None,
            gpu=row["gpu"],
            gpus=int(row["num_gpus"]),
            parallel="fsdp" if row["sharding"] == "full_shard" else "ddp",
            remedies=False,
        )
        results = {"as run": estimate(adapted), "--lora": estimate("llama-2-7b", lora=64, lora_targets=targets)}
        for way, result in results.items():
            name = f"fsdp_qlora {row['method']} {row['sharding']} {row['batch_per_gpu']}x{row['seq']} {way}"
            yield Row(name, 0.1, float(row["peak_reserved_gib"]) * 2**30, result.peak_reserved_bytes, note="reserved")
            if row["peak_allocated_gib"]:
                yield Row(name, 0.1, float(row["peak_allocated_gib"]) * 2**30, result.peak_allocated_bytes)
    for row in read(measurements / "memory/finetune_peft.csv"):
        lora = {"lora": int(float(row["r"])), "lora_targets": row["targets"].split()} if row["r"] else {}
        result = dryfit.memory("llama-3.2-3b", batch=int(row["batch"]), seq=int(row["max_seq"]), gpu=row["gpu"], **lora)
        name = f"peft {row['method']} {row['r']}".strip()
        yield Row(name, 0.1, int(row["max_reserved_bytes"]), result.peak_reserved_bytes, note="reserved")
    for row in read(measurements / "memory/finetune_torchtune.csv"):
        reason = "torchtune's own model, with packing, compilation or offloading"
        yield Row(f"torchtune {row['step']}", None, float(row["peak_active_gib"]) * 2**30, None, note=reason)


def generation_rows(measurements: Path) -> Iterator[Row]:
    for row in read(measurements / "speed/hf_generate.csv"):
        model = row["model"].split("/")[1].lower().removesuffix("-hf")
        options = {
            "batch": int(row["batch"]),
            "seq": int(row["prompt"]),
            "attention": "eager" if row["attention"] == "eager" else "sdpa",
            "gpu": row["gpu"],
        }
        result = dryfit.memory(model, mode="generate", new_tokens=int(row["new_tokens"]), **options)
        # That release held the old cache until a step ended. Today's replaces it layer by layer.
        with_old_cache = result.peak_allocated_bytes + result.breakdown.cache
        name = f"generate {model} {row['attention']} batch {row['batch']}"
        yield Row(name, 0.03, float(row["generate_allocated_mb"]) * 1e6, with_old_cache, note="plus a second cache")


def compare_timeline(samples: Path) -> None:
    measured = [float(line) for line in (samples / "resnet101-dp-amp-memory.csv").read_text().split()]
    with tempfile.TemporaryDirectory() as folder:
        options = {"precision": "amp-fp16", "optimizer": "sgd-momentum", "keep_grads": True, "parallel": "dataparallel"}
        dryfit.memory("torchvision:resnet101", gpus=2, steps=2, mib_csv=Path(folder, "m.csv"), **options)
        predicted = [float(line) for line in Path(folder, "m.csv").read_text().split()]
    step, forward = len(predicted) // 2, 311
    worst = max(
        abs((p - predicted[0]) - (m - measured[0])) for p, m in zip(predicted[:forward], measured, strict=False)
    )
    growths = [series[step] - series[0] for series in (predicted, measured)]
    print(f"ResNet-101 timeline, {step} samples a step: the first forward's rise is within {worst:.2f} MiB;", end=" ")
    print(f"growth into step 2 is {growths[0]:.1f} MiB for {growths[1]:.1f} ({growths[0] / growths[1] - 1:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--samples", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.samples:
        compare_timeline(options.samples)
    with RESULTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["row", "dryfit_error", "memtracker_error", "target", "met", "note"])
        for rows in (peak_rows, finetune_rows, generation_rows):
            for row in rows(options.measurements):
                errors = [value and value / row.measured_bytes - 1 for value in (row.predicted_bytes, row.peer_bytes)]
                met = "" if row.target is None else "yes" if abs(errors[0]) <= row.target else "no"
                cells = [row.name, *("" if error is None else f"{error:+.1%}" for error in errors)]
                cells += ["left out" if row.target is None else f"{row.target:.0%}", met, row.note]
                writer.writerow(cells)
                print("{:<48}{:>8}{:>8}{:>10}{:>5}  {}".format(*cells), flush=True)


if __name__ == "__main__":
    main()
