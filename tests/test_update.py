"""The optimizer's step under master weights, Megatron and DeepSpeed, against real optimizers and arithmetic."""

import csv
import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from small_models import GPT2, LLAMA, LLAMA_PARAMS, MIXTRAL
from torch.utils.flop_counter import FlopCounterMode
from transformers import Adafactor

import dryfit
from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.flops import matrix_flops
from dryfit._ir.verify import verify_program
from dryfit._pipeline.chain import Chain
from dryfit._transform.program import program_of
from dryfit._workload.mesh import resolved

EMBEDDING = 1024 * 256
SMALL_BUCKET = "reduce_bucket_size=300000"


def traced(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return dryfit.trace(str(folder), **{"seq": 8, "batch": 1, "precision": "mixed-bf16"} | options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("llama"), LLAMA)


def changed(trace, **options):
    """Return the same ops in another loop."""
    return replace(trace, workload=resolved(trace.workload.replace(**options)))


def held(program):
    """Return the bytes of each role on the GPU, and of all on the host, as a later step's update begins."""
    live = set(program.trace.resident)
    for op in (op for part in program.first_step + program.later_step[:-1] for op in part.ops):
        live = live.union(op.allocates).difference(op.frees)
    sizes = Counter()
    for storage in map(program.trace.storages.__getitem__, live):
        is_padding = (storage.role, storage.device) == ("temporary", "host")  # of a pinned block
        sizes[storage.role if storage.device == "gpu" else "host"] += 0 if is_padding else storage.nbytes
    return sizes


def sent(program):
    """Return the bytes of each kind of collective and copy in a step."""
    sizes = Counter()
    for ops, repeats in program.later_step:
        for op in ops:
            sizes[op.kernel.name.removeprefix("dryfit.")] += repeats * op.kernel.arguments.get("bytes", 0)
    return +sizes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (2, 2, 12, 0)),
        ({"offload": "optimizer"}, (2, 2, 0, 16)),
        ({"trainer": "megatron"}, (2, 4, 12, 0)),
        ({"trainer": "megatron", "parallel": "zero1=4"}, (2, 4, 3, 0)),
        ({"trainer": "megatron", "parallel": "ddp=4"}, (2, 4, 12, 0)),
        ({"parallel": "zero1=4"}, (2, 2, 3, 0)),
        ({"parallel": "zero3=4"}, (0.5, 0.5, 3, 0)),
        ({"parallel": "zero2=4", "offload": "optimizer"}, (2, 0, 0, 4.5 + 2 * EMBEDDING / LLAMA_PARAMS)),
        ({"parallel": "zero3=4", "offload": "optimizer"}, (0.5, 0, 0, 4.5)),
        ({"parallel": "zero3=4", "offload": "optimizer,weights"}, (0, 0, 0, 5)),
        ({"parallel": "zero3", "offload": "optimizer,weights"}, (0, 0, 0, 20)),
    ],
)
def test_bytes_for_each_parameter(llama, options, expected):
    habits = ["reduce_bucket_size=0", "param_persistence_threshold=0"]
    sizes = held(program_of(changed(llama, habit=habits, **options)))
    found = [sizes[role] / LLAMA_PARAMS for role in ("weight", "gradient", "optimizer", "host")]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("case", "stage", "accumulate"), [("zero2 accumulating", 2, 3), ("zero3", 3, 1)])
def test_the_peak_is_what_deepspeed_reached(tmp_path, case, stage, accumulate):
    """benchmarks/deepspeed_zero.py recorded the peaks, for this model and these sizes."""
    with (Path(__file__).parents[1] / "benchmarks/results/deepspeed_zero.csv").open() as file:
        real = max(int(row["deepspeed_bytes"]) for row in csv.DictReader(file) if row["case"] == case)
    config = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4, "vocab_size": 2000}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    habits = ["reduce_bucket_size=12e4", "prefetch_bucket_size=12e3", "param_persistence_threshold=1000"]
    habits += [f"{name}=24e4" for name in ("sub_group_size", "max_live_parameters", "max_reuse_distance")]
    options = {"trainer": "transformers", "seq": 16, "attention": "eager", "habit": habits, "accumulate": accumulate}
    program = program_of(traced(tmp_path, LLAMA | config, parallel=f"zero{stage}=4", **options))
    live, peak = set(program.trace.resident), 0
    for op in (op for part in program.first_step + program.later_step for op in part.ops if op.allocates or op.frees):
        live.update(op.allocates)
        peak = max(peak, sum(program.trace.storages[storage].nbytes for storage in live))
        live.difference_update(op.frees)
    assert peak == pytest.approx(real, rel=0.01)


