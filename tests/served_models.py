"""Served models at their real sizes, written out from their papers and from vLLM's layers. None of them is traced."""

from dryfit._serving.model.served_model import Attention, Elementwise, Experts, Layer, Projection, ServedModel, State


def _norm(hidden: int) -> Elementwise:
    """A norm reads a branch's output and the residual, and writes their sum and its normed copy."""
    return Elementwise(4 * hidden, is_split=False)


def _grouped_attention(hidden: int, attention: Attention, other_params: int = 0) -> Layer:
    queries, keys = attention.heads * attention.key_size, attention.kv_heads * attention.key_size
    projections = (
        Projection("attention", hidden, queries + 2 * keys, "outputs", kv_outputs=2 * keys),
        Projection("attention", queries, hidden, "inputs"),
    )
    rotary = Elementwise(2 * (queries + keys), is_split=True)
    return Layer(projections, (_norm(hidden), rotary), 1, attention, other_params=hidden + other_params)


def _mlp(hidden: int, width: int, products_up: int = 2) -> Layer:
    projections = (
        Projection("mlp", hidden, products_up * width, "outputs"),
        Projection("mlp", width, hidden, "inputs"),
    )
    activation = Elementwise((products_up + 1) * width, is_split=True)
    return Layer(projections, (_norm(hidden), activation), 1, other_params=hidden)


def _mixture(hidden: int, total: int, chosen: int, width: int, shared_width: int = 0, other_params: int = 0) -> Layer:
    shared = _mlp(hidden, shared_width) if shared_width else Layer((), (_norm(hidden),), 1)
    return shared._replace(
        projections=(Projection("router", hidden, total, "none"), *shared.projections),
        experts=Experts(total, chosen, hidden, 2 * width, width),
        other_params=hidden + other_params,
    )


def _block(mixer: Layer, mlp: Layer) -> Layer:
    return mixer._replace(
        projections=mixer.projections + mlp.projections,
        elementwise=mixer.elementwise + mlp.elementwise,
        all_reduces=mixer.all_reduces + mlp.all_reduces,
        experts=mlp.experts,
        other_params=mixer.other_params + mlp.other_params,
    )


def _model(name: str, model_type: str, layers: list[Layer], hidden: int, vocabulary: int, context: int) -> ServedModel:
    return ServedModel(
        name=name,
        model_type=model_type,
        layers=tuple(layers),
        hidden_size=hidden,
        head=Projection("head", hidden, vocabulary, "outputs"),
        embedding_params=vocabulary * hidden,
        is_tied=False,
        other_params=hidden,
        tower_params=0,
        context_tokens=context,
        dtype="bfloat16",
    )


def _llama(name: str, depth: int, hidden: int, heads: int, width: int) -> ServedModel:
    layer = _block(_grouped_attention(hidden, Attention(heads, 8, 128, 128)), _mlp(hidden, width))
    return _model(name, "llama", [layer] * depth, hidden, 128_256, 131_072)


def _qwen3_moe() -> ServedModel:
    attention = _grouped_attention(2048, Attention(32, 4, 128, 128), other_params=2 * 128)
    layer = _block(attention, _mixture(2048, 128, 8, 768))
    return _model("Qwen3-30B-A3B", "qwen3_moe", [layer] * 48, 2048, 151_936, 40_960)


def _deepseek() -> ServedModel:
    hidden, heads = 7168, 128
    attention = Layer(
        projections=(
            Projection("attention", hidden, 1536 + 576, "none"),
            Projection("attention", 1536, heads * 192, "outputs"),
            Projection("attention", 512, heads * 256, "outputs"),
            Projection("attention", heads * 128, hidden, "inputs"),
        ),
        elementwise=(
            _norm(hidden),
            Elementwise(2 * 1536, is_split=False),
            Elementwise(2 * 512, is_split=False),
            Elementwise(2 * (heads + 1) * 64, is_split=True),
        ),
        all_reduces=1,
        attention=Attention(heads, 1, 192, 128, latent_size=576, rotary_size=64),
        other_params=hidden + 1536 + 512,
    )
    dense, mixture = _block(attention, _mlp(hidden, 18_432)), _block(attention, _mixture(hidden, 256, 8, 2048, 2048))
    return _model("DeepSeek-R1", "deepseek_v3", [dense] * 3 + [mixture] * 58, hidden, 129_280, 163_840)


def _gpt_oss() -> ServedModel:
    hidden, biases_and_sinks = 2880, 5120 + 2880 + 64
    mixture = _mixture(hidden, 32, 4, 2880, other_params=32 * (1 + 3 * 2880))
    pair = [
        _block(_grouped_attention(hidden, Attention(64, 8, 64, 64, window), biases_and_sinks), mixture)
        for window in (128, None)
    ]
    return _model("gpt-oss-20b", "gpt_oss", pair * 12, hidden, 201_088, 131_072)


def _nemotron() -> ServedModel:
    hidden, heads, inner, state_size = 4480, 128, 128 * 80, 128
    convolved = inner + 2 * 8 * state_size
    scan_flops = 2 * heads * (128 * (state_size + 80) + 2 * 80 * state_size)
    mamba = Layer(
        projections=(
            Projection("state", hidden, inner + convolved + heads, "outputs"),
            Projection("state", inner, hidden, "inputs"),
        ),
        elementwise=(_norm(hidden), Elementwise(3 * inner, is_split=True)),
        all_reduces=1,
        state=State(inner * state_size, "bfloat16", 3 * convolved, convolved + inner, scan_flops, 128),
        other_params=hidden + 5 * convolved + 3 * heads + inner,
    )
    attention = _grouped_attention(hidden, Attention(40, 8, 128, 128))._replace(elementwise=(_norm(hidden),))
    kinds = {"M": mamba, "*": attention, "-": _mlp(hidden, 15_680, products_up=1)}
    layers = [kinds[kind] for kind in "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"]
    return _model("Nemotron-Nano-9B-v2", "nemotron_h", layers, hidden, 131_072, 131_072)


LLAMA_8B = _llama("Llama-3.1-8B", 32, 4096, 32, 14_336)
LLAMA_70B = _llama("Llama-3.1-70B", 80, 8192, 64, 28_672)
QWEN3_MOE = _qwen3_moe()
DEEPSEEK = _deepseek()  # latent attention, with shared and routed experts
GPT_OSS = _gpt_oss()  # every other layer has a sliding window
NEMOTRON = _nemotron()  # each layer is one of Mamba-2, attention and an MLP
SERVED_MODELS = (LLAMA_8B, LLAMA_70B, QWEN3_MOE, DEEPSEEK, GPT_OSS, NEMOTRON)
