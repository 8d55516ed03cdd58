"""The layers that sentence-transformers puts around a transformer, with its weights' names and shapes.

The library's own classes need a tokenizer and weights, and it is seldom installed where a job is planned. Each layer
here is built from the saved settings, and updates a dict of features as they do. The tests compare the two.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Features = dict[str, Any]
Settings = Mapping[str, Any]

TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"
_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _OnOneFeature(nn.Module):
    """A layer that maps one feature to another, by default the sentence's embedding to itself."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.reads = settings.get("module_input_name") or SENTENCE
        self.writes = settings.get("module_output_name") or self.reads

    def forward(self, features: Features) -> Features:
        return features | {self.writes: self.mapped(features[self.reads])}

    def mapped(self, embedding: Tensor) -> Any:
        raise NotImplementedError


class Dense(_OnOneFeature):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        sizes = settings["in_features"], settings["out_features"]
        # The library takes Tanh in place of any class from outside torch.
        package, _, name = str(settings.get("activation_function")).rpartition(".")
        self.activation_function = getattr(nn, name if package.startswith("torch.") else "Tanh")()
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def mapped(self, embedding: Tensor) -> Any:
        output = self.activation_function(self.linear(embedding))
        return output if self.residual is None else output + self.residual(embedding)


class Normalize(_OnOneFeature):
    def forward(self, features: Features) -> Features:
        return super().forward(features) if self.reads in features else features

    def mapped(self, embedding: Tensor) -> Any:
        return functional.normalize(embedding, dim=-1)


class LayerNorm(_OnOneFeature):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.norm = nn.LayerNorm(settings["dimension"])

    def mapped(self, embedding: Tensor) -> Any:
        return self.norm(embedding)


class Dropout(_OnOneFeature):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.share = settings.get("dropout", 0.2)

    def mapped(self, embedding: Tensor) -> Any:
        return functional.dropout(embedding, self.share, self.training)


