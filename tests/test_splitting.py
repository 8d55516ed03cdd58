"""Checks sequence, context and expert parallelism against arithmetic."""

import json
import random
from collections import Counter
from itertools import takewhile

import pytest
import torch
from small_models import LLAMA, MINI_LLAMA, MIXTRAL, Net
from torch import nn

import dryfit
from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.collectives import collective, group_of
from dryfit._ir.equivalence import first_difference
from dryfit._ir.flops import matrix_flops
from dryfit._ir.folding import unfolded
from dryfit._ir.kinds import kind_of
from dryfit._ir.verify import verify_program
from dryfit._predict.session import ModelSession
from dryfit._transform.program import as_stored, loop_of
from dryfit._workload.mesh import Group, Mesh, mesh_of, resolved
from dryfit._workload.workload import Workload

BATCH, SEQ, WIDTH, LAYERS = 2, 128, 256, 2
HIDDEN_BYTES = BATCH * SEQ * WIDTH * 2
RUN = {"batch": BATCH, "seq": SEQ, "precision": "bf16", "gpu": "h100"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in (("llama", LLAMA), ("mixtral", MIXTRAL)):
        (folder / f"{name}.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    return {name: str(folder / f"{name}.json") for name in ("llama", "mixtral")}


def rank_of(model, **options):
    """Return one rank's pass, once its whole loop has passed the verifier."""
    local = as_stored(dryfit.trace(model, **options))
    verify_program(loop_of(local))
    return local


def saved_bytes(trace):
    """Return what forward allocates in the blocks and leaves for backward."""
    alive = set()
    for op in takewhile(lambda op: op.phase == "forward", trace.ops):
        alive.update(op.allocates if any(map(str.isdigit, trace.module_name(op).split("."))) else ())
        alive.difference_update(op.frees)
    return sum(trace.storages[storage].nbytes for storage in alive)


def exchanges(trace):
    found = (op for op in trace.ops if kind_of(op.kernel) == "communication")
    return Counter((op.phase, op.kernel.name.removeprefix("dryfit."), op.kernel.arguments["bytes"]) for op in found)


def flops(trace, kind):
    return sum(matrix_flops(op.kernel) for op in trace.ops if kind_of(op.kernel) == kind)


def gpt_layer(module, x):
    """The layer of Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models"."""
    functional, normed = nn.functional, module.first_norm(x)
    q, k, v = (layer(normed).unflatten(-1, (8, -1)).transpose(1, 2) for layer in (module.q, module.k, module.v))
    attended = functional.dropout((q @ k.mT).softmax(-1), 0.1) @ v
    x = x + functional.dropout(module.out(attended.transpose(1, 2).flatten(2)), 0.1)
    return x + functional.dropout(module.down(functional.gelu(module.up(module.second_norm(x)))), 0.1)


def gpt(layers):
    def block():
        square = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
        norms = {name: nn.LayerNorm(WIDTH) for name in ("first_norm", "second_norm")}
        return Net(gpt_layer, **square, **norms, up=nn.Linear(WIDTH, 4 * WIDTH), down=nn.Linear(4 * WIDTH, WIDTH))

    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(1000, WIDTH), *(block() for _ in range(layers)), nn.Linear(WIDTH, 1000))


@pytest.mark.parametrize(
    ("options", "whole_per_token"),
    [({}, 10), ({"sequence_parallel": True}, 4), ({"sequence_parallel": True, "habit": "regather_inputs=true"}, 0)],
)
def test_a_layer_saves_what_korthikanti_et_al_derive(options, whole_per_token):
    """Of sbh(34 + 5as/h) bytes, tensor parallelism leaves 10 sbh whole. DTensor's gathered inputs are 4 sbh."""
    tokens, degree = torch.zeros(BATCH, SEQ, dtype=torch.int64), 4
    two, three = (
        saved_bytes(rank_of(gpt(layers), args=(tokens,), precision="bf16", parallel=f"tensor={degree}", **options))
        for layers in (2, 3)
    )
    split_per_token = 34 + 5 * 8 * SEQ / WIDTH - whole_per_token
    statistics = 2 * 2 * 4 * BATCH * SEQ / (degree if options else 1)  # each norm's mean and deviation, in fp32
    assert three - two == BATCH * SEQ * WIDTH * (whole_per_token + split_per_token / degree) + statistics


def test_megatron_gathers_the_inputs_again_in_backward(models):
    found = exchanges(
        rank_of(models["llama"], **RUN, parallel="tensor=2", sequence_parallel=True, habit="regather_inputs=true")
    )
    sublayers = 2 * LAYERS + 1  # the embedding scatters, and the head gathers
    assert {key[:2]: count for key, count in found.items() if key[2] == HIDDEN_BYTES} == {
        ("forward", "all_gather"): sublayers,
        ("forward", "reduce_scatter"): sublayers,
        ("backward", "all_gather"): 2 * sublayers,
        ("backward", "reduce_scatter"): sublayers,
    }


def test_async_tensor_parallelism_hides_part_of_the_communication(models):
    options = RUN | {"batch": 512, "parallel": "tensor=2", "sequence_parallel": True}
    rank_of(models["llama"], **options, habit="async_tensor_parallel=true")
    blocking, overlapped = (
        dryfit.speed(models["llama"], **options, habit=f"async_tensor_parallel={value}").seconds_by_bound
        for value in (False, True)
    )
    assert 0 < overlapped["communication"] < 0.9 * blocking["communication"]
    assert overlapped["compute"] == pytest.approx(blocking["compute"])


def test_sequence_parallelism_warns_where_it_does_nothing(models):
    result = dryfit.memory(models["llama"], **RUN, parallel="ddp=2", sequence_parallel=True)
    assert any("--sequence-parallel" in warning and "tensor" in warning for warning in result.warnings)
    assert not result.workload.sequence_parallel


@pytest.mark.parametrize("exchange", ["ring", "gather", "all-to-all"])
def test_context_ranks_share_the_work_and_the_activations_evenly(models, exchange):
    whole = rank_of(models["llama"], **RUN)
    local = rank_of(models["llama"], **RUN, parallel="context=4", habit=f"context_exchange={exchange}")
    assert local.workload.seq == SEQ
    assert 4 * flops(local, "attention") == flops(whole, "attention")
    assert 4 * flops(local, "matmul") == flops(whole, "matmul")
    second_output = LAYERS * HIDDEN_BYTES if exchange == "all-to-all" else 0
    assert 4 * saved_bytes(local) == pytest.approx(saved_bytes(whole) + second_output, rel=1e-3)
    query, key = HIDDEN_BYTES // 4, HIDDEN_BYTES // 8  # one rank's; the model has half as many key/value heads
    assert {key[1:]: count for key, count in exchanges(local).items() if key[0] == "forward"} == {
        "ring": {("send_receive", 2 * key): 3 * LAYERS},
        "gather": {("all_gather", 4 * 2 * key): LAYERS},
        "all-to-all": {("all_to_all", query): 2 * LAYERS, ("all_to_all", key): 2 * LAYERS},
    }[exchange]


def test_unfused_attention_keeps_its_queries_scores_against_every_key(models):
    options = RUN | {"seq": 4 * 48, "attention": "eager"}
    whole, local = rank_of(models["llama"], **options), rank_of(models["llama"], **options, parallel="context=4")
    assert 4 * flops(local, "matmul") == flops(whole, "matmul")
    all_keys_and_values = LAYERS * 2 * BATCH * 192 * WIDTH * 2
    assert saved_bytes(local) == pytest.approx((saved_bytes(whole) + 3 * all_keys_and_values) / 4, rel=1e-3)


def test_context_ranks_count_a_sample_once_and_shard_its_weights(models):
    speed = dryfit.speed(models["llama"], **RUN, parallel="fsdp=2,context=2")
    assert speed.samples_per_second * speed.step_seconds == pytest.approx(2 * BATCH)
    assert speed.tokens_per_second == pytest.approx(speed.samples_per_second * SEQ)
    weights = [
        sum(
            parameter.spec.numel
            for parameter in loop_of(rank_of(models["llama"], **RUN, parallel=parallel)).trace.parameters
        )
        for parallel in ("fsdp=2,context=2", "fsdp=4")
    ]
    assert weights[0] == weights[1]


def test_what_context_parallelism_cannot_split_is_refused(models, tmp_path):
    def mixing(module, x):
        return module.conv(x.mT).mT

    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10, 8), *(Net(mixing, conv=nn.Conv1d(8, 8, 3, padding=1)) for _ in range(2)))
    with pytest.raises(dryfit.DryfitError, match="runs the model with --seq 8"):
        dryfit.memory(model, args=(torch.zeros(1, 16, dtype=torch.int64),), parallel="context=2")
    mamba = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 64}
    (tmp_path / "mamba.json").write_text(json.dumps(mamba))
    with pytest.raises(dryfit.DryfitError, match=r"layers\.\d\.mixer runs a (scan|convolution) along the tokens"):
        dryfit.memory(str(tmp_path / "mamba.json"), seq=16, parallel="context=2")
    with pytest.raises(dryfit.DryfitError, match="made with context=1"):
        dryfit.memory(dryfit.trace(models["llama"], **RUN), parallel="context=2")