def test_what_each_loop_sends(llama):
    weights = 2 * LLAMA_PARAMS

    def of(**options):
        return sent(program_of(changed(llama, accumulate=3, **options)))

    assert of(trainer="megatron", parallel="zero1=4") == {"reduce_scatter": 2 * weights, "all_gather": weights}
    overlapping = of(trainer="megatron", parallel="ddp=4", habit="overlap_grad_reduce=true")
    assert overlapping == {"all_reduce": 2 * weights}
    assert of(parallel="zero1=4") == {"all_reduce": weights, "all_gather": weights}
    assert of(parallel="zero2=4", habit=SMALL_BUCKET) == {"all_reduce": 3 * weights, "all_gather": weights}
    kept = of(parallel="zero3=4", habit="param_persistence_threshold=0")
    assert kept == {"reduce_scatter": 3 * weights, "all_gather": 3 * weights}
    released = ["param_persistence_threshold=0", "max_reuse_distance=0", "max_live_parameters=0"]
    assert of(parallel="zero3=4", habit=released)["all_gather"] == 6 * weights


def test_auto_is_what_trainer_fills_in(llama):
    habits = ["reduce_bucket_size=auto", "prefetch_bucket_size=auto"]
    notes = " ".join(program_of(changed(llama, parallel="zero3=2", habit=habits)).trace.assumptions)
    assert f"reduce_bucket_size={256**2:,}" in notes and f"prefetch_bucket_size={int(0.9 * 256**2):,}" in notes


@pytest.mark.parametrize("maker", ["torch", "transformers", "muon"])
def test_state_equals_the_real_optimizers(llama, maker):
    weights = {p.name: torch.zeros(p.spec.shape, requires_grad=True) for p in llama.parameters if "layers.0" in p.name}
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)
    matrices, vectors = ([weight for weight in weights.values() if weight.ndim == ndim] for ndim in (2, 1))
    optimizers = {
        "torch": lambda: [torch.optim.Adafactor(weights.values())],
        "transformers": lambda: [Adafactor(weights.values())],
        "muon": lambda: [torch.optim.Muon(matrices, ns_steps=0), torch.optim.AdamW(vectors)],
    }[maker]()
    for optimizer in optimizers:
        optimizer.step()
    state = [value for optimizer in optimizers for own in optimizer.state.values() for value in own.values()]
    options = {"optimizer": "muon" if maker == "muon" else "adafactor", "precision": "mixed-bf16"}
    trace = program_of(changed(llama, trainer=maker if maker == "transformers" else "plain", **options)).trace
    labelled = [(trace.storages[storage], label.name) for storage, label in trace.labels.items()]
    predicted = sum(storage.nbytes for storage, name in labelled if storage.role == "optimizer" and name in weights)
    master = sum(weight.nbytes for weight in weights.values())
    assert predicted - master == sum(value.nbytes for value in state if torch.is_tensor(value) and value.ndim)


