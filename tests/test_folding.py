"""A folded trace, unfolded, against the trace of the whole model."""

import pytest
import torch
from small_models import GPT2, LLAMA, MIXTRAL, Net, linear, meta_blocks
from torch import nn

import dryfit
from dryfit._ir.equivalence import first_difference
from dryfit._ir.folding import repeats_of, unfolded
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import ModelSession
from dryfit._transform.program import as_stored

DEEP = {"num_hidden_layers": 7}
ALTERNATING = LLAMA | {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_hidden_layers": 12,
    "use_sliding_window": True,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 6,
}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (LLAMA | DEEP, {"precision": "amp-bf16"}),
        (LLAMA | DEEP, {"checkpointing": True, "parallel": "tensor=2"}),
        (LLAMA | DEEP, {"lora": 4, "quant": "nf4", "precision": "bf16"}),
        (GPT2 | {"n_layer": 9}, {}),
        (MIXTRAL | DEEP, {"precision": "bf16", "parallel": "tensor=2"}),
        (MIXTRAL | DEEP, {"mode": "generate", "new_tokens": 5}),
        (ALTERNATING, {}),
    ],
    ids=lambda value: value.get("model_type") or " ".join(value),
)
def test_unfolding_gives_the_whole_models_trace_op_for_op(config_file, settings, options):
    session = ModelSession(config_file(settings), None, None, None, options | {"seq": 32, "batch": 2})
    folded, whole = session.trace(session.workload, folded=True), session.trace(session.workload)
    assert repeats_of(folded) and len(folded.ops) < 0.75 * len(whole.ops)
    assert first_difference(unfolded(as_stored(folded)), as_stored(whole)) is None


@pytest.mark.parametrize("parallel", [None, "fsdp=4", "pipeline=3,zero1=2"])
def test_a_folded_trace_predicts_the_same_figures(config_file, parallel):
    options = {"seq": 64, "accumulate": 4, "gpu": "l4", "parallel": parallel}
    session = ModelSession(config_file(LLAMA | DEEP), None, None, None, options)
    gpu = session.gpu(session.workload)
    folded, whole = (predict(session.trace(session.workload, folded=folded), gpu) for folded in (True, False))
    assert (folded.footprint(), folded.speed()) == (whole.footprint(), whole.speed())


def test_a_difference_between_traces_is_found():
    one, other = (dryfit.trace(meta_blocks(), input="256", batch=batch) for batch in (2, 3))
    assert first_difference(one, one) is None
    assert first_difference(one, other) is not None


def odd_one_late(net, x):
    for index, block in enumerate(net.blocks):
        x = block(x.repeat(64, 1))[: len(x)] if index == 9 else block(x)
    return x


def dense_skips(net, x):
    outputs = [x]
    for block in net.blocks:
        outputs.append(block(torch.stack(outputs).sum(0)))
    return outputs[-1]


def counts_on_its_depth(net, x):
    for index in range(12):
        x = net.blocks[index](x)
    return x


@pytest.mark.parametrize("forward", [odd_one_late, dense_skips, counts_on_its_depth])
def test_blocks_that_only_look_alike_are_traced_in_full(forward):
    with torch.device("meta"):
        model = Net(forward, blocks=nn.ModuleList(nn.Sequential(linear(512, 512), nn.GELU()) for _ in range(12)))
    options = {"input": "512", "batch": 256, "gpu": "l4"}
    session = ModelSession(model, None, None, None, options)
    predictor, memory = Predictor(session), dryfit.memory(model, **options)
    assert predictor.footprint(session.workload).peak_allocated_bytes == memory.peak_allocated_bytes
    assert predictor.speed(session.workload).step_seconds == dryfit.speed(model, **options).step_seconds
