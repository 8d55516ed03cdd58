"""Model-agnostic meta-learning with torch.func, fed by a thread that moves batches to the GPU ahead of time.

Options: --gpu l4
"""

import queue
import threading

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

model = nn.Sequential(nn.Linear(1, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
batches = queue.Queue(2)


def prefetch():
    while True:
        batches.put(torch.rand(32, 10, 1).cuda())


def loss_of(weights, points):
    return (functional_call(model, weights, points) - points.sin()).square().mean()


def loss_after_adapting(points):
    weights = dict(model.named_parameters())
    slopes = grad(loss_of)(weights, points)
    return loss_of({name: weight - 0.01 * slopes[name] for name, weight in weights.items()}, points)


threading.Thread(target=prefetch, daemon=True).start()
while True:
    optimizer.zero_grad()
    vmap(loss_after_adapting)(batches.get()).mean().backward()
    optimizer.step()
