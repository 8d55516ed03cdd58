"""Dry runs of scripts that use transformers, peft, bitsandbytes and their checkpoints."""

from pathlib import Path

import pytest
import torch
from forked_run import dry_run  # noqa: F401
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer  # noqa: F401  (imported once, for every fork)

import dryfit
from dryfit._commands.run.launch import ScriptError

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
LOAD = "import transformers\nload = transformers.AutoModelForCausalLM.from_pretrained\n"
STEPS = """
optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
ids = torch.ones(4, 256, dtype=torch.long).cuda()
model.train()
while True:
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def config_folder(name="model", **settings):
    defaults = {"vocab_size": 4096, "num_hidden_layers": 2, "dtype": "bfloat16", "architectures": ["LlamaForCausalLM"]}
    LlamaConfig(**SIZES | defaults | settings).save_pretrained(name)
    return name


def test_a_script_that_loads_a_config_agrees_with_dryfit_memory(dry_run):
    expected = dryfit.memory(config_folder(), gpu="l4", batch=4, seq=256, precision="bf16")
    result = dry_run(LOAD + "model = load('model', device_map='auto')" + STEPS)
    assert result.peak_allocated_bytes == pytest.approx(expected.peak_allocated_bytes, rel=0.01)


def test_headers_decide_ties_and_new_heads_are_added(dry_run):
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(config_folder(tie_word_embeddings=True, num_hidden_layers=1)))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, "model/model.safetensors")
    save_file(
        tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1},
        f"{config_folder('apart', tie_word_embeddings=True, num_hidden_layers=1)}/model.safetensors",
    )
    result = dry_run(
        LOAD
        + """
tied, apart = load("model", dtype=torch.float16).cuda(), load("apart")
assert tied.lm_head.weight is tied.model.embed_tokens.weight and tied.dtype == torch.float16
assert apart.lm_head.weight is not apart.model.embed_tokens.weight and apart.device.type == "cpu"
scorer = transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=7, device_map={"": 0})
assert scorer(torch.ones(1, 8, dtype=torch.long).cuda()).logits.shape == (1, 7)
"""
    )
    assert result.params == 2 * model.num_parameters() + 7 * 512


def test_trainer_saves_checkpoints_that_are_small_and_load_back(dry_run):
    config_folder(tie_word_embeddings=True, vocab_size=2**20)
    result = dry_run(
        LOAD
        + """
rows = [{"input_ids": torch.ones(16, dtype=torch.long), "labels": torch.ones(16, dtype=torch.long)}] * 8
def train(steps, **resume):
    arguments = transformers.TrainingArguments("out", max_steps=steps, save_steps=1, bf16=True)
    transformers.Trainer(load("model"), arguments, train_dataset=rows).train(**resume)
