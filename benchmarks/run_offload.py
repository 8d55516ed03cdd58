"""Sets predictions of FSDP's variants and of offloading beside dry runs of the real code.

    python benchmarks/run_offload.py [WORD ...]   each job, or those with a word in their name

The rows go to benchmarks/results/run_offload.csv. It needs peft, accelerate and bitsandbytes, and no network. The jobs
named after TRL run only if that is installed.
"""

import contextlib
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from run_trainers import report, write_checkpoint

import dryfit

SHARED = {"gpu": "a100", "seq": 2048, "batch": 1, "trainer": "transformers", "precision": "bf16", "checkpointing": True}
FSDP = {"gpus": 2, "parallel": "fsdp"}
FULL, LORA = FSDP | {"precision": "mixed-bf16"}, FSDP | {"lora": 16, "lora_targets": "all-linear"}
FIRST_VERSION = {"habit": "fsdp_version=1"}
# The plain loop, with torchtitan's dtypes.
BARE = FULL | {"trainer": "plain", "optimizer": "adamw-fused", "habit": ("fsdp_reduce_fp32=true", "kv_cache=false")}
ACTIVATIONS = {"offload": "activations", "seq": 4096, "lora": 16, "lora_targets": "all-linear"}
JOBS = {
    "trainer offload": FULL | {"offload": "weights"},
    "trainer no_sync": FULL | {"accumulate": 2, "gpus": 8},
    "trainer qlora offload": LORA | {"quant": "nf4", "offload": "weights", "accumulate": 2},
    "trainer fsdp1 no_sync": FULL | FIRST_VERSION | {"accumulate": 2, "gpus": 8},
    "trainer fsdp1 lora offload": LORA | FIRST_VERSION | {"offload": "weights"},
    "trainer fsdp1 lora reentrant": LORA | {"habit": ("fsdp_version=1", "reentrant=true"), "seq": 8192},
    "trainer checkpoints offloaded": ACTIVATIONS,
    "bare keep gathered": BARE | {"keep_gathered": True, "gpus": 8, "accumulate": 2},
    "bare one rank offload": BARE | {"offload": "weights", "gpus": 1},
    "trl activations": ACTIVATIONS
    | {"trainer": "trl", "checkpointing": False, "loss_kernel": "plain", "lora_dropout": 0},
}
LOADING = """
import json, os, sys, torch, transformers
job = json.loads(sys.argv[1])
rows = [dict.fromkeys(("input_ids", "labels"), torch.randint(999, (job["seq"],)))] * 256
offloads_weights, offloads_activations = (job.get("offload") == name for name in ("weights", "activations"))
"""
TRAINER = """
import peft
packing = None
if job.get("quant"):
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16",
        bnb_4bit_quant_storage="bfloat16",
    )
fsdp = {}
if "parallel" in job:
    version = 1 if job.get("habit") else 2
    settings = {"version": version, "cpu_offload": offloads_weights}
    fsdp = {"fsdp": True, "fsdp_config": settings | ({"backward_prefetch": "BACKWARD_PRE"} if version == 1 else {})}
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, gradient_accumulation_steps=job.get("accumulate", 1), bf16=True, **fsdp
)
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, quantization_config=packing)
if job["checkpointing"]:
    kind = {"use_reentrant": "reentrant=true" in job.get("habit", ())}
    model.activation_checkpointing_enable(kind, offload=offloads_activations)
if job.get("lora"):
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
if job["trainer"] == "trl":
    from trl.models.activation_offloading import get_act_offloading_ctx_manager
    plain_step, hooks = trainer.training_step, get_act_offloading_ctx_manager(model)
    def step(*arguments):  # as SFTTrainer's
        with hooks:
            return plain_step(*arguments)
    trainer.training_step = step
trainer.train()
"""
BARE_LOOP = """
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
torch.distributed.init_process_group("nccl")
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32).train()
model.activation_checkpointing_enable()
policies = {
    "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    "offload_policy": CPUOffloadPolicy() if offloads_weights else OffloadPolicy(),
}
for unit in (model.model.embed_tokens, *model.model.layers):
    fully_shard(unit, reshard_after_forward=not job.get("keep_gathered"), **policies)
fully_shard([model.model.norm, model.lm_head], reshard_after_forward=False, **policies)
fully_shard(model, **policies)
model.model.rotary_emb.cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for number, row in enumerate(rows, 1):
    model(**{name: tokens[None].cuda() for name, tokens in row.items()}, use_cache=False).loss.backward()
    if number % job.get("accumulate", 1) == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
# Llama 3 8B's blocks. With few of them and a small vocabulary, FSDP's buffers are much of the peak.
SHORTENED = {"num_hidden_layers": 4, "vocab_size": 16384, "bos_token_id": 1, "eos_token_id": 2}


def rows_of(words: list[str]) -> Iterator[dict[str, object]]:
    write_checkpoint("llama-3-8b", **SHORTENED)
    for name, settings in JOBS.items():
        options = SHARED | settings
        if (words and not any(word in name for word in words)) or (
            options["trainer"] == "trl" and not importlib.util.find_spec("trl")
        ):
            continue
        Path("train.py").write_text(LOADING + (BARE_LOOP if options["trainer"] == "plain" else TRAINER))
        launch = {"gpu": options["gpu"], "gpus": options.get("gpus", 1), "torchrun": "parallel" in options}
        run = dryfit.run("train.py", argv=[json.dumps(options)], **launch)
        memory, speed = dryfit.memory("model", remedies=False, **options), dryfit.speed("model", **options)
        yield {
            "job": name,
            "run_allocated_bytes": run.peak_allocated_bytes,
            "allocated_error": round(memory.peak_allocated_bytes / run.peak_allocated_bytes - 1, 4),
            "run_reserved_bytes": run.peak_reserved_bytes,
            "reserved_error": round(memory.peak_reserved_bytes / run.peak_reserved_bytes - 1, 4),
            "run_step_seconds": round(run.step_seconds, 4),
            # A dry run leaves out the time of offloading.
            "time_error": None if "offload" in options else round(speed.step_seconds / run.step_seconds - 1, 4),
        }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        report(rows_of(sys.argv[1:]), None if sys.argv[1:] else "run_offload.csv")


if __name__ == "__main__":
    main()
