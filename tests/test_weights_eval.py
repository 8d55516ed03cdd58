"""`weights eval`, against transformers' own loss and torch's own KL."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from weight_reference import edit_tensors, quantize, runtime_weights, save_model

from dryfit import DryfitError, weights

IDS = np.random.default_rng(0).integers(3, 101, 150)
TEXT = "\n".join(f"w{number}" for number in IDS)


def save_tokenizer(folder, with_bos=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(101)}, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if with_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w1", split_special_tokens=True)
    fast.save_pretrained(folder)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    saved = save_model(tmp_path / "model", "llama", tied=False, initializer_range=0.2)
    save_tokenizer(tmp_path / "model")
    return saved.requires_grad_(False)


@pytest.mark.parametrize("with_bos", [False, True])
def test_the_figures_are_those_worked_out_directly(tmp_path, model, with_bos):
    save_tokenizer(tmp_path / "model", with_bos)
    result = weights.eval(
        tmp_path / "model", quant="q3f16_1", method="mlc", text=tmp_path / "text.txt", window=25 + with_bos
    )
    ids = torch.tensor(np.pad(IDS.reshape(6, 25), [(0, 0), (int(with_bos), 0)], constant_values=1))
    before, source = model(ids, labels=ids), {name: v.copy() for name, v in runtime_weights(model).items()}
    for parameter in model.parameters():
        values = parameter.numpy()
        values[:] = quantize(values, "q3f16_1")[2] if values.ndim == 2 else values.astype(np.float16)
    after, [quality] = model(ids, labels=ids), result.caches
    p, q = (output.logits[:, :-1].flatten(0, 1).log_softmax(1) for output in (before, after))
    assert result.tokens == len(p)
    assert result.source_perplexity == pytest.approx(before.loss.exp().item(), rel=1e-4)
    assert quality.perplexity == pytest.approx(after.loss.exp().item(), rel=1e-4)
    assert quality.kl == pytest.approx(
        torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True).item(), rel=1e-4
    )
    assert quality.top_token_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    errors = {n: np.linalg.norm(v - source[n]) / np.linalg.norm(source[n]) for n, v in runtime_weights(model).items()}
    worst = sorted(errors, key=errors.get, reverse=True)[:5]
    assert {t.name: t.relative_rmse for t in quality.worst_tensors} == pytest.approx(
        {n: errors[n] for n in worst}, rel=1e-4
    )


def test_a_cache_and_several_schemes_side_by_side(cli, tmp_path, model):
    packed = weights.pack(tmp_path / "model", tmp_path / "cache", quant="q4f16_1")
    arguments = ("weights", "eval", tmp_path / "model", tmp_path / "cache", "--quant", "q4f16_1,q0f16")
    run = cli(*arguments, "--quant", "q3f16_0", "--text", tmp_path / "text.txt", "--json", "-o", tmp_path / "eval.html")
    given, q4, q0, q3 = json.loads(run.stdout)["caches"]
    assert given | {"name": q4["name"]} == q4
    assert given["nbytes"] == packed.nbytes
    assert q0["kl"] < 1e-4 < q4["kl"] < q3["kl"]
    assert "q3f16_0 refined" in (tmp_path / "eval.html").read_text()
    assert "Add --text FILE" in cli(*arguments).stdout


@pytest.mark.parametrize("tied", [True, False])
def test_a_rewritten_head_is_not_counted_as_error(tmp_path, tied):
    save_model(tmp_path / "model", "gpt2", tied=tied)
    edit_tensors(tmp_path / "model", lambda tensors: tensors["transformer.wte.weight"].add_(torch.randn(36)))
    assert weights.eval(tmp_path / "model", quant="q4f16_1").caches[0].worst_tensors[0].relative_rmse < 0.1


def test_another_models_cache_is_noticed(tmp_path, model):
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q4f16_1")
    edit_tensors(tmp_path / "model", lambda tensors: [tensor.normal_() for tensor in tensors.values()])
    assert "another model?" in weights.eval(tmp_path / "model", tmp_path / "cache").warnings[0]
    for sizes in ({"vocab_size": 100}, {"num_hidden_layers": 3}):
        save_model(tmp_path / "other", "llama", tied=False, **sizes)
        with pytest.raises(DryfitError, match="was not packed from"):
            weights.eval(tmp_path / "other", tmp_path / "cache")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("w5 é w6".encode("latin-1"), {}, "old encoding"),
        (TEXT.encode() + bytes(9), {}, "is binary"),
        (b" \n", {}, "is empty"),
        (b"w5", {}, "makes 1 tokens"),
        (TEXT.encode(), {"window": 28}, "Use 27 or less"),
    ],
    ids=range(5),
)
def test_a_text_that_cannot_be_used(tmp_path, model, content, options, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(DryfitError, match=message):
        weights.eval(tmp_path / "model", quant="q0f16", text=tmp_path / "text.txt", **options)


def test_the_source_that_runs_is_the_file_that_was_named(tmp_path, model):
    folder = tmp_path / "model"
    (folder / "tuned.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert weights.eval(folder / "tuned.safetensors", quant="q0f16", text=tmp_path / "text.txt").caches[0].kl < 1e-4


def test_a_source_with_a_weight_spoiled_or_missing(tmp_path, model):
    weights.pack(tmp_path / "model", tmp_path / "cache", quant="q0f16")
    edit_tensors(tmp_path / "model", lambda tensors: tensors["lm_head.weight"].fill_(torch.nan))
    with pytest.raises(DryfitError, match=r"lm_head\.weight holds NaN"):
        weights.eval(tmp_path / "model", tmp_path / "cache")
    edit_tensors(tmp_path / "model", lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(DryfitError, match=r"lacks lm_head\.weight"):
        weights.eval(tmp_path / "model", quant="q0f16", keep_names=True, text=tmp_path / "text.txt")