@pytest.mark.parametrize("load", [1, 1.5])
def test_expert_ranks_divide_the_weights_and_exchange_the_routed_rows(models, load):
    whole = rank_of(models["mixtral"], **RUN)
    local = rank_of(models["mixtral"], **RUN, parallel="ddp=4,expert=4", habit=f"expert_load={load}")
    experts = LAYERS * 8 * 3 * WIDTH * 704
    counts = [sum(parameter.spec.numel for parameter in trace.parameters) for trace in (whole, local)]
    assert counts[0] - counts[1] == experts * 3 // 4
    routed_flops = 3 * 2 * (2 * BATCH * SEQ) * experts // 8
    assert flops(local, "matmul") - flops(whole, "matmul") == (load - 1) * routed_flops
    rows = {key: count for key, count in exchanges(local).items() if key[2] > 1024}
    assert rows == {(phase, "all_to_all", 2 * HIDDEN_BYTES * load): 2 * LAYERS for phase in ("forward", "backward")}


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_no_rank_sums_the_gradients_of_experts_that_it_alone_has(models, kind):
    program = loop_of(rank_of(models["mixtral"], **RUN, parallel=f"{kind}=4,expert=4"))
    reductions = [op.kernel for part in program.later_step for op in part.ops if "reduce" in op.kernel.name]
    shared = sum(p.spec.nbytes for p in dryfit.trace(models["mixtral"], **RUN).parameters if "experts" not in p.name)
    assert sum(kernel.arguments["bytes"] for kernel in reductions) == pytest.approx(shared, rel=0.01)
    assert {group_of(kernel).ranks for kernel in reductions} == {4}


