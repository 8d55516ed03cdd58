"""Packing and unpacking whole models, against the plain reference and transformers."""

import hashlib
import json
from itertools import product

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models
from weight_fixtures import llama, saved_llama, small_pieces  # noqa: F401
from weight_reference import (
    SCHEMES,
    SETTINGS,
    assert_same_bits,
    contents,
    edit_json,
    edit_tensors,
    expected_records,
    quantize,
    read_records,
    runtime_weights,
    save_model,
    save_tensors,
    through_bfloat16,
)

from dryfit import DryfitError, weights

IDS = torch.arange(20)[None]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.requires_grad_(False)


@pytest.mark.parametrize(("model_type", "tied"), list(product(SETTINGS, (True, False))))
def test_every_family_and_scheme_has_the_bits_and_the_plan(tmp_path, small_pieces, model_type, tied):
    dtype, shard_size = (torch.float32, "1GB") if tied else (torch.bfloat16, "20KB")
    model = save_model(tmp_path / "model", model_type, tied=tied, dtype=dtype, shard_size=shard_size)
    for quant in SCHEMES:
        result = weights.pack(tmp_path / "model", tmp_path / quant, quant=quant, method="mlc", threads=3)
        assert_same_bits(read_records(tmp_path / quant), expected_records(model, quant))
        assert result.params == model.num_parameters()
        assert weights.verify(tmp_path / quant).ok
        files = contents(tmp_path / quant)
        assert files["tensor-cache.json"] == files["ndarray-cache.json"]
        assert ("tensor-cache-b16.json" in files) == ("f32" in quant)
        manifest = json.loads(files["tensor-cache.json"])
        for shard in manifest["records"]:
            assert shard.pop("md5sum") == hashlib.md5(files[shard["dataPath"]]).hexdigest()
        weights.plan(tmp_path / "model", quant=quant, manifest=tmp_path / "plan.json")
        assert json.loads((tmp_path / "plan.json").read_text()) == manifest


