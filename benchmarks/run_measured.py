"""Writes a script for each measured peak, dry-runs it, and compares the two. Nothing here is fitted.

./run python benchmarks/run_measured.py SHARED [--only PATTERN]
"""

import argparse
import csv
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dryfit

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results/run_measured.csv"
TARGET = 0.02
GPUS = {"A100": "a100-sxm-80gb", "L40S": "l40s", "RTX 2060": "t4"}  # the last has the same architecture
OPTIMIZERS = {
    "Adam (default foreach)": "torch.optim.Adam(model.parameters())",
    "AdamW (default foreach)": "torch.optim.AdamW(model.parameters())",
    "AdamW fused": "torch.optim.AdamW(model.parameters(), fused=True)",
    "SGD momentum 0.9 (default foreach)": "torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)",
}
Row = dict[str, str]


def model_lines(row: Row) -> Iterator[str]:
    batch, dtype = row["batch_per_gpu"], f"torch.{row['param_dtype']}"
    if size := row["image_size"]:
        classes = 10 if "Linear(1024, 10)" in row["model_config"] else 1000
        yield "import torchvision"
        yield f"model = torchvision.models.{row['model']}(num_classes={classes})"
        yield f"x = torch.randn({batch}, 3, {size}, {size}, device='cuda', dtype={dtype})"
        yield f"y = torch.randint({classes}, ({batch},), device='cuda')"
    else:
        yield f"x, y = (torch.randint(30000, ({batch}, {row['seq_len']}), device='cuda') for _ in range(2))"
        yield from language_model_lines(row)
    yield f"model = model.to('cuda', {dtype})"


def language_model_lines(row: Row) -> Iterator[str]:
    if row["model"].startswith("Albert"):
        sizes = "hidden_size=768, num_attention_heads=12, intermediate_size=3072"
        yield "from transformers import AlbertConfig, AlbertForMaskedLM"
        yield f"model = AlbertForMaskedLM(AlbertConfig({sizes}, attn_implementation={row['attention']!r}))"
        return
    kind = "sdpa" if "sdpa" in row["attention"] else "stored mask" if "stored" in row["attention"] else "new mask"
    yield f"import sys; sys.path.append({str(HERE)!r})"
    yield "from textbook_gpt import TextbookGpt"
    yield f"model = TextbookGpt({kind!r}, {'nn.LayerNorm' in row['model_config']})"


def parallel_lines(row: Row) -> Iterator[str]:
    if row["parallel"] != "none":
        yield "torch.distributed.init_process_group('nccl')"
    if row["parallel"] == "ddp":
        yield "model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])"
    if row["parallel"] == "fsdp1":
        options = row["parallel_options"]
        yield "from torch.distributed import fsdp"
        yield "wrap = partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=10**6)"
        yield f"strategy = fsdp.ShardingStrategy.{options.partition(';')[0]}"
        is_mixed = "MixedPrecision" in options
        yield f"mixed = {'fsdp.MixedPrecision(torch.float16, torch.float32, torch.float32)' if is_mixed else None}"
        yield "options = dict(auto_wrap_policy=wrap, sharding_strategy=strategy, mixed_precision=mixed)"
        yield "model = fsdp.FullyShardedDataParallel(model, device_id=0, use_orig_params=True, **options)"
    if block := re.search(r"on each (\w+)", row["checkpointing"]):
        yield "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing"
        yield f"apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == {block[1]!r})"


def loop_lines(row: Row) -> Iterator[str]:
    optimizer, loop, is_mixed = OPTIMIZERS.get(row["optimizer"]), row["loop"], row["autocast"] != "none"
    zero_grad, keeps_gradients = "    (optimizer or model).zero_grad()", "old grads live" in loop
    yield f"optimizer = {optimizer}"
    yield f"scaler = torch.amp.GradScaler(enabled={row['grad_scaler'] == 'yes'})"
    yield "for _ in range(3):"
    yield from [] if keeps_gradients else [zero_grad]
    yield f"    with torch.autocast('cuda', enabled={is_mixed}):"
    yield "        outputs = model(x)"
    if row["loss"] == "cross_entropy":
        yield "        loss = torch.nn.functional.cross_entropy(outputs.flatten(0, -2), y.flatten())"
    else:
        yield f"        loss = outputs.{row['loss']}"
    yield from [] if "outputs still referenced" in loop or "logits kept" in loop else ["    del outputs"]
    yield from [zero_grad] if keeps_gradients else []
    yield "    scaler.scale(loss).backward()"
    yield from ["    scaler.step(optimizer)", "    scaler.update()"] if optimizer else []


def script_of(row: Row) -> str:
    imports = ["from functools import partial", "import torch"]
    return "\n".join([*imports, *model_lines(row), *parallel_lines(row), *loop_lines(row), ""])


def compared(row: Row, folder: Path) -> list[str]:
    if row["model"].startswith("GPTNeoX"):
        return [row["id"], row["bytes"], "", "", "", "holds only for transformers 4.42, whose model differs"]
    script, gpus = folder / "train.py", int(row["world_size"])
    script.write_text(script_of(row))
    gpu = next((gpu for name, gpu in GPUS.items() if row["gpu"].startswith(name)), GPUS["A100"])
    result = dryfit.run(script, gpu=gpu, gpus=gpus, torchrun=gpus > 1)
    if row["metric"] != "max_memory_allocated":
        predicted, note = result.peak_reserved_bytes, "reserved"
    else:  # these were measured after a warm-up
        predicted, note = result.steady_peak_allocated_bytes or result.peak_allocated_bytes, ""
    error = predicted / int(row["bytes"]) - 1
    return [row["id"], row["bytes"], str(predicted), f"{error:+.1%}", "yes" if abs(error) <= TARGET else "no", note]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds measurements/")
    parser.add_argument("--only", default="", help="run the rows whose id matches, and keep no results")
    options = parser.parse_args()
    results = [["row", "measured_bytes", "predicted_bytes", "error", "within_2_percent", "note"]]
    with (options.shared / "measurements/memory/peaks.csv").open() as file, tempfile.TemporaryDirectory() as folder:
        for row in csv.DictReader(file):
            if re.search(options.only, row["id"]):
                results.append(compared(row, Path(folder)))
                print("{:<40}{:>14}{:>14}{:>8}{:>5}  {}".format(*results[-1]), flush=True)
    if not options.only:
        with RESULTS.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(results)


if __name__ == "__main__":
    main()
