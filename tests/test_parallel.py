import json
from pathlib import Path

import pytest
import torch
from small_models import LLAMA, LLAMA_NORM_PARAMS, LLAMA_PARAMS, MIXTRAL, Net, linear, meta_blocks
from uneven_ranks import RANKS, uneven_model

import dryfit
from dryfit._ir.work import work_of
from dryfit._transform.program import program_of
from dryfit._workload.mesh import Mesh, mesh_of
from dryfit._workload.workload import Workload

X = (torch.ones(8, 256),)


def state(result):
    contents = result.timeline[-1].contents
    return {"weights": contents.weights, "gradients": contents.gradients, "optimizer_state": contents.optimizer_state}


def test_sharding_equals_real_ddp_and_fsdp2_on_gloo(forked, tmp_path):
    status = forked([Path(__file__).with_name("uneven_ranks.py")], tmp_path / "log").wait(timeout=240)
    log = (tmp_path / "log").read_text()
    assert status == 0, log
    (real,) = (json.loads(line) for line in log.splitlines() if line.startswith("{"))
    for name, options in {"ddp": {}, "fsdp": {}, "fsdp mixed": {"precision": "amp-bf16"}}.items():
        options |= {"args": (torch.ones(2, 10),), "gpus": RANKS, "parallel": name.split()[0]}
        assert state(dryfit.memory(uneven_model(), **options)) == real[name]


@pytest.mark.parametrize(
    ("parallel", "shares"),
    [
        ("ddp", (1, 2, 2)),
        ("zero1", (1, 2, 0.5)),
        ("zero2", (1, 0.25, 0.5)),
        ("fsdp", (0.25, 0.25, 0.5)),
        ("ddp=2,fsdp=2", (0.5, 0.5, 1)),
    ],
)
def test_what_each_strategy_shards(parallel, shares):
    result = dryfit.memory(meta_blocks(), args=X, gpus=4, parallel=parallel, accumulate=3)
    assert tuple(state(result).values()) == tuple(share * 4 * 4 * 2 * 256 * 1024 for share in shares)


def test_fsdp_stays_within_torchs_own_bounds():
    """Its memory test allows shards + 3 blocks in forward, and shards with their gradients + 4 blocks in backward."""
    block = 4 * 2 * 1024 * 4096
    result = dryfit.memory(meta_blocks(8, 1024), args=(torch.ones(1, 1024),), gpus=8, parallel="fsdp", optimizer="none")
    workspaces, slack = 2 * 8_519_680, 2**21
    forward = max(point.allocated_bytes for point in result.timeline if point.phase == "forward") - workspaces
    assert block + 2 * block <= forward <= block + 3 * block + slack
    assert block + 3 * block <= result.peak_allocated_bytes - workspaces <= 2 * block + 4 * block + slack


def test_data_parallel_fills_device_0_with_everyones_outputs(config_file):
    options = {"seq": 256, "batch": 8, "optimizer": "none"}
    model = config_file(LLAMA | {"vocab_size": 20_000})
    one, four = (dryfit.memory(model, gpus=gpus, parallel="dataparallel", **options) for gpus in (1, 4))
    assert four.peak_allocated_bytes >= one.peak_allocated_bytes + 2 * 8 * 256 * 20_000 * 4


def flops_and_reductions(trace):
    ops = program_of(trace).first_step[0].ops
    return sum(work_of(op.kernel).flops for op in ops), sum(op.kernel.name == "dryfit.all_reduce" for op in ops)


@pytest.mark.parametrize("options", [{}, {"attention": "eager"}, {"precision": "amp-bf16"}])
def test_tensor_parallelism_divides_weights_and_work_and_reduces_as_megatron_does(config_file, options):
    whole, split = (dryfit.trace(config_file(LLAMA), seq=64, gpus=n, parallel="tensor", **options) for n in (1, 4))
    flops, reductions = flops_and_reductions(split)
    assert flops == flops_and_reductions(whole)[0] / 4
    assert reductions == 3 * 4 + 2 + 3  # two each way in a block, the embedding's, the head's, and the loss's
    share = (LLAMA_PARAMS - LLAMA_NORM_PARAMS) / 4 + LLAMA_NORM_PARAMS
    assert state(dryfit.memory(split)) == pytest.approx(
        {"weights": 4 * share, "gradients": 4 * share, "optimizer_state": 8 * share}, abs=256
    )


def test_tensor_parallelism_splits_experts_and_the_cache(config_file):
    options = {"mode": "generate", "seq": 200, "new_tokens": 8, "batch": 8, "parallel": "tensor"}
    one, two = (dryfit.memory(config_file(MIXTRAL), gpus=gpus, **options) for gpus in (1, 2))
    assert two.breakdown.weights == pytest.approx(one.breakdown.weights / 2, rel=0.005)
    assert max(p.contents.cache for p in two.timeline) == max(p.contents.cache for p in one.timeline) / 2


def test_a_product_of_strategies_multiplies(config_file):
    result = dryfit.memory(config_file(LLAMA), seq=16, parallel="fsdp=4,tensor=2")
    assert result.workload.gpus == 8
    assert state(result)["weights"] == pytest.approx(4 * LLAMA_PARAMS / 8, rel=0.005)


@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({}, Mesh()),
        ({"gpus": 4}, Mesh(replicate=4)),
        ({"gpus": 32, "parallel": "fsdp, tensor=4"}, Mesh(shard=8, tensor=4, sharding="fsdp")),
        ({"parallel": "zero1=2,ddp=3"}, Mesh(replicate=3, shard=2, sharding="zero1")),
    ],
)
def test_meshes(options, mesh):
    assert mesh_of(Workload(model="", **options)) == mesh


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 3, "parallel": "tensor"}, "does not divide the model's 8 attention heads. Use a degree of 1, 2, 4"),
        ({"gpus": 8, "parallel": "fsdp=2,tensor=2"}, "multiplies to 4"),
        ({"gpus": 8, "parallel": "fsdp,tensor"}, "needs degrees"),
        ({"parallel": "fsdp=2,zero1=2"}, "exclude each other"),
        ({"parallel": "fsdp=0"}, "cannot be"),
        ({"parallel": "fspd"}, "Did you mean fsdp"),
        ({"gpus": 16, "parallel": "dataparallel"}, "within one node"),
        ({"gpus": 2, "parallel": "zero2", "mode": "infer"}, "only training"),
        ({"gpu": "a100", "quant": "fp8", "mode": "infer"}, "no fp8 units"),
    ],
)
def test_set_ups_that_cannot_exist_are_refused(config_file, options, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.memory(config_file(LLAMA), seq=8, **options)


def test_ddp_has_buckets_for_parameters_that_get_no_gradient():
    model = Net(lambda m, x: m.used(x), used=linear(256, 4), idle=linear(256, 100))
    result = dryfit.memory(model, args=X, gpus=2)
    assert state(result)["gradients"] == 4 * 256 * (2 * 4 + 100)
    assert any("find_unused_parameters" in warning for warning in result.warnings)