class Pooling(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        modes = settings.get("pooling_mode") or [mode for old, mode in _OLD_POOLING_FLAGS.items() if settings.get(old)]
        self.modes = tuple([modes] if isinstance(modes, str) else modes or ["mean"])
        if unknown := set(self.modes) - set(_OLD_POOLING_FLAGS.values()):
            raise ValueError(f"there is no pooling mode {unknown.pop()!r}")

    def forward(self, features: Features) -> Features:
        return features | {SENTENCE: torch.cat([self._pooled(features[TOKENS], mode) for mode in self.modes], -1)}

    def _pooled(self, tokens: Tensor, mode: str) -> Tensor:
        """Pool over the tokens. The mask hides none of them, but applying it takes memory."""
        if mode == "cls":
            return tokens[:, 0]
        mask = tokens.new_ones(*tokens.shape[:2], 1, dtype=torch.float32 if mode == "weightedmean" else None)
        weights = mask.cumsum(1) if mode == "weightedmean" else mask
        masked = tokens * weights
        if mode == "max":
            return masked.max(1).values
        if mode == "lasttoken":
            return masked[:, -1].clone()
        total = weights.sum(1).sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(1)
        return (masked.sum(1) / total).to(tokens.dtype)


class WeightedLayerPooling(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.start = settings.get("layer_start", 4)
        self.layer_weights = nn.Parameter(torch.ones(settings.get("num_hidden_layers", 12) + 1 - self.start))

    def forward(self, features: Features) -> Features:
        if not features.get("all_layer_embeddings"):  # the transformer's config does not ask for them
            return features
        layers = torch.stack(features["all_layer_embeddings"])[self.start :]
        return features | {TOKENS: (self.layer_weights.view(-1, 1, 1, 1) * layers).sum(0) / self.layer_weights.sum()}


class CNN(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.get("in_embedding_dimension") or settings["in_word_embedding_dimension"]
        kernels = settings.get("kernel_sizes", [1, 3, 5])
        shapes = zip(kernels, settings.get("stride_sizes") or [1] * len(kernels), strict=False)
        channels = settings.get("out_channels", 256)
        self.convs = nn.ModuleList(nn.Conv1d(width, channels, size, stride, (size - 1) // 2) for size, stride in shapes)

    def forward(self, features: Features) -> Features:
        tokens = features[TOKENS].clone().transpose(1, 2)  # the library masks a copy
        return features | {TOKENS: torch.cat([conv(tokens) for conv in self.convs], 1).transpose(1, 2)}


class LSTM(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.get("embedding_dimension") or settings["word_embedding_dimension"]
        defaults = {"num_layers": 1, "dropout": 0, "bidirectional": True}
        options = {name: settings.get(name, default) for name, default in defaults.items()}
        self.encoder = nn.LSTM(width, settings["hidden_dim"], batch_first=True, **options)

    def forward(self, features: Features) -> Features:
        return features | {TOKENS: self.encoder(features[TOKENS])[0]}


class StaticEmbedding(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.embedding = nn.EmbeddingBag(*settings["table_shape"])

    def forward(self, features: Features) -> Features:
        return features | {SENTENCE: self.embedding(features["input_ids"])}


class WordEmbeddings(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.emb_layer = nn.Embedding(*settings["table_shape"]).requires_grad_(bool(settings.get("update_embeddings")))

    def forward(self, features: Features) -> Features:
        return features | {TOKENS: self.emb_layer(features["input_ids"])}


class WordWeights(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.emb_layer = nn.Embedding(len(settings["vocab"]), 1)

    def forward(self, features: Features) -> Features:
        return features | {TOKENS: features[TOKENS] * self.emb_layer(features["input_ids"])}


class SparseStaticEmbedding(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(settings["table_shape"]), requires_grad=not settings.get("frozen"))

    def forward(self, features: Features) -> Features:
        ids = features["input_ids"]
        return features | {SENTENCE: ids.new_zeros(len(ids), len(self.weight)).scatter_(1, ids, 1) * self.weight}


class SpladePooling(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.sums, self.chunk_tokens = (
            settings.get("pooling_strategy") == "sum",
            max(settings.get("chunk_size") or 0, 0),
        )
        self.logarithms = 2 if settings.get("activation_function") == "log1p_relu" else 1

    def forward(self, features: Features) -> Features:
        logits = features[TOKENS]
        pooled = logits.new_zeros(len(logits), logits.shape[2])
        for start in range(0, logits.shape[1], step := self.chunk_tokens or logits.shape[1]):
            chunk = logits[:, start : start + step]
            scores = (chunk * chunk.new_ones(*chunk.shape[:2], 1)).relu_()
            for _ in range(self.logarithms):
                scores = scores.log1p() if self.training else scores.log1p_()
            pooled = pooled + scores.sum(1) if self.sums else torch.maximum(pooled, scores.max(1).values)
        return features | {SENTENCE: pooled}


class SparseAutoEncoder(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width, latents, self.k = settings["input_dim"], settings.get("hidden_dim", 512), settings.get("k", 8)
        self.reconstructed = (self.k, 4 * self.k, *filter(None, [settings.get("k_aux", 512)]))
        self.pre_bias, self.latent_bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(latents))
        self.encoder = nn.Linear(width, latents, bias=False)
        self.register_buffer("stats_last_nonzero", torch.zeros(latents, dtype=torch.int64))

    def forward(self, features: Features) -> Features:
        latents = self.encoder(features[SENTENCE] - self.pre_bias) + self.latent_bias

        def largest(count: int) -> Tensor:
            values, indices = latents.topk(count)
            return torch.zeros_like(latents).scatter_(-1, indices, values).relu()

        counts = self.reconstructed if self.training else ()
        decoded = [largest(count) @ self.encoder.weight + self.pre_bias for count in counts]
        errors = [functional.mse_loss(each, features[SENTENCE].detach()) for each in decoded]
        return features | {SENTENCE: largest(self.k), "reconstruction_errors": errors}


class LogitScore(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.reads = settings.get("module_input_name", "causal_logits")
        self.true_token, self.false_token = settings["true_token_id"], settings.get("false_token_id")

    def forward(self, features: Features) -> Features:
        logits = features[self.reads][:, -1]
        against = 0 if self.false_token is None else logits[:, self.false_token]
        return features | {"scores": (logits[:, self.true_token] - against).unsqueeze(1)}
