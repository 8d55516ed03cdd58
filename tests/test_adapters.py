"""Saved peft adapters as MODEL, and the targets of --lora, against peft's own counts."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from small_models import MINI_LLAMA, MINI_MOE, real_model

import dryfit
from dryfit._models.find_model import find_model

LM = {"task_type": "CAUSAL_LM"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    real_model(MINI_LLAMA | {"num_hidden_layers": 3}).to(torch.bfloat16).save_pretrained(folder)
    return folder


def save_adapter(folder, base, config, loader=transformers.AutoModelForCausalLM, **options):
    model = peft.get_peft_model(loader.from_pretrained(base, **options), config)
    model.save_pretrained(folder)
    return model


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_counts(folder, model, **flags):
    profile = dryfit.profile(folder, mode="train", seq=4, **flags)
    assert (profile.trainable_params, profile.params) == model.get_nb_trainable_parameters()
    assert (profile.param_bytes, profile.warnings) == (sum(weight.nbytes for weight in model.parameters()), [])


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, use_dora=True, rank_pattern={"1.self_attn.q_proj": 5}, modules_to_save=["lm_head"], **LM),
        peft.LoraConfig(r=2, target_modules=r".*\.2\.mlp\.(up|down)_proj"),
        peft.IA3Config(**LM),
        peft.PromptTuningConfig(num_virtual_tokens=3, **LM),
        peft.PrefixTuningConfig(num_virtual_tokens=3, **LM),
    ],
    ids=["dora", "pattern", "ia3", "prompt", "prefix"],
)
def test_an_adapter_has_pefts_counts(tmp_path, base, config):
    assert_counts(tmp_path, save_adapter(tmp_path, base, config))


def test_a_head_and_a_vocabulary_that_only_the_weights_record(tmp_path, base):
    config, loader = peft.LoraConfig(r=2, task_type="SEQ_CLS"), transformers.AutoModelForSequenceClassification
    assert_counts(tmp_path, save_adapter(tmp_path, base, config, loader, num_labels=7))
    grown = transformers.AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(70, mean_resizing=False)
    model = peft.get_peft_model(grown, peft.LoraConfig(r=2, **LM))
    model.save_pretrained(tmp_path)
    assert_counts(tmp_path / "adapter_config.json", model)


def test_adapters_stay_in_fp32_under_a_precision_and_under_quant(tmp_path, base):
    assert_counts(tmp_path, save_adapter(tmp_path, base, peft.LoraConfig(r=2, **LM)), precision="fp16")
    for mode in ("train", "infer"):
        flags = {"mode": mode, "seq": 4, "quant": "nf4", "gpu": "l4"}
        assert dryfit.memory(tmp_path, **flags).breakdown == dryfit.memory(base, lora=2, **flags).breakdown


def test_the_base_is_found_beside_the_adapter_and_a_change_in_it_is_seen(tmp_path, base, monkeypatch):
    folder, moved = tmp_path / "runs" / "adapter", shutil.copytree(base, tmp_path / "base")
    model = save_adapter(folder, base, peft.LoraConfig(r=2, **LM))
    edit(folder, base_model_name_or_path="base")
    assert_counts(folder, model)
    (moved / "config.json").write_text(json.dumps(MINI_LLAMA))  # one layer fewer
    assert "adapter's weights hold tensors of 512 bytes" in " ".join(
        dryfit.profile(folder, mode="train", seq=4).warnings
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    edit(folder, base_model_name_or_path="meta-llama/Llama-3.2-1B")
    assert find_model(folder).content == find_model("llama-3.2-1b").content


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/gone"}, "no such folder"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"peft_type": "NEWER"}, "does not know"),
        ({"r": "wide"}, "peft cannot apply"),
        ({"target_modules": r"(.|.|\w|\w|\w\w)*(?<!.)\1x"}, "peft cannot apply"),
        ({"megatron_config": {"a": 1}, "megatron_core": "os"}, "other files or code"),
    ],
)
def test_a_faulty_adapter_config_is_named(tmp_path, base, changes, message):
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base)} | changes
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(dryfit.DryfitError, match=message) as refusal:
        dryfit.profile(tmp_path, seq=4)
    assert "adapter_config.json" in str(refusal.value)


def test_what_cannot_take_an_adapter_refuses_it(tmp_path, base):
    save_adapter(folder := tmp_path / "adapter", base, peft.LoraConfig(r=2, **LM))
    with pytest.raises(dryfit.DryfitError, match="an adapter already"):
        dryfit.profile(folder, lora=4)
    with pytest.raises(dryfit.DryfitError, match="--emit writes no job"):
        dryfit.plan(folder, seq=4, emit=tmp_path / "job")
    with pytest.raises(dryfit.DryfitError, match="merge_and_unload"):
        dryfit.weights.plan(folder)


@pytest.mark.parametrize(
    "targets", [["q_proj", "gate_proj", "up_proj", "down_proj"], r".*\.1\.self_attn\.[qk]{1,2}_proj"]
)
def test_lora_targets_are_resolved_by_peft(config_file, targets):
    model = peft.get_peft_model(real_model(MINI_MOE), peft.LoraConfig(r=2, target_modules=targets))
    profile = dryfit.profile(config_file(MINI_MOE), mode="train", seq=4, lora=2, lora_targets=targets)
    assert (profile.trainable_params, profile.params) == model.get_nb_trainable_parameters()
