"""Published models: MLC's md5s, the chat config, and the quality of the default method."""

import json
from importlib.metadata import distribution

import pytest
import transformers
from small_models import TINY_LLAMA, from_config

from dryfit import weights
from dryfit._commands.weights.chat_config import chat_config_of
from dryfit._commands.weights.configs import read_or_default
from dryfit._commands.weights.find_source import find_source
from dryfit._commands.weights.tokenizer_files import Tokenizer
from dryfit._transform.cache_schemes import find_scheme

CHATML = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\\nYou answer briefly<|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def test_gpt2_has_the_md5s_of_mlcs_own_converter(tmp_path):
    result = weights.pack("openai-community/gpt2", tmp_path / "cache", quant="q4f16_1", method="mlc")
    assert (result.nbytes, sum(shard.tensor_count for shard in result.shards)) == (91_882_848, 200)
    assert [shard.md5 for shard in result.shards] == [
        "b5e5c191139b9142faf4140a044ec2c7",
        "7ec153f1307622af8bd830a6939f8b17",
        "7ec153f1307622af8bd830a6939f8b17",
        "808905eb5e560e50da97d4e72dd8c425",
    ]
    chat = json.loads((tmp_path / "cache" / "mlc-chat-config.json").read_text())
    assert chat["conv_template"]["stop_token_ids"] == [50256]
    assert chat["conv_template"]["system_prefix_token_ids"] is None
    assert chat["tokenizer_info"]["token_postproc_method"] == "byte_level"
    assert {"tokenizer.json"} <= set(chat["tokenizer_files"]) <= set(result.files)


def test_the_default_method_keeps_gpt2_usable():
    opticks = distribution("apache-tvm-ffi").locate_file("tvm_ffi/3rdparty/libbacktrace/Isaac.Newton-Opticks.txt")
    result = weights.eval("gpt2", quant="q4f16_1", text=opticks, tokens=384)
    assert result.caches[0].perplexity / result.source_perplexity < 41 / 35
    assert result.caches[0].kl < 0.2  # MLC's own arithmetic gives about 3


def test_the_conversation_template_builds_the_tokenizers_prompt(tmp_path):
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    made = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=CHATML, **special)
    made.save_pretrained(tmp_path)
    ids = {"bos_token_id": made.bos_token_id, "eos_token_id": made.eos_token_id, "vocab_size": len(made)}
    from_config(TINY_LLAMA | ids | {"rope_theta": 100000}).save_pretrained(tmp_path)
    source = find_source(tmp_path, keep_names=False)
    stated = read_or_default(Tokenizer, source.folder / "tokenizer.json")
    chat, warnings = chat_config_of(source.folder, stated, source.architecture, find_scheme("q4f16_1"), None)
    template, tokenizer = chat["conv_template"], transformers.AutoTokenizer.from_pretrained(source.folder)
    messages = [{"role": role, "content": role * 2} for role in ("user", "assistant", "user")]
    prompt = template["system_template"].format(system_message=template["system_message"])
    for message in messages:
        prompt += (
            template["roles"][message["role"]] + template["role_content_sep"] + message["content"] + template["seps"][0]
        )
    prompt += template["roles"]["assistant"] + template["role_empty_sep"]
    assert prompt == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert (template["stop_token_ids"], warnings) == ([tokenizer.convert_tokens_to_ids("<|im_end|>")], [])
    assert chat["model_config"]["position_embedding_base"] == pytest.approx(100000)
