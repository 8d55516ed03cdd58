"""Checks the layers that `dryfit serve` reads from a trace, for every model type in transformers that generates text.

    HF_HUB_OFFLINE=1 ./run python benchmarks/serving_models.py [--only PATTERN]

A tiny model of each type runs for real on the CPU, which gives its parameters, a prompt's FLOPs, and how its cache
grows. docs/accuracy.md gives the figures.
"""

import argparse
import csv
import gc
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from model_types.real_runs import forward_flops, saved_and_loaded
from model_types.tiny_configs import tiny_settings
from transformers.models.auto import modeling_auto

from dryfit import DryfitError
from dryfit._predict.session import ModelSession
from dryfit._serving.model.read import served_model
from dryfit._serving.model.served_model import Attention, Layer, ServedModel

RESULTS = Path(__file__).parent / "results/serving_models.csv"
TOLERANCES = {"params": 0, "prompt_flops": 0.02, "cache_elements": 0}
COLUMNS = ("model_type", "outcome", *(prefix + figure for figure in TOLERANCES for prefix in ("", "real_")), "cause")
PROMPT_TOKENS = 256  # whole chunks for every scan
CACHED_TOKENS = (16, 32)  # within every window
TOKEN = 5
Row = dict[str, Any]


def generating_classes() -> dict[str, str]:
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return dict(tables)


def served(path: Path) -> ServedModel:
    return served_model(ModelSession(path, None, None, None, {"no_cache": True}))


def token_flops(layer: Layer) -> int:
    """Count a token of the prompt as torch does, with attention to all of the prompt."""
    flops = sum(2 * projection.inputs * projection.outputs for projection in layer.projections)
    if experts := layer.experts:
        flops += 2 * experts.params // experts.total * experts.chosen
    if attention := layer.attention:
        flops += 2 * PROMPT_TOKENS * attention.heads * (attention.key_size + attention.value_size)
        flops += 2 * PROMPT_TOKENS * attention.index_heads * attention.index_size
    return flops + (layer.state.scan_flops + 2 * layer.state.convolution_elements if layer.state else 0)


def cached_elements(attention: Attention) -> int:
    own = attention.latent_size or attention.kv_heads * (attention.key_size + attention.value_size)
    return (0 if attention.shares_cache else own) + attention.index_size


def figures(model: ServedModel) -> Row:
    return {
        "params": model.params,
        "prompt_flops": PROMPT_TOKENS * (sum(map(token_flops, model.layers)) + 2 * model.head.params),
        "cache_elements": sum(cached_elements(layer.attention) for layer in model.layers if layer.attention),
    }


def tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, seen)
    elif "cache" in type(value).__name__.lower() or "cache" in type(value).__module__:
        yield from tensors_in(vars(value), seen)


def real_figures(model: Any) -> Row:
    def cache_elements(tokens: int) -> int:
        with torch.no_grad():
            output = model(input_ids=torch.full((1, tokens), TOKEN), use_cache=True)
        caches = [value for name, value in output.items() if re.search("past|cache|^state", name)]
        return sum(tensor.numel() for tensor in tensors_in(caches, set()) if tensor.is_floating_point())

    short, long = CACHED_TOKENS
    return {
        "real_params": sum(parameter.numel() for parameter in model.parameters()),
        "real_prompt_flops": forward_flops(model, {"input_ids": torch.full((1, PROMPT_TOKENS), TOKEN)}),
        "real_cache_elements": (cache_elements(long) - cache_elements(short)) // (long - short),
    }


def check(model_type: str, class_name: str, folder: Path) -> Row:
    for _, settings in tiny_settings(model_type):
        try:
            model = saved_and_loaded(model_type, class_name, settings, "float32", folder)
            row = real_figures(model)
        except Exception:
            continue
        try:
            row |= figures(served(folder))
        except DryfitError as error:
            cause = str(error).replace(str(folder), "MODEL").partition(". `dryfit")[0]
            return row | {"outcome": "refused", "cause": cause[:200]}
        wrong = [
            figure
            for figure, tolerance in TOLERANCES.items()
            if abs(row[figure] - row[f"real_{figure}"]) > tolerance * row[f"real_{figure}"]
        ]
        return row | {"outcome": "differs" if wrong else "agrees", "cause": " ".join(wrong)}
    return {"outcome": "does not run"}


def is_decoder(model_type: str) -> bool:
    """Leave out encoder-decoders, and encoders that can be made to decode. Engines generate with neither."""
    with suppress(Exception):  # it has no default config
        config = transformers.CONFIG_MAPPING[model_type]()
        return not config.is_encoder_decoder and model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="repeat the model types that this pattern matches in full, and run no others")
    pattern = parser.parse_args().only
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    rows = {row["model_type"]: row for row in csv.DictReader(lines)}
    for model_type, class_name in generating_classes().items():
        if (re.fullmatch(pattern, model_type) if pattern else model_type not in rows) and is_decoder(model_type):
            with tempfile.TemporaryDirectory() as folder:
                row = rows[model_type] = {"model_type": model_type} | check(model_type, class_name, Path(folder))
            print(model_type, row["outcome"], row.get("cause", ""), sep=" | ", flush=True)
            with RESULTS.open("w", newline="") as file:
                writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows[name] for name in sorted(rows))
            gc.collect()
            gc.freeze()  # or each collection would walk all the libraries that are imported by now
    print(
        ", ".join(f"{outcome}: {count}" for outcome, count in Counter(row["outcome"] for row in rows.values()).items())
    )
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
