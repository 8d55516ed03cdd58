"""Sets `dryfit memory` and `dryfit speed` beside dry runs of the real trainers: TRL's DPO, GRPO and SFT, and Trainer.

    python benchmarks/run_objectives.py [WORD ...]   every job, or those with one of the words in their name

The rows go to benchmarks/results/run_objectives.csv. It needs trl, triton, peft and bitsandbytes, and no network.
"""

import contextlib
import csv
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from run_trainers import RESULTS, write_checkpoint

import dryfit

SCRIPT = Path(__file__).resolve().parent / "objective_job.py"
SHARED = {"trainer": "trl", "gpu": "a100", "gpus": 1}
DPO = {"objective": "dpo", "batch": 2, "seq": 1024}
GRPO = {"objective": "grpo", "batch": 8, "seq": 256, "new_tokens": 512}
SFT = {"objective": "sft", "batch": 8, "seq": 1024}
TRAINER = SFT | {"trainer": "transformers", "precision": "bf16", "batch": 4}
BF16 = {"precision": "bf16"}
LORA = BF16 | {"lora": 16, "lora_targets": "all-linear", "lora_dropout": 0.05}
QLORA = LORA | {"quant": "nf4"}
UPCAST = {"precision": "mixed-bf16"}  # what accelerate makes of bf16 weights under FSDP
KEPT = {"checkpointing": False}
FSDP = {"gpus": 4, "parallel": "fsdp"}
KL = {"habit": ["kl_beta=0.04"]}
SMALL, CODER, QWEN, LARGE = "llama-3.2-1b", "santacoder", "qwen3-8b", "llama-3-8b"
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "dpo full": (SMALL, DPO),
    "dpo full, no checkpointing": ("gpt2", DPO | KEPT),
    "dpo bf16, accumulated": (CODER, DPO | BF16 | KEPT | {"accumulate": 4}),
    "dpo precomputed": (SMALL, DPO | BF16 | {"habit": ["reference=precomputed"]}),
    "dpo lora": (SMALL, DPO | LORA),
    "dpo lora, no checkpointing": (QWEN, DPO | LORA | KEPT | {"batch": 1}),
    "dpo qlora": (LARGE, DPO | QLORA | {"accumulate": 2}),
    "dpo ddp": (SMALL, DPO | BF16 | {"gpus": 2}),
    "dpo fsdp": (SMALL, DPO | FSDP),
    "dpo fsdp bf16": (LARGE, DPO | FSDP | UPCAST | {"gpus": 8}),
    "dpo fsdp lora": (SMALL, DPO | FSDP | LORA),
    "grpo full": (SMALL, GRPO),
    "grpo full, reference, no checkpointing": ("gpt2", GRPO | KL | KEPT),
    "grpo bf16, accumulated": (SMALL, GRPO | BF16 | KL | {"accumulate": 16}),
    "grpo iterations": (SMALL, GRPO | BF16 | {"accumulate": 2, "habit": ["iterations=2"]}),
    "grpo generating twice a step": (SMALL, GRPO | BF16 | {"accumulate": 4, "habit": ["steps_per_generation=2"]}),
    "grpo lora": (SMALL, GRPO | LORA | KL | {"accumulate": 8}),
    "grpo lora on fp32": (SMALL, GRPO | LORA | {"precision": "amp-bf16", "accumulate": 8}),
    "grpo qlora": (SMALL, GRPO | QLORA | {"accumulate": 2}),
    "grpo fsdp": (SMALL, GRPO | FSDP | KL),
    "sft trl full": (SMALL, SFT),
    "sft trl bf16, accumulated": (CODER, SFT | BF16 | KEPT | {"accumulate": 2}),
    "sft trl lora": (SMALL, SFT | LORA),
    "sft trl qlora": (SMALL, SFT | QLORA),
    "sft trl fsdp": (SMALL, SFT | FSDP | {"accumulate": 2}),
    "sft transformers full": (SMALL, TRAINER),
    "sft transformers lora": (QWEN, TRAINER | LORA | {"checkpointing": True}),
    "sft transformers fsdp": (SMALL, TRAINER | FSDP | UPCAST),
}


def dry_run(options: dict[str, Any], steps: int) -> Any:
    shutil.copy(SCRIPT, "train.py")
    cluster = {"gpu": options["gpu"], "gpus": options["gpus"], "torchrun": options["gpus"] > 1}
    return dryfit.run("train.py", argv=[json.dumps(options)], steps=steps, **cluster)


def row_of(name: str) -> dict[str, object]:
    model, options = JOBS[name][0], SHARED | JOBS[name][1]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_checkpoint(model)
        # A dry run times its last step. With two iterations, only every second step generates.
        runs = [dry_run(options, steps) for steps in ((2, 3) if "iterations=2" in options.get("habit", ()) else (2,))]
        memory, speed = dryfit.memory("model", remedies=False, **options), dryfit.speed("model", **options)
    run, run_seconds = runs[-1], statistics.mean(run.step_seconds for run in runs)
    return {
        "job": name,
        "model": model,
        "gpus": options["gpus"],
        "predicted_allocated_bytes": memory.peak_allocated_bytes,
        "run_allocated_bytes": run.peak_allocated_bytes,
        "allocated_error": round(memory.peak_allocated_bytes / run.peak_allocated_bytes - 1, 4),
        "reserved_error": round(memory.peak_reserved_bytes / run.peak_reserved_bytes - 1, 4),
        "predicted_step_seconds": round(speed.step_seconds, 4),
        "run_step_seconds": round(run_seconds, 4),
        "time_error": round(speed.step_seconds / run_seconds - 1, 4),
    }


def main() -> None:
    words, rows = sys.argv[1:], []
    for name in JOBS:
        if not words or any(word in name for word in words):
            rows.append(row_of(name))
            print(*(f"{key}={value}" for key, value in rows[-1].items()), flush=True)
    if not words:
        with (RESULTS / "run_objectives.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
