"""Tiny configs of the models that carry a state along the sequence, one for each kind of kernel."""

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 96, "dtype": "bfloat16", "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
ATTENTION = SIZES | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYER_TYPES = {"layer_types": ["linear_attention", "full_attention"]}


def causal_lm(model_type, name, settings, **more):
    return {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | settings | more


MAMBA = causal_lm("mamba", "Mamba", SIZES, state_size=8)
MAMBA2 = causal_lm("mamba2", "Mamba2", SIZES, state_size=8, num_heads=8, head_dim=16, n_groups=2, chunk_size=16)
BAMBA = causal_lm("bamba", "Bamba", ATTENTION, attn_layer_indices=[1], mamba_n_heads=8, mamba_d_state=8)
QWEN3_5 = causal_lm(
    "qwen3_5_text",
    "Qwen3_5",
    ATTENTION | LAYER_TYPES,
    head_dim=16,
    linear_key_head_dim=8,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
KIMI = causal_lm(
    "kimi_linear",
    "KimiLinear",
    ATTENTION | LAYER_TYPES,
    num_key_value_heads=4,
    mlp_layer_types=["dense", "dense"],
    linear_head_dim=8,
    linear_num_heads=4,
    kv_lora_rank=16,
)
RWKV = causal_lm("rwkv", "Rwkv", SIZES)
XLSTM = causal_lm("xlstm", "xLSTM", SIZES, hidden_size=128, num_heads=2, chunk_size=8, dtype="float32")
RECURRENT_GEMMA = causal_lm("recurrent_gemma", "RecurrentGemma", ATTENTION, block_types=["recurrent", "attention"])
MINIMAX = causal_lm("minimax", "MiniMax", ATTENTION | LAYER_TYPES, block_size=8, num_local_experts=2)
SCAN_MODELS = {
    settings["model_type"]: settings
    for settings in (MAMBA, MAMBA2, BAMBA, QWEN3_5, KIMI, RWKV, XLSTM, RECURRENT_GEMMA, MINIMAX)
}
