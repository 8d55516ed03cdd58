"""Models and configs that several test files use."""

import torch
from torch import nn

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
}
MIXTRAL = LLAMA | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
MINI_LLAMA = LLAMA | {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}
MINI_MOE = MINI_LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
MINI_T5 = {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
    "d_model": 16,
    "d_ff": 32,
    "d_kv": 8,
    "num_heads": 2,
    "num_layers": 1,
    "vocab_size": 64,
    "decoder_start_token_id": 0,
}
# Each of these that a plan is left to choose doubles the passes that it traces.
PLAIN_PASS = {"checkpointing": False, "chunked_loss": False}
LLAMA_LINEAR_PARAMS = 3 * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 704)
LLAMA_NORM_PARAMS = 7 * 256
LLAMA_PARAMS = LLAMA_LINEAR_PARAMS + 2 * 1024 * 256 + LLAMA_NORM_PARAMS


class Net(nn.Module):
    """A module from a function of (self, inputs) and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def real_model(settings):
    import transformers

    config = transformers.AutoConfig.for_model(**settings)
    return getattr(transformers, settings["architectures"][0])._from_config(config)


def use_hub(monkeypatch, port, cache):
    from huggingface_hub import constants

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))


def linear(inward, outward):
    return nn.Linear(inward, outward, bias=False)


def blocks(count=4, width=256):
    """Residual-free MLP blocks: enough structure to checkpoint, shard and split."""
    return nn.Sequential(
        *(nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width)) for _ in range(count))
    )


def meta_blocks(count=4, width=256):
    with torch.device("meta"):
        return blocks(count, width)


def op_names(trace):
    return [op.kernel.name for op in trace.ops if op.kernel.trait not in ("marker", "view")]


GPT2 = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "n_embd": 32,
    "n_layer": 3,
    "n_head": 2,
    "n_positions": 64,
    "vocab_size": 96,
    "bos_token_id": 0,
    "eos_token_id": 0,
    **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
}
TINY_LLAMA = LLAMA | {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_hidden_layers": 2}


def from_config(settings, **options):
    """A real transformers model with seeded weights."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    return getattr(transformers, settings["architectures"][0])._from_config(config, **options)
