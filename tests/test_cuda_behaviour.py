"""The trace has CUDA's kernels and dtypes, and a real run's lifetimes."""

import importlib
import re
from collections import Counter

import pytest
import torch
import transformers
from small_models import LLAMA, MIXTRAL, Net, blocks, linear, op_names
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dryfit
from dryfit._capture import autocast, torch_private


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        name = torch_private.op_name(func)
        if isinstance(first, torch.Tensor) and not func.is_view and name != "aten._unsafe_view":
            self.seen[name, tuple(first.shape), str(first.dtype).removeprefix("torch.")] += 1
        return result


def mixed_bag(x, weight):
    hidden = functional.linear(functional.linear(x, weight), weight)  # the weight is cast once
    hidden = functional.layer_norm(hidden, (16,)) + hidden.exp().sum(-1, keepdim=True)
    scores = functional.dropout(torch.einsum("ad,bd->ab", hidden, hidden), 0.25)
    mixed = torch.addcmul(scores, scores, scores.softmax(-1)) + scores.log_softmax(0, dtype=torch.float32) ** 2
    return functional.cross_entropy(mixed @ hidden, torch.zeros(4, dtype=torch.int64, device=x.device))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need torch's CUDA build")
@pytest.mark.parametrize("precision", ["amp-fp16", "amp-bf16"])
def test_autocast_and_fused_kernels_equal_those_of_a_fake_cuda_forward(precision):
    previous = torch.get_autocast_dtype("cuda")
    with FakeTensorMode():
        x, weight = torch.empty(4, 16, device="cuda"), torch.empty(16, 16, device="cuda", requires_grad=True)
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.float16 if precision == "amp-fp16" else torch.bfloat16)
        try:
            with torch.no_grad(), Spy() as spy:
                mixed_bag(x, weight)
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", previous)
            torch.clear_autocast_cache()
    model = Net(lambda m, x: mixed_bag(x, m.weight), weight=nn.Parameter(torch.ones(16, 16)))
    ops = [op.kernel for op in dryfit.trace(model, args=(torch.ones(4, 16),), mode="infer", precision=precision).ops]
    assert (
        Counter((k.name, k.outputs[0].shape, k.outputs[0].dtype) for k in ops if k.trait not in ("view", "marker"))
        == spy.seen
    )


def test_every_op_that_cuda_autocasts_has_a_policy():
    tables = (autocast.LOWER_PRECISION, autocast.FLOAT32, autocast.FLOAT32_RESULT, autocast.WIDEST)
    ours = {f"aten::{name}" for table in tables for name in table.split()}
    torchs = {name for name in torch_private.ops_with_cuda_autocast() if name.startswith("aten::")}
    if torch.__version__ < "2.14":  # it still has overloads for named tensors, and lacks two policies
        torchs = {name for name in torchs if not re.search("[Dd]imname|names_", name)}
        torchs |= {"aten::rms_norm", "aten::linalg_matrix_sqrth"}
    # The RNN is cast where its kernel is chosen, and autocast refuses binary_cross_entropy.
    assert torchs ^ ours == {"aten::_cudnn_rnn", "aten::binary_cross_entropy"}


def product_dtypes(trace, phase):
    return [op.kernel.outputs[0].dtype for op in trace.ops if op.kernel.name == "aten.mm" and op.phase == phase]


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_reaches_a_models_own_blocks_and_a_checkpoints_recomputation(reentrant):
    def block(m, x):
        with torch.autocast(x.device.type, enabled=False):
            x = m.exact(x.float())
        return m.fast(x).sin()

    model = Net(lambda m, x: checkpoint(block, m, x, use_reentrant=reentrant), exact=linear(4, 4), fast=linear(4, 4))
    trace = dryfit.trace(model, args=(torch.ones(2, 4, requires_grad=True),), precision="amp-bf16")
    assert product_dtypes(trace, "forward") == product_dtypes(trace, "recompute") == ["float32", "bfloat16"]
    assert not torch.is_autocast_enabled("cuda")