@pytest.mark.parametrize(("model_type", "tied"), list(product(SETTINGS, (True, False))))
def test_transformers_loads_what_is_unpacked(tmp_path, small_pieces, model_type, tied):
    model = save_model(tmp_path / "model", model_type, tied=tied)
    legacy = model_type in ("gpt_bigcode", "llama") and not tied
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q3f16_0", method="mlc", legacy=legacy)
    if tied:  # as another tool's cache, which has only MLC's files
        (tmp_path / "cache" / "dryfit-origin.json").unlink()
    weights.unpack(tmp_path / "cache", tmp_path / "restored")
    restored = load(tmp_path / "restored")
    expected = {
        name: values.astype(np.float16)
        if values.ndim == 1 or (legacy and "wpe" in name)
        else quantize(values, "q3f16_0", legacy)[2]
        for name, values in runtime_weights(model).items()
    }
    assert_same_bits({name: v.astype(np.float16) for name, v in runtime_weights(restored).items()}, expected)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.load_state_dict(restored.state_dict())
    torch.testing.assert_close(restored(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("quant", ["q3f16_0", "q3f16_1", "q4f16_0", "q0f32"])
def test_legacy_records_hold_the_legacy_bits(tmp_path, small_pieces, quant):
    model = save_model(tmp_path / "model", "gpt_bigcode")
    weights.pack(tmp_path / "model", tmp_path / "cache", quant=quant, method="mlc", legacy=True)
    records, source = read_records(tmp_path / "cache"), runtime_weights(model)
    wpe, wte, head = (source[f"{name}.weight"] for name in ("transformer.wpe", "transformer.wte", "lm_head"))
    if quant == "q0f32":
        expected = {"param_0": wpe, "param_19": wte}
    else:
        words, scales, _ = quantize(head, quant, legacy=True)
        last = (words.T, scales.T) if quant.endswith("_0") else (words, scales)
        expected = {"param_0": wpe.astype(np.float16), "param_19": words, "param_37": last[0], "param_38": last[1]}
    assert_same_bits({name: records[name] for name in expected}, expected)


def test_the_legacy_q4f32_is_asymmetric(tmp_path, small_pieces):
    model = save_model(tmp_path / "model", "gpt2")
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q4f32_1", method="mlc", legacy=True)
    weights.unpack(tmp_path / "cache", tmp_path / "restored")
    name = "transformer.h.0.attn.c_attn.weight"
    source, restored = runtime_weights(model)[name], runtime_weights(load(tmp_path / "restored"))[name]
    halves = read_records(tmp_path / "cache")["param_22"]
    for group, columns in enumerate((slice(0, 32), slice(32, 36))):
        low, high = source[:, columns].min(1, keepdims=True), source[:, columns].max(1, keepdims=True)
        scale = (high - low) / np.float32(15)
        stored = through_bfloat16(scale), through_bfloat16(low)
        assert np.array_equal(halves[:, [group]], stored[0].view(np.uint32) >> 16 | stored[1].view(np.uint32))
        assert np.array_equal(restored[:, columns], np.rint((source[:, columns] - low) / scale) * stored[0] + stored[1])


def test_the_rewritten_head_gives_the_same_probabilities_and_loses_less(tmp_path):
    model = save_model(tmp_path / "model", "gpt2", tied=False).requires_grad_(False)
    model.lm_head.weight += torch.randn(36)  # a common row, as a trained head has
    model.transformer.ln_f.weight[:4] = torch.tensor([9, 0, -5, 0.01])
    model.save_pretrained(tmp_path / "model")
    hidden, errors = torch.randn(50, 36), {}
    for method in ("mlc", "refined"):
        result = weights.pack(tmp_path / "model", tmp_path / method, quant="q4f16_1", method=method)
        weights.unpack(tmp_path / method, tmp_path / "restored", force=True)
        before, after = (
            m.lm_head(m.transformer.ln_f(hidden)).log_softmax(1) for m in (model, load(tmp_path / "restored"))
        )
        errors[method] = (before - after).norm() / (before - before.mean(1, keepdim=True)).norm()
        assert ("CPU kernels only" in " ".join(result.assumptions)) == (method == "refined")
    assert errors["refined"] < 0.1 < errors["mlc"]


def test_threads_and_pieces_do_not_change_the_bytes(tmp_path, llama, request):
    weights.pack(llama, tmp_path / "one", quant="q3f16_0", threads=1)
    request.getfixturevalue("small_pieces")
    weights.pack(llama, tmp_path / "many", quant="q3f16_0", threads=7)
    assert_same_bits(read_records(tmp_path / "many"), read_records(tmp_path / "one"))


def test_a_bare_checkpoint_with_its_old_buffers(tmp_path):
    model = save_model(tmp_path / "model", "gpt2")
    tensors = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(3, 3), "h.1.attn.masked_bias": -1e9}
    weights.pack(save_tensors(tmp_path / "model", tensors), tmp_path / "cache", quant="q4f16_1", method="mlc")
    assert_same_bits(read_records(tmp_path / "cache"), expected_records(model, "q4f16_1"))


def test_a_tied_head_may_be_saved_under_either_name_or_both(tmp_path):
    folder, table = tmp_path / "model", "model.embed_tokens.weight"
    expected = expected_records(save_model(folder, "qwen2"), "q4f16_1")

    def pack_after(change):
        edit_tensors(folder, change)
        return weights.pack(folder, tmp_path / "cache", quant="q4f16_1", method="mlc", force=True)

    for change in (lambda t: t.update({"lm_head.weight": t[table].clone()}), lambda t: t.pop(table)):
        pack_after(change)
        assert_same_bits(read_records(tmp_path / "cache"), expected)
    assert "they differ" in pack_after(lambda t: t.update({table: t["lm_head.weight"] + 1})).warnings[0]
    assert "lm_head.q_weight" in read_records(tmp_path / "cache")
    assert weights.verify(tmp_path / "cache").ok


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mistral"}, "--keep-names"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope scaling of type linear"),
        ({"model_type": "gpt_bigcode", "multi_query": False}, "multi_query"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ({"num_hidden_layers": 1}, "no place for, such as model.layers.1"),
        ({"num_hidden_layers": 3}, "calls for model.layers.2"),
        ({"num_hidden_layers": 5000}, "less than or equal to 4096"),
        ({"num_hidden_layers": 10**9}, "outside the limits of 0 to 10,000"),
        ({"vocab_size": 100}, r"\[101, 36\].*\[100, 36\]"),
    ],
)
def test_what_mlc_cannot_hold_is_refused_before_anything_is_written(tmp_path, llama, settings, message):
    edit_json(llama / "config.json", lambda config: config.update(settings))
    with pytest.raises(DryfitError, match=message):
        weights.pack(llama, tmp_path / "new" / "cache", quant="q4f16_1")
    assert not (tmp_path / "new").exists()


