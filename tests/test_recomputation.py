"""Selective and every-N recomputation, torch.compile's memory and fp8, against torch itself and arithmetic."""

import json
import random
from collections import Counter
from functools import cache, partial
from itertools import combinations

import pytest
import torch
from small_models import GPT2, MINI_LLAMA, MINI_MOE, TINY_LLAMA, from_config, meta_blocks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import dryfit
from dryfit._base.errors import WorkloadError
from dryfit._ir.equivalence import first_difference
from dryfit._ir.flops import matrix_flops
from dryfit._ir.folding import repeats_of, unfolded
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import BACKWARD_PHASES
from dryfit._ir.verify import verify_trace
from dryfit._predict.session import ModelSession
from dryfit._transform.compiling.min_cut import cheapest_to_save
from dryfit._transform.program import as_stored

WIDTH, INNER, KEYS, HEADS, TOKENS = 128, 192, 64, 8, 32
LLAMA = TINY_LLAMA | {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 3, "use_cache": False}
MODELS = {"llama": LLAMA, "deep": LLAMA | {"num_hidden_layers": 12}, "gpt2": GPT2 | {"resid_pdrop": 0.1}}
MODELS["moe"] = MINI_MOE | {"num_hidden_layers": 3, "moe_intermediate_size": 16}
ROW_SUMS = 4 * HEADS  # attention's, in fp32


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    """Return a function that gives one rank's pass, verified."""
    folder = tmp_path_factory.mktemp("models")

    @cache
    def session(model, habit):
        (path := folder / f"{model}.json").write_text(json.dumps(MODELS[model]))
        options = {"seq": TOKENS, "batch": 1, "precision": "bf16", "gpu": "b200", "habit": habit}
        return ModelSession(str(path), None, None, None, options)

    def one_pass(model="llama", *habit, folded=False, **options):
        own = session(model, habit)
        stored = as_stored(own.trace(own.workload.replace(**options), folded=folded))
        verify_trace(stored)
        return stored

    return one_pass


def kept_per_token(trace, block=1):
    """Return what a block makes and leaves for backward. Its output stands for its input."""
    alive = set()
    for op in trace.ops:
        if op.phase in BACKWARD_PHASES:
            break
        alive.update(op.allocates if f".{block}." in f"{trace.module_name(op)}." else ())
        alive.difference_update(op.frees)
    return sum(trace.storages[storage].nbytes for storage in alive) // TOKENS


def recomputed(trace, kind):
    return [op for op in trace.ops if op.phase == "recompute" and kind_of(op.kernel) == kind]


@pytest.mark.parametrize(
    ("policy", "values"),
    [
        ("attention", 2 * WIDTH),  # the input and attention
        ("alternate-products", 4 * WIDTH + KEYS + INNER),  # also queries, values, the gate and the down projection
        ("products", 5 * WIDTH + 2 * KEYS + 2 * INNER),
    ],
)
def test_a_policy_keeps_the_outputs_that_it_names(passes, policy, values):
    trace = passes("llama", f"selective_policy={policy}", recompute="selective")
    assert kept_per_token(trace) == 2 * values + ROW_SUMS
    assert not recomputed(trace, "attention")


def test_the_products_that_run_are_those_of_torchs_selective_checkpoint(passes):
    def policy(seen, context, op, *args, **kwargs):
        seen[context.is_recompute] += op is torch.ops.aten.mm.default
        is_kept = op is torch.ops.aten.mm.default and seen[context.is_recompute] % 2
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            real.update([tuple(result.shape)] if op is torch.ops.aten.mm.default else [])
            return result

    real, model, tokens = Counter(), from_config(LLAMA).train(), torch.zeros(1, TOKENS, dtype=torch.int64)
    contexts = {"context_fn": lambda: create_selective_checkpoint_contexts(partial(policy, Counter()))}
    model.gradient_checkpointing_enable({"use_reentrant": False, **contexts})
    with Products():
        model(input_ids=tokens, labels=tokens).loss.backward()
    trace = passes("llama", "selective_policy=alternate-products", recompute="selective")
    assert Counter(op.kernel.outputs[0].shape for op in trace.ops if op.kernel.name == "aten.mm") == real


def test_routers_and_experts_are_recomputed_under_torchtitans_policy(passes):
    trace = passes("moe", "selective_policy=alternate-products", recompute="selective")
    names = {trace.module_name(op).rpartition(".")[2] for op in recomputed(trace, "matmul")}
    assert names == {"k_proj", "o_proj", "gate", "experts"}


def test_a_policy_with_nothing_to_keep_says_so(passes):
    trace = passes("llama", "selective_policy=attention", recompute="selective", attention="eager")
    assert "no fused attention to keep" in trace.warnings[-1]


