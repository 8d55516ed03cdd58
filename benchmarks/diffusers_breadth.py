"""Counts the denoisers and ControlNets in the installed diffusers that dryfit can size from a config alone.

    python benchmarks/diffusers_breadth.py [CLASS ...]

Each class gets its default config with one block of each kind, a small sample and a short prompt, and is traced in
inference and in training. Those that are small enough then run on the CPU with the same inputs, under torch's own
FLOP counter. Without names, the rows go to results/diffusers_breadth.csv.
"""

import csv
import inspect
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import dryfit
from dryfit._capture.diffusion.sizes import is_video_model
from dryfit._capture.sources.load import load_source
from dryfit._models.find_model import find_model
from dryfit._runtime.real_model import materialized

RESULTS = Path(__file__).parent / "results" / "diffusers_breadth.csv"
FAMILIES = {"transformers": "denoiser", "unets": "denoiser", "controlnets": "controlnet"}
MAX_REAL_PARAMS, MAX_REAL_FLOPS = 140e6, 60e9
DEPTH = re.compile(
    r"num_(\w+_)?(layers|blocks)|n_(refiner_)?layers|depth(_single_blocks)?|(transformer_)?layers_per_block"
)
# What published checkpoints state, where a class has no default that runs; and narrower U-Nets, to run them for real.
SETTINGS = {
    "ControlNetUnionModel": {
        "addition_time_embed_dim": 256,
        "num_trans_channel": 320,
        "addition_embed_type": "text_time",
        "projection_class_embeddings_input_dim": 2816,
    },
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "in_channels": 16,
        "caption_channels": [4096, 4096],
        "llama_layers": [0, 1],
        "axes_dims_rope": [64, 32, 32],
    },
    "Kandinsky3UNet": {"layers_per_block": 3},
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
    "UNet2DModel": {"block_out_channels": [32, 64, 64, 64]},
    "UNet2DConditionModel": {"block_out_channels": [32, 64, 64, 64]},
    "UNet1DModel": {"extra_in_channels": 64, "sample_size": 1024},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "hidden_size": 1408, "activation_fn": "gelu-approximate"},
    "HunyuanDiT2DControlNetModel": {
        "in_channels": 4,
        "patch_size": 2,
        "hidden_size": 1408,
        "transformer_num_layers": 6,
    },
    "EasyAnimateTransformer3DModel": {"in_channels": 16, "out_channels": 16, "patch_size": 2},
    "LatteTransformer3DModel": {
        "in_channels": 4,
        "out_channels": 8,
        "patch_size": 2,
        "attention_head_dim": 72,
        "sample_size": 16,
        "video_length": 9,
    }
    | {
        "caption_channels": 4096,
        "cross_attention_dim": 1152,
        "norm_type": "ada_norm_single",
        "num_embeds_ada_norm": 1000,
    },
    "PixArtTransformer2DModel": {"caption_channels": 4096},
    "Transformer2DModel": {"in_channels": 4, "patch_size": 2, "sample_size": 32, "norm_type": "ada_norm_zero"}
    | {"num_embeds_ada_norm": 1000},
}


def model_classes():
    for name in sorted(dir(diffusers.models)):
        found = getattr(diffusers.models, name) if name[0].isupper() else None
        is_model = isinstance(found, type) and issubclass(found, diffusers.ModelMixin)
        runs = is_model and issubclass(found, diffusers.ConfigMixin) and found.forward is not torch.nn.Module.forward
        if runs and (family := FAMILIES.get(found.__module__.split(".")[2])):
            yield found, family


def shallow_config(model_class):
    parameters = inspect.signature(model_class.__init__).parameters
    depths = {name: 1 for name, each in parameters.items() if DEPTH.fullmatch(name) and isinstance(each.default, int)}
    depths.pop("num_text_layers", None)  # of the text encoder
    return {"_class_name": model_class.__name__, **depths, **SETTINGS.get(model_class.__name__, {})}


def small_inputs(model):
    name = type(model).__name__
    if "1D" in name or "Audio" in name:
        return {}
    return {"input": "3x9x128x128"} if is_video_model(model) else {"image": 128}


def real_flops(source, workload):
    with (
        materialized(source, workload, torch.device("cpu"), copies_weights=False) as example,
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        source.model(*example.args, **example.kwargs)
    return counter.get_total_flops()


def row_of(model_class, family, config):
    row = {"class": model_class.__name__, "family": family}
    config.write_text(json.dumps(shallow_config(model_class)))
    try:
        source = load_source(find_model(config), None)
        flags = small_inputs(source.model)
        result = dryfit.profile(config, no_cache=True, **flags)
        dryfit.profile(config, mode="train", no_cache=True, **flags)
    except dryfit.DryfitError as error:
        return row | {"outcome": "refused", "message": str(error).replace(str(config), "MODEL")}
    row |= {"outcome": "traced", "params": result.params, "flops": result.forward_flops}
    if result.params > MAX_REAL_PARAMS or result.forward_flops > MAX_REAL_FLOPS:
        return row
    try:
        flops = real_flops(source, result.workload)
    except Exception as error:
        return row | {"outcome": "raises on the CPU", "message": str(error)[:200]}
    return row | {"outcome": "agrees" if flops == result.forward_flops else "differs", "real_flops": flops}


def main(names):
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for model_class, family in model_classes():
            if not names or model_class.__name__ in names:
                rows.append(row_of(model_class, family, Path(folder, "config.json")))
                print(*rows[-1].values(), flush=True)
    for (family, outcome), count in sorted(Counter((row["family"], row["outcome"]) for row in rows).items()):
        print(f"{family:12} {outcome:18} {count}")
    if not names:
        with RESULTS.open("w", newline="", encoding="utf-8") as file:
            columns = ["class", "family", "outcome", "params", "flops", "real_flops", "message"]
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