def test_a_model_that_names_cuda_runs():
    def forward(m, x):
        with torch.autocast("cuda", torch.float16):
            return m.fc(x.cuda() + torch.ones(4, device="cuda:0").to("cuda"))

    trace = dryfit.trace(Net(forward, fc=linear(4, 4)), args=(torch.ones(2, 4),))
    assert product_dtypes(trace, "forward") == ["float16"]


@pytest.mark.parametrize(
    ("gpu", "precision", "head_size", "options", "backend"),
    [
        ("a100", "bf16", 64, {}, "flash"),
        ("a100", "fp32", 64, {}, "efficient"),
        ("a100", "bf16", 64, {"masked": True}, "efficient"),
        ("a100", "bf16", 20, {}, "flash"),
        ("a100", "fp32", 18, {}, None),
        ("t4", "fp16", 64, {}, "efficient"),
        ("h100", "bf16", 64, {"masked": True}, "cudnn"),
        ("h100", "bf16", 64, {"dropout_p": 0.1}, "flash"),
        ("rtx-4090", "fp16", 208, {}, "efficient"),
        ("a100", "fp16", 208, {}, "flash"),
    ],
)
def test_attention_picks_the_cards_kernel(gpu, precision, head_size, options, backend):
    def attend(m, x):
        mask = torch.ones(5, 5, dtype=torch.bool, device=x.device) if options.get("masked") else None
        return functional.scaled_dot_product_attention(m.fc(x), x, x, mask, options.get("dropout_p", 0.0))

    model = Net(attend, fc=linear(head_size, head_size))
    trace = dryfit.trace(model, args=(torch.ones(1, 2, 5, head_size),), gpu=gpu, precision=precision)
    expected = [f"aten._scaled_dot_product_{backend}_attention{end}" for end in ("", "_backward") if backend]
    assert [name for name in op_names(trace) if "attention" in name] == expected


@pytest.mark.parametrize(("release", "is_fused"), [("2.13.1", False), ("2.14.0", True)])
def test_grouped_queries_in_fp32_are_fused_from_torch_2_14(monkeypatch, release, is_fused):
    def attend(m, x):
        return functional.scaled_dot_product_attention(m.fc(x), x[:, :1], x[:, :1], enable_gqa=True)

    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release))
    trace = dryfit.trace(Net(attend, fc=linear(8, 8)), args=(torch.ones(1, 2, 5, 8),), mode="infer")
    assert ("aten._scaled_dot_product_efficient_attention" in op_names(trace)) == is_fused


