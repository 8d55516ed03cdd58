"""Trains the model in ./model with one of TRL's trainers or with Trainer, on samples that all have the full length.

run_objectives.py dry-runs it. Its one argument is a JSON object of dryfit's options, which it passes on under the
trainer's own names. Whatever they leave out stays at the trainer's default.
"""

import json
import sys

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

ROWS = 512

options = json.loads(sys.argv[1])
habits = dict(text.split("=") for text in options.get("habit", ()))
words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1} | {f"w{n}": n for n in range(2, 2000)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
text = " w9" * options["seq"]

settings = {
    "output_dir": "out",
    "per_device_train_batch_size": options["batch"],
    "gradient_accumulation_steps": options.get("accumulate", 1),
}
if "checkpointing" in options:
    settings["gradient_checkpointing"] = options["checkpointing"]
if options.get("parallel") == "fsdp":
    settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
loading = {"dtype": torch.bfloat16} if options.get("precision") in ("bf16", "mixed-bf16") else {}
if options.get("quant"):
    loading["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
adapters = None
if options.get("lora"):
    adapters = LoraConfig(
        r=options["lora"], target_modules="all-linear", lora_dropout=options["lora_dropout"], task_type="CAUSAL_LM"
    )

if options["trainer"] == "transformers":
    model = transformers.AutoModelForCausalLM.from_pretrained("model", **loading)
    rows = [dict.fromkeys(("input_ids", "labels"), tokenizer(text).input_ids)] * ROWS
    arguments = transformers.TrainingArguments(bf16=True, **settings)
    trainer = transformers.Trainer(
        get_peft_model(model, adapters) if adapters else model, arguments, train_dataset=rows
    )
else:
    import trl

    settings["model_init_kwargs"] = loading
    given = {"processing_class": tokenizer, "peft_config": adapters}
    if options["objective"] == "sft":
        rows = Dataset.from_dict({"text": [text] * ROWS})
        config = trl.SFTConfig(max_length=options["seq"], **settings)
        trainer = trl.SFTTrainer("model", config, train_dataset=rows, **given)
    elif options["objective"] == "dpo":
        rows = Dataset.from_dict({"prompt": ["w9"] * ROWS, "chosen": [text] * ROWS, "rejected": [text] * ROWS})
        is_precomputed = habits.get("reference") == "precomputed"
        config = trl.DPOConfig(max_length=options["seq"], precompute_ref_log_probs=is_precomputed, **settings)
        rows = rows.select(range(4 * options["batch"])) if is_precomputed else rows  # each batch is scored beforehand
        trainer = trl.DPOTrainer("model", args=config, train_dataset=rows, **given)
    else:
        config = trl.GRPOConfig(
            max_completion_length=options["new_tokens"],
            beta=float(habits.get("kl_beta", 0)),
            num_iterations=int(habits.get("iterations", 1)),
            steps_per_generation=int(habits.get("steps_per_generation", 0)) or None,
            **settings,
        )
        rows = Dataset.from_dict({"prompt": [text] * ROWS})
        trainer = trl.GRPOTrainer(
            "model", lambda completions, **_: [1.0] * len(completions), config, train_dataset=rows, **given
        )
trainer.train()
