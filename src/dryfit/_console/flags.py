"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from dryfit._workload.workload import Attention, Mode, Optimizer, Precision, Quant, ScheduleName, flag

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        show_default=False,
        help="A built-in name, Hugging Face id, folder, config.json, torchvision:NAME, timm:NAME, file.py:factory "
        "or saved trace.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Also write .json, .csv, .md, .html, .svg or .png."),
]
Prices = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Your prices, or a SkyPilot catalog. It may be repeated.")
]
LivePrices = Annotated[bool, typer.Option("--live-prices", help="Fetch today's prices with gpuhunt.")]
DeviceName = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: the best that is here.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


def _one_of(choices: Any) -> str:
    return ", ".join(get_args(choices))


# Values are checked by Workload, so that the command and the library word a fault alike.
_WORKLOAD_FLAGS: dict[str, tuple[Any, str]] = {
    "mode": (str, f"{_one_of(Mode)}. Default: train, or for profile and split infer."),
    "batch": (int, "The micro-batch of one replica. Default: 1."),
    "seq": (int, "Tokens. Default: the model's context, 2048 at most."),
    "image": (int, "The image's side. Default: the model's own."),
    "input": (list[str], "One sample's SHAPE or SHAPE:DTYPE, such as 3x224x224. Repeat it for each argument."),
    "new_tokens": (int, "Tokens to generate. Default: 128."),
    "precision": (str, f"{_one_of(Precision)}. Default: the model's own."),
    "optimizer": (str, f"{_one_of(Optimizer)}. Default: adamw."),
    "gpu": (str, "An id from `dryfit hardware`, or a name such as 'RTX 4090'."),
    "hardware": (str, "A CSV, JSON or TOML file with cards of your own."),
    "gpus": (int, "How many GPUs. Default: 1."),
    "gpus_per_node": (int, "GPUs in one machine. Default: 8."),
    "parallel": (str, "dataparallel, ddp, zero1, zero2, fsdp, tensor, pipeline, or a product such as fsdp=8,tensor=4."),
    "microbatches": (int, "Micro-batches, each of --batch, that go through a pipeline in a step. Default: 1."),
    "schedule": (str, f"A pipeline's order of work: {_one_of(ScheduleName)}. Default: 1f1b."),
    "chunks": (int, "Chunks of the model on each GPU, for --schedule interleaved. Default: 2."),
    "at": (str, "Cut a pipeline before these modules, named with commas. Default: the best cut."),
    "attention": (str, f"{_one_of(Attention)}. Default: the model's own."),
    "checkpointing": (bool, "Recompute each block's activations in backward."),
    "accumulate": (int, "Micro-batches for each optimizer step. Default: 1."),
    "channels_last": (bool, "Keep images and convolution weights in NHWC."),
    "compile": (bool, "Run under torch.compile."),
    "lora": (int, "Train LoRA adapters of this rank."),
    "lora_targets": (str, "Module names with commas, or all-linear. Default: peft's."),
    "quant": (str, f"Store weights in {_one_of(Quant)}."),
    "chunked_loss": (bool, "Compute a language model's loss a chunk of tokens at a time."),
    "keep_grads": (bool, "Zero the gradients between steps instead of freeing them."),
    "no_cache": (bool, "Neither read nor write the trace cache."),
}


def with_workload(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command that takes `**workload` a flag for each field. It receives only those that were given."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not inspect.Parameter.VAR_KEYWORD]
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(flag(name), help=text, rich_help_panel="Workload")],
        )
        for name, (kind, text) in _WORKLOAD_FLAGS.items()
        if name not in {parameter.name for parameter in own}
    ]

    @wraps(command)
    def run(**values: Any) -> None:
        command(**{name: value for name, value in values.items() if value is not None or name not in _WORKLOAD_FLAGS})

    run.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return run
