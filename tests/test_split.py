import json
import random
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from small_models import GPT2, LLAMA, LLAMA_PARAMS, MIXTRAL, Net, linear, meta_blocks
from torch import nn

import dryfit
from dryfit._hardware.gpus import find_gpu
from dryfit._pipeline.chain import Chain

MIB, GIB = 2**20, 2**30


def chain_of(widths):
    with torch.device("meta"):
        return nn.Sequential(*(linear(a, b) for a, b in pairwise(widths)))


def random_chain(seed, layers=7, scale=256):
    widths = [scale * width for width in random.Random(seed).choices(range(1, 9), k=layers + 1)]
    return chain_of(widths), widths


def every_split(trace, layers, parts, **options):
    cuts = combinations(map(str, range(1, layers)), parts - 1)
    return [dryfit.split(trace, at=at, **options) for at in cuts]


def test_gpt2_in_four_is_within_eight_percent_of_even():
    split = dryfit.split("gpt2", parts=4)
    block, head = 2 * 1024 * 12 * 768**2 + 4 * 1024**2 * 768, 2 * 1024 * 768 * 50257
    assert [stage.forward_flops for stage in split.stages] == [4 * block] * 3 + [head]
    assert split.imbalance == pytest.approx(1.084, abs=1e-3)
    assert split.stages[1].modules == [f"transformer.h.{number}" for number in range(4, 8)]
    assert sum(stage.params for stage in split.stages) == 124_439_808 + 50257 * 768  # the tied table, twice
    assert [stage.output_bytes for stage in split.stages] == [4 * 1024 * 768] * 3 + [4 * 1024 * 50257]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("by", "key"), [("flops", "forward_flops"), ("time", "seconds"), ("memory", "peak_bytes")])
def test_no_other_cut_has_a_lighter_heaviest_stage(seed, by, key):
    model, widths = random_chain(seed)
    options = {"mode": ("infer", "train")[seed > 0], "microbatches": 2 + seed, "gpu": "l4"}
    trace = dryfit.trace(model, args=(torch.ones(2048, widths[0]),), mode=options["mode"], gpu="l4")

    def heaviest(split):
        return max(getattr(s, key) + s.backward_flops * (by == "flops") for s in split.stages)

    split = dryfit.split(trace, parts=3, by=by, **options)
    assert heaviest(split) == pytest.approx(min(map(heaviest, every_split(trace, 7, 3, **options))), rel=1e-9)
    assert split.optimality_gap == 0


@pytest.mark.parametrize("seed", range(4))
def test_on_unlike_cards_it_is_the_fastest_cut_that_fits(seed, tmp_path):
    model, widths = random_chain(seed, scale=1024)
    trace = dryfit.trace(model, args=(torch.ones(512, widths[0]),))
    needed = dryfit.memory(trace).peak_reserved_bytes / GIB
    figures = "bandwidth_gbs = 900\nsms = 80\nboost_mhz = 1500\nl2_mib = 6\nwatts = 300\ncapability = 80\n"
    cards = {"quick": (60, 0.3), "slow": (10, 0.6), "middling": (20, 0.5)}
    entries = (
        f"[{name}]\n{figures}fp32_tflops = {rate}\nmemory_gib = 16\nusable_gib = {1.5 + share * needed}\n"
        for name, (rate, share) in cards.items()
    )
    (tmp_path / "cards.toml").write_text("".join(entries))
    options = {"gpu": ",".join(cards), "hardware": tmp_path / "cards.toml", "microbatches": 4}
    everything = every_split(trace, 7, 3, **options)
    split = dryfit.split(trace, **options)

    def slowest(split):
        return max(stage.seconds for stage in split.stages)

    assert not min(everything, key=slowest).fits  # or the limit would not be under test
    assert split.fits == any(other.fits for other in everything)
    assert not split.fits or slowest(split) == min(slowest(other) for other in everything if other.fits)
    assert [stage.gpu for stage in split.stages] == list(cards)


def test_ties_go_to_the_most_even_cut_and_then_to_the_least_traffic():
    lopsided = chain_of([512, 64, 64, 64, 64, 64])  # nothing can lighten the first layer
    assert dryfit.split(lopsided, input="512", parts=3).cuts == ["1", "3"]
    with torch.device("meta"):
        pooled = nn.Sequential(linear(8, 64), nn.ReLU(), nn.AvgPool1d(8), nn.Tanh(), nn.Upsample(64), linear(64, 8))
    split = dryfit.split(pooled, input="1x8", parts=2)
    assert (split.cuts[0] in "34", split.stages[0].output_bytes) == (True, 4 * 8)


