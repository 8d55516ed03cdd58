"""Trains a language model as a pipeline, with one process for each stage.

    torchrun --nproc-per-node 2 examples/train_pipeline.py openai-community/gpt2

Across hosts, give torchrun --nnodes, --node-rank and --master-addr as usual. It uses GPUs where there are any.
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

import dryfit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    for name, default in (("--steps", 5), ("--microbatches", 4), ("--batch", 1), ("--seq", 64)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The timeout ends a rank whose neighbour hangs, or whose host has gone without closing its connections.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=5))
    rank, stages = dist.get_rank(), dist.get_world_size()

    model = AutoModelForCausalLM.from_pretrained(options.model, use_safetensors=True).train()
    micro_batch = torch.ones(options.batch, options.seq, dtype=torch.long)
    split = dryfit.split(model, args=(micro_batch,), mode="train", parts=stages, microbatches=options.microbatches)
    schedule = dryfit.pipeline_schedule(
        model,
        split,
        args=(micro_batch,),
        loss=lambda logits, targets: cross_entropy(logits.flatten(0, 1), targets.flatten()),
    )
    optimizer = torch.optim.AdamW(schedule.parameters(), lr=1e-4)

    # Your data goes here. The first stage needs the inputs, and the last the targets.
    shape = (options.microbatches * options.batch, options.seq + 1)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(device)
    for step in range(options.steps):
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        inputs = (tokens[:, :-1],) if rank == 0 else ()
        schedule.step(*inputs, target=tokens[:, 1:], losses=losses, return_outputs=False)
        optimizer.step()
        if rank == stages - 1:
            print(f"step {step}: loss {torch.stack(losses).mean().item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
