"""Reads the measured whole-model runs, each with the workload that reproduces it."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import timm

from dryfit._hardware.gpus import builtin_gpus
from speed_fit.provenance import path_of

# Until 2025 these were built with torch's LayerNorm, which timm's --fast-norm does not reach. From timm 1.0.9's source
_ONCE_WITH_TORCHS_NORM = ("beit", "deit", "vision_transformer", "vitamin")


class Run(NamedTuple):
    """One measured step time, with the model and the options that reproduce it."""

    table: str
    group: str  # runs of one group are left out together: a timm family, a size, a model on a card
    model: str | dict  # a name, or a transformers config
    options: dict
    seconds: float
    row: dict
    has_fast_norm: bool = False  # timm's switch that keeps its norms in 16 bits under autocast


def read(measurements: Path, table: str) -> list[dict[str, str]]:
    return list(csv.DictReader(path_of(measurements, f"{table}.csv").open()))


def torch_release(row: dict) -> tuple[int, ...]:
    return tuple(map(int, row["torch"][1:].split(".")[:2]))


def all_runs(measurements: Path) -> list[Run]:
    readers = (timm_runs, neusight_runs, llm_training_runs, hugging_face_runs, lambda_runs)
    return [run for reader in readers for run in reader(measurements)]


def timm_runs(measurements: Path) -> Iterator[Run]:
    """Read timm's runs.

    Those of inference had --fast-norm, which no column states. Without it, the bytes that models with group norms move
    would take longer than their whole measured steps.
    """
    family_of = {name: family for family in timm.list_modules() for name in timm.list_models(module=family)}
    for table in ("timm_train", "timm_infer_eager", "timm_infer_compiled"):
        for row in read(measurements, table):
            if row["model"] not in family_of or row["precision"] != "amp_fp16":  # which the bf16 rows repeat
                continue
            options = {
                "mode": row["mode"],
                "gpu": row["gpu"],
                "batch": int(row["batch_size"]),
                "image": int(row["input_size"]),
                "precision": row["precision"].replace("_", "-"),
                "channels_last": row["layout"] == "nhwc",
                "compile": row["compiled"] == "1",
            }
            if row["mode"] == "train":
                options |= {"optimizer": "sgd-momentum", "attention": "eager"}
            seconds = options["batch"] / float(row["samples_per_s"])
            family = family_of[row["model"]]
            has_torchs_norm = family in _ONCE_WITH_TORCHS_NORM and torch_release(row) < (2, 7)
            has_fast_norm = row["mode"] == "infer" and not has_torchs_norm
            yield Run(table, family, f"timm:{row['model']}", options, seconds, row, has_fast_norm)


def neusight_runs(measurements: Path) -> Iterator[Run]:
    configs = json.loads(path_of(measurements, "neusight_model_configs.json").read_text())
    for row in read(measurements, "neusight_models"):
        if row["parallel"].startswith("pp"):
            continue
        config = configs[row["model"]]
        if config["model_type"] == "bert":
            task = "BertForPreTraining" if row["mode"] == "train" else "BertForSequenceClassification"
            config = config | {"architectures": [task]}
        options = {
            "mode": row["mode"],
            "gpu": row["gpu"].replace("mi250", "mi210"),  # they used one of its two dies, which is an MI210
            "batch": int(row["batch_size"]),
            "seq": int(row["input_size"]),
            "precision": "fp32",
            "attention": "eager",
            "optimizer": "none",
        }
        if row["parallel"]:
            options |= {"gpus": 4, "parallel": "ddp" if row["parallel"] == "dp4" else "tensor"}
            options["batch"] //= 4 if row["parallel"] == "dp4" else 1
        pair = f"{row['model']} on {options['gpu']}"
        yield Run("neusight", pair, config, options, float(row["step_ms"]) / 1000, row)


def llm_training_runs(measurements: Path) -> Iterator[Run]:
    """Read the MPT training runs, except those in fp8 or on a GPU with no specification.

    MPT is modelled as GPT-2 with an exact GELU and no dropout.
    """
    for row in read(measurements, "llm_train"):
        if row["source"] != "llm_foundry" or "fp8" in row["precision"]:
            continue
        config = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_embd": int(row["d_model"]),
            "n_head": int(row["heads"]),
            "n_layer": int(row["layers"]),
            "n_positions": int(row["input_size"]),
            "vocab_size": int(row["vocab"]),
            "activation_function": "gelu",
            "use_cache": False,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }
        options = {
            "gpu": row["gpu"],
            "gpus": int(row["num_gpus"]),
            "parallel": "fsdp",
            "batch": int(row["batch_size"]),
            "accumulate": int(row["grad_accum"]),
            "seq": int(row["input_size"]),
            "precision": "amp-bf16",
            "checkpointing": row["checkpointing"] == "full",
        }
        samples = options["batch"] * options["accumulate"] * options["gpus"]
        yield Run("llm_train", row["model"], config, options, samples / float(row["samples_per_s"]), row)


def hugging_face_runs(measurements: Path) -> Iterator[Run]:
    for table in ("hf_finetune", "hf_generate"):
        for row in read(measurements, table):
            model = row["model"].split("/")[1].lower().removesuffix("-hf")
            options = {"gpu": row["gpu"], "batch": int(row["batch"]), "attention": "eager"}
            if table == "hf_generate":
                options |= {"mode": "generate", "seq": int(row["prompt"]), "new_tokens": int(row["new_tokens"])}
                options["attention"] = "eager" if row["attention"] == "eager" else "sdpa"
                seconds = float(row["generate_s"])
            else:
                options |= {"seq": int(row["seq"]), "quant": "nf4" if "4bit" in row["method"] else None}
                options["lora"] = int(float(row["lora_r"])) if row["lora_r"] else None
                seconds = options["batch"] / float(row["samples_per_s"])
            yield Run(table, model, model, options, seconds, row)


def lambda_runs(measurements: Path, several_gpus: bool = False) -> Iterator[Run]:
    """Read Lambda's runs of NVIDIA's tuned examples. They are not the stock models, but show how more GPUs compare."""
    for row in read(measurements, "lambda_pytorch_train"):
        gpu = builtin_gpus().get(row["gpu"])
        if gpu is None or (row["num_gpus"] != "1" and not several_gpus) or torch_release(row) < (1, 13):
            continue
        is_half = "fp16" in row["precision"]
        options = {"gpu": gpu.id, "batch": int(row["batch_size"]), "precision": "tf32" if gpu.tf32_tflops else "fp32"}
        if row["model"] == "resnet50":
            model = "torchvision:resnet50"
            options |= {"optimizer": "sgd-momentum"} | ({"precision": "amp-fp16"} if is_half else {})
        else:
            model = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
            if "large" in row["model"]:
                model |= {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
                model["num_hidden_layers"] = 24
            options |= {"seq": int(row["input_size"]), "attention": "eager", "optimizer": "adamw-fused"}
            options |= {"precision": "fp16"} if is_half else {}
        group = f"{row['model']} {row['precision']}"
        yield Run(
            "lambda", group, model, options, options["batch"] * int(row["num_gpus"]) / float(row["samples_per_s"]), row
        )
