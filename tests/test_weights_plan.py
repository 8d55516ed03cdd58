"""Plans against published manifests, and `memory` and `speed` against plans."""

import hashlib
import json
import subprocess
import sys

import pytest
from weight_reference import SCHEMES, SETTINGS

import dryfit
from dryfit import DryfitError, weights

QWEN2_0_5B = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "num_hidden_layers": 24,
    "tie_word_embeddings": True,
}


def digest(path):
    return hashlib.sha256(json.dumps(json.loads(path.read_text()), sort_keys=True).encode()).hexdigest()[:16]


def test_santacoder_equals_the_manifest_that_mlc_wrote_in_2023(cli, tmp_path):
    run = cli(
        "weights", "plan", "santacoder", "--quant", "q3f16_0", "--legacy", "--manifest", tmp_path / "m.json", "--json"
    )
    plan = json.loads(run.stdout)
    assert (len(plan["tensors"]), len(plan["shards"]), plan["nbytes"]) == (391, 19, 564_901_888)
    assert (plan["params"], round(plan["bits_per_param"], 3)) == (1_124_886_528, 4.017)
    assert digest(tmp_path / "m.json") == "424a7ded2a53d90f"


def test_qwen2_equals_a_published_manifest(config_file, tmp_path):
    """The digest is of that in github.com/pasinduJDJ/webllm-med-chatbot-model, without its md5s."""
    plan = weights.plan(config_file(QWEN2_0_5B), quant="q4f16_1", manifest=tmp_path / "m.json")
    assert (plan.nbytes, plan.bits_per_param) == (277_996_288, 4.501665573729716)
    assert digest(tmp_path / "m.json") == "bad2d4c6ae0242d2"


def test_without_a_scheme_all_are_compared(cli, tmp_path):
    sizes = {scheme.quant: scheme for scheme in weights.plan("llama-3-8b", output=tmp_path / "plan.svg").schemes}
    params, norms = 8_030_261_248, 65 * 4096
    assert (sizes["q0f32"].nbytes, sizes["q0f32"].memory_bytes) == (2 * params, 4 * params)
    assert sizes["q4f16_1"].nbytes == (params - norms) * 4.5 / 8 + 2 * norms
    printed = cli("weights", "plan", "llama-3-8b").stdout
    assert all(quant in printed and quant in (tmp_path / "plan.svg").read_text() for quant in SCHEMES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("plan", "gpt2", "--quant", "q4f16"), "Did you mean q4f16_"),
        (("plan", "gpt2", "--manifest", "m.json"), "Add --quant"),
        (("plan", "bert-base"), "--keep-names"),
        (("plan", "torchvision:resnet18"), "no transformers model"),
        (("pack", "llama-3-8b", "x", "--quant", "q0f16", "--method", "best"), "'refined' or 'mlc'"),
        (("pack", "llama-3-8b", "x", "--quant", "q0f16", "--threads", "0"), "--threads cannot be 0"),
        (("unpack", "x", "y", "-o", "x.png"), "no chart"),
        (("pack", "mixtral-8x7b", "x", "--quant", "q0f16"), "--keep-names"),
        (("verify", "nowhere"), "Cannot read nowhere"),
        (("eval", "gpt2"), "nothing to evaluate"),
    ],
)
def test_bad_input_is_refused_before_any_download(cli, arguments, message):
    run = cli("weights", *arguments)
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr


def test_planning_loads_nothing_heavy():
    code = (
        "import sys, dryfit.weights as w; w.plan('gpt2'); print({'torch', 'transformers', 'llvmlite'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("model_type", "tied"), [("gpt2", True), ("gpt2", False), ("llama", True), ("qwen2", False)])
def test_memory_holds_the_bytes_of_the_plan(config_file, model_type, tied):
    config = config_file({"model_type": model_type, "tie_word_embeddings": tied, **SETTINGS[model_type]})
    for quant in ("q0f16", "q3f16_0", "q4f32_1"):
        result = dryfit.memory(config, mode="infer", seq=4, quant=quant)
        rotary_bytes = result.breakdown.weights - weights.plan(config, quant=quant).schemes[0].memory_bytes
        assert 0 <= rotary_bytes <= (0 if model_type == "gpt2" else 40)
        assert result.workload.precision == ("fp32" if "f32" in quant else "fp16")


def test_fewer_bits_make_a_token_faster(config_file):
    config = config_file({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 128256})
    options = {"mode": "generate", "seq": 4, "new_tokens": 3, "gpu": "t4"}
    seconds = [dryfit.speed(config, quant=quant, **options).next_token_seconds for quant in ("q0f16", "q4f16_1")]
    assert 2 < seconds[0] / seconds[1] < 16 / 4.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "format for inference"),
        ({"lora": 4}, "format for inference"),
        ({"mode": "infer", "precision": "bf16"}, "computes in fp16, not bf16"),
        ({"mode": "infer", "gpus": 2, "parallel": "fsdp"}, "--parallel tensor"),
    ],
)
def test_what_mlc_cannot_run_is_refused(config_file, options, message):
    with pytest.raises(DryfitError, match=message):
        dryfit.memory(config_file({"model_type": "llama", **SETTINGS["llama"]}), quant="q4f16_1", **options)
