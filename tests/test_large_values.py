"""Large known tensors are computed in pieces, with the same answers and without real memory that grows."""

import json
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import GPT2, TINY_LLAMA

import dryfit
from dryfit._capture import boxes, losses, transformers_support
from dryfit._capture.assumptions import even_choice
from dryfit._capture.session import RecordingSession
from dryfit._hardware.gpus import find_gpu

# Each takes a matrix of integers to another.
STEPS = {
    "add a column": lambda x: x + torch.arange(len(x), device=x.device)[:, None],
    "compare": lambda x: (x > 2).long(),
    "transpose": lambda x: x.t(),
    "slice": lambda x: x[len(x) // 3 :, x.shape[1] // 4 :],
    "every other": lambda x: x[::2],
    "reshape": lambda x: x.reshape(x.shape[1], -1),
    "flatten": lambda x: x.reshape(1, -1),
    "broadcast": lambda x: x[-1:].expand(7, -1),
    "cat": lambda x: torch.cat([x, torch.ones(len(x), 2, dtype=x.dtype, device=x.device), x[:, :1]], 1),
    "stack rows": lambda x: torch.cat([x, x * 2]),
    "cumsum": lambda x: x.cumsum(1) % 7,
    "sort": lambda x: x.sort(dim=0, stable=True)[1],
    "subtract sums": lambda x: x - x.sum(0) % 5,
    "row maxima": lambda x: x.amax(-1, keepdim=True) - x,
    "any": lambda x: x * (x > 3).any(1)[:, None],
    "isin": lambda x: torch.isin(x, torch.tensor([1, 4], device=x.device)).long(),
    "in place": lambda x: torch.full_like(x, 3).add_(x).masked_fill_(x == 1, 5),
    "write a column": lambda x: (y := x.clone(), y[:, 0].fill_(9))[0],
    "scatter": lambda x: x.new_zeros(len(x), 4).scatter_(1, x[:, :1].abs() % 4, 1),
    "nonzero": lambda x: torch.cat([(x % 2).nonzero(), x.new_ones(1, 2)]),
    "select": lambda x: x + x.masked_select(x[:1] > 1).sum(),
    "no rule": lambda x: x.flip(0),
}


@settings(max_examples=100)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3), st.booleans(), st.sampled_from([16, 40]))
def test_pieces_agree_with_a_real_run(names, rows_repeat, piece_elements):
    def run(device):
        x = torch.arange(6, device=device)[None].expand(9, 6).clone()
        if not rows_repeat:
            x = (x * torch.arange(9, device=device)[:, None]) % 5
        for name in names:
            x = STEPS[name](x)
        summary = x.sum().item(), x.max().item(), bool((x >= 0).all()), torch.equal(x, x * x), x[-1, -1].item()
        return summary, x.nonzero().shape, x.tolist()

    with pytest.MonkeyPatch.context() as patch, RecordingSession(find_gpu("a100")):
        patch.setattr(boxes, "MAX_PIECE_ELEMENTS", piece_elements)
        traced = run("cuda")
    assert traced == run("cpu")


def test_any_box_of_an_even_choice_is_part_of_the_round():
    dealt = (torch.arange(24) % 5).view(2, 4, 3).movedim(-1, 1)
    assert torch.equal(even_choice((2, 3, 4), 1, 5, (range(1, 2), range(3), range(2, 4))), dealt[1:, :, 2:])


@pytest.mark.parametrize("mode", ["train", "generate"])
def test_a_trace_is_the_same_in_pieces(config_file, monkeypatch, mode):
    model = config_file(GPT2 | {"n_layer": 1})
    options = {"mode": mode, "batch": 12, "seq": 6, "no_cache": True} | ({"new_tokens": 6} if mode != "train" else {})

    def recorded():
        trace = dryfit.trace(model, **options)
        ops = [(op.kernel.name, op.kernel.inputs, op.reads, op.writes, op.frees) for op in trace.ops]
        return ops, trace.storages, trace.assumptions

    whole = recorded()
    monkeypatch.setattr(boxes, "MAX_PIECE_ELEMENTS", 8)
    assert recorded() == whole


def test_a_position_past_the_context_is_found_among_very_many(config_file):
    with pytest.raises(dryfit.DryfitError, match="index 32 is looked up in an embedding with only 32 rows"):
        dryfit.trace(config_file(GPT2 | {"n_layer": 1, "n_positions": 32}), mode="generate", batch=2**20, seq=33)


def test_relative_positions_of_a_very_long_sequence_are_not_all_computed(config_file):
    settings = {"model_type": "t5", "num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    assert dryfit.trace(config_file(settings), mode="infer", seq=2**20).workload.seq == 2**20  # 2**40 of them


def test_loops_over_chunks_of_tokens_stop_growing_but_keep_their_flops(config_file, monkeypatch):
    monkeypatch.setattr(losses, "MAX_LOSS_CHUNKS", 4)
    monkeypatch.setattr(transformers_support, "MAX_EXPERT_CHUNKS", 4)
    model = config_file({"model_type": "mixtral", "num_hidden_layers": 1})
    one, large, larger = (dryfit.trace(model, batch=batch, seq=1024, chunked_loss=True) for batch in (1, 2**6, 2**16))
    assert len(large.ops) == len(larger.ops)
    assert dryfit.profile(larger).forward_flops == pytest.approx(2**16 * dryfit.profile(one).forward_flops, rel=1e-4)
    assert [any("larger ones" in note for note in trace.assumptions) for trace in (one, larger)] == [False, True]


def test_a_detector_is_refused_a_batch_that_it_would_loop_over_for_ever():
    with pytest.raises(dryfit.DryfitError, match="loops over its images"):
        dryfit.trace("torchvision:ssd300_vgg16", batch=2**24)


GROWTH = """
import json, resource, sys, dryfit
def peak_after(*runs):
    for options in runs:
        dryfit.speed(sys.argv[1], gpu="a100", **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
generation = {"mode": "generate", "new_tokens": 4}
small = peak_after({"batch": 2, "seq": 32}, {"batch": 2, "seq": 32} | generation)
large = peak_after({"batch": 2**24, "seq": 32}, {"batch": 2**21, "seq": 64} | generation, {"batch": 256, "seq": 2**19})
print(json.dumps(large - small))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
def test_real_memory_does_not_grow_with_the_batch_or_the_length(config_file, forked, tmp_path):
    script, log = tmp_path / "growth.py", tmp_path / "log"
    script.write_text(GROWTH)
    assert forked([script, config_file(TINY_LLAMA)], log).wait(timeout=240) == 0, log.read_text()
    assert json.loads(log.read_text().splitlines()[-1]) < 400 * 1024  # KiB; the token ids alone are 4 GiB
