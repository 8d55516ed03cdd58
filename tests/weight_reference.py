"""The cache format written out plainly, and small checkpoints made by transformers. Nothing here uses dryfit."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

SCHEMES = ("q0f16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f32_1")
# No size is a multiple of 8, 32 or 40, so every edge is padded.
_GPT = {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_inner": 50, "n_positions": 27, "vocab_size": 101}
_LLAMA = {
    "hidden_size": 36,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 27,
    "vocab_size": 101,
}
SETTINGS = {"gpt2": _GPT, "gpt_bigcode": _GPT, "llama": _LLAMA | {"head_dim": 10}, "qwen2": _LLAMA}


def save_model(folder, model_type, *, tied=True, dtype=torch.float32, shard_size="1GB", **changes):
    torch.manual_seed(0)
    settings = SETTINGS.get(model_type, _LLAMA) | {"bos_token_id": 1, "eos_token_id": 2} | changes
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=tied, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.3 * torch.randn_like(vector)  # else all norms and all biases would look alike
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model.float()


def save_tensors(folder, tensors):
    folder.mkdir(exist_ok=True)
    tensors = {name: torch.as_tensor(values).contiguous() for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_tensors(folder, tensors)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def runtime_weights(model):
    """Under MLC's names, with each matrix as [N, K]."""
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    model_type = model.config.model_type
    if model_type == "gpt2":
        return {name: values.T if ".h." in name else values for name, values in weights.items()}
    if model_type == "gpt_bigcode":
        return weights
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    qkv = "qkv_proj" if model_type == "llama" else "c_attn"
    for joined, parts in ((qkv, ("q_proj", "k_proj", "v_proj")), ("gate_up_proj", ("gate_proj", "up_proj"))):
        for name in [name for name in weights if f".{parts[0]}." in name]:
            rows = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], joined)] = np.concatenate(rows)
    return weights


def through_bfloat16(values):
    return torch.from_numpy(np.ascontiguousarray(values)).bfloat16().float().numpy()


def quantize(matrix, quant, legacy=False):
    """The words and the scales in NK layout, and the values that they stand for."""
    bits, dtype = int(quant[1]), np.float16 if "f16" in quant else np.float32
    size, zero = {3: 40, 4: 32}[bits], 2 ** (bits - 1) - 1
    word, per_word = (np.uint16, 5) if legacy and bits == 3 else (np.uint32, 32 // bits)
    rows, columns = matrix.shape
    padded = np.pad(matrix.astype(dtype), [(0, 0), (0, -columns % size)])
    peaks = np.abs(padded.reshape(rows, -1, size)).max(axis=2)
    scales = (np.maximum(peaks, dtype(1e-4)) if legacy else peaks) / dtype(zero)
    with np.errstate(all="ignore"):
        codes = np.nan_to_num(np.rint(padded / scales.repeat(size, axis=1) + dtype(zero)), nan=0).clip(0, 2 * zero)
        codes[:, columns:] = 0
        scales = through_bfloat16(scales) if dtype == np.float32 else scales
        values = (codes - dtype(zero)) * scales.repeat(size, axis=1)
    words = sum(codes[:, place::per_word].astype(word) << word(bits * place) for place in range(per_word))
    return words, scales, values[:, :columns]


def expected_records(model, quant):
    """As a loader gives them."""
    records = {}
    for name, values in runtime_weights(model).items():
        if values.ndim == 1 or quant.startswith("q0"):
            records[name] = values.astype(np.float16) if "f16" in quant else through_bfloat16(values)
            continue
        is_table = any(table in name for table in ("wte", "wpe", "embed_tokens"))
        for ending, array in zip(("q_weight", "q_scale"), quantize(values, quant), strict=False):
            records[name.removesuffix("weight") + ending] = array.T if quant.endswith("_0") and not is_table else array
    return records


def read_records(folder):
    records = {}
    for shard in json.loads((folder / "tensor-cache.json").read_text())["records"]:
        content = (folder / shard["dataPath"]).read_bytes()
        for record in shard["records"]:
            raw = content[record["byteOffset"] : record["byteOffset"] + record["nbytes"]]
            if (record["dtype"], record["format"]) == ("float32", "f32-to-bf16"):
                raw = (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).tobytes()
            records[record["name"]] = np.frombuffer(raw, record["dtype"]).reshape(record["shape"])
    return records


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (name, found[name].dtype, found[name].shape) == (name, array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes(), name
