"""The command lines of `dryfit weights`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer(no_args_is_help=True, help="Plan, pack, verify and evaluate quantized weights for MLC and WebLLM.")

Model = Annotated[
    str, typer.Argument(metavar="MODEL", show_default=False, help="A built-in name, Hugging Face id or folder.")
]
CacheFolder = Annotated[
    Path, typer.Argument(metavar="DIR", show_default=False, help="A cache's folder, or its manifest.")
]
NewFolder = Annotated[Path, typer.Argument(metavar="OUT", show_default=False, help="A new or empty folder.")]
CacheFolders = Annotated[
    list[Path] | None, typer.Argument(metavar="[DIR]...", show_default=False, help="Caches made from it.")
]


@command_for(app, lambda: dryfit.weights.plan)
def plan(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """List a cache's tensors, shards and size, from the config alone."""
    with working(debug):
        result = dryfit.weights.plan(model, **options)
    print_result(result, json)


@command_for(app, lambda: dryfit.weights.pack)
def pack(model: Model, directory: NewFolder, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Quantize safetensors into shards, with their manifest, config and tokenizer."""
    with working(debug, spinner=False):
        result = dryfit.weights.pack(model, directory, **options)
    print_result(result, json)


@command_for(app, lambda: dryfit.weights.verify)
def verify(directory: CacheFolder, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Name every bad shard and record. Exits with 1 if there is one."""
    with working(debug, spinner=False):
        result = dryfit.weights.verify(directory, **options)
    print_result(result, json)
    if not result.ok:
        raise typer.Exit(FAILED_CHECK)


@command_for(app, lambda: dryfit.weights.unpack)
def unpack(
    directory: CacheFolder, destination: NewFolder, json: Json = False, debug: Debug = False, **options: Any
) -> None:
    """Restore safetensors that transformers loads."""
    with working(debug, spinner=False):
        result = dryfit.weights.unpack(directory, destination, **options)
    print_result(result, json)


@command_for(app, lambda: dryfit.weights.eval, "eval")
def evaluate(
    model: Model, directories: CacheFolders = None, json: Json = False, debug: Debug = False, **options: Any
) -> None:
    """Compare caches with their source in size, weight error, perplexity and KL."""
    with working(debug, spinner=False):
        result = dryfit.weights.eval(model, *directories or (), **options)
    print_result(result, json)
