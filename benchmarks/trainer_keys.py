"""Checks the config readers against the trainers that are installed, and fails on any difference.

Every key that a trainer declares must be in schemas.toml, and every torchtitan model must have as many parameters as
the transformers config that stands for it. The keys are read from the source, so a trainer need not be importable.
"""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path

import dryfit
from dryfit._trainer_configs.schemas import schema_of

AXOLOTL_TOP_LEVEL = (
    "AxolotlInputConfig ModelInputConfig ModelOutputConfig LoraConfig ReLoRAConfig JaggedLRConfig "
    "WandbConfig MLFlowConfig CometConfig TrackioConfig OpenTelemetryConfig LISAConfig GradioConfig RayConfig "
    "HyperparametersConfig MultiModalConfig RemappedParameters DeprecatedParameters"
)
# A schema's name, the package, its files, the classes in them (all, if empty) and the table that holds their keys.
DECLARATIONS = [
    ("transformers", "transformers", "training_args*.py", "TrainingArguments Seq2SeqTrainingArguments", ""),
    *(("trl", "trl", f"trainer/{name}_config.py", "", "") for name in ("base", "model", "sft", "dpo", "grpo", "kto")),
    ("trl", "trl", "scripts/utils.py", "ScriptArguments DatasetMixtureConfig", ""),
    *(("llamafactory", "llamafactory", f"hparams/{name}*_args.py", "", "") for name in ("data", "fi", "g", "m", "t")),
    ("axolotl", "axolotl", "utils/schemas/*.py", AXOLOTL_TOP_LEVEL, ""),
    ("axolotl", "axolotl", "integrations/*/args.py", "LigerArgs CutCrossEntropyArgs KernelsArgs KDArgs", ""),
    ("axolotl", "axolotl", "utils/schemas/fsdp.py", "FSDPConfig", "fsdp_config."),
    ("accelerate", "accelerate", "commands/config/config_args.py", "BaseConfig ClusterConfig", ""),
    ("deepspeed", "deepspeed", "runtime/zero/config.py", "DeepSpeedZeroConfig", "zero_optimization."),
    *(
        ("torchtitan", "torchtitan", "config/job_config.py", table.title().replace("_", ""), f"{table}.")
        for table in ("model", "optimizer", "training", "parallelism", "activation_checkpoint", "compile")
    ),
]
NOT_IN_FILES = {"compute_dtype", "device_map", "model_max_length", "block_diag_attn"}  # LLaMA-Factory derives these
TORCHTITAN_FAMILIES = ("llama3", "llama4", "qwen3", "deepseek_v3", "gpt_oss")


def declared_keys(folder, pattern, classes):
    for path in folder.glob(pattern):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef) and (not classes or node.name in classes.split()):
                yield from (line.target.id for line in node.body if isinstance(line, ast.AnnAssign))


def unsorted_keys():
    for schema, package, pattern, classes, table in DECLARATIONS:
        if (spec := importlib.util.find_spec(package)) is None:
            print(f"{package} is not installed")
            continue
        keys = set(declared_keys(Path(spec.origin).parent, pattern, classes)) - NOT_IN_FILES
        print(f"{package}/{pattern}: {len(keys)} keys")
        yield from (f"{schema}: {table}{key}" for key in sorted(keys) if not schema_of(schema).knows(table + key))


def miscounted_models():
    import torch

    for family in TORCHTITAN_FAMILIES if importlib.util.find_spec("torchtitan") else ():
        trainer = importlib.import_module(f"torchtitan.models.{family}").get_train_spec()
        for flavor, arguments in trainer.model_args.items():
            arguments.update_from_config(importlib.import_module("torchtitan.config").JobConfig())
            with torch.device("meta"):
                model = trainer.model_cls(arguments)
            if getattr(arguments, "enable_weight_tying", False):  # torchtitan ties them as it parallelizes
                model.output.weight = model.tok_embeddings.weight
            theirs = sum(parameter.numel() for parameter in model.parameters())
            ours = dryfit.profile(f"torchtitan:{family}/{flavor}", seq=8).params
            print(f"{family}/{flavor}: {ours:,} parameters, and {theirs:,} in torchtitan", flush=True)
            if ours != theirs:
                yield f"{family}/{flavor} has another size"


if __name__ == "__main__":
    sys.exit("\n".join([*unsorted_keys(), *miscounted_models()]) or None)
