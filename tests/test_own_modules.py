"""Users' own modules and factories: their inputs, their losses, and their questions about the device."""

import sys
import textwrap
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from small_models import Net
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import dryfit


@pytest.fixture
def factory(tmp_path):
    def write(code, name="model.py"):
        (tmp_path / name).write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(code))
        return f"{tmp_path / name}:build"

    return write


def two_paths(is_on_gpu):
    choose = lambda self, x: self.wide(x) if is_on_gpu(self, x) else self.narrow(x)  # noqa: E731
    return Net(choose, wide=nn.Linear(16, 64), narrow=nn.Linear(16, 4))


WIDE, NARROW, ROWS = 2 * 2 * 16 * 64, 2 * 2 * 16 * 4, (torch.randn(2, 16),)


def with_streams(_, x):
    stream, event = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(x.device), torch.cuda.stream(stream):
        x.record_stream(stream)
        event.record()
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize()
    return True


@pytest.mark.parametrize(
    "question",
    [
        lambda _, x: x.is_cuda,
        lambda _, x: x.device.type == "cuda",
        lambda _, x: "cuda" in str(x.device),
        lambda _, x: x.get_device() >= 0,
        lambda _, x: x.type(x.type()).type() == "torch.cuda.FloatTensor",
        lambda self, x: (
            next(self.parameters()).device == x.device == torch.zeros(1, device=x.device).to(x.device).device
        ),
        lambda _, x: torch.cuda.is_available() and torch.cuda.device_count() > 0,
        lambda _, x: torch.accelerator.current_accelerator().type == "cuda",
        lambda _, x: not torch.zeros(1).is_cuda,
        with_streams,
    ],
)
def test_a_module_that_asks_where_it_is_takes_the_gpus_path(question):
    was_available, stream_class = torch.cuda.is_available(), torch.cuda.Stream
    assert dryfit.profile(two_paths(question), args=ROWS).forward_flops == WIDE
    assert (torch.cuda.is_available(), torch.cuda.Stream) == (was_available, stream_class)


def test_a_module_that_asks_which_gpu_hears_of_the_chosen_one():
    model = two_paths(lambda _, x: torch.cuda.get_device_capability(x.device) >= (8, 9))
    flops = {gpu: dryfit.profile(model, args=ROWS, gpu=gpu).forward_flops for gpu in ("l4", "rtx-3090", "h100-sxm")}
    assert flops == {"l4": WIDE, "rtx-3090": NARROW, "h100-sxm": WIDE}
    with pytest.raises(dryfit.DryfitError, match="other kernels"):
        dryfit.memory(dryfit.trace(model, args=ROWS, gpu="h100-sxm"), gpu="t4")


def test_a_cuda_path_that_cannot_run_gives_way_with_a_warning():
    result = dryfit.profile(two_paths(lambda _, x: x.is_cuda and __import__("absent_kernels")), args=ROWS)
    assert result.forward_flops == NARROW
    assert any("CUDA path" in warning and "absent_kernels" in warning for warning in result.warnings)


def test_a_factorys_files_hear_of_the_gpu_and_do_not_keep_it(factory):
    factory("DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'", "own_settings.py")
    code = """
        from own_settings import DEVICE
        def build():
            return nn.Linear(16, 64 if DEVICE == "cuda" else 4).to(DEVICE), torch.randn(2, 16, device=DEVICE)
    """
    assert dryfit.profile(factory(code)).forward_flops == WIDE
    assert "own_settings" not in sys.modules


@pytest.mark.parametrize("lengths", [[5, 3, 2], [2, 5, 3]])
def test_a_packed_sequence_costs_only_its_real_steps(lengths):
    packed = pack_padded_sequence(torch.randn(5, 3, 8), lengths, enforce_sorted=lengths[0] == 5)
    model = Net(lambda self, words: pad_packed_sequence(self.rnn(words)[0])[0], rnn=nn.LSTM(8, 16))
    step_flops = 2 * 4 * 16 * (8 + 16)
    result = dryfit.profile(model, args=packed, mode="train")
    assert (result.workload.batch, result.forward_flops) == (3, 10 * step_flops)
    assert dryfit.profile(model, args=(packed,), batch=6).forward_flops == 20 * step_flops


def test_a_graphs_edges_and_their_features_grow_with_its_nodes():
    def messages(self, nodes, edges, weights):
        return torch.zeros_like(nodes).index_add(0, edges[1], self.message(nodes[edges[0]]) * weights)

    graph = (torch.randn(10, 16), torch.arange(80).view(2, 40) % 10, torch.randn(40, 1))
    result = dryfit.profile(Net(messages, message=nn.Linear(16, 16)), args=graph, batch=20)
    assert result.forward_flops == 2 * 80 * 16 * 16


