"""A GPT-2-sized decoder written out by hand, in the variants that `peaks.csv` describes for its rasbt_gpt rows."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, VOCABULARY, CONTEXT, DROPOUT = 768, 12, 12, 50257, 1024, 0.1


class WrittenNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        normalized = (x - mean) / torch.sqrt(variance + 1e-5)
        return self.scale * normalized + self.shift


class WrittenGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Attention(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT).triu(1) if kind == "stored mask" else None)

    def forward(self, x):
        query, key, value = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in self.projections)
        if self.kind == "sdpa":
            mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=DROPOUT, is_causal=True)
        else:
            future = torch.ones(CONTEXT, CONTEXT, device=x.device).triu(1) if self.future is None else self.future
            scores = (query @ key.mT).masked_fill_(future.bool(), -math.inf)
            mixed = functional.dropout(torch.softmax(scores / math.sqrt(WIDTH / HEADS), -1), DROPOUT) @ value
        return self.output(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class TextbookGpt(nn.Module):
    def __init__(self, attention: str, native_layers: bool) -> None:
        super().__init__()
        norm = nn.LayerNorm if native_layers else WrittenNorm

        def block() -> nn.Module:
            activation = nn.GELU("tanh") if native_layers else WrittenGelu()
            mlp = (nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH))
            return nn.Sequential(
                Residual(norm(WIDTH), Attention(attention), nn.Dropout(DROPOUT)),
                Residual(norm(WIDTH), *mlp, nn.Dropout(DROPOUT)),
            )

        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(nn.Dropout(DROPOUT), *(block() for _ in range(LAYERS)), norm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self.head(self.body(self.tokens(ids) + self.positions(positions)))
