"""The suite's models, each at a few sizes. All have random weights, so nothing is downloaded."""

from typing import Any

from dryfit._models.model_spec import ModelSpec


def _transformers(name: str, model_type: str, architecture: str, **settings: Any) -> ModelSpec:
    return ModelSpec(name, "config", {"model_type": model_type, "architectures": [architecture], **settings})


def _blocks(width: int, layers: int, feed_forward: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": feed_forward}
    return sizes | {"num_attention_heads": width // 64}


def _key_heads(width: int) -> int:
    """The narrow models, for CPUs, group no queries. Before torch 2.14, a CPU fused those in fp32 and CUDA did not."""
    return width // (256 if width >= 512 else 64)


def resnet(width: int, depths: list[int]) -> ModelSpec:
    sizes = {"embedding_size": width, "hidden_sizes": [width * 2**stage for stage in range(2, 6)], "depths": depths}
    name = f"ResNet-{3 * sum(depths) + 2} of width {width}"
    return _transformers(name, "resnet", "ResNetForImageClassification", num_labels=1000, **sizes)


def mobilenet() -> ModelSpec:
    return ModelSpec("MobileNetV2", "torchvision", "mobilenet_v2")


def vit(width: int, layers: int) -> ModelSpec:
    sizes = _blocks(width, layers, 4 * width)
    return _transformers(f"ViT {layers}x{width}", "vit", "ViTForImageClassification", num_labels=1000, **sizes)


def bert(width: int, layers: int, vocabulary: int) -> ModelSpec:
    sizes = _blocks(width, layers, 4 * width)
    return _transformers(f"BERT {layers}x{width}", "bert", "BertForMaskedLM", vocab_size=vocabulary, **sizes)


def llama(width: int, layers: int, vocabulary: int) -> ModelSpec:
    sizes = _blocks(width, layers, 11 * width // 4) | {"num_key_value_heads": _key_heads(width)}
    return _transformers(f"Llama {layers}x{width}", "llama", "LlamaForCausalLM", vocab_size=vocabulary, **sizes)


def mixtral(width: int, layers: int, vocabulary: int) -> ModelSpec:
    sizes = _blocks(width, layers, 2 * width) | {"num_key_value_heads": _key_heads(width)}
    sizes |= {"num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": vocabulary}
    return _transformers(f"Mixtral {layers}x{width}", "mixtral", "MixtralForCausalLM", **sizes)
