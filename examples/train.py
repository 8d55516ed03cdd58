"""An ordinary training script for a small language model, with an ordinary mistake, for `dryfit run` to find."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
options = parser.parse_args()

blocks = [nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12)]
model = nn.Sequential(nn.Embedding(32000, 768), *blocks, nn.Linear(768, 32000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
predictions = []
for step in range(10_000):
    tokens = torch.randint(32000, (options.batch_size, 1024)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    predictions.append(logits)
    print(f"step {step}: loss {loss.item():.3f}")
    torch.save(model.state_dict(), "model.pt")
