"""Compares dryfit with popular FLOP counters and memory calculators, on the same models in one run.

./run pip install fvcore thop ptflops torchinfo calflops
./run python benchmarks/peers.py MEASUREMENTS counting_cases.py

A count is right within 10% of the closed form, which leaves room for the biases and activations that some tools add.
Multiply-adds are doubled. Each peer is tried on the CPU and on the meta device, and keeps its better count.
"""

import argparse
import contextlib
import csv
import io
import logging
import multiprocessing
import runpy
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import calflops
import fvcore.nn
import ptflops
import thop
import torch
import torchinfo
import torchvision
import transformers
from accelerate.commands.estimate import estimate_training_usage
from memory import memtracker_peak, optimizer_of, read, workload_of
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dryfit

RESULTS = Path(__file__).parent / "results/peers.csv"
TOLERANCE = 0.1


def stock_models() -> Iterator[tuple[str, nn.Module, tuple, int]]:
    """Yield the stock models, each with its multiply-adds in closed form."""

    def blocks(layers: int, tokens: int, width: int) -> int:
        return layers * tokens * (12 * width**2 + 2 * tokens * width)

    def tokens(count: int) -> tuple:
        return (torch.full((1, count), 5),)

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    yield "GPT-2", gpt2, tokens(1024), blocks(12, 1024, 768) + 1024 * 768 * 50257
    bert = transformers.BertModel(transformers.BertConfig(return_dict=False), add_pooling_layer=False)
    yield "BERT", bert, tokens(512), blocks(12, 512, 768)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    llama = transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=4, use_cache=False, return_dict=False, **sizes)
    )
    yield "Llama", llama, tokens(2048), 4 * 2048 * 512 * (2 * 512 + 2 * 128 + 3 * 1408 + 2 * 2048)
    image = (torch.randn(1, 3, 224, 224),)
    yield "ViT-B/16", torchvision.models.vit_b_16(), image, blocks(12, 197, 768) + 196 * 768 * 768 + 768 * 1000
    convolutions = ((224, 3, 64), (112, 64, 128), (56, 128, 256), (56, 256, 256), (28, 256, 512), (28, 512, 512))
    macs = sum(9 * side**2 * inward * outward for side, inward, outward in (*convolutions, *[(14, 512, 512)] * 2))
    yield "VGG-11", torchvision.models.vgg11(), image, macs + 4096 * (25088 + 4096 + 1000)
    lstm = nn.LSTM(256, 512, bidirectional=True, batch_first=True)
    yield "LSTM", nn.Sequential(lstm), (torch.randn(1, 100, 256),), 2 * 100 * 4 * 512 * (256 + 512)
    upsample = nn.Sequential(nn.ConvTranspose2d(64, 32, 4, 2, 1))
    yield "Transposed convolution", upsample, (torch.randn(1, 64, 32, 32),), 32 * 32 * 64 * 32 * 16


def flop_counter_mode(model: nn.Module, args: tuple) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*args)
    return counter.get_total_flops()


class FixedInputs(nn.Module):
    """Calls a model with fixed inputs, for a tool that can pass only one tensor."""

    def __init__(self, model: nn.Module, args: tuple) -> None:
        super().__init__()
        self.model, self.args = model, args

    def forward(self, _: torch.Tensor) -> object:
        return self.model(*self.args)


COUNTERS: dict[str, Callable[[nn.Module, tuple], float]] = {
    "dryfit": lambda model, args: dryfit.profile(model, args=args).forward_flops,
    "FlopCounterMode": flop_counter_mode,
    "fvcore": lambda model, args: 2 * fvcore.nn.FlopCountAnalysis(model, args).total(),
    "thop": lambda model, args: 2 * thop.profile(model, args, verbose=False)[0],
    "ptflops": lambda model, args: (
        2 * ptflops.get_model_complexity_info(FixedInputs(model, args), (1,), False, False)[0]
    ),
    "torchinfo": lambda model, args: 2 * torchinfo.summary(model, input_data=list(args), verbose=0).total_mult_adds,
    "calflops": lambda model, args: (
        2 * calflops.calculate_flops(FixedInputs(model, args), (1,), output_as_string=False)[1]
    ),
}


