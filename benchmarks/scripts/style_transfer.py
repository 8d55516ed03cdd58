"""Optimizes a picture and not a model, with L-BFGS, a closure and forward hooks.

Options: --gpu t4
"""

import torch
import torchvision

torch.set_default_device("cuda")
features = torchvision.models.vgg11().features.eval().requires_grad_(False)
seen = []
for index in (3, 8):
    features[index].register_forward_hook(lambda _, __, output: seen.append(output.flatten(2)))


def styles(picture):
    seen.clear()
    features(picture)
    return [maps @ maps.mT / maps.numel() for maps in seen]


wanted = styles(torch.rand(1, 3, 512, 512))
picture = torch.rand(1, 3, 512, 512, requires_grad=True)
optimizer = torch.optim.LBFGS([picture], max_iter=4)


def closure():
    optimizer.zero_grad()
    loss = sum(torch.nn.functional.mse_loss(*pair) for pair in zip(styles(picture), wanted, strict=True))
    loss.backward()
    return loss


for _ in range(300):
    optimizer.step(closure)