train(1)
again = load("out/checkpoint-1")
assert again.lm_head.weight is again.model.embed_tokens.weight
train(3, resume_from_checkpoint=True)
"""
    )
    assert result.steps == 2
    assert sum(file.stat().st_size for file in Path("out").rglob("*")) < 2**20


def test_saved_tensors_come_back_on_their_devices(dry_run):
    torch.save({"a.weight": torch.ones(256, 256), "ids": torch.arange(2000)}, "real.pt")
    result = dry_run("""
        from safetensors.torch import load_file, save_file
        weight = nn.Linear(1024, 1024).cuda().weight.detach()
        torch.save({"a": weight, "tied": weight.detach(), "step": torch.tensor(7, device="cuda")}, "own.pt")
        own = torch.load("own.pt")
        assert own["a"].is_cuda and own["a"].data_ptr() == own["tied"].data_ptr() != weight.data_ptr()
        assert own["step"].is_cuda and own["step"].item() == 7
        for place in ("cpu", {"cuda:0": "cpu"}, lambda storage, _: storage):
            assert torch.load("own.pt", map_location=place)["a"].device.type == "cpu"
        real = torch.load("real.pt", map_location=lambda storage, _: storage.cuda(0))
        assert real["a.weight"].is_cuda and real["ids"][-1].item() == 1999
        save_file({"a": weight, "ids": torch.arange(3)}, "own.safetensors")
        stored = load_file("own.safetensors", device="cuda")
        assert stored["a"].is_cuda and stored["ids"].tolist() == [0, 1, 2]
    """)
    assert result.peak_allocated_bytes == pytest.approx(3 * 4 * 1024**2 + 4 * 256**2, rel=0.01)


def test_weights_at_a_url_are_not_fetched(dry_run):
    result = dry_run("""
        checkpoint = torch.hub.load_state_dict_from_url("https://example.invalid/weights.pth")
        model = nn.Linear(8, 8)
        model.load_state_dict({name.removeprefix("module."): value for name, value in checkpoint["model"].items()})
        model.cuda()
    """)
    assert any("weights were not read" in note for note in result.assumptions)


def test_flash_attention_needs_no_package_but_a_recent_gpu(dry_run):
    config_folder()
    script = LOAD + "model = load('model', device_map='cuda', attn_implementation='{}')" + STEPS
    flash, sdpa = (dry_run(script.format(name), steps=2) for name in ("flash_attention_2", "sdpa"))
    assert flash.peak_allocated_bytes == pytest.approx(sdpa.peak_allocated_bytes, rel=0.02)
    with pytest.raises(ScriptError, match="Ampere"):
        dry_run(script.format("flash_attention_2"), gpu="t4")


def test_bitsandbytes_stores_weights_and_state_in_its_own_sizes(dry_run):
    config_folder(num_hidden_layers=1)
    result = dry_run(
        LOAD
        + """
import bitsandbytes
model = load("model", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
packed = model.model.layers[0].mlp.up_proj.weight
assert packed.is_cuda and packed.nbytes == 512 * 1024 // 2 and packed.quant_state.absmax.nbytes == 512 * 1024 // 16
model.lm_head.requires_grad_(False)
"""
        + STEPS.replace("torch.optim.AdamW", "bitsandbytes.optim.PagedAdamW8bit"),
        steps=2,
    )
    assert result.breakdown.optimizer_state == pytest.approx(2 * 4096 * 512 * (1 + 4 / 256), rel=0.01)
    assert not any("no FLOP rule" in warning for warning in result.warnings)


def test_a_shortened_generation_equals_one_that_skips_no_token(dry_run):
    config_folder(num_hidden_layers=1, eos_token_id=[0, 128])
    script = (
        LOAD
        + """
ids = torch.ones(2, 8, dtype=torch.long).cuda()
tokens = load("model").cuda().generate(ids, max_new_tokens=40, do_sample=True)
assert tokens.shape == (2, 48) and not {0, 128} & set(tokens[:, 8:].flatten().tolist())
"""
    )
    short = dry_run(script)
    whole = dry_run("from dryfit._dry_run.libraries import generation\ngeneration._RECORDED_PASSES = 99\n" + script)
    assert short.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.005)
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.02)


def test_micro_batches_that_are_skipped_are_still_timed(dry_run):
    config_folder(num_hidden_layers=1)
    script = (
        LOAD
        + """
ids = torch.ones(2048, dtype=torch.long)
arguments = transformers.TrainingArguments("out", gradient_accumulation_steps=5)
collate = lambda _: dict(input_ids=ids.repeat(8, 1), labels=ids.repeat(8, 1), note={})
transformers.Trainer(load("model"), arguments, train_dataset=[{{}}] * 99, data_collator=collate).train()
"""
    )
    short, whole = (dry_run(script.format(note), steps=2) for note in (1, "'text, which may decide anything'"))
    assert short.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=1e-4)
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.01)


def test_a_factory_loads_a_pretrained_model_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = dryfit.profile(config_folder(num_hidden_layers=1, tie_word_embeddings=True), seq=8)
    Path("own.py").write_text(LOAD + "def build():\n    return load('model', device_map='cuda')")
    result = dryfit.profile("own.py:build", seq=8)
    assert result.params == expected.params
    assert not any("real tensors" in note for note in result.assumptions)