@pytest.mark.parametrize(
    ("function", "args", "flops"),
    [
        (lambda self, x, adjacency: adjacency @ x, (torch.randn(4, 8), torch.randn(4, 4)), 2 * 12 * 12 * 8),
        (lambda self, x, mask: x @ x.mT + mask, (torch.randn(4, 4, 8), torch.randn(4, 4)), 2 * 12 * 4 * 4 * 8),
        (lambda self, x, state: self.rnn(x, state), (torch.randn(4, 5, 8), torch.randn(1, 4, 8)), 2 * 60 * 3 * 128),
        (
            lambda self, x, labels: F.cross_entropy((x @ x.mT).flatten(0, 1), labels),
            (torch.randn(4, 5, 8), torch.zeros(20, dtype=torch.long)),
            2 * 12 * 5 * 5 * 8,
        ),
    ],
)
def test_sizes_that_depend_on_the_batch_follow_it(function, args, flops):
    model = Net(function, rnn=nn.GRU(8, 8, batch_first=True))
    assert dryfit.profile(model, args=args, batch=12).forward_flops == flops


def test_an_input_that_may_follow_the_batch_and_is_not_resized_is_named():
    model = Net(lambda self, nodes, sources: self.message(nodes[sources]), message=nn.Linear(16, 16))
    args = (torch.randn(10, 16), torch.arange(43) % 10)
    assert any("43 have no batch axis" in warning for warning in dryfit.profile(model, args=args, batch=20).warnings)
    assert any("43" in w for w in dryfit.memory(model, args=args, gpu="t4", find_max_batch=True).warnings)


Output = namedtuple("Output", "logits main_loss")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, loss: (logits, loss),
        lambda logits, loss: [loss, logits, (logits.argmax(1) == 0).float().mean()],
        lambda logits, loss: {"logits": logits, "losses": {"total": loss}},
        lambda logits, loss: Output(logits, loss),
    ],
)
def test_a_loss_among_the_outputs_is_what_is_trained_on(wrap):
    def classify(self, x, labels):
        logits = self.head(x)
        return wrap(logits, F.cross_entropy(logits, labels))

    def scalar(output):
        return next(leaf for leaf in torch.utils._pytree.tree_leaves(output) if leaf.requires_grad and not leaf.dim())

    model, args = Net(classify, head=nn.Linear(64, 4096)), (torch.randn(512, 64), torch.zeros(512, dtype=torch.long))
    found, told = (dryfit.memory(model, args=args, precision="amp-bf16", loss=loss) for loss in (None, scalar))
    assert found.peak_allocated_bytes == told.peak_allocated_bytes


def test_a_penalty_among_the_outputs_does_not_leave_the_rest_untrained():
    def autoencode(self, x):
        code = self.encoder(x)
        return self.decoder(code), code.square().mean()

    result = dryfit.profile(
        Net(autoencode, encoder=nn.Linear(16, 4), decoder=nn.Linear(4, 16)), args=ROWS, mode="train"
    )
    assert result.backward_flops == 3 * NARROW


LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 4096,
}


@pytest.mark.parametrize("inputs", ["", ", (torch.ones(2, 64, dtype=torch.long),)"])
def test_a_factorys_transformers_model_is_trained_on_its_own_loss(factory, config_file, inputs):
    code = f"""
        import transformers
        def build(**sizes):
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)){inputs}
    """
    call = f"{factory(code)}({', '.join(f'{name}={size}' for name, size in LLAMA.items())})"
    built, named = (
        dryfit.memory(model, batch=2, seq=64) for model in (call, config_file(LLAMA | {"model_type": "llama"}))
    )
    assert built.peak_allocated_bytes == pytest.approx(named.peak_allocated_bytes, abs=2048)


def test_a_factory_takes_literal_arguments(factory, cli):
    build = factory("def build(width, kind, bias=True): return getattr(nn, kind.strip(':'))(16, width, bias)")
    for call in ("(64, Linear, bias=false)", " (64, kind=':Linear', bias=False)"):
        assert dryfit.profile(build + call, input="16").params == 16 * 64
    for call, message in (
        ("", "missing a required argument: 'width'"),
        ("(print(1))", "cannot be read"),
        ("(6", "cannot"),
    ):
        result = cli("profile", build + call, "--input", "16")
        assert result.exit_code == 2
        assert message in " ".join(result.output.split())


def attention(function, **parts):
    def attend(self, x):
        return function(self, *self.qkv(x).view(len(x), -1, 3, 2, 32).permute(2, 0, 3, 1, 4))

    return Net(attend, qkv=nn.Linear(64, 192, bias=False), **parts)


def causal(batch, head, query, key):
    return query >= key