def test_time_counts_the_link():
    model, options = chain_of([64, 64, 65536, 64, 64]), {"input": "64", "batch": 8192, "parts": 2, "gpu": "rtx-4090"}
    assert dryfit.split(model, by="flops", **options).cuts == ["2"]  # in the middle, where 2 GiB would cross
    assert dryfit.split(model, by="time", **options).cuts != ["2"]


def test_skip_connections_and_masks_cross_every_cut_before_their_last_use():
    def forward(net, x, mask):
        skip = net.a(x)
        return net.d(net.c(net.b(skip)) * mask + skip)

    model = Net(forward, a=linear(4, 16), b=linear(16, 8), c=linear(8, 16), d=linear(16, 2))
    split = dryfit.split(model, args=(torch.ones(3, 4), torch.ones(3, 1, dtype=torch.bool)), at="b,c,d")
    assert [stage.output_bytes for stage in split.stages] == [12 * 16 + 3, 12 * (16 + 8) + 3, 12 * 16, 12 * 2]


def test_rotary_tables_cross_and_so_does_an_eager_mask(config_file):
    for attention, mask_bytes in (("sdpa", 0), ("eager", 4 * 2 * 64 * 64)):
        split = dryfit.split(config_file(LLAMA), batch=2, seq=64, attention=attention, at="model.layers.1")
        assert split.stages[0].output_bytes == 4 * 2 * 64 * 256 + 2 * 4 * 64 * 32 + mask_bytes


def test_under_tensor_parallelism_a_rank_returns_its_slice_of_the_logits(config_file):
    split = dryfit.split(config_file(LLAMA), seq=64, parts=2, parallel="tensor=2")
    assert split.stages[-1].output_bytes == 4 * 64 * 1024 // 2


def test_only_the_slice_that_is_read_crosses():
    model = Net(lambda net, x: net.head(net.body(x)[:, 0]), body=linear(8, 8), head=linear(8, 2))
    assert dryfit.split(model, input="100x8", parts=2).stages[0].output_bytes == 4 * 8


SET_UPS = [
    {"mode": "infer", "microbatches": 3},
    {"mode": "generate", "new_tokens": 9, "microbatches": 2},
    {"microbatches": 1},
    {"microbatches": 5, "precision": "amp-bf16"},
    {"microbatches": 3, "schedule": "gpipe", "checkpointing": True},
    {"microbatches": 2, "keep_grads": True, "optimizer": "sgd"},
    {"microbatches": 4, "lora": 4, "quant": "nf4"},
    {"microbatches": 4, "parallel": "pipeline=3,ddp=2"},
    {"microbatches": 4, "parallel": "pipeline=3,zero1=2"},
    {"microbatches": 4, "parallel": "pipeline=3,fsdp=2", "precision": "amp-bf16"},
    {"microbatches": 4, "parallel": "pipeline=3,tensor=2", "compile": True},
]


@pytest.mark.parametrize("options", SET_UPS, ids=str)
@pytest.mark.parametrize("settings", [GPT2 | {"n_embd": 256, "vocab_size": 4096}, LLAMA], ids=["gpt2", "llama"])
def test_the_bound_that_the_search_relies_on_is_below_the_replay_and_near_it(config_file, settings, options):
    options = {"parallel": "pipeline=3", "mode": "train", "seq": 48, "batch": 16, "gpu": "l4"} | options
    trace = dryfit.trace(config_file(settings), **options)
    chain, chance = Chain([(trace, find_gpu("l4"))] * 3), random.Random(0)
    for _ in range(3):
        bounds = [0, *sorted(chance.sample(range(1, chain.pieces.count), 2)), chain.pieces.count]
        for stage in range(3):
            floor = chain.stage_costs[0].peak_bound.between(
                stage, np.array([bounds[stage]]), np.array([bounds[stage + 1]])
            )
            peak = chain.footprint(stage, (range(*bounds[stage : stage + 2]),)).peak_allocated_bytes
            assert 0.6 * peak - 10 * MIB <= floor[0] <= peak

    split = dryfit.split(trace, mode=options["mode"])
    counted = dryfit.profile(trace, mode=options["mode"], quant=None)
    assert sum(stage.forward_flops for stage in split.stages) == counted.forward_flops
    assert sum(stage.backward_flops for stage in split.stages) == counted.backward_flops
    speed = dryfit.speed(trace)
    assert (speed.step_seconds, speed.bubble) == (split.step_seconds, split.bubble)
    for table in (speed.seconds_by_phase, speed.seconds_by_kind, speed.seconds_by_bound):
        assert sum(table.values()) == pytest.approx(speed.step_seconds)
    assert dryfit.memory(trace).peak_allocated_bytes == max(stage.peak_bytes for stage in split.stages)