@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (nn.MultiheadAttention(16, 2), (3, 2, 16), "aten._scaled_dot_product_efficient_attention"),
        (nn.RMSNorm(16), (3, 16), "aten._fused_rms_norm"),
        (nn.BatchNorm2d(16), (2, 16, 3, 3), "aten.cudnn_batch_norm"),
        (nn.GRU(16, 8, 2), (5, 2, 16), "aten._cudnn_rnn"),
        (nn.LSTM(16, 8, proj_size=4, batch_first=True), (5, 2, 16), "aten._cudnn_rnn"),
        (nn.GRUCell(16, 8), (2, 16), "aten._thnn_fused_gru_cell"),
        (nn.Sequential(linear(16, 16), nn.Dropout()), (2, 16), "aten.native_dropout"),
        (nn.Sequential(linear(16, 16), nn.SiLU()), (2, 16), "aten.silu"),
    ],
)
def test_layers_are_one_kernel_each_way(layer, shape, kernel):
    is_attention = isinstance(layer, nn.MultiheadAttention)
    args, kwargs = (torch.ones(shape),) * (3 if is_attention else 1), {"need_weights": False} if is_attention else {}
    names = op_names(dryfit.trace(layer, args=args, kwargs=kwargs))
    assert (names.count(kernel), names.count(f"{kernel}_backward")) == (1, 1)


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions_keep_the_layout_of_a_real_run(channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    image = torch.ones(2, 3, 10, 10)
    trace = dryfit.trace(model, args=(image,), channels_last=channels_last)
    last = [op.kernel for op in trace.ops if op.kernel.name == "aten.convolution"][-1]
    assert last.outputs[0].strides == model.to(memory_format=layout)(image.to(memory_format=layout)).stride()


def test_experts_are_batched_only_for_few_tokens_without_gradients(config_file):
    def groups(**options):
        return "aten._grouped_mm" in op_names(dryfit.trace(config_file(MIXTRAL), precision="bf16", **options))

    assert (groups(mode="infer", seq=1), groups(mode="train", seq=1), groups(mode="infer", seq=512, batch=16)) == (
        False,
        True,
        True,
    )


def real_peak_bytes(run):
    """From the CPU allocator's own record, with no dispatch mode watching."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def traced_peak_bytes(trace):
    held = peak = 0
    for op in trace.ops:
        held += sum(trace.storages[storage].nbytes for storage in op.allocates)
        peak = max(peak, held)
        held -= sum(trace.storages[storage].nbytes for storage in op.frees)
    return peak


@pytest.mark.parametrize("seq", [4, 256])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lifetimes_equal_a_real_run_of_llama(checkpointing, seq):
    config = transformers.LlamaConfig(**LLAMA, attn_implementation="eager", tie_word_embeddings=True)
    model, tokens = transformers.LlamaForCausalLM(config), torch.full((2, seq), 5)
    trace = dryfit.trace(model, kwargs={"input_ids": tokens, "labels": tokens}, checkpointing=checkpointing)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    real = real_peak_bytes(lambda: model(tokens, labels=tokens).loss.backward())
    assert traced_peak_bytes(trace) == pytest.approx(real, rel=0.005)


@pytest.mark.parametrize("body", [blocks(1), Net(lambda m, x: x @ m.weight, weight=nn.Parameter(torch.ones(256, 256)))])
def test_gradients_of_a_reused_weight_are_summed_as_in_a_real_run(body):
    """Autograd adds in place, unless the first gradient is a view, as a Linear's transposed one is."""
    model, x = Net(lambda m, x: m.body(m.body(m.body(x))), body=body), torch.ones(2, 256)
    traced = traced_peak_bytes(dryfit.trace(model, args=(x,)))
    assert traced == pytest.approx(real_peak_bytes(lambda: model(x).sum().backward()), rel=0.005)


def test_an_import_during_the_first_trace_keeps_no_tensor_alive(tmp_path, monkeypatch):
    """torch imports its compiler at some ops' first call, and torch.fx.wrap then leaves a frame that holds itself."""
    (tmp_path / "keeps_its_frame.py").write_text("import sys\ndef wrap():\n    frame = sys._getframe()\nwrap()")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(m, x):
        hidden = m.body(x)
        importlib.import_module("keeps_its_frame")
        return hidden.sum()

    model, x = Net(forward, body=blocks(1)), torch.ones(512, 256)
    first, second = (dryfit.trace(model, args=(x,)) for _ in range(2))
    assert [op.frees for op in first.ops] == [op.frees for op in second.ops]


def test_a_constructor_may_ask_about_autocast_as_it_runs_a_layer(monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(timm.layers.fast_norm, "_USE_FAST_NORM", True)  # its norms then ask, and stay in 16 bits
    trace = dryfit.trace("timm:vit_tiny_r_s16_p8_224", mode="infer", precision="amp-fp16", no_cache=True)
    assert {op.kernel.inputs[0].dtype for op in trace.ops if op.kernel.name == "aten.native_group_norm"} == {"float16"}


def test_a_group_norm_copies_a_channels_last_input():
    """CUDA's kernel reads only channels-first."""
    first, last = (
        dryfit.memory(nn.GroupNorm(4, 64), input="64x64x64", batch=8, mode="infer", channels_last=is_last)
        for is_last in (False, True)
    )
    assert last.peak_allocated_bytes - first.peak_allocated_bytes == 8 * 64**3 * 4
