"""A small GPT's training loop, written as a user would write it. `validate` dry-runs it, and then runs it for real."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(hidden))
        query, key, value = (part.view(*part.shape[:2], -1, 64).transpose(1, 2) for part in projected.chunk(3, -1))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return output


def train(options: argparse.Namespace) -> None:
    device, width, vocabulary = torch.device(options.device), options.width, options.vocabulary
    blocks = [Block(width) for _ in range(options.layers)]
    head = nn.Linear(width, vocabulary, bias=False)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), head).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    dtype = torch.float16 if options.precision == "amp-fp16" else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, init_scale=256, enabled=options.precision == "amp-fp16")
    for _ in range(options.steps):
        tokens = torch.randint(vocabulary, (options.batch, options.seq + 1)).to(device)
        with torch.autocast(device.type, dtype, enabled=options.precision != "fp32"):
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for size in ("batch", "seq", "width", "layers", "vocabulary"):
        parser.add_argument(f"--{size}", type=int, required=True)
    parser.add_argument("--precision", choices=("fp32", "amp-bf16", "amp-fp16"), default="fp32")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda")
    train(parser.parse_args())