def test_activations_in_flight_follow_the_schedule():
    """A block keeps its input, and the wide tensor before and after GELU. Its input is the receive buffer."""
    row = 2 * MIB * 16  # 4096 samples of 2048 floats
    trace = dryfit.trace(meta_blocks(4, 2048), input="2048", batch=4096, optimizer="none")

    def peaks(schedule, microbatches):
        split = dryfit.split(trace, at="1,2,3", schedule=schedule, microbatches=microbatches)
        return np.array([stage.peak_bytes for stage in split.stages]) / row

    kept, buffers = 4 + 4 + 1, 2
    assert (peaks("gpipe", 100) - peaks("gpipe", 8))[1] == 92 * (kept + buffers)
    assert (peaks("1f1b", 100) - peaks("1f1b", 8))[1] == 92 * buffers
    assert list(np.diff(peaks("1f1b", 8))[:2]) == [-kept, -kept]


def test_equal_stages_have_the_textbook_bubble_and_interleaving_shrinks_it():
    trace = dryfit.trace(meta_blocks(8, 4096), input="4096", batch=8192, gpu="h100-sxm-80gb", optimizer="none")
    splits = [dryfit.split(trace, parts=4, microbatches=8, schedule=name) for name in ("gpipe", "1f1b", "interleaved")]
    assert [split.bubble for split in splits] == pytest.approx([3 / 11, 3 / 11, 3 / 19], abs=0.025)
    whole = dryfit.speed(trace, accumulate=8)
    assert splits[1].step_seconds == pytest.approx(whole.step_seconds / 4 * 11 / 8, rel=0.04)
    assert splits[1].samples_per_second == pytest.approx(8192 * 8 / splits[1].step_seconds)
    assert (len(splits[2].stages), len(splits[2].cuts), splits[2].stages[1].modules) == (4, 7, ["1", "5"])
    assert len(splits[2].timetable) == 8 * 8 * 2


def test_a_splits_flags_give_the_same_figures_in_memory_and_speed(cli, config_file):
    model = config_file(MIXTRAL)
    split = dryfit.split(model, mode="train", seq=64, parts=2, by="memory", gpus=4, microbatches=4, gpu="a10")
    assert (split.workload.parallel, split.workload.accumulate) == ("pipeline=2,ddp=2", 4)
    memory, speed = (
        json.loads(cli(name, model, *split.workload.flags(), "--json").stdout) for name in ("memory", "speed")
    )
    assert memory["peak_allocated_bytes"] == max(stage.peak_bytes for stage in split.stages)
    assert speed["samples_per_second"] == pytest.approx(2 * 4 / split.step_seconds)


def test_a_pipeline_shares_the_weights_and_the_caches_in_generation(config_file):
    options = {"mode": "generate", "seq": 256, "new_tokens": 200, "batch": 32, "gpu": "l4"}
    trace = dryfit.trace(config_file(LLAMA), **options)
    one, four = (dryfit.split(trace, at="model.layers.1,model.layers.2", microbatches=count) for count in (1, 4))
    layer_cache, received = 2 * 32 * 455 * 128 * 4, one.stages[0].output_bytes
    assert four.stages[1].peak_bytes - one.stages[1].peak_bytes == pytest.approx(3 * (layer_cache + received), rel=0.03)
    assert sum(stage.params for stage in one.stages) == LLAMA_PARAMS
    assert one.step_seconds == pytest.approx(sum(stage.seconds for stage in one.stages))
    assert four.samples_per_second > 1.5 * one.samples_per_second


def test_no_cut_is_inside_a_checkpoint_or_before_a_module_that_is_called_twice():
    def forward(net, x):
        return net.last(
            net.act(torch.utils.checkpoint.checkpoint(net.inner, net.act(net.first(x)), use_reentrant=False))
        )

    inner = nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 8))
    trace = dryfit.trace(Net(forward, first=linear(8, 8), act=nn.ReLU(), inner=inner, last=linear(8, 8)), input="8")
    assert dryfit.split(trace, parts=3).cuts == ["inner", "last"]
    for name, reason in (("act", "called 2 times"), ("inner.2", "inside a checkpoint")):
        with pytest.raises(dryfit.DryfitError, match=reason):
            dryfit.split(trace, at=name)


