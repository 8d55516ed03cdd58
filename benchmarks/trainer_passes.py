"""Sets the prediction for a trainer's flags beside a dry run of the real trainer, with its real kernels' Python.

    python benchmarks/trainer_passes.py [WORD ...]   each case, or those with a word in their name

It needs peft, accelerate, bitsandbytes, trl and liger-kernel, and no network. With no word, the rows go to
benchmarks/results/trainer_passes.csv.
"""

import contextlib
import csv
import sys
import tempfile
from pathlib import Path

from run_trainers import RESULTS, write_checkpoint

import dryfit

SCRIPT = """
import peft, torch, transformers
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, device_map="cuda", {loading})
lora = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
settings = dict(output_dir="out", per_device_train_batch_size=2, bf16=True, {settings})
rows = [dict.fromkeys(("input_ids", "labels"), [7] * 2048)] * 64
{training}
"""
TRAINER = (
    "rows = [{name: torch.tensor(ids) for name, ids in row.items()} for row in rows]\n"
    "transformers.Trainer(model, transformers.TrainingArguments(**settings), train_dataset=rows).train()"
)
WITH_LORA = f"model = peft.get_peft_model(model, lora)\n{TRAINER}"
PREPARED = f"model = peft.prepare_model_for_kbit_training(model)\n{WITH_LORA}"
SFT = """
import datasets, tokenizers, trl
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a", pad_token="a")
config = trl.SFTConfig(max_length=2048, **settings)
rows = datasets.Dataset.from_list(rows)
trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, peft_config=%s).train()
"""
FOUR_BITS, CHECKPOINTING = "quantization_config=four_bits", "gradient_checkpointing=True"
REENTRANT = f"{CHECKPOINTING}, gradient_checkpointing_kwargs=dict(use_reentrant=True)"
LIGER = "use_liger_kernel=True"
IN_PLACE = f"{LIGER}, liger_kernel_config=dict(cross_entropy=True, fused_linear_cross_entropy=False)"

LORA = {"lora": 16, "lora_dropout": 0.1, "lora_targets": "all-linear"}
QLORA = LORA | {"quant": "nf4-double"}
FUSED = {"fused_kernels": True, "loss_kernel": "fused-linear"}
RECOMPUTED = {"checkpointing": True}
# How the script loads the model, its settings and its last lines; then the same as dryfit's options.
CASES = {
    "full": ("", "", TRAINER, {}),
    "lora": ("", "", WITH_LORA, LORA),
    "qlora": (FOUR_BITS, "", WITH_LORA, QLORA),
    "prepared qlora": (
        FOUR_BITS,
        REENTRANT,
        PREPARED,
        QLORA | RECOMPUTED | {"habit": ["kbit_upcast=true", "reentrant=true"]},
    ),
    "liger full": ("", LIGER, TRAINER, FUSED),
    "liger lora reentrant": (
        "",
        f"{LIGER}, {REENTRANT}",
        WITH_LORA,
        LORA | FUSED | RECOMPUTED | {"habit": "reentrant=true"},
    ),
    "liger in-place": (
        "",
        f"{IN_PLACE}, {CHECKPOINTING}",
        WITH_LORA,
        LORA | FUSED | RECOMPUTED | {"loss_kernel": "in-place"},
    ),
    "trl full": ("", "", SFT % "None", {"trainer": "trl"}),
    "trl qlora": (FOUR_BITS, "", SFT % "lora", QLORA | {"trainer": "trl"}),
}


def compared(name: str) -> dict[str, object]:
    loading, settings, training, own = CASES[name]
    Path("train.py").write_text(SCRIPT.format(loading=loading, settings=settings, training=training))
    run = dryfit.run("train.py", gpu="a100")
    options = {"trainer": "transformers", "gpu": "a100", "batch": 2, "seq": 2048, "precision": "bf16"} | own
    peak_bytes = dryfit.memory("model", **options).peak_allocated_bytes
    return {
        "case": name,
        "run_allocated_bytes": run.peak_allocated_bytes,
        "memory_error": round(peak_bytes / run.peak_allocated_bytes - 1, 4),
        "time_error": round(dryfit.speed("model", **options).step_seconds / run.step_seconds - 1, 4),
    }


def main(words: list[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_checkpoint("llama-3.2-1b")
        for name in CASES:
            if not words or any(word in name for word in words):
                rows.append(compared(name))
                print(*rows[-1].values(), flush=True)
    if not words:
        with (RESULTS / "trainer_passes.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