def test_muon_multiplies_as_torch_does(llama):
    shapes = [p.spec.shape for p in llama.parameters if "proj" in p.name]
    weights = [torch.zeros(shape, device="meta", requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with FlopCounterMode(display=False) as counter:
        torch.optim.Muon(weights).step()
    update = program_of(changed(llama, optimizer="muon")).later_step[-1].ops
    assert sum(matrix_flops(op.kernel) or 0 for op in update) == counter.get_total_flops()


def test_trainer_keeps_the_embeddings_8bit_state_in_32_bits(llama):
    plain, trainer = (
        held(program_of(changed(llama, trainer=name, optimizer="paged-adamw-8bit")))["optimizer"]
        for name in ("plain", "transformers")
    )
    assert trainer - plain == 8 * EMBEDDING - 2 * (EMBEDDING + 4 * EMBEDDING // 256)


def test_fusion_spares_megatron_the_gradients_of_linear_layers(llama):
    def made(fuses):
        program = program_of(changed(llama, trainer="megatron", habit=f"gradient_accumulation_fusion={fuses}"))
        storages = [program.trace.storages[s] for op in program.later_step[1].ops for s in op.allocates]
        return sum(storage.nbytes for storage in storages if storage.role == "gradient")

    assert (made(False), made(True)) == (2 * LLAMA_PARAMS, 2 * (EMBEDDING + 7 * 256))


@pytest.mark.parametrize(
    ("config", "capture"),
    [
        (GPT2 | {"vocab_size": 97}, {"chunked_loss": True, "checkpointing": True}),
        (MIXTRAL, {}),
        (LLAMA, {"lora": 4, "quant": "nf4", "precision": "mixed-fp16"}),
    ],
)
def test_random_loops_are_well_formed(tmp_path, config, capture):
    rng, trace = random.Random(config["model_type"]), traced(tmp_path, config, **capture)
    sizes = ("reduce_bucket_size", "prefetch_bucket_size", "param_persistence_threshold", "sub_group_size")
    switches = ("overlap_comm", "contiguous_gradients", "overlap_grad_reduce", "clips_gradients")
    for kind in ("zero1", "zero2", "zero3", "megatron") * 2:
        habits = [f"{name}={rng.choice((0, 5000, 10**5, 10**6))}" for name in (*sizes, "max_live_parameters")]
        habits += [f"max_reuse_distance={rng.choice((0, 10**5))}", *(f"{n}={rng.random() < 0.5}" for n in switches)]
        offload = rng.choice(["none", "optimizer", *["weights", "optimizer,weights"] * (kind == "zero3")])
        own = changed(
            trace,
            trainer="megatron" if kind == "megatron" else "transformers",
            parallel=f"{kind.replace('megatron', 'zero1')}={rng.choice((1, 3))},ddp={rng.choice((1, 2))}",
            optimizer=rng.choice(("adamw", "paged-adamw-8bit", "adafactor", "muon", "none")),
            accumulate=rng.choice((1, 2, 4)),
            habit=habits,
            offload=offload,
        )
        verify_program(program_of(own))
        verify_program(program_of(changed(own, compile=True), fusing=True), has_lifetimes=False)


@pytest.mark.parametrize("trainer", ["megatron", "plain"])
def test_stages_are_well_formed_and_above_their_bound(llama, trainer):
    trace = changed(llama, trainer=trainer, parallel="pipeline=2,zero1=2", microbatches=4, optimizer="muon")
    chain = Chain([(trace, find_gpu("h100"))] * 2)
    middle = chain.pieces.count // 2
    for stage, chunk in enumerate((range(middle), range(middle, chain.pieces.count))):
        verify_program(chain.program(stage, [chunk]), is_stage=True)
        ends = torch.tensor([[chunk.start], [chunk.stop]]).numpy()
        bound = chain.stage_costs[stage].peak_bound.between(stage, *ends)
        assert bound <= chain.footprint(stage, (chunk,)).peak_allocated_bytes


def test_the_result_shows_what_deepspeed_runs(config_file):
    options = {"seq": 8, "batch": 1, "precision": "amp-bf16", "trainer": "transformers", "offload": "optimizer"}
    result = dryfit.memory(config_file(LLAMA), optimizer="adamw-8bit", keep_grads=True, **options)
    assert (result.workload.precision, result.workload.parallel) == ("mixed-bf16", "zero2")
    assert [warning.split()[0] for warning in result.warnings] == ["--keep-grads", "--optimizer"]


def test_the_habits_of_another_program_are_warned_of(llama):
    (warning,) = program_of(changed(llama, parallel="ddp=2", habit=SMALL_BUCKET)).trace.warnings
    assert warning.startswith("--habit reduce_bucket_size was ignored")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": "zero2=2", "offload": "weights"}, "zero3 or fsdp"),
        ({"parallel": "zero2=2,pipeline=2"}, "Use zero1"),
        ({"parallel": "zero3=2", "mode": "infer"}, "training only"),
    ],
)
def test_what_deepspeed_cannot_run_is_refused(llama, options, message):
    with pytest.raises(WorkloadError, match=message):
        program_of(changed(llama, **options))