def test_a_model_that_no_split_can_fit_is_an_answer(cli):
    result = cli("split", "llama-3-8b", "--parts", 2, "--gpu", "t4", "--precision", "fp32", "--seq", 128, "--json")
    split = json.loads(result.stdout)
    assert (result.exit_code, split["fits"]) == (0, False)
    assert "No split into this many parts fits" in split["warnings"][0]
    assert split["stages"][0]["peak_bytes"] == pytest.approx(4 * 8.03e9 / 2, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--parts 500", "parts at most"),
        ("--parts 9 --whole-blocks", "between whole blocks"),
        ("--parts 0", "--parts cannot be 0"),
        ("", "Add --parts"),
        ("--at model.layer.1", "Did you mean model.layers.1"),
        ("--at model.embed_tokens", "leaves a stage empty"),
        ("--at model.layers.1,model.layers.1.input_layernorm", "leaves a stage empty"),
        ("--at model.layers.1 --parts 3", "--parts gives 3 and --at gives 2"),
        ("--gpu l4,l4,t4 --parts 2", "--gpu gives 3"),
        ("--gpu l4,nothing", "no GPU 'nothing'"),
        ("--parts 2 --by speed", "--by cannot be"),
        ("--parts 2 --chunks 3", "--schedule interleaved"),
        ("--parts 2 --schedule interleaved --microbatches 5", "multiple of 2"),
        ("--parts 2 --mode train --microbatches 4 --accumulate 2", "Drop --accumulate"),
        ("--at model.layers.1.mlp --parallel tensor=2", "blocks stay whole"),
    ],
)
def test_bad_requests_are_refused(cli, config_file, flags, message):
    result = cli("split", config_file(LLAMA), "--seq", 8, *flags.split())
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


def test_pipeline_flags_need_a_pipeline():
    with pytest.raises(dryfit.DryfitError, match="--parallel pipeline"):
        dryfit.memory("gpt2", microbatches=4)


def test_one_part_is_the_undivided_model():
    trace = dryfit.trace(meta_blocks(), input="256", batch=64, gpu="l4")
    split = dryfit.split(trace, parts=1)
    assert split.step_seconds == pytest.approx(dryfit.speed(trace).step_seconds)
    assert split.stages[0].peak_bytes == pytest.approx(dryfit.memory(trace).peak_allocated_bytes, rel=0.01)


@pytest.mark.parametrize("suffix", ["csv", "md", "html", "svg"])
def test_a_split_is_written_in_every_format(tmp_path, suffix):
    model = nn.Sequential(linear(4, 4))
    model.add_module("<b>=x", linear(4, 4))
    dryfit.split(model, input="4", parts=2, microbatches=2, output=tmp_path / f"split.{suffix}")
    text = (tmp_path / f"split.{suffix}").read_text()
    assert {"csv": '"[""<b>=x""]"', "md": "=x", "html": "&lt;b&gt;=x", "svg": "forward"}[suffix] in text


INFO = {
    "shapes": [[1, 0], *[[1, 0, 8]] * 4, [1, 0, 100]],
    "flops": [10, 10, 10, 10, 25],
    "times": [0.01, 0.05, 0.01, 0.01, 0.02],
    "params": [7, 5, 5, 5, 9],
}


@pytest.mark.parametrize("title", ["", "\ufeffinfo.json of {my model}\r\n\r\n"])
def test_an_info_file_is_regrouped_with_a_warning_of_noise(tmp_path, title):
    (tmp_path / "info.txt").write_text(title + json.dumps(INFO, indent=1))
    by_flops, by_time = (dryfit.split(tmp_path / "info.txt", parts=2, by=by, seq=3) for by in ("flops", "time"))
    assert [(s.modules, s.forward_flops, s.params, s.output_bytes) for s in by_flops.stages] == [
        (["0", "1", "2"], 60, 17, 4 * 3 * 8),
        (["3", "4"], 70, 14, 4 * 3 * 100),
    ]
    assert [stage.seconds for stage in by_time.stages] == pytest.approx([0.06, 0.04])
    assert "differ 5-fold" in by_time.warnings[0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"times": [1]}, {"parts": 2}, "as many times"),
        ({"flops": [1, 1, 1, 1, -1]}, {"parts": 2}, "flops"),
        ({}, {"parts": 6}, "has 5 parts"),
        ({}, {"at": "7"}, "from 1 to 4"),
        ({}, {"parts": 2, "gpu": "l4"}, "--gpu cannot apply"),
    ],
)
def test_an_unusable_info_file_is_refused(config_file, changes, options, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.split(config_file(INFO | changes, "info.json"), **options)