def test_keep_names_packs_any_model(tmp_path, small_pieces):
    model = save_model(tmp_path / "model", "mistral", tied=False)
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q4f16_0", method="mlc", keep_names=True)
    records = read_records(tmp_path / "cache")
    assert records["model.embed_tokens.q_weight"].shape == (101, 8)
    assert records["model.layers.0.mlp.up_proj.q_weight"].shape == (8, 90)
    assert not (tmp_path / "cache" / "mlc-chat-config.json").exists()
    weights.unpack(tmp_path / "cache", tmp_path / "restored")
    expected = quantize(model.lm_head.weight.detach().numpy(), "q4f16_0")[2]
    assert np.array_equal(load(tmp_path / "restored").lm_head.weight, expected)


def test_keep_names_keeps_what_is_no_matrix(tmp_path):
    tensors = {
        "steps": torch.tensor(7),
        "mask": torch.tensor([[True, False]]),
        "empty.weight": torch.zeros(3, 0),
        "conv.weight": torch.arange(24, dtype=torch.float64).reshape(2, 3, 4),
        "mlp.gate.weight": torch.eye(3) / 8,
    }
    file = save_tensors(tmp_path / "model", tensors) / "model.safetensors"
    with pytest.raises(DryfitError, match=r"no config\.json\. Add it, or use --keep-names"):
        weights.pack(file, tmp_path / "cache", quant="q4f16_1")
    assert (
        "Nothing was quantized" in weights.pack(file, tmp_path / "cache", quant="q4f16_1", keep_names=True).warnings[1]
    )
    weights.unpack(tmp_path / "cache", tmp_path / "restored")
    expected = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    restored = safetensors.torch.load_file(tmp_path / "restored" / "model.safetensors")
    torch.testing.assert_close(restored, expected, rtol=0, atol=0)


def test_the_rope_survives_the_chat_config(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, **scaling}
    save_model(tmp_path / "model", "llama", rope_parameters=rope, rms_norm_eps=1e-3)
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q0f16")
    (tmp_path / "cache" / "dryfit-origin.json").unlink()
    weights.unpack(tmp_path / "cache", tmp_path / "restored")
    config = load(tmp_path / "restored").config
    assert (config.rope_parameters, config.rms_norm_eps, config.max_position_embeddings) == (rope, 1e-3, 27)


def test_the_active_vocabulary_is_the_tokenizers_length(tmp_path, llama):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.add_special_tokens(["a", "<end>"])
    tokenizer.save(str(llama / "tokenizer.json"))
    weights.pack(llama, tmp_path / "packed", quant="q0f16")
    chat = json.loads((tmp_path / "packed" / "mlc-chat-config.json").read_text())
    assert chat["active_vocab_size"] == tokenizer.get_vocab_size() == 4 < chat["vocab_size"]
