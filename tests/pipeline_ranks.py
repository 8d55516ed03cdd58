"""One rank of a real pipeline. It saves what it computed, for test_pipeline_run.py to compare."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from small_models import GPT2, TINY_LLAMA, Net, from_config, linear
from torch.nn.functional import cross_entropy

import dryfit

MICROBATCHES, BATCH, LENGTH = 6, 2, 8
CASES = {
    "gpt2": (GPT2, {"parts": 3}),
    "gpt2-interleaved": (GPT2, {"parts": 3, "schedule": "interleaved"}),
    "llama": (TINY_LLAMA, {"at": "model.layers.0.mlp.up_proj,model.layers.1.self_attn", "schedule": "gpipe"}),
    "tied-llama": (TINY_LLAMA | {"tie_word_embeddings": True}, {"parts": 3, "whole_blocks": True}),
    "skips": (None, {"at": "middle,head"}),
    "tied-on-one-rank": ("stack", {"at": "2,3,4,5,6", "schedule": "interleaved"}),
}


def skipping(net, tokens):
    """Gradients that are slices and transposes, and integers that cross the cuts."""
    first = net.table(tokens)
    middle = net.middle(first.transpose(0, 1)).transpose(0, 1)
    return net.head(torch.cat([middle, first], -1)) + net.table(tokens).sum(-1, keepdim=True)


def model_of(settings):
    torch.manual_seed(0)
    if settings is None:
        return Net(skipping, table=torch.nn.Embedding(96, 8), middle=linear(8, 8), head=linear(16, 96))
    if settings == "stack":  # rank 0 has chunks 0 and 3
        stack = torch.nn.Sequential(torch.nn.Embedding(96, 8), *(linear(8, 8) for _ in range(5)), linear(8, 96))
        stack[4].weight = stack[1].weight
        return stack
    return from_config(settings)


def batch():
    return torch.randint(96, (2, MICROBATCHES * BATCH, LENGTH), generator=torch.Generator().manual_seed(1))


def loss_of(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=3)
    tokens, targets = batch()
    inputs = (tokens,) if rank == 0 else ()
    for name, (settings, options) in CASES.items():
        model, example = model_of(settings), (tokens[:BATCH],)
        split = dryfit.split(model, args=example, mode="train", microbatches=MICROBATCHES, **options)
        schedule = dryfit.pipeline_schedule(model, split.to_dict(), args=example, loss=loss_of)
        for _ in range(2):  # the second step must not see the first
            model.zero_grad()
            losses = []
            schedule.step(*inputs, target=targets, losses=losses)
        own = set(schedule.parameters())
        results = {key: parameter.grad.contiguous() for key, parameter in model.named_parameters() if parameter in own}
        results |= {"loss": torch.stack(losses).mean().detach()} if losses else {}
        save_file(results, folder / f"{name}.{rank}.safetensors")
    dist.barrier()
    if rank == 1:
        os._exit(9)
    schedule.step(*inputs, target=targets)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
