"""Fine-tunes a language model with TRL and peft: SFT, DPO or GRPO, in 16 bits or with QLoRA. It needs trl.

Options: --gpu a100
"""

import argparse

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--method", choices=("sft", "dpo", "grpo"), default="sft")
parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16)
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--optimizer", default="adamw_torch_fused")
parser.add_argument("--packing", action="store_true")
parser.add_argument("--liger", action="store_true")
flags = parser.parse_args()

four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
quantization = BitsAndBytesConfig(load_in_4bit=flags.bits == 4, load_in_8bit=flags.bits == 8, **four_bits)
model = AutoModelForCausalLM.from_pretrained(
    flags.model,
    dtype=torch.bfloat16,
    device_map="auto",
    attn_implementation=flags.attention,
    quantization_config=quantization if flags.bits < 16 else None,
)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token

texts = [" the quick brown fox" * (60 + 7 * (n % 20)) for n in range(64)]
settings = {
    "output_dir": "adapter",
    "per_device_train_batch_size": 4,
    "optim": flags.optimizer,
    "use_liger_kernel": flags.liger,
    "logging_steps": 1,
}
shared = {
    "processing_class": tokenizer,
    "peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
}
if flags.method == "sft":
    rows = Dataset.from_dict({"text": texts})
    trainer = trl.SFTTrainer(model, trl.SFTConfig(packing=flags.packing, **settings), train_dataset=rows, **shared)
elif flags.method == "dpo":
    rows = Dataset.from_dict({"prompt": ["Say it:"] * 64, "chosen": texts, "rejected": texts[::-1]})
    trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=rows, **shared)
else:
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(num_generations=4, max_completion_length=128, **settings),
        train_dataset=Dataset.from_dict({"prompt": ["Tell a story about a fox."] * 64}),
        **shared,
    )
trainer.train()
trainer.save_model()
