"""Predicts the kernels that Liger measured alone on an A100, fused and plain, and prints the errors.

    python benchmarks/fused_kernels.py FILE.csv

FILE.csv has rows of Liger's benchmark/data/all_benchmark_data.csv, with the columns kernel, provider, x_name, x, fixed
(JSON), ms and peak_allocated_bytes. Each measurement also holds tensors of its script's, so the memory that is compared
is what the fused kernel saves over the plain one. The rows go to benchmarks/results/fused_kernels.csv.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

import dryfit

RESULTS = Path(__file__).parent / "results" / "fused_kernels.csv"


class Alone(nn.Module):
    """One layer on an input that needs a gradient."""

    def __init__(self, layer: nn.Module, *shape: int) -> None:
        super().__init__()
        self.layer, self.input = layer, nn.Parameter(torch.empty(shape))

    def forward(self, _: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.layer(self.input),)


class Head(Alone):
    def get_output_embeddings(self) -> nn.Module:
        return self.layer


def case(kernel: str, sizes: dict, is_fused: bool) -> tuple[nn.Module, dict] | None:
    """Return the module and the options that stand for a row, or None for a kernel that is not compared."""
    layers = {"fused_kernels": is_fused, "loss": lambda output: output[0].sum()}
    if kernel == "fused_linear_cross_entropy":
        head = Head(nn.Linear(sizes["H"], sizes["V"], bias=False), 1, sizes["BT"], sizes["H"])
        labels = torch.zeros(sizes["BT"], dtype=torch.int64, device="meta")
        plain = {"loss": lambda output: nn.functional.cross_entropy(output[0][0], labels)}
        return head, {"loss_kernel": "fused-linear"} if is_fused else plain
    if kernel == "rms_norm":
        return Alone(llama.LlamaRMSNorm(sizes["H"]), sizes["M"], sizes["H"]), layers
    if kernel in ("geglu", "swiglu"):
        config = LlamaConfig(**{name: sizes[name] for name in ("hidden_size", "intermediate_size", "hidden_act")})
        return Alone(llama.LlamaMLP(config), sizes.get("B") or sizes["bsz"], sizes["T"], config.hidden_size), layers
    return None


def predicted(row: dict[str, str]) -> tuple[float, int] | None:
    """Return the milliseconds and the peak bytes of a forward and a backward."""
    with torch.device("meta"):
        found = case(
            row["kernel"], json.loads(row["fixed"]) | {row["x_name"]: int(row["x"])}, row["provider"] == "liger"
        )
    if found is None:
        return None
    options = found[1] | {"args": (torch.ones(1, 1),), "gpu": row["gpu"], "precision": "bf16", "optimizer": "none"}
    return 1e3 * dryfit.speed(found[0], **options).step_seconds, dryfit.memory(found[0], **options).peak_allocated_bytes


def main(path: str) -> None:
    with Path(path).open(encoding="utf-8") as file:
        rows = {(row["kernel"], row["x"], row["provider"] == "liger"): row for row in csv.DictReader(file)}
    results = []
    for (kernel, size, is_fused), fused in rows.items():
        if is_fused and (ours := predicted(fused)) and (theirs := predicted(plain := rows[kernel, size, False])):
            saved = int(plain["peak_allocated_bytes"]) - int(fused["peak_allocated_bytes"])
            errors = {
                "fused_time_error": ours[0] / float(fused["ms"]) - 1 if fused["ms"] else None,
                "plain_time_error": theirs[0] / float(plain["ms"]) - 1 if plain["ms"] else None,
                "saved_memory_error": (theirs[1] - ours[1]) / saved - 1,
            }
            rounded = {name: error and round(error, 3) for name, error in errors.items()}
            results.append({"kernel": kernel, "size": size} | rounded)
            print(*results[-1].values())
    with RESULTS.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, results[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(results)


if __name__ == "__main__":
    main(sys.argv[1])
