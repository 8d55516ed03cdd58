"""Dry-runs the train.py that `dryfit plan --emit` writes, and measures what a dry run of an 8B fine-tune costs.

    python benchmarks/run_trainers.py plans [WORD ...]   each job, or those with a word in their name, beside its plan
    python benchmarks/run_trainers.py cost               the dry run beside the script's own imports

The rows go to benchmarks/results/run_plans.csv and run_cost.csv. It needs peft, accelerate and bitsandbytes, and no
network.
"""

import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

import dryfit
from dryfit._models.find_model import find_model

RESULTS = Path(__file__).parent / "results"
SHARED = {"tokens": 1e8, "seq": 2048, "gpus": 1, "batch": 2, "global_batch": 4, "gpu": "h100", "precision": "bf16"}
PLAIN = {"checkpointing": False, "chunked_loss": False, "compile": False}
LEAN = {"checkpointing": True, "chunked_loss": True}
JOBS = {
    "gpt2 amp": ("gpt2", {"seq": 1024, "batch": 8, "global_batch": 16, "gpu": "l4", "precision": "amp-bf16"}),
    "gpt2 fp16": ("gpt2", {"seq": 1024, "batch": 4, "gpu": "t4", "precision": "amp-fp16"}),
    "1b full": ("llama-3.2-1b", {}),
    "1b amp checkpointing": ("llama-3.2-1b", {"precision": "amp-bf16", "checkpointing": True}),
    "1b chunked loss": ("llama-3.2-1b", {"chunked_loss": True}),
    "1b 8-bit optimizer": ("llama-3.2-1b", {"optimizer": "adamw-8bit"}),
    "1b lora": ("llama-3.2-1b", {"lora": 16, "gpu": "l40s"}),
    "8b lora lean": ("llama-3-8b", LEAN | {"lora": 16, "gpu": "a100"}),
    "8b qlora lean": ("llama-3-8b", LEAN | {"lora": 16, "gpu": "l4", "quant": "nf4"}),
    "1b ddp": ("llama-3.2-1b", {"gpus": 4, "parallel": "ddp", "batch": 2, "global_batch": 16}),
    "8b fsdp": ("llama-3-8b", LEAN | {"gpus": 8, "parallel": "fsdp", "global_batch": 16, "precision": "amp-bf16"}),
}
IMPORTS = "import peft, torch\nfrom transformers import AutoModelForCausalLM, Trainer, TrainingArguments\n"
FINE_TUNE = """
model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, device_map="cuda")
{adapters}
rows = [dict.fromkeys(("input_ids", "labels"), torch.randint(9999, (2048,)))] * 64
Trainer(model, TrainingArguments("out", per_device_train_batch_size=2, {settings}), train_dataset=rows).train()
"""
LORA = 'model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))'
FINE_TUNES = {
    "full": ("", "bf16=True"),
    "lora": (LORA, "bf16=True"),
    "lora, checkpointing, 4 micro-batches": (
        LORA,
        "bf16=True, gradient_checkpointing=True, gradient_accumulation_steps=4",
    ),
}


def write_checkpoint(model: str, **changes: object) -> None:
    """Write a built-in model's config, and its weights as a sparse file of zeros, which takes no room."""
    config = transformers.AutoConfig.for_model(**find_model(model).content | changes)
    config.save_pretrained("model")
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    entries, end = {}, 0
    for name, parameter in parameters:
        start, end = end, end + 2 * parameter.numel()
        entries[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with Path("model/model.safetensors").open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + end)


def plan_rows(words: list[str]) -> Iterator[dict[str, object]]:
    for name, (model, settings) in JOBS.items():
        if words and not any(word in name for word in words):
            continue
        options = SHARED | PLAIN | settings
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_checkpoint(model)
            dryfit.plan("model", emit="job", **options)
            os.chdir("job")
            planned = json.loads(Path("job.json").read_text())["predicted"]
            if options["gpus"] == 1:
                run = dryfit.run("train.py", gpu=options["gpu"])
            else:
                launch = ["--config_file", "accelerate.yaml", "train.py"]
                run = dryfit.run(
                    module="accelerate.commands.launch", argv=launch, gpu=options["gpu"], gpus=options["gpus"]
                )
        yield {
            "job": name,
            "gpu": options["gpu"],
            "gpus": options["gpus"],
            "planned_reserved_bytes": planned["peak_reserved_bytes"],
            "run_reserved_bytes": run.peak_reserved_bytes,
            "memory_error": round(run.peak_reserved_bytes / planned["peak_reserved_bytes"] - 1, 4),
            "planned_step_seconds": round(planned["step_seconds"], 4),
            "run_step_seconds": round(run.step_seconds, 4),
            "time_error": round(run.step_seconds / planned["step_seconds"] - 1, 4),
        }


def cost_of(*arguments: str) -> tuple[float, float, int]:
    """Return a Python process's seconds, its CPU seconds with its children's, and the largest one's resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def cost_rows(words: list[str]) -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_checkpoint("llama-3-8b")
        imports = min(cost_of("-c", IMPORTS) for _ in range(2))
        for name, (adapters, settings) in FINE_TUNES.items():
            if words and name not in words:
                continue
            Path("train.py").write_text(IMPORTS + FINE_TUNE.format(adapters=adapters, settings=settings))
            seconds, cpu_seconds, resident_bytes = cost_of("-m", "dryfit", "run", "--gpu", "h200", "train.py")
            yield {
                "fine_tune": name,
                "import_seconds": round(imports[0], 1),
                "run_seconds": round(seconds, 1),
                "import_cpu_seconds": round(imports[1], 1),
                "run_cpu_seconds": round(cpu_seconds, 1),
                "cpu_ratio": round(cpu_seconds / imports[1], 2),
                "resident_bytes": resident_bytes,
            }


def report(made: Iterator[dict[str, object]], file_name: str | None) -> None:
    """Print each row as it comes, and keep them all among the results if a file is named."""
    rows = []
    for row in made:
        print(*(f"{key}={value}" for key, value in row.items()), flush=True)
        rows.append(row)
    if file_name:
        with (RESULTS / file_name).open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def main() -> None:
    kind, *words = sys.argv[1:] or [""]
    if kind not in ("plans", "cost"):
        sys.exit(__doc__)
    report((plan_rows if kind == "plans" else cost_rows)(words), None if words else f"run_{kind}.csv")


if __name__ == "__main__":
    main()