def test_flex_attention_holds_its_scores_unless_it_is_compiled():
    compiled, args = torch.compile(flex_attention), (torch.randn(1, 2048, 64),)
    models = [
        attention(lambda _, *qkv, f=f: f(*qkv)) for f in (flex_attention, compiled, F.scaled_dot_product_attention)
    ]
    assert len({dryfit.profile(model, args=args).forward_flops for model in models}) == 1
    eager, fused, sdpa = (dryfit.memory(model, args=args, precision="bf16").peak_allocated_bytes for model in models)
    assert fused == pytest.approx(sdpa, rel=0.01)
    assert eager > sdpa + 2 * (2 * 2048 * 2048 * 4)
    assert dryfit.memory(torch.compile(models[0]), args=args, precision="bf16").peak_allocated_bytes == fused


@pytest.mark.parametrize("flex", [flex_attention, torch.compile(flex_attention)])
def test_flex_attention_trains_a_bias_under_a_mask_made_in_forward(flex):
    def attend(self, query, key, value):
        documents = (torch.arange(256, device=query.device) // 100).expand(2, -1)
        mask = create_block_mask(lambda b, h, q, k: documents[b][q] == documents[b, k], 2, None, 256, 256, query.device)
        return flex(query, key, value, lambda score, b, h, q, k: score + self.bias[h, q - k], mask)

    model = attention(attend, bias=nn.Parameter(torch.zeros(2, 256)))
    result = dryfit.memory(model, args=(torch.randn(2, 256, 64),), precision="amp-bf16")
    assert max(point.contents.gradients for point in result.timeline) == 4 * (64 * 192 + 2 * 256)


def test_the_blocks_that_a_mask_skips_take_no_time():
    flex, x = torch.compile(flex_attention), torch.randn(16, 2048, 64)

    def seconds(mask):
        model = Net(
            lambda self, x, mask: self.attention(x),
            attention=attention(lambda self, *qkv: flex(*qkv, None, self.mask), mask=mask),
        )
        result = dryfit.profile(model, args=(x, None), gpu="t4", precision="fp16")
        return next(operator.seconds for operator in result.operators if operator.kind == "attention")

    assert 0.45 < seconds(create_block_mask(causal, None, None, 2048, 2048, "cpu")) / seconds(None) < 0.7


def test_packed_attention_counts_each_sequence_apart():
    varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn

    def attend(self, x, ends):
        return varlen_attn(*self.qkv(x).view(-1, 3, 2, 32).unbind(1), ends, ends, 70, 70)

    args = (torch.randn(100, 64), torch.tensor([0, 30, 100], dtype=torch.int32))
    result = dryfit.profile(Net(attend, qkv=nn.Linear(64, 192)), args=args, mode="train", precision="bf16")
    assert result.forward_flops == 2 * 100 * 64 * 192 + 2 * 2 * 64 * (30**2 + 70**2)
    assert not result.uncounted_ops


def test_weights_are_broken_down_by_submodule_and_by_whether_they_are_trained():
    model = Net(lambda self, x: self.head(self.body(x)), body=nn.Linear(16, 64), head=nn.Linear(64, 4))
    model.body.weight.requires_grad_(False)
    parts = [tuple(part.model_dump().values()) for part in dryfit.memory(model, args=ROWS).weights_by_module]
    assert parts == [("body", 4 * 64, 4 * 16 * 64), ("head", 4 * 65 * 4, 0)]


@pytest.mark.parametrize("options", [{"parallel": "fsdp=4"}, {"parallel": "fsdp=4", "precision": "amp-bf16"}, {}])
def test_the_largest_weights_and_their_copies_have_names(config_file, options):
    result = dryfit.memory(config_file(LLAMA | {"model_type": "llama"}), seq=4, **options)
    assert all(tensor.module for tensor in result.largest_tensors if tensor.bytes >= 4096 * 32)
    assert any(tensor.module.startswith("lm_head") for tensor in result.largest_tensors)
    parts = {part.module: part.trained_bytes for part in result.weights_by_module}
    assert list(parts) == ["model.embed_tokens", "model.layers", "model.norm", "lm_head"]
    assert parts["lm_head"] == 4 * 4096 * 32 // result.workload.gpus


def test_a_pretrained_model_inside_a_wrapper_is_put_in_training_mode(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32)

    def activations(inner):
        wrapper = Net(lambda self, ids: self.inner(ids).last_hidden_state, inner=inner)
        result = dryfit.memory(wrapper, args=(torch.ones(8, 64, dtype=torch.long),))
        return max(point.contents.activations for point in result.timeline)

    transformers.GPT2Model(config).save_pretrained(tmp_path)
    loaded = transformers.GPT2Model.from_pretrained(tmp_path)
    assert activations(loaded) == activations(transformers.GPT2Model(config))  # with dropout's masks
    assert not loaded.training
