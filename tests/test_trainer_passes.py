"""Checks the loss kernels, the fused layers and the trainers' dtypes against arithmetic and real CPU runs."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from small_models import LLAMA, MINI_LLAMA, MINI_MOE, Net
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import dryfit
from dryfit._capture.fused.linear_cross_entropy import liger_chunk_tokens
from dryfit._capture.fused.norms import may_be_norm, norm_kind
from dryfit._ir.flops import matrix_flops
from dryfit._ir.verify import verify_trace
from dryfit._transform.program import as_stored
from dryfit._workload.mesh import resolved

TOKENS, CLASSES, WIDTH = 8192, 65536, MINI_LLAMA["hidden_size"]
WORDY = MINI_LLAMA | {"vocab_size": CLASSES, "max_position_embeddings": TOKENS}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    @cache
    def path_of(text):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(text)
        return str(path)

    @cache
    def trace_of(text, **options):
        return dryfit.trace(path_of(text), **{"precision": "bf16", "batch": 1, "seq": 64, "gpu": "a100"} | options)

    return lambda config, **options: trace_of(json.dumps(config), **options)


def alive_bytes(trace):
    """Yield each op with the bytes that the pass holds while it runs."""
    alive = 0
    for op in trace.ops:
        alive += sum(trace.storages[storage].nbytes for storage in op.allocates)
        yield op, alive
        alive -= sum(trace.storages[storage].nbytes for storage in op.frees)


def peak_bytes(trace):
    return max(alive for _, alive in alive_bytes(trace))


def kept_bytes(trace):
    return next(alive for op, alive in alive_bytes(trace) if op.phase == "backward")


def flops(trace):
    return sum(matrix_flops(op.kernel) or 0 for op in trace.ops)


def trained_dtypes(trace):
    return {parameter.spec.dtype for parameter in trace.parameters if parameter.spec.requires_grad}


# The bytes at the peak for each logit, and the products with the head's weight.
LOSSES = {
    "plain": ({}, 4 + 4 + 4, 3),
    "liger in place": ({"loss_kernel": "in-place"}, 2 + 4, 3),
    "with accelerate's copy": ({"loss_kernel": "in-place", "trainer": "transformers"}, 2 + 4 + 4, 3),
    "transformer engine": ({"loss_kernel": "in-place", "habit": "layers=megatron"}, 2, 3),
    "megatron": ({"habit": "layers=megatron"}, 2 + 4, 3),
    "compiled": ({"loss_kernel": "compiled"}, 2 + 2, 3),
    "axolotl": ({"loss_kernel": "chunked", "habit": "chunked_kind=upcast"}, 2 + 2, 3),
    "eighths": ({"loss_kernel": "chunked", "habit": "chunked_kind=sequence"}, (2 + 12) / 8, 3),
    "trl": ({"loss_kernel": "chunked", "habit": "chunked_kind=tiles"}, 2 / 4, 4),
    "cut": ({"loss_kernel": "fused-linear", "habit": "cut_cross_entropy=true"}, 2 / 32, 4),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_holds_and_computes_what_its_kernel_does(traced, name):
    options, bytes_per_logit, products = LOSSES[name]
    trace, logits = traced(WORDY, seq=TOKENS, **options), TOKENS * CLASSES
    assert peak_bytes(trace) / logits == pytest.approx(bytes_per_logit, abs=0.04)
    assert flops(trace) - flops(traced(WORDY, seq=TOKENS)) == (products - 3) * 2 * logits * WIDTH
    halved = as_stored(with_tensor_parallelism(trace))
    verify_trace(halved)
    assert peak_bytes(halved) / logits == pytest.approx(bytes_per_logit / 2, abs=0.04)


def with_tensor_parallelism(trace):
    return replace(trace, workload=resolved(trace.workload.replace(parallel="tensor=2")))


def test_ligers_loss_makes_the_heads_gradient_in_forward_unless_it_is_frozen(traced):
    capped = LLAMA | {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "num_hidden_layers": 1}

    def head_sized_in_forward(trace):
        made = (trace.storages[storage] for op in trace.ops if op.phase == "forward" for storage in op.allocates)
        return sum(storage.nbytes == 2 * 1024 * 256 for storage in made)

    capped |= {"head_dim": 16}
    full, adapted = (traced(capped, loss_kernel="fused-linear", lora=rank) for rank in (None, 2))
    assert (head_sized_in_forward(full), head_sized_in_forward(adapted)) == (1, 0)
    assert all(spec.shape[-2:] != (64, 1024) for op in full.ops for spec in op.kernel.outputs)
    assert flops(full) == flops(traced(capped))


def test_ligers_chunk_is_the_least_power_of_two_that_keeps_the_chunks_few():
    draw = random.Random(0)
    assert liger_chunk_tokens(4096, torch.empty(128256, 4096, device="meta")) == 128
    for _ in range(200):
        tokens, width, ratio = draw.randint(1, 10**5), draw.randint(1, 999), draw.randint(1, 64)
        least = next(2**power for power in range(20) if 2**power * ratio >= tokens)
        assert liger_chunk_tokens(tokens, torch.empty(ratio * width, width, device="meta")) == min(least, tokens)


def test_a_fused_loss_keeps_the_routers_loss_and_experts_are_fused(traced):
    options = {"loss_kernel": "fused-linear", "fused_kernels": True}
    balanced, plain = (traced(MINI_MOE | {"output_router_logits": is_on}, **options) for is_on in (True, False))

    def count(trace, name):
        return sum(op.kernel.name == name for op in trace.ops)

    assert count(balanced, "aten._softmax_backward_data") > count(plain, "aten._softmax_backward_data")
    assert count(plain, "dryfit.gated_activation_backward") == MINI_MOE["num_hidden_layers"]


def per_token_and_block(traced, **options):
    one, two = (kept_bytes(traced(LLAMA | {"num_hidden_layers": blocks}, **options)) for blocks in (1, 2))
    return (two - one) / 64


def test_a_fused_block_saves_only_what_its_products_and_kernels_read(traced):
    norms = 2 * (2 * 256 + 4 + 2 * 256)  # the input, its scale, and the output that the projections save
    attention = 2 * (256 + 128 + 128 + 256) + 4 * 8
    assert per_token_and_block(traced, fused_kernels=True) == pytest.approx(norms + attention + 3 * 2 * 704, abs=1)


def test_axolotls_adapters_share_one_dropout_and_make_the_mlps_product_again(traced):
    options = {"trainer": "axolotl", "lora": 1, "lora_targets": "all-linear", "lora_dropout": 0.1}
    norms, attention = 2 * (4 * 256 + 4), 2 * (256 + 128 + 128 + 256) + 4 * 8
    dropouts = 3 * (2 + 1) * 256  # before the queries, keys and values, the output, and the gate and up projections
    casts = 2 * (4 * 256 + 2 * (256 + 128) + 3 * (256 + 704)) / 64
    expected = norms + attention + dropouts + 2 * 2 * 704 + casts
    assert per_token_and_block(traced, **options) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (LlamaRMSNorm(8), "rms"),
        (GemmaRMSNorm(8), "rms"),
        (CohereLayerNorm(8), "layer"),
        (nn.LayerNorm(8), "layer"),
        (nn.GroupNorm(2, 8), None),
        (nn.BatchNorm1d(8), None),
        (nn.PReLU(8), None),
    ],
)
def test_norms_are_known_by_what_they_compute(module, kind):
    assert may_be_norm(module)
    assert norm_kind(module) == kind


def test_an_activation_that_gates_nothing_runs_plainly_and_the_option_is_reported():
    parts = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 8), "act": nn.SiLU()}
    model = Net(lambda self, x: self.c(1 - self.act(self.a(x)) / 2 + self.act(self.b(x)).sum()), **parts)
    options = {"args": (torch.ones(4, 8),), "gpu": "a100"}
    fused = dryfit.memory(model, fused_kernels=True, **options)
    assert any("--fused-kernels was ignored" in warning for warning in fused.warnings)
    assert fused.peak_allocated_bytes == dryfit.memory(model, **options).peak_allocated_bytes


def test_a_loss_kernel_is_refused_without_a_head():
    with pytest.raises(dryfit.DryfitError, match="Use --loss-kernel plain"):
        dryfit.trace(nn.Linear(8, 8), args=(torch.ones(4, 8),), loss_kernel="in-place")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"trainer": "trl"}, "float32"),
        ({"trainer": "trl", "quant": "nf4-double"}, "bfloat16"),
        ({"trainer": "transformers", "quant": "nf4-double"}, "float32"),
        ({"precision": "mixed-bf16"}, "bfloat16"),
    ],
)
def test_adapters_have_their_trainers_dtype(traced, options, dtype):
    assert trained_dtypes(traced(MINI_LLAMA, lora=2, **options)) == {dtype}


def test_preparing_for_kbit_training_upcasts_what_is_not_quantized(traced):
    trace = traced(MINI_LLAMA, lora=2, trainer="transformers", quant="nf4", habit="kbit_upcast=true")
    stored = as_stored(trace)
    sizes = {name: stored.storages[storage].nbytes / spec.numel for name, spec, storage in stored.parameters}
    assert (sizes["lm_head.weight"], sizes["model.layers.0.mlp.up_proj.weight"]) == (4, 4.5 / 8)


def test_trainers_autocast_and_dropout_keep_what_a_real_run_does(traced):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**MINI_LLAMA, attn_implementation="eager")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["up_proj"]))
    mlp, saved = model.train().model.layers[1].mlp, {}

    def remember(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor), torch.autocast("cpu"):
        output = mlp(torch.ones(1, 64, WIDTH, dtype=torch.bfloat16, requires_grad=True))
    weights = {weight.untyped_storage().data_ptr() for weight in mlp.parameters()}
    wider_mask = 3 * 64 * WIDTH  # the CPU's dropout keeps fp32 noise, and CUDA's a byte
    real = sum(nbytes for address, nbytes in saved.items() if address not in weights) - wider_mask

    trace = traced(MINI_LLAMA, trainer="transformers", lora=2, lora_targets="up_proj", lora_dropout=0.1)
    ops = (op for op in trace.ops if op.phase == "forward" and "layers.1.mlp" in trace.module_name(op))
    made = (trace.storages[storage] for op in ops for storage in op.allocates)
    assert output.requires_grad
    assert sum(storage.nbytes for storage in made if storage.role == "activation") == real


def test_experts_are_quantized_only_by_habit(traced):
    def expert_bits(*habit):
        options = {"lora": 2, "lora_targets": "q_proj", "quant": "nf4", "habit": habit}
        stored = as_stored(traced(MINI_MOE, **options))
        return {
            8 * stored.storages[at].nbytes / spec.numel for name, spec, at in stored.parameters if "experts" in name
        }

    assert (expert_bits(), expert_bits("quantized_experts=true")) == ({16}, {4.5})


def test_a_sliding_window_costs_flash_attention_no_memory(traced):
    mistral = LLAMA | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "num_hidden_layers": 1}

    def kept(window, *habit):
        return kept_bytes(traced(mistral | {"sliding_window": window}, trainer="transformers", habit=habit))

    assert kept(16, "varlen_attention=true") == kept(None) < kept(16)


def test_llamafactory_trains_all_weights_in_fp32(traced):
    assert trained_dtypes(traced(MINI_LLAMA | {"dtype": "bfloat16"}, trainer="llamafactory", precision=None)) == {
        "float32"
    }