@pytest.mark.parametrize(
    ("modules", "dropped"),
    [
        ("core_attn", ROW_SUMS),
        ("mlp", 2 * 4 * INNER),  # the gate, its activation, the up projection and their product
        ("layernorm", 2 * (4 * WIDTH + 2 * WIDTH + 2 * WIDTH + 4) - 2 * 2 * WIDTH),  # only their inputs stay
    ],
)
def test_megatron_drops_what_its_modules_saved(passes, modules, dropped):
    habits = ("selective_policy=modules", f"recompute_modules={modules}")
    assert kept_per_token(passes()) - kept_per_token(passes("llama", *habits, recompute="selective")) == dropped


def test_core_attention_drops_the_scores_and_a_missing_module_is_named(passes):
    habits = ("selective_policy=modules", "recompute_modules=core_attn,moe")
    trace = passes("llama", *habits, recompute="selective", attention="eager")
    assert kept_per_token(passes(attention="eager")) - kept_per_token(trace) == (4 + 2) * HEADS * TOKENS
    assert "has no moe" in trace.warnings[-1]


def test_every_second_block_is_recomputed_and_still_folds(passes):
    whole, folded = (
        passes(
            "deep", "recomputed_block=last", "compile_scope=blocks", recompute="every=2", compile=True, folded=folded
        )
        for folded in (False, True)
    )
    blocks = [int(whole.module_name(op).split(".")[2]) for op in recomputed(whole, "attention")]
    assert sorted(blocks) == list(range(1, 12, 2))
    assert repeats_of(folded)
    assert first_difference(unfolded(folded), whole) is None


def test_every_nth_block_of_any_model_is_recomputed():
    trace = dryfit.trace(meta_blocks(4, 8), input="8", recompute="every=3")
    assert {trace.module_name(op)[0] for op in recomputed(trace, "matmul")} == {"0", "3"}
    with pytest.raises(WorkloadError, match="--recompute none"):
        dryfit.trace(nn.Linear(2, 2), input="2", recompute="every=3")


def test_a_compiled_llama_saves_each_tensor_once_and_in_16_bits(passes):
    # Both norms' inputs and outputs, queries and attention; keys and values; the gate, up, and their product.
    assert kept_per_token(passes(compile=True)) == 2 * (6 * WIDTH + 2 * KEYS + 3 * INNER) + ROW_SUMS + 2 * 4


def test_compiling_a_selective_block_drops_the_output_that_nothing_reads(passes):
    eager, compiled = (
        passes(
            "llama",
            "selective_policy=alternate-products",
            "compile_scope=blocks",
            recompute="selective",
            compile=compile,
        )
        for compile in (False, True)
    )
    assert kept_per_token(eager) - kept_per_token(compiled) == 2 * WIDTH
    assert len(recomputed(eager, "matmul")) == len(recomputed(compiled, "matmul"))


def test_the_loss_is_compiled_only_with_the_whole_model(passes):
    def log_softmax_bytes(trace):
        return {trace.storages[op.writes[0]].nbytes for op in trace.ops if op.kernel.name == "aten._log_softmax"}

    assert log_softmax_bytes(passes(compile=True)) == {0}
    assert log_softmax_bytes(passes("llama", "compile_scope=blocks", compile=True)) == {4 * TOKENS * 96}


def test_one_graph_holds_a_second_set_of_gradients_while_it_accumulates():
    trace = dryfit.trace(meta_blocks(8, 2048), input="2048", optimizer="none")
    eager, whole = (dryfit.memory(trace, accumulate=2, compile=on).peak_allocated_bytes for on in (False, True))
    matrix_bytes = 4 * 2048 * 8192
    assert whole - eager == pytest.approx(15 * matrix_bytes, rel=0.01)


def test_returned_logits_get_zeros_as_their_gradient(passes):
    trace = passes(compile=True)
    first = next(op for op in trace.ops if op.phase in BACKWARD_PHASES and op.allocates)
    assert 2 * TOKENS * LLAMA["vocab_size"] in [trace.storages[storage].nbytes for storage in first.allocates]


def test_torchtitan_saves_the_experts_results_in_fp32(passes):
    def saved(layers):
        trace = passes("moe", f"layers={layers}")
        return max(
            spec.item_bytes
            for op in trace.ops
            if "experts" in trace.module_name(op) and op.phase == "backward"
            for spec in op.kernel.inputs
            if spec.shape == (TOKENS, 2, MINI_MOE["hidden_size"])
        )

    assert (saved("transformers"), saved("torchtitan")) == (2, 4)


def test_transformers_checkpoints_count_as_eager_in_a_whole_models_graph(passes):
    eager, compiled = (passes(recompute="selective", compile=compile) for compile in (False, True))
    assert kept_per_token(compiled) == kept_per_token(eager)
    assert "break torch.compile's graph" in compiled.warnings[-1]


