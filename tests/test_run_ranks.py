"""Dry runs of one rank of several. Sizes are worked out by hand, or come from `dryfit memory`."""

import pytest
import torch
import torch.distributed.fsdp
from forked_run import dry_run  # noqa: F401
from torch import nn

import dryfit

MIB = 2**20
JOIN = """
import os, torch.distributed as dist
dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
"""
MODEL = """
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
"""
LOOP = """
optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(BATCH, 2048, device="cuda")
for _ in range(5):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""
PARAMS = 4 * 2048**2
WHOLE = 'model.to_empty(device="cuda")\n'
WRAPPERS = {
    "ddp": WHOLE + "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp": "from torch.distributed.fsdp import fully_shard\nfully_shard(model)\n" + WHOLE,
}


def train(dry_run, wrapper, batch=64, **options):
    code = JOIN + MODEL + wrapper + LOOP.replace("BATCH", str(batch))
    return dry_run(code, **{"gpus": 4, "torchrun": True, "steps": 2} | options)


def as_module(command, parallel, batch=64):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
    options = {"gpu": "l4", "gpus": 4, "parallel": parallel, "precision": "fp32", "loss": torch.sum}
    return command(model, args=(torch.empty(batch, 2048, device="meta"),), **options)


@pytest.mark.parametrize("parallel", WRAPPERS)
def test_a_script_agrees_with_the_rewritten_trace(dry_run, parallel):
    result, memory = train(dry_run, WRAPPERS[parallel]), as_module(dryfit.memory, parallel)
    assert (result.workload.parallel, result.params, result.trainable_params) == (parallel, PARAMS, PARAMS)
    assert result.peak_allocated_bytes == pytest.approx(memory.peak_allocated_bytes, rel=0.01)
    assert result.breakdown.context == memory.breakdown.context
    assert result.step_seconds == pytest.approx(as_module(dryfit.speed, parallel).step_seconds, rel=0.05)


def test_gradients_that_are_views_of_their_buckets_are_held_once(dry_run):
    result = train(dry_run, WRAPPERS["ddp"].replace("(model)", "(model, gradient_as_bucket_view=True)"))
    assert result.breakdown.gradients == 4 * PARAMS


@pytest.mark.parametrize(("offload", "state_bytes"), [(False, 8 * PARAMS // 4), (True, 0)])
def test_the_first_fsdp_shards_the_state_and_counts_the_whole_model(dry_run, offload, state_bytes):
    wrapper = f"""
from torch.distributed import fsdp
policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, cpu_offload=fsdp.CPUOffload({offload}))
"""
    result = train(dry_run, wrapper)
    assert (result.params, result.trainable_params, result.growth_bytes_per_step) == (PARAMS, PARAMS, 0)
    assert result.breakdown.optimizer_state == state_bytes
    assert any("offloads" in warning for warning in result.warnings) == offload


def test_tensor_parallelism_holds_a_slice_of_each_weight(dry_run):
    wrapper = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
plan = {str(index): (ColwiseParallel, RowwiseParallel)[index % 2]() for index in range(4)}
parallelize_module(model, dist.device_mesh.init_device_mesh("cuda", (ranks,)), plan)
"""
    result = train(dry_run, wrapper + WHOLE)
    assert (result.workload.parallel, result.params, result.growth_bytes_per_step) == ("tensor", PARAMS, 0)
    assert result.breakdown.weights == 4 * PARAMS // 4


def test_collectives_answer_as_if_every_rank_held_the_same(dry_run):
    checks = """
assert (rank, ranks, os.environ["LOCAL_RANK"], torch.cuda.device_count(), dist.get_backend()) == (9, 16, "1", 8, "nccl")
for device in ("cuda", "cpu"):
    counts = torch.tensor([3, 4], device=device)
    dist.all_reduce(counts, async_op=True).wait()
    assert counts.tolist() == [48, 64]
    pair, gathered = dist.new_group([1, 9]), [torch.zeros_like(counts) for _ in range(2)]
    dist.all_gather(gathered, counts, group=pair)
    assert torch.cat(gathered).tolist() == [48, 64, 48, 64]
    dist.reduce_scatter_tensor(counts, torch.arange(4, device=device), group=pair)
    assert counts.tolist() == [4, 6]
objects = [None] * ranks
dist.all_gather_object(objects, {"seen": 5})
assert objects == [{"seen": 5}] * 16
assert list(torch.utils.data.DistributedSampler(range(32), shuffle=False)) == [9, 25]
dist.barrier(device_ids=[1])
dist.all_reduce(torch.ones(2**28, device="cuda"))
"""
    result = dry_run(JOIN + checks, gpus=16, rank=9, torchrun=True, network=8)
    assert result.step_seconds == pytest.approx(2 * 15 / 16 * 2**30 / 0.8e9, rel=0.05)  # a ring, at 80% of 1 GB/s


@pytest.mark.parametrize(
    "launch",
    [
        "mp.spawn(work, args=(4,), nprocs=torch.cuda.device_count())",
        "for each in [mp.Process(target=work, args=(rank, 4)) for rank in range(4)]: each.start(); each.join()",
    ],
)
def test_the_chosen_rank_of_a_scripts_own_processes_runs(dry_run, launch):
    code = """
import torch.distributed as dist, torch.multiprocessing as mp
def work(rank, ranks):
    dist.init_process_group("gloo", "tcp://localhost:1", rank=rank, world_size=ranks)
    model = nn.Linear(8, 8) if rank == 0 else nn.Linear(8, rank)
    model.to(rank)(torch.ones(8).to(rank))
"""
    result = dry_run(code + launch, gpus=4, rank=3)
    assert (result.params, result.workload.gpus) == (8 * 3 + 3, 4)
    assert any(warning.startswith("train.py:6 builds or runs a model on some ranks") for warning in result.warnings)


def test_a_pipelines_first_stage_runs_and_says_that_ranks_differ(dry_run):
    code = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
model = nn.Linear(1024, 1024).cuda()
schedule = ScheduleGPipe(PipelineStage(model, rank, ranks, torch.device("cuda")), 4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(5):
    schedule.step(torch.randn(4096, 1024, device="cuda"))
    optimizer.step()
"""
    result = dry_run(JOIN + code, gpus=2, torchrun=True, steps=2)
    assert (result.workload.parallel, result.steps) == ("pipeline", 2)
    assert result.peak_allocated_bytes > 3 * 16 * MIB  # the batch, every micro-batch's output, and their gradients
    assert any("--rank" in warning for warning in result.warnings)


def test_data_parallel_gives_the_first_device_its_share_and_all_the_outputs(dry_run):
    code = MODEL + WHOLE + "model = nn.DataParallel(model)\nassert len(model(torch.ones(7, 2048))) == 7"
    result = dry_run(code + LOOP.replace("BATCH", "256"), gpus=4, steps=2)
    memory = as_module(dryfit.memory, "dataparallel")
    assert (result.workload.parallel, result.params) == ("dataparallel", PARAMS)
    assert result.peak_allocated_bytes == pytest.approx(memory.peak_allocated_bytes, rel=0.01)


def test_a_script_that_needs_torchrun_is_told_so(dry_run):
    with pytest.raises(dryfit.DryfitError, match="add --torchrun"):
        dry_run(JOIN, gpus=2)