def count_errors(models: Iterable[tuple[str, nn.Module, tuple, int]]) -> Iterator[tuple[str, str, float | str]]:
    for name, model, args, flops in models:
        for tool, count in COUNTERS.items():
            outcomes = [
                in_subprocess(partial(error_on, device, count, model, args, flops)) for device in ("cpu", "meta")
            ]
            errors = [outcome for outcome in outcomes if not isinstance(outcome, str)]
            yield tool, name, outcomes[0] if tool == "dryfit" else min(errors, key=abs, default=outcomes[0])


def error_on(device: str, count: Callable, model: nn.Module, args: tuple, flops: int) -> float | str:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if device == "meta" and hasattr(model, "config"):
                model.config.use_cache = True  # without it transformers reads the positions, which meta tensors lack
            moved = tuple(arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args)
            return float(count(model.to(device).eval(), moved)) / flops - 1
    except Exception as error:
        return type(error).__name__


def in_subprocess(work: Callable[[], float | str]) -> float | str:
    """Run `work` in its own process, since some tools leave hooks on the model and patches on torch."""
    context = multiprocessing.get_context("fork")
    outcome = context.SimpleQueue()
    process = context.Process(target=lambda: outcome.put(work()))
    process.start()
    process.join()
    return "crash" if outcome.empty() else outcome.get()


def memory_errors(measurements: Path) -> Iterator[tuple[str, str, float]]:
    """Compare each tool's memory for training with Adam in fp32 on one GPU, the case that the simpler ones describe."""
    for row in read(measurements / "memory/peaks.csv"):
        is_plain = (row["parallel"], row["autocast"], row["param_dtype"]) == ("none", "none", "float32")
        if not (is_plain and row["image_size"] and row["metric"] == "max_memory_allocated" and row["gpu"] == "L40S"):
            continue
        build, example, loss = workload_of(row)
        with torch.device("meta"):
            model = build()
        summary = torchinfo.summary(model, input_data=example, verbose=0, mode="train")
        peaks = {
            "dryfit": dryfit.memory(
                model, args=(example,), loss=loss, optimizer=optimizer_of(row)
            ).peak_allocated_bytes,
            "MemTracker": memtracker_peak(build, example, loss, torch.optim.Adam),
            "torchinfo": summary.total_input + summary.total_output_bytes + summary.total_param_bytes,
            "accelerate": max(estimate_training_usage(summary.total_param_bytes, "float32").values()),
        }
        for tool, peak in peaks.items():
            yield tool, row["id"], peak / int(row["bytes"]) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cases", type=Path, help="A module whose CASES build small models with known FLOPs.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    dryfit.profile(nn.Linear(1, 1), input="1")  # so that each fork need not import it
    cases = runpy.run_path(str(options.cases))["CASES"]

    def hard_cases() -> Iterator[tuple[str, nn.Module, tuple, int]]:
        for name, build in cases.items():
            case = build()
            yield name, case["model"], case["args"], case["forward_flops"]

    suites = {
        "stock models": partial(count_errors, ((*model, 2 * macs) for *model, macs in stock_models())),
        "hard cases": partial(count_errors, hard_cases()),
        "training memory": partial(memory_errors, options.measurements),
    }
    with RESULTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["suite", "tool", "version", "case", "error"])
        for suite, run in suites.items():
            by_tool: dict[str, list[float | str]] = {}
            for tool, name, error in run():
                by_tool.setdefault(tool, []).append(error)
                package = "torch" if tool in ("FlopCounterMode", "MemTracker") else tool
                writer.writerow(
                    [suite, tool, version(package), name, error if isinstance(error, str) else f"{error:+.1%}"]
                )
            for tool, errors in by_tool.items():
                known = [error for error in errors if not isinstance(error, str)]
                right = sum(abs(error) <= TOLERANCE for error in known)
                print(
                    f"{suite}: {tool} has {right} of {len(errors)} right; {min(known):+.1%} to {max(known):+.1%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