def test_torchtitans_selective_policy_keeps_the_rows_that_were_exchanged(models):
    options = RUN | {"trainer": "torchtitan", "recompute": "selective", "compile": True, "habit": "expert_load=1"}
    alone, divided = (rank_of(models["mixtral"], **options, parallel=mesh) for mesh in ("ddp=2", "ddp=2,expert=2"))
    assert saved_bytes(divided) - saved_bytes(alone) == LAYERS * 2 * 2 * HIDDEN_BYTES
    assert set(divided.warnings) <= set(alone.warnings)


def test_experts_that_cannot_be_divided_are_refused(models):
    with pytest.raises(dryfit.DryfitError, match="no routed experts"):
        dryfit.memory(models["llama"], **RUN, parallel="expert=2")
    with pytest.raises(dryfit.DryfitError, match=r"8 experts\. Use a degree of 2, 4, 8"):
        dryfit.memory(models["mixtral"], **RUN, parallel="expert=3")


@pytest.mark.parametrize("seed", range(20))
def test_the_holders_of_an_expert_are_the_ranks_that_have_it(seed):
    pick = random.Random(seed).choice
    degrees = {axis: pick((1, 2, 4)) for axis in ("replicate", "shard", "context", "tensor")}
    ranks = degrees["replicate"] * degrees["shard"] * degrees["context"]
    mesh = Mesh(**degrees, sharding="fsdp", expert=pick([n for n in (1, 2, 4, 8, 16) if n <= ranks]))
    having_the_first = [rank for rank in range(0, mesh.gpus, mesh.tensor) if rank // mesh.tensor % mesh.expert == 0]
    sharding, replicas, everyone = mesh.holders(of_experts=True)
    assert [n * everyone.stride for n in range(everyone.ranks)] == having_the_first
    by_both = (r * replicas.stride + s * sharding.stride for r in range(replicas.ranks) for s in range(sharding.ranks))
    assert list(by_both) == having_the_first


def test_all_kinds_together_fold_and_run_in_a_pipeline(config_file):
    options = RUN | {"parallel": "pipeline=2,fsdp=2,context=2,tensor=2,expert=4", "sequence_parallel": True}
    model = config_file(MIXTRAL | {"num_hidden_layers": 6})
    session = ModelSession(model, None, None, None, options | {"checkpointing": True})
    folded, whole = (as_stored(session.trace(session.workload, folded=is_folded)) for is_folded in (True, False))
    assert len(folded.ops) < len(whole.ops)
    assert first_difference(unfolded(folded), whole) is None
    speed = dryfit.speed(model, **options, checkpointing=True, microbatches=4)
    assert speed.samples_per_second * speed.step_seconds == pytest.approx(2 * 4 * BATCH)


def test_a_ring_is_as_slow_as_the_one_port_by_which_it_leaves_a_node():
    gpu, nbytes = find_gpu("h100"), 2**32
    kernel = collective("send_receive", nbytes, Group(("context",), 16))
    seconds = collective_seconds(kernel, gpu, Nodes(8, network_gbits=8 * 400), fitted_constants()["collectives"])
    assert seconds == pytest.approx(nbytes / (0.8 * 50e9), rel=0.05)


@pytest.mark.parametrize(("trainer", "cuts"), [("megatron", (2, 4, 6)), ("torchtitan", (2, 5, 7))])
def test_a_trainer_deals_out_the_layers_evenly(config_file, trainer, cuts):
    """torchtitan counts the embedding and the head as layers, and so deals out ten: 3, 3, 2 and 2."""
    model = config_file(MINI_LLAMA | {"num_hidden_layers": 8})
    result = dryfit.memory(model, seq=8, batch=1, trainer=trainer, parallel="pipeline=4")
    assert any(", ".join(f"model.layers.{n}" for n in cuts) in note for note in result.assumptions)


def test_megatron_saves_no_outputs_of_experts(models):
    own, megatrons = (
        saved_bytes(rank_of(models["mixtral"], **RUN, habit=f"layers={layers}")) for layers in ("nanotron", "megatron")
    )
    routed_rows_bytes = 2 * HIDDEN_BYTES  # transformers keeps them in the order of the experts, and of the tokens
    assert own - megatrons == pytest.approx(LAYERS * 2 * routed_rows_bytes, rel=0.01)


def test_nanotron_keeps_ddps_buckets_beside_megatrons_buffer(models):
    def standing_bytes(**options):
        run = RUN | {"precision": "mixed-bf16", "trainer": "megatron", "habit": "megatron_variant=nanotron"}
        trace = loop_of(rank_of(models["llama"], **run, **options)).trace
        return sum(trace.storages[s].nbytes for s in trace.resident if trace.storages[s].role == "gradient")

    params = dryfit.profile(models["llama"]).params
    found = [standing_bytes(parallel=parallel) for parallel in ("zero1=2", "ddp=2")]
    assert found == [4 * params, 6 * params]
    with pytest.raises(dryfit.DryfitError, match="Add --trainer megatron"):
        dryfit.memory(models["llama"], habit="megatron_variant=nanotron")


@pytest.mark.parametrize(
    ("trainer", "parallel", "sharding"),
    [
        ("megatron", "context=4", "zero1"),
        ("torchtitan", "context=4,expert=4", "fsdp"),
        ("megatron", "ddp=1,context=4", None),
    ],
)
def test_context_alone_brings_the_trainers_sharding(trainer, parallel, sharding):
    mesh = mesh_of(resolved(Workload(model="gpt2", mode="train", trainer=trainer, parallel=parallel)))
    assert (mesh.sharding, mesh.gpus) == (sharding, 4)
