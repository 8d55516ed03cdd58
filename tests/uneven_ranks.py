"""Trains for real on gloo, and prints the bytes that rank 0 holds. No size here is a multiple of the ranks."""

import json
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

RANKS = 3


def uneven_model():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(10, 17), nn.Tanh(), nn.Linear(17, 10)) for _ in range(2)), nn.Linear(10, 4)
    )


def held_bytes(tensors):
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}.values())


def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2, 10)).sum().backward()
        optimizer.step()
    return {
        "weights": held_bytes(model.parameters()),
        "gradients": held_bytes(parameter.grad for parameter in model.parameters()),
        "optimizer_state": held_bytes(v for state in optimizer.state.values() for v in state.values() if v.dim()),
    }


def run(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    replicated = nn.parallel.DistributedDataParallel(uneven_model())
    results = {"ddp": train(replicated)}
    results["ddp"]["gradients"] += held_bytes(
        bucket.buffer() for bucket in replicated.reducer._get_zeros_like_grad_buckets()
    )
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for name, dtype in (("fsdp", None), ("fsdp mixed", torch.bfloat16)):
        model = uneven_model()
        for unit in (*model[:2], model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        results[name] = train(model)
    if rank == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), RANKS, start_method="fork")
