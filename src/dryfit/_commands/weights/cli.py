"""The `weights` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, Output
from dryfit._console.running import print_result, working
from dryfit._transform.cache_schemes import CACHE_SCHEMES

app = typer.Typer(no_args_is_help=True, help="Plan, pack, verify and judge quantized weights for MLC and WebLLM.")

_SCHEMES = ", ".join(CACHE_SCHEMES)
Model = Annotated[
    str, typer.Argument(metavar="MODEL", show_default=False, help="A built-in name, Hugging Face id or folder.")
]
Cache = Annotated[Path, typer.Argument(metavar="DIR", show_default=False, help="A cache's folder, or its manifest.")]
NewFolder = Annotated[Path, typer.Argument(metavar="OUT", show_default=False, help="A new or empty folder.")]
ConfigFrom = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Where the config is, if the cache has none.")
]
Legacy = Annotated[bool, typer.Option("--legacy", help="The format from before March 2024.")]
KeepNames = Annotated[bool, typer.Option("--keep-names", help="A plain cache of any model, under its own names.")]
Threads = Annotated[int | None, typer.Option(help="Default: one for each core, 16 at most.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what this command wrote there before.")]


@app.command()
def plan(
    model: Model,
    quant: Annotated[str | None, typer.Option(help=f"{_SCHEMES}. Default: compare them all.")] = None,
    legacy: Legacy = False,
    manifest: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the manifest, without md5s.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """A cache's tensors, shards and size, from the config alone."""
    with working(debug):
        result = dryfit.weights.plan(model, quant=quant, legacy=legacy, manifest=manifest, output=output)
    print_result(result, json)


@app.command()
def pack(
    model: Model,
    directory: NewFolder,
    quant: Annotated[str, typer.Option(help=f"{_SCHEMES}.", show_default=False)],
    method: Annotated[str, typer.Option(help="refined loses less; mlc gives its converter's very bits.")] = "refined",
    legacy: Legacy = False,
    keep_names: KeepNames = False,
    conv_template: Annotated[
        str | None, typer.Option(help="chatml, llama-3, llama-2, phi-3, zephyr or LM. Default: as the tokenizer's.")
    ] = None,
    threads: Threads = None,
    force: Force = False,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Quantize safetensors into shards, with their manifest, config and tokenizer."""
    chosen: Any = method
    with working(debug, spinner=False):
        result = dryfit.weights.pack(
            model,
            directory,
            quant=quant,
            method=chosen,
            legacy=legacy,
            keep_names=keep_names,
            conv_template=conv_template,
            threads=threads,
            force=force,
            output=output,
        )
    print_result(result, json)


@app.command()
def verify(
    directory: Cache,
    model: ConfigFrom = None,
    threads: Threads = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Name every bad shard and record. Exits with 1 if there is one."""
    with working(debug, spinner=False):
        result = dryfit.weights.verify(directory, model=model, threads=threads, output=output)
    print_result(result, json)
    if not result.ok:
        raise typer.Exit(FAILED_CHECK)


@app.command()
def unpack(
    directory: Cache,
    destination: NewFolder,
    model: ConfigFrom = None,
    force: Force = False,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Restore safetensors that transformers loads."""
    with working(debug, spinner=False):
        result = dryfit.weights.unpack(directory, destination, model=model, force=force, output=output)
    print_result(result, json)


@app.command("eval")
def evaluate(
    model: Model,
    directories: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", show_default=False, help="Caches made from it.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="UTF-8 text for perplexity and KL.")] = None,
    quant: Annotated[list[str] | None, typer.Option(help="Schemes to pack and judge, with commas.")] = None,
    method: Annotated[list[str] | None, typer.Option(help="refined (the default), mlc, or refined,mlc.")] = None,
    legacy: Legacy = False,
    keep_names: KeepNames = False,
    tokens: Annotated[int | None, typer.Option(help="How much of the text to use. Default: 4096.")] = None,
    window: Annotated[int | None, typer.Option(help="Tokens that the model sees at once. Default: 512.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Size, weight error, perplexity and KL against the source, side by side."""
    with working(debug, spinner=False):
        result = dryfit.weights.eval(
            model,
            *directories or (),
            text=text,
            quant=quant,
            method=method,
            legacy=legacy,
            keep_names=keep_names,
            tokens=tokens,
            window=window,
            output=output,
        )
    print_result(result, json)
