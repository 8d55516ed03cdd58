"""What a real run must get right on any device, checked on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from small_models import MINI_MOE, Net, linear
from torch.optim.optimizer import register_optimizer_step_post_hook

import dryfit
from dryfit._commands.bench import distributed
from dryfit._commands.calibrate.local_gpu import local_gpu
from dryfit._runtime import devices
from dryfit._runtime.sweep import Sweep, Timer

QUICK = {"input": "4", "time_budget": 1e-3, "device": "cpu"}


def watched(look):
    """A linear layer that calls `look` with itself in each real forward."""

    def forward(net, x):
        if not x.is_meta:
            look(net)
        return net.layer(x)

    return Net(forward, layer=linear(4, 4))


def test_fp16_overflow_hides_no_optimizer_state_from_measured_memory():
    """At its first scale, the loss scaler overflows and skips the step, which then makes no state."""
    result = dryfit.memory(linear(64, 64), input="64", batch=512, precision="amp-fp16", measure=True, device="cpu")
    weight_bytes = 4 * 64 * 64
    inputs_bytes = 4 * 512 * 64
    assert result.measured.step_end_bytes[0] == pytest.approx(4 * weight_bytes + inputs_bytes, abs=64)


def test_fp16_overflow_skips_no_timed_step():
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        (run,) = dryfit.bench(linear(4, 4), batch=512, precision="amp-fp16", phase="step", **QUICK).runs
    assert len(steps) > len(run.seconds)


def test_the_rows_of_a_sweep_share_their_converted_weights():
    """On a GPU every weight is converted, and a copy for each row would fill the card."""
    places = set()
    model = watched(lambda net: places.add((net.layer.weight.dtype, net.layer.weight.data_ptr())))
    dryfit.bench(model, batch="1,2,3", precision="fp32,bf16", phase="step", **QUICK)
    assert sorted(str(dtype) for dtype, _ in places) == ["torch.bfloat16", "torch.float32"]
    assert (torch.float32, model.layer.weight.data_ptr()) not in places


def test_a_caller_who_set_tf32_by_backend_can_bench_and_keeps_it():
    matmul, seen = torch.backends.cuda.matmul, set()
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        dryfit.bench(watched(lambda _: seen.add(matmul.fp32_precision)), precision="fp32", **QUICK)
        assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_INVALID_VALUE", False),
    ],
)
def test_a_library_that_cannot_allocate_is_out_of_memory(message, expected):
    assert devices.is_out_of_memory(RuntimeError(message)) is expected


def test_a_gpu_that_is_listed_but_unusable_is_not_the_default(monkeypatch):
    """torch counts cards through NVML, which also answers when the driver is too old for its CUDA."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.find_device(None).type != "cuda"


def test_a_rank_that_runs_out_of_memory_alone_ends_the_sweep(monkeypatch):
    def nobody_comes(**_):
        raise torch.distributed.DistStoreError("wait timeout")

    def prepare():
        raise MemoryError

    monkeypatch.setattr(torch.distributed, "new_group", nobody_comes)
    sweep = Sweep(lambda: 0.0, 1, after_out_of_memory=distributed.require_all_ranks_out_of_memory)
    with pytest.raises(dryfit.DryfitError, match="Only some ranks ran out of memory"):
        sweep.run([Timer(prepare)])


@pytest.mark.parametrize(
    ("name", "hip", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", None, (80, 108, 1410, 312)),
        ("A new card", None, (94, 50, 2100, 8)),
        ("A new card", "7.0", (None, 50, 2100, 8)),
    ],
)
def test_a_gpu_is_described_from_the_table_or_else_from_its_properties(monkeypatch, name, hip, expected):
    found = SimpleNamespace(
        major=9, minor=4, multi_processor_count=50, clock_rate=2_100_000, L2_cache_size=2**22, total_memory=79 * 2**30
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "rand", lambda *shape, **options: torch.empty(shape, **options | {"device": "meta"}))
    machine = devices.machine_of(torch.device("cpu")).model_copy(update={"name": name})
    card = local_gpu(torch.device("cuda"), machine, lambda _: 2 * 4096**3 / 8e12)
    assert (card.capability, card.sms, card.boost_mhz, round(card.bf16_tflops)) == expected
    assert (card.id, card.usable_gib) == ("local", 79)


def test_a_real_run_of_a_mixture_reaches_every_expert_and_meets_no_special_token():
    import transformers

    config = transformers.AutoConfig.for_model(**MINI_MOE | {"pad_token_id": 7, "eos_token_id": [3, 9]})
    model, tokens, experts = transformers.AutoModelForCausalLM.from_config(config), set(), set()

    def note(seen, tensor):
        seen.update([] if tensor.is_meta else tensor.flatten().tolist())

    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: note(tokens, args[0]))
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: note(experts, args[1]))
    dryfit.bench(model, seq=256, batch=4, mode="infer", time_budget=1e-3, device="cpu")
    assert tokens == set(range(4, 64)) - {7, 9}
    assert experts == {0, 1, 2, 3}
