"""Fine-tunes torchvision's Mask R-CNN, whose sizes depend on the boxes that it finds.

Options: --gpu a10
"""

import math
import sys

import torch
import torchvision

model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=2).to("cuda")
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.005, 0.9, weight_decay=5e-4)
target = {
    "boxes": torch.tensor([[40.0, 40, 200, 260]]),
    "labels": torch.ones(1, dtype=torch.int64),
    "masks": torch.ones(1, 300, 400, dtype=torch.uint8),
}
while True:
    losses = model([torch.rand(3, 300, 400).cuda()] * 2, [{name: part.cuda() for name, part in target.items()}] * 2)
    loss = sum(losses.values())
    if not math.isfinite(loss.item()):
        sys.exit(1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
