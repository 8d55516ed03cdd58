"""Mixtures of experts as users write them. Each `route` function returns a layer's output for rows of tokens."""

import torch
from torch import nn
from torch.nn.functional import one_hot

WIDTH = EXPERTS = 8  # equal on purpose
PICKED = 2


def expert():
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.ReLU(), nn.Linear(12, WIDTH))


EXPERT_PARAMS = 2 * WIDTH * 12 + 12 + WIDTH


class Mixture(nn.Module):
    def __init__(self, route, options=EXPERTS):
        super().__init__()
        self.route, self.gate = route, nn.Linear(WIDTH, options, bias=False)
        self.shared = nn.ModuleList(expert() for _ in range(EXPERTS))
        self.experts = nn.ModuleList(expert() for _ in range(EXPERTS))

    def forward(self, x):
        rows = x.flatten(0, 1)
        return (self.route(self, rows, self.gate(rows)) + sum(own(rows) for own in self.shared)).view_as(x)


def send(layer, rows, chosen):
    output = torch.zeros_like(rows)
    for number, own in enumerate(layer.experts):
        tokens = torch.where(chosen == number)[0]
        if len(tokens):
            output.index_add_(0, tokens, own(rows[tokens]))
    return output


def top_k(layer, rows, scores):
    return send(layer, rows, scores.sigmoid().topk(PICKED).indices)


def grouped(layer, rows, scores):
    best = scores.view(len(rows), 2, -1).topk(3).values.sum(-1).topk(1).indices
    allowed = one_hot(best[:, 0], 2).repeat_interleave(EXPERTS // 2, dim=1)
    return send(layer, rows, (scores * allowed).topk(PICKED).indices)


def by_sorting(layer, rows, scores):
    return send(layer, rows, scores.argsort(-1, descending=True)[:, :PICKED])


def one_spare(layer, rows, scores):
    return send(layer, rows, scores.topk(PICKED + 1).indices[:, :PICKED])


def slot_by_slot(layer, rows, scores):
    chosen = scores.topk(PICKED).indices
    return sum(send(layer, rows, chosen[:, slot : slot + 1]) for slot in range(PICKED))


def token_by_token(layer, rows, scores):
    chosen = scores.topk(PICKED).indices.tolist()
    return torch.stack([sum(layer.experts[n](row) for n in own) for row, own in zip(rows, chosen, strict=True)])


def best_twice(layer, rows, scores):
    scores = scores - scores.max(-1, keepdim=True).values
    first = scores.argmax(-1)
    second = scores.masked_fill(one_hot(first, EXPERTS).bool(), -torch.inf).argmax(-1)
    return send(layer, rows, torch.stack([first, second], 1))


def sampled(layer, rows, scores):
    return send(layer, rows, scores.softmax(-1).multinomial(PICKED))


def hashed(layer, rows, _):
    return send(layer, rows, torch.arange(len(rows) * PICKED, device=rows.device).view(-1, PICKED) * 3 % EXPERTS)


def expert_choice(layer, rows, scores):
    output, chosen = torch.zeros_like(rows), scores.t().topk(len(rows) * PICKED // EXPERTS).indices
    for own, tokens in zip(layer.experts, chosen, strict=True):
        output.index_add_(0, tokens, own(rows[tokens]))
    return output


def dense_with_gates(layer, rows, scores):
    values, chosen = scores.topk(PICKED)
    gates = torch.zeros_like(scores).scatter(1, chosen, values)
    return sum(gates[:, number, None] * own(rows) for number, own in enumerate(layer.experts))


class Stacked(nn.Module):
    """Its router's weight has the shape of its experts' biases."""

    def __init__(self, is_dense):
        super().__init__()
        self.is_dense, self.gate = is_dense, nn.Parameter(torch.ones(EXPERTS, WIDTH))
        self.weight = nn.Parameter(torch.ones(EXPERTS, WIDTH, WIDTH))
        self.bias = nn.Parameter(torch.ones(EXPERTS, WIDTH))

    def forward(self, x):
        rows = x.flatten(0, 1)
        values, chosen = (rows @ self.gate.t()).topk(PICKED)
        if self.is_dense:
            gates = torch.zeros_like(rows).scatter(1, chosen, values)
            return ((torch.einsum("td,edf->tef", rows, self.weight) + self.bias) * gates[..., None]).sum(1)
        return (torch.einsum("td,tkdf->tkf", rows, self.weight[chosen]) + self.bias[chosen]).sum(1)


class PrunedLayers(nn.Module):
    """It keeps the best of as many tokens as it has layers, and has no experts."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(expert() for _ in range(EXPERTS))

    def forward(self, x):
        x = x[0, x[0].sum(-1).topk(PICKED).indices]
        for layer in self.layers:
            x = x + layer(x)
        return x
