"""Checks the configs that dryfit writes with each trainer's own parser.

    python benchmarks/written_configs.py TRAINER [CONFIG ...]

The trainer must be importable. Each config, or else a new one, is rewritten for every change that the trainer supports.
A case fails if the parser rejects the result, or drops a key that was written. Nothing is trained or downloaded.
"""

import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import yaml

from dryfit._predict.session import ModelSession
from dryfit._trainer_configs.writing.new_config import Data, Start, new_config
from dryfit._trainer_configs.writing.rewriter import Rewriter
from dryfit._trainer_configs.writing.texts import edited_text
from dryfit._workload.trainer_support import objections

GPUS = 4
QLORA = {"lora": 16, "lora_targets": "all-linear", "quant": "nf4-double"}
CHANGES = [
    {},
    {"batch": 3, "accumulate": 5, "seq": 768},
    {"checkpointing": True},
    {"checkpointing": True, "offload": "activations"},
    *({"recompute": kind} for kind in ("selective", "every=3")),
    *({"optimizer": name} for name in ("adamw", "adamw-8bit", "paged-adamw-8bit", "adafactor", "muon")),
    *({"loss_kernel": kind} for kind in ("chunked", "fused-linear", "in-place", "compiled")),
    {"fused_kernels": True},
    {"fused_kernels": True, "loss_kernel": "fused-linear"},
    *(QLORA | {"quant": quant} for quant in (None, "nf4", "nf4-double", "int8")),
    *({"parallel": kind} for kind in ("ddp", "zero1", "zero2", "zero3", "fsdp", "ddp=2,fsdp=2")),
    *({"parallel": f"fsdp=2,{kind}=2", "batch": 1} for kind in ("tensor", "context", "pipeline")),
    *({"parallel": kind, "offload": "optimizer,weights"} for kind in ("zero3", "fsdp")),
    *(QLORA | {"parallel": kind, "optimizer": "adamw-8bit"} for kind in ("zero3", "fsdp")),
    QLORA | {"parallel": "fsdp", "offload": "optimizer,weights,activations", "checkpointing": True},
    {"parallel": "zero2", "offload": "optimizer"},
    {"parallel": "fsdp", "keep_gathered": True},
    {"parallel": "fsdp", "accumulate": 4, "habit": ("fsdp_sync_each_batch=true",)},
    {"compile": True},
    {"fp8": "tensorwise"},
    {"fp8": "rowwise"},
]


def parse_axolotl(path):
    from axolotl.utils.schemas.config import AxolotlInputConfig

    keys = yaml.safe_load(Path(path).read_text())
    added = [resolve_name(resolve_name(name)().get_input_args()) for name in keys.get("plugins") or ()]
    return set(type("WithPlugins", (AxolotlInputConfig, *added), {})(**keys).model_dump(by_alias=True))


def parse_trl(path):
    from trl.scripts.sft import make_parser

    *parsed, _ = make_parser().parse_args_and_config(["--config", path, "--use_cpu"], return_remaining_strings=True)
    return {name for arguments in parsed for name in vars(arguments)}


def parse_llamafactory(path):
    from llamafactory.hparams.parser import _parse_train_args, _verify_model_args

    parsed = _parse_train_args(yaml.safe_load(Path(path).read_text()) | {"use_cpu": True})
    model, data, _, finetuning, _ = parsed
    _verify_model_args(model, data, finetuning)
    return {name for arguments in parsed for name in vars(arguments)}


def parse_torchtitan(path):
    from torchtitan.config import ConfigManager

    return set(vars(ConfigManager().parse_args(["--job.config_file", path])))


PARSERS = {
    "axolotl": parse_axolotl,
    "trl": parse_trl,
    "llamafactory": parse_llamafactory,
    "torchtitan": parse_torchtitan,
}


def check_companions(places, workload):
    if "accelerate" in places:
        from accelerate.commands.config.config_args import load_config_from_file

        assert load_config_from_file(places["accelerate"]).num_processes == workload.gpus
    if "deepspeed" in places:
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        zero = DeepSpeedZeroConfig(**json.loads(Path(places["deepspeed"]).read_text())["zero_optimization"])
        assert f"zero{int(zero.stage)}" == workload.parallel
        assert bool(zero.offload_optimizer) == ("optimizer" in workload.offload)


def rewriter_of(trainer, path):
    if path:
        session = ModelSession(path, None, None, None, {"gpus": GPUS})
        return Rewriter(session.config, session.workload), session.workload
    workload = ModelSession("llama-3-8b", None, None, None, {"trainer": trainer, "gpus": GPUS}).workload
    workload = workload.replace(precision=workload.precision or "amp-bf16")
    model = "llama3/8B" if trainer == "torchtitan" else "owner/model"
    config = new_config(workload, Start(model, Data("owner/chats"), 1e-5, 100), (), "bfloat16")
    return Rewriter(config, workload, is_new=True), workload


def check(trainer, rewritten):
    for file in rewritten.config.files:
        (path := Path(rewritten.places[file.kind])).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(edited_text(file, rewritten.raw_edits))
    with mock.patch.dict(os.environ):  # Trainer's arguments leave their settings there
        known = PARSERS[trainer](rewritten.places["main"])
    written = {edit.key.partition(".")[0] for edit in rewritten.edits if edit.file == str(rewritten.config.main.path)}
    assert written <= known, f"unknown keys: {written - known}"
    check_companions(rewritten.places, rewritten.workload)


def main(trainer, *paths):
    failures = 0
    for path in paths or [None]:
        rewriter, workload = rewriter_of(trainer, path)
        wanted = [
            workload.replace(**change | {"habit": workload.habit + change.get("habit", ())}) for change in CHANGES
        ]
        supported = [each for each in wanted if set(objections(each)) <= set(objections(workload))]
        supported = [each for each in supported if rewriter.rewritten(each)]
        passed = 0
        for each in supported:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                try:
                    check(trainer, rewriter.rewrite(each, beside=()))
                    passed += 1
                except (ValueError, AssertionError) as error:
                    print("FAILED", *each.flags(over=workload), "\n   ", " ".join(str(error).split())[:300])
        print(f"{path or 'A new config'}: {trainer} accepts {passed} of the {len(supported)} set-ups that are offered")
        failures += len(supported) - passed
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
