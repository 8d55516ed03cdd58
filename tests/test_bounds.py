"""No bound is above what `predict` says of the whole model, before or after its pass is traced."""

import random

import pytest
from small_models import GPT2, LLAMA, MIXTRAL, PLAIN_PASS

from dryfit._base.errors import DryfitError
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.space import strategies_of
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor, suited_precision
from dryfit._predict.session import ModelSession
from dryfit._predict.shared_summaries import SharedSummaries
from dryfit._predict.strategy_table import StrategyTable

WIDE = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 7, "vocab_size": 16384}
DENSE, EXPERTS = LLAMA | WIDE, MIXTRAL | WIDE
TIED = GPT2 | {"n_embd": 1024, "n_head": 8, "n_layer": 7, "vocab_size": 30001, "n_positions": 512}
JOBS = {
    "dense": (DENSE, {}),
    "experts": (EXPERTS, {}),
    "tied weights, host-bound": (TIED, {"seq": 16, "optimizer": "sgd"}),
    "QLoRA": (DENSE, {"lora": 4, "quant": "nf4"}),
    "compiled": (DENSE, {"compile": True, "keep_grads": True}),
    "gpipe": (DENSE, {"parallel": "pipeline=4,ddp", "schedule": "gpipe"}),
    "interleaved": (DENSE, {"parallel": "pipeline=2,zero1", "schedule": "interleaved"}),
    "offload": (DENSE, {"parallel": "fsdp", "offload": "weights,activations", "habit": "fsdp_sync_each_batch=false"}),
    "whole in pipelines": (DENSE, {"parallel": "pipeline=2,fsdp", "habit": "fsdp_whole_in_pipelines=true"}),
    "Megatron": (EXPERTS, {"trainer": "megatron", "packing": False, "optimizer": "muon", **PLAIN_PASS}),
    "ZeRO-2": (
        TIED,
        {"trainer": "transformers", "parallel": "zero2", "habit": "reduce_bucket_size=auto", **PLAIN_PASS},
    ),
    "ZeRO-3": (DENSE, {"parallel": "zero3", "habit": "max_reuse_distance=5e7", **PLAIN_PASS}),
    "inference": (EXPERTS, {"mode": "infer"}),
    "generation": (DENSE, {"mode": "generate", "new_tokens": 40}),
    "generation with experts": (EXPERTS, {"mode": "generate", "new_tokens": 40}),
}
CLUSTERS = [("h100-sxm", 8), ("rtx-4090", 4), ("a100-sxm-80gb", 16), ("v100-sxm2-16gb", 8)]


def check_bounds(model, options, seed, count, least_share=0.4):
    """Return how many strategies were checked, half of them pipelines where the job allows both."""
    rng = random.Random(seed)
    session = ModelSession(model, None, None, None, {"seq": 256} | options)
    asked = session.reference_trace(folded=True).workload
    card, gpus = rng.choice(CLUSTERS)
    gpu = session.gpus[card]
    base = asked.replace(gpu=card, precision=suited_precision(asked, gpu))
    job = Job(asked, session.pinned, 64 if asked.mode == "train" else None, None, is_language_model=True)
    job = job._replace(experts=EXPERTS["num_local_experts"] if "num_local_experts" in session.spec.content else 0)
    strategies = [strategy for strategy in strategies_of(job, gpus, 8) if strategy.batch <= 512]
    table = StrategyTable(SharedSummaries(Predictor(session)), base, strategies)
    runnable = [row for row in range(len(strategies)) if table.can_run[row]]
    kinds = [[row for row in runnable if (strategies[row].mesh.pipeline > 1) == is_cut] for is_cut in (False, True)]
    checked = 0
    for number in range(count):
        row = rng.choice(kinds[number % 2] or runnable)
        untraced = [column[row] for column in table.least]
        table.tighten(row, limit_bytes=float("inf"))
        traced = [column[row] for column in table.least]
        workload = strategies[row].applied_to(base)
        try:
            prediction = predict(session.trace(workload), gpu)
            speed = Predictor(session).speed(workload) if asked.mean_seq else prediction.speed()
            footprint = prediction.footprint()
        except DryfitError:  # more stages than there are places to cut
            continue
        joules = speed.joules_per_sample * speed.samples_per_second * speed.step_seconds
        figures = speed.step_seconds, joules, footprint.peak_allocated_bytes
        for name, loose, tight, figure in zip(table.least._fields, untraced, traced, figures, strict=True):
            assert 0 < max(loose, tight) <= figure, (name, workload.flags())
        if prediction.pipeline is None and not workload.offload:  # and it is near enough to prune by
            assert traced[0] > least_share * speed.step_seconds
            gathers_reference = workload.objective != "sft" and strategies[row].mesh.sharding == "fsdp"
            assert gathers_reference or traced[2] > least_share * footprint.peak_allocated_bytes
        checked += 1
    return checked


@pytest.mark.parametrize("name", JOBS)
def test_no_bound_is_above_the_prediction(config_file, name):
    settings, options = JOBS[name]
    assert check_bounds(config_file(settings), options, seed=name, count=2) >= 1


@pytest.mark.parametrize(
    "options",
    [{"objective": "dpo"}, {"objective": "grpo", "new_tokens": 40, "habit": ["kl_beta=0.1", "iterations=2"]}],
    ids=["DPO", "GRPO"],
)
def test_no_bound_is_above_the_prediction_with_a_reference(config_file, options):
    model = config_file(DENSE | {"num_hidden_layers": 2})
    assert check_bounds(model, options, seed=options["objective"], count=2) == 2


def test_no_bound_is_above_the_prediction_among_a_trainers_settings_on_uneven_samples(config_file):
    model, options = config_file(DENSE | {"num_hidden_layers": 2}), {"trainer": "axolotl", "mean_seq": 150}
    assert check_bounds(model, options, seed=0, count=2, least_share=0) == 2