def test_the_mask_that_only_a_compiled_transformer_builds_is_named_where_it_is_large(config_file):
    options = {"seq": 2**14, "precision": "bf16", "compile": True}
    plain, masked = (
        dryfit.memory(config_file(MINI_LLAMA), habit=f"padding_mask={on}", **options) for on in ("false", "true")
    )
    assert "mask of 0.5 GiB" in " ".join(plain.warnings) and "mask" not in " ".join(masked.warnings)
    assert masked.peak_allocated_bytes >= plain.peak_allocated_bytes + 2**29


def test_a_block_that_reads_values_stays_eager():
    class Reading(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * len(x.nonzero())

    model = nn.Sequential(*(Reading(nn.Linear(8, 8), nn.GELU(), nn.Tanh()) for _ in range(2)))
    eager, compiled = (dryfit.memory(model, input="8", batch=4096, compile=compile) for compile in (False, True))
    assert compiled.peak_allocated_bytes == eager.peak_allocated_bytes
    assert any("eager" in warning for warning in compiled.warnings)


@pytest.mark.parametrize("seed", range(8))
def test_the_cut_is_the_cheapest_of_all(seed):
    draw, tensors = random.Random(seed), range(8)
    inputs = {t: draw.sample(range(t), draw.randint(1, 2)) for t in tensors[2:] if draw.random() < 0.8}
    costs, needed = {t: draw.randint(1, 9) for t in tensors}, draw.sample(tensors, 3)

    def gives(saved, wanted):
        return all(t in saved or (t in inputs and gives(saved, inputs[t])) for t in wanted)

    choices = (saved for count in range(4 + 3) for saved in combinations(tensors, count) if gives(saved, needed))
    found = cheapest_to_save(needed, inputs, costs)
    assert gives(found, needed)
    assert sum(map(costs.get, found)) == min(sum(map(costs.get, saved)) for saved in choices)


@pytest.mark.parametrize(("model", "library"), [("gpt2", "torchao"), ("moe", "transformer-engine")])
def test_the_rewrites_combine_and_leave_the_flops(passes, model, library):
    def flops(trace):
        return sum(matrix_flops(op.kernel) or 0 for op in trace.ops if op.phase != "recompute")

    for parallel in (None, "tensor=2"):
        options = {"recompute": "selective", "parallel": parallel, "gpus": 2}
        plain = passes(model, f"fp8_library={library}", "compile_scope=blocks", **options)
        for more in ({"compile": True}, {"fp8": "rowwise"}, {"fp8": "tensorwise", "compile": True}):
            assert flops(passes(model, f"fp8_library={library}", "compile_scope=blocks", **options, **more)) == flops(
                plain
            )


def test_fp8_takes_the_three_products_of_each_layer_but_the_head(passes):
    trace = passes(fp8="mxfp8")
    names = Counter(op.kernel.name for op in trace.ops)
    assert (names["aten._scaled_mm"], names["aten.mm"]) == (3 * 7 * 3, 3)
    assert kept_per_token(trace) == kept_per_token(passes())
    assert "--compile" in trace.warnings[-1]


def test_transformer_engine_saves_inputs_in_fp8_and_keeps_two_casts_of_each_weight(passes):
    plain, trace = passes(), passes("llama", "fp8_library=transformer-engine", fp8="tensorwise")
    # Attention saves its output in 16 bits as before, so that one's cast is extra.
    assert kept_per_token(plain) - kept_per_token(trace) == 2 * WIDTH + INNER - WIDTH
    added = sum(trace.storages[storage].nbytes for storage in set(trace.resident) - set(plain.resident))
    assert added == 2 * 3 * WIDTH * (2 * WIDTH + 2 * KEYS + 3 * INNER)


def test_fp8_is_fast_only_when_compiled():
    trace = dryfit.trace(meta_blocks(2, 4096), input="4096", batch=8192, precision="bf16", gpu="h100", optimizer="none")
    seconds = {
        (fp8, compile): dryfit.speed(trace, fp8=fp8, compile=compile).step_seconds
        for fp8 in (None, "tensorwise")
        for compile in (False, True)
    }
    assert 0.5 < seconds["tensorwise", True] / seconds[None, True] < 0.85
    assert seconds["tensorwise", False] > seconds[None, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "a100", "fp8": "rowwise"}, "has no fp8 units"),
        ({"gpu": "h100", "fp8": "mxfp8"}, "has no mxfp8 units"),
        ({"gpu": "h100", "fp8": "rowwise", "quant": "nf4"}, "Keep one"),
    ],
)
def test_fp8_is_refused_where_it_cannot_run(options, message):
    with pytest.raises(WorkloadError, match=message):
        dryfit.memory(meta_blocks(2, 32), input="32", precision="bf16", **options)


def test_fp8_says_when_no_layer_suits_it():
    result = dryfit.memory(meta_blocks(2, 6), input="6", precision="bf16", gpu="h100", fp8="rowwise")
    assert any("multiples of 16" in warning for warning in result.warnings)
