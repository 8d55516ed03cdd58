"""The time model's physics. Its accuracy is shown by benchmarks/speed_fit, on measurements left out of the fit."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_models import LLAMA, MIXTRAL, Net, linear, meta_blocks
from torch import nn
from torch.nn import functional

import dryfit
from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants, time_kernels
from dryfit._hardware.gpus import builtin_gpus, find_gpu
from dryfit._ir.collectives import collective
from dryfit._ir.trace import Kernel, Op, TensorSpec
from dryfit._transform.compiling.layouts import with_chosen_layout
from dryfit._workload.mesh import Mesh


def product_seconds(gpu, m, n, k, dtype="float16"):
    left, right, output = (TensorSpec.dense(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    kernel = Kernel("aten.mm", (left, right), ("self", "mat2"), (output,))
    return time_kernels([kernel], Device(gpu), fitted_constants())[kernel].seconds


sizes = st.integers(1, 20_000)


@given(st.sampled_from(list(builtin_gpus().values())), sizes, sizes, sizes)
def test_no_product_beats_the_card_or_is_absurdly_slow(gpu, m, n, k):
    rate = (gpu.fp16_tflops or gpu.fp32_tflops) * 1e12
    roofline = max(2 * m * n * k / rate, 2 * (m * k + k * n + m * n) / (gpu.bandwidth_gbs * 1e9))
    assert 0.8 * roofline <= product_seconds(gpu, m, n, k) <= 30 * roofline + 1e-4


@pytest.mark.parametrize(("name", "low", "high"), [("a100", 220, 300), ("h100", 580, 800), ("l40s", 170, 260)])
def test_a_large_product_reaches_the_rate_that_the_card_is_known_for(name, low, high):
    assert low < 2 * 8192**3 / product_seconds(find_gpu(name), 8192, 8192, 8192, "bfloat16") / 1e12 < high


def test_misaligned_rows_are_slower():
    gpu = find_gpu("a100")
    assert product_seconds(gpu, 8192, 4095, 1023) > 1.5 * product_seconds(gpu, 8192, 4096, 1024)


def test_causal_attention_skips_about_half():
    def seconds(is_causal):
        model = Net(lambda m, x: functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal))
        x = torch.empty(4, 16, 8192, 128, device="meta", dtype=torch.bfloat16)
        return dryfit.speed(model, args=(x,), mode="infer", gpu="a100").step_seconds

    assert 0.4 < seconds(True) / seconds(False) < 0.65


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "infer"},
        {"precision": "amp-fp16", "accumulate": 5, "gpus": 4, "checkpointing": True},
        {"mode": "generate", "new_tokens": 50, "gpus": 2, "parallel": "tensor", "quant": "nf4"},
        {"gpus": 1024, "parallel": "fsdp=256,tensor=4", "compile": True},
        {"gpus": 4, "parallel": "dataparallel", "keep_grads": True},
        {"gpus": 16, "parallel": "zero2", "lora": 4, "quant": "int8"},
        {"gpus": 2, "parallel": "zero1", "optimizer": "adamw-8bit"},
    ],
)
def test_the_figures_agree_with_each_other(config_file, options):
    speed = dryfit.speed(config_file(MIXTRAL), gpu="a100", batch=3, seq=128, **options)
    for parts in (speed.seconds_by_phase, speed.seconds_by_kind, speed.seconds_by_bound):
        assert sum(parts.values()) == pytest.approx(speed.step_seconds)
    replicas = (
        256 if options.get("gpus") == 1024 else 1 if "tensor" in options.get("parallel", "") else options.get("gpus", 1)
    )
    assert speed.samples_per_second * speed.step_seconds == pytest.approx(3 * replicas * options.get("accumulate", 1))
    assert speed.step_seconds_low < speed.step_seconds < speed.step_seconds_high
    assert 0 < speed.mfu < 1
    assert speed.joules_per_sample * speed.samples_per_second < 400 * speed.workload.gpus


def test_the_host_bounds_small_batches_and_the_card_large_ones():
    one, two, large = (dryfit.speed("bert-base", gpu="h100", precision="bf16", seq=128, batch=b) for b in (1, 2, 256))
    assert (one.bound, large.bound in ("compute", "memory")) == ("host", True)
    assert two.step_seconds == pytest.approx(one.step_seconds, rel=0.05)
    assert any("host" in warning for warning in one.warnings)


def test_decoding_cannot_beat_reading_the_weights_and_quantization_helps_there():
    options = {"mode": "generate", "seq": 64, "new_tokens": 33, "gpu": "l4"}
    whole, packed = (dryfit.speed("llama-3-8b", quant=quant, **options) for quant in (None, "nf4"))
    weight_seconds = 2 * (8_030_261_248 - 128_256 * 4096) / 300.1e9
    assert weight_seconds < whole.next_token_seconds < 1.6 * weight_seconds
    assert packed.next_token_seconds < whole.next_token_seconds
    assert whole.first_token_seconds + 32 * whole.next_token_seconds == pytest.approx(whole.step_seconds)


def test_each_option_moves_the_time_the_right_way():
    def seconds(**options):
        return dryfit.speed("gpt2", **{"gpu": "a100", "batch": 16, "precision": "amp-bf16"} | options).step_seconds

    usual = seconds()
    assert seconds(precision="fp32") > seconds(precision="tf32") > usual > seconds(compile=True)
    assert seconds(attention="eager") > usual > seconds(gpu="h100")
    assert 1.15 < seconds(checkpointing=True) / usual < 1.45
    assert 3.7 < seconds(accumulate=4) / usual < 4.1
    assert seconds(gpus=8, gpu="rtx-4090") / seconds(gpu="rtx-4090") > seconds(gpus=8) / usual > 1


def test_a_fused_chain_moves_its_input_and_output_only():
    model, x = Net(lambda m, x: (x * 2 + 1).tanh().relu() * x), torch.empty(2**28, device="meta")
    eager, compiled = (dryfit.speed(model, args=(x,), mode="infer", gpu="rtx-4090", compile=c) for c in (False, True))
    uncached_bytes = 2 * x.nbytes - 72 * 2**20  # the L2 cache may hold the rest
    assert 1 < compiled.step_seconds / (uncached_bytes / 1010e9) < 1.6
    assert eager.step_seconds > 4 * compiled.step_seconds


def test_all_to_all_sends_every_ranks_share_through_the_network():
    def seconds(name, ranks):
        kernel = collective(name, 2**33, Mesh(shard=ranks).group("shard"))
        return collective_seconds(kernel, find_gpu("h100"), Nodes(8), fitted_constants()["collectives"])

    assert seconds("all_to_all", 8) == seconds("all_gather", 8)
    # Of two nodes' 16 ranks, each sends half its buffer away, through a 50 GB/s port of its own at 80%.
    assert seconds("all_to_all", 16) == pytest.approx(2**32 / 40e9, rel=0.05)
    with pytest.raises(ValueError, match="not a collective"):
        seconds("gossip", 8)


def test_collectives_follow_the_link_and_the_ring():
    def gbs(gpu, name, ranks, nbytes=2**30):
        kernel = collective(name, nbytes, Mesh(replicate=ranks).group("replicate"))
        return nbytes / collective_seconds(kernel, find_gpu(gpu), Nodes(8), fitted_constants()["collectives"]) / 1e9

    assert 0.6 * 450 < gbs("h100", "all_reduce", 8) * 2 * 7 / 8 < 450
    assert gbs("h100", "all_gather", 8) == pytest.approx(2 * gbs("h100", "all_reduce", 8), rel=0.1)
    assert gbs("h100", "all_reduce", 8) > gbs("h100", "all_reduce", 64) > gbs("l40s", "all_reduce", 8)
    assert gbs("h100", "all_reduce", 8, 2**12) < 1


def test_ddp_hides_communication_behind_backward_and_accumulation_pays_for_it_once():
    def waiting(batch, accumulate=1):
        options = {"gpu": "rtx-4090", "gpus": 4, "precision": "bf16", "accumulate": accumulate}
        speed = dryfit.speed(meta_blocks(16, 1024), args=(torch.empty(batch, 1024, device="meta"),), **options)
        return speed.seconds_by_bound["communication"]

    assert waiting(2**16) < 0.5 * waiting(64)
    assert waiting(64, accumulate=16) == pytest.approx(waiting(64), rel=0.1)


def test_the_range_widens_with_a_warning_outside_what_was_measured():
    def spread(model, **options):
        speed = dryfit.speed(model, **{"batch": 128, "precision": "amp-fp16", "mode": "infer"} | options)
        return speed.step_seconds_high / speed.step_seconds, speed.warnings

    usual, warnings = spread("timm:resnet50", gpu="rtx-4090")
    assert (usual < 1.25, warnings) == (True, [])
    volume = nn.Sequential(nn.Conv3d(32, 32, 3))
    for wider, warnings in (
        spread("timm:resnet50", gpu="mi300x"),
        spread("timm:resnet50", gpu="rtx-3070"),
        spread(volume, gpu="rtx-4090", input="32x16x32x32"),
    ):
        assert wider > usual
        assert warnings


def test_a_step_that_does_not_fit_still_has_a_speed():
    speed = dryfit.speed("gpt2", gpu="t4", batch=256)
    assert (speed.fits, speed.step_seconds > 0) == (False, True)


def test_layer_times_add_up_to_the_kernels_of_a_step(config_file):
    options = {"gpu": "a100", "mode": "train", "seq": 256, "optimizer": "none"}
    profile, speed = dryfit.profile(config_file(LLAMA), **options), dryfit.speed(config_file(LLAMA), **options)
    assert profile.layers[0].seconds == pytest.approx(speed.step_seconds - speed.seconds_by_bound["host"])
    assert dryfit.profile(linear(2, 2), input="2").layers[0].seconds is None


def test_the_chrome_trace_lays_the_step_end_to_end(config_file, tmp_path):
    speed = dryfit.speed(config_file(LLAMA), gpu="a100", gpus=2, perfetto=tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    spans = {lane: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for lane, tid in lanes.items()}
    assert [span["name"] for span in spans["phase"]] == ["forward", "backward", "optimizer"]
    assert {span["name"] for span in spans["communication"]} == {"dryfit.all_reduce"}
    compute = spans["compute"]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in zip(compute, compute[1:], strict=False))  # noqa: RUF007
    assert compute[-1]["ts"] + compute[-1]["dur"] == pytest.approx(speed.step_seconds * 1e6)


def kernel_time(kernel, gpu):
    return time_kernels([kernel], Device(gpu), fitted_constants())[kernel]


def test_a_norm_first_copies_an_input_that_is_not_row_major():
    rows = TensorSpec.dense((64, 3136, 96), "float32")
    plain, permuted = (
        kernel_time(Kernel("aten.native_layer_norm", (spec,), ("input",), (rows,)), find_gpu("rtx-3090"))
        for spec in (rows, rows._replace(strides=(3136 * 96, 1, 3136)))
    )
    assert (plain.launches, permuted.launches) == (1, 2)
    assert permuted.seconds - plain.seconds > 2 * rows.nbytes / 936.2e9


def test_a_card_that_was_never_measured_is_timed_by_its_specification_alone():
    measured = find_gpu("l4")
    one, another = (measured.model_copy(update={"id": name}) for name in ("one", "another"))
    seconds = [product_seconds(gpu, 4096, 4096, 4096, "float32") for gpu in (one, another, measured)]
    assert seconds[0] == seconds[1] != seconds[2] == pytest.approx(seconds[0], rel=0.3)


@pytest.mark.parametrize(
    ("convolutions", "in_inference", "in_training"),  # as (outputs, groups), each from 128 channels
    [
        ([(128, 1), (128, 128)], True, True),
        ([(128, 1), (128, 32)], True, False),
        ([(128, 2)], False, False),
        ([(64, 1)], True, False),
    ],
)
def test_compiled_convolutions_get_inductors_layout(convolutions, in_inference, in_training):
    ops = []
    for outputs, groups in convolutions:
        shapes = ((8, 128, 16, 16), (outputs, 128 // groups, 3, 3), (8, outputs, 14, 14))
        image, weight, output = (TensorSpec.dense(shape, "float16") for shape in shapes)
        kernel = Kernel("aten.convolution", (image, weight), ("input", "weight"), (output,), {"groups": groups})
        ops.append(Op(kernel, "forward"))
    for is_training, expected in ((False, in_inference), (True, in_training)):
        assert {"channels_last" in op.kernel.arguments for op in with_chosen_layout(ops, is_training)} == {expected}


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_large_products_on_an_mi300x_stay_under_half_of_its_peak(mode):
    layer = torch.nn.Linear(8192, 8192, bias=False, device="meta", dtype=torch.bfloat16)
    rows = torch.empty(8192, 8192, device="meta", dtype=torch.bfloat16)
    assert dryfit.speed(layer, args=(rows,), mode=mode, gpu="mi300x").mfu < 0.5


def test_memory_bound_work_is_less_sure_on_memory_faster_than_any_that_was_measured():
    def on(gpu, layer):
        rows = torch.empty(16384, 8192, dtype=torch.bfloat16, device="meta")
        result = dryfit.speed(layer, args=(rows,), mode="infer", gpu=gpu)
        return result.step_seconds_high / result.step_seconds, any("this fast" in each for each in result.warnings)

    product = torch.nn.Linear(8192, 8192, dtype=torch.bfloat16, device="meta")
    cases = [("b200", torch.nn.SiLU()), ("b200", product), ("h100-sxm", torch.nn.SiLU())]
    (widest, *others), warned = zip(*(on(*case) for case in cases), strict=True)
    assert widest > 1.2 * max(others)
    assert warned == (True, False, False)
