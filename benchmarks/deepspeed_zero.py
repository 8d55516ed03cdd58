"""Trains a small Llama under DeepSpeed on the CPU, counts its live tensors, and sets dryfit's figures beside them.

./run python benchmarks/deepspeed_zero.py [--only PATTERN]     with deepspeed installed

Each rank runs alone, in torch's fake process group. A CPU has no caching allocator and no second device, so this
compares the bytes of live tensors on the fullest rank, with those that would be on the host included.
"""

import argparse
import csv
import gc
import importlib
import multiprocessing
import os
import re
import tempfile
import warnings
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import deepspeed
import peft
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

import dryfit
from dryfit._transform.program import program_of

RESULTS = Path(__file__).resolve().parent / "results/deepspeed_zero.csv"
RANKS, SEQ, STEPS = 4, 16, 2
WIDTH = 128
CONFIG = {
    **{"hidden_size": WIDTH, "intermediate_size": 448, "num_hidden_layers": 4, "vocab_size": 2000},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "architectures": ["LlamaForCausalLM"]},
}
# DeepSpeed's sizes, in about the proportion to this model that its defaults have to one of 8 billion parameters.
SIZES = {"reduce_bucket_size": 120_000}
STAGE_3_SIZES = {
    **{"prefetch_bucket_size": 12_000, "param_persistence_threshold": 1000, "sub_group_size": 240_000},
    **{"max_live_parameters": 240_000, "max_reuse_distance": 240_000},
}
AUTO = {"reduce_bucket_size": WIDTH**2, "prefetch_bucket_size": int(0.9 * WIDTH**2)}
CASES: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {  # the stage, DeepSpeed's settings, dryfit's options
    "zero1": (1, {}, {}),
    "zero1 accumulating": (1, {}, {"accumulate": 2}),
    "zero1 overlapping": (1, {"overlap_comm": True}, {"accumulate": 2}),
    "zero2": (2, {}, {}),
    "zero2 accumulating": (2, {}, {"accumulate": 3}),
    "zero2 overlapping": (2, {"overlap_comm": True}, {}),
    "zero2 auto": (2, {"reduce_bucket_size": WIDTH**2}, {}),
    "zero2 not contiguous": (2, {"contiguous_gradients": False}, {}),
    "zero2 fp32": (2, {}, {"precision": "fp32"}),
    "zero2 foreach": (2, {}, {"optimizer": "adamw"}),
    "zero2 lora": (2, {}, {"lora": 16, "lora_targets": "all-linear"}),
    "zero2 offload": (2, {}, {"offload": "optimizer", "accumulate": 2}),
    "zero3": (3, {}, {}),
    "zero3 accumulating": (3, {}, {"accumulate": 2}),
    "zero3 auto": (3, AUTO, {}),
    "zero3 large buckets": (3, {"prefetch_bucket_size": 200_000, "max_live_parameters": 700_000}, {}),
    "zero3 keeps all": (3, {"max_live_parameters": 10**9, "max_reuse_distance": 10**9}, {}),
    "zero3 keeps nothing": (3, {"max_live_parameters": 0, "max_reuse_distance": 0, "sub_group_size": 0}, {}),
    "zero3 checkpointing": (3, {}, {"checkpointing": True}),
    "zero3 fp32": (3, {}, {"precision": "fp32"}),
    "zero3 lora": (3, {}, {"lora": 16, "lora_targets": "all-linear"}),
    "zero3 offload": (3, {}, {"offload": "optimizer,weights"}),
}
MOMENTS = ("between steps", "forward", "backward", "optimizer")


class LiveBytes(TorchDispatchMode):
    """Counts the storages that ops return, until each is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.nbytes, self.phase = 0, "set-up"
        self.peaks: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.mm.default:  # values do not matter, and a CPU is slow at bf16
            result = args[0].new_zeros(len(args[0]), args[1].shape[1])
        else:
            result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.empty_like):
            result.zero_()  # the fake collectives write nothing, and DeepSpeed skips a step that is not finite
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.nbytes += storage.nbytes()
                    weakref.finalize(storage, self._forget, id(storage))
        self.peaks[self.phase] = max(self.peaks[self.phase], self.nbytes)
        return result

    def _forget(self, key: int) -> None:
        self.nbytes -= self.sizes.pop(key)


def settings_of(name: str) -> dict[str, Any]:
    stage, settings, _ = CASES[name]
    return SIZES | (STAGE_3_SIZES if stage == 3 else {}) | settings


def engine_of(name: str) -> Any:
    """Return the engine that Trainer would make: two parameter groups, and gradients clipped at 1."""
    # It would compile collectives of its own.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    stage, _, options = CASES[name]
    model: Any = LlamaForCausalLM(LlamaConfig(**CONFIG, use_cache=False, attn_implementation="eager"))
    if options.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in options:
        model = peft.get_peft_model(model, peft.LoraConfig(r=options["lora"], target_modules=options["lora_targets"]))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[p for p in trained if (p.ndim > 1) == decays] for decays in (True, False)]
    kind = "foreach" if options.get("optimizer") == "adamw" else "fused"
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], **{kind: True})
    offloaded = {"optimizer": "offload_optimizer", "weights": "offload_param"}
    offload = {key: {"device": "cpu"} for what, key in offloaded.items() if what in options.get("offload", "")}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": options.get("accumulate", 1),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": "precision" not in options},
        "zero_optimization": {"stage": stage, **settings_of(name), **offload},
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def measured(name: str, rank: int) -> list[int]:
    """Return the last step's bytes at each of the moments."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    with LiveBytes() as live:
        engine, tokens = engine_of(name), torch.randint(CONFIG["vocab_size"], (1, SEQ))
        for _ in range(STEPS):
            gc.collect()
            live.peaks = Counter({"between steps": live.nbytes})
            for _ in range(engine.gradient_accumulation_steps()):
                live.phase = "forward"
                loss = engine(input_ids=tokens, labels=tokens).loss
                live.phase = "backward"
                engine.backward(loss)
                live.phase = "optimizer"
                engine.step()
    return [live.peaks[moment] for moment in MOMENTS]


def measured_apart(name: str, rank: int) -> list[int]:
    """DeepSpeed can be set up only once in a process."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measured, (name, rank))


def predicted(name: str, folder: str) -> list[int]:
    stage, _, options = CASES[name]
    habits = [f"{key}={value}" for key, value in settings_of(name).items()]
    common = {"trainer": "transformers", "precision": "bf16", "batch": 1, "seq": SEQ, "attention": "eager"}
    program = program_of(dryfit.trace(folder, parallel=f"zero{stage}={RANKS}", habit=habits, **common | options))
    storages, live, peaks = program.trace.storages, set(program.trace.resident), Counter[str]()
    live -= {
        storage for storage, label in program.trace.labels.items() if label.name == "(pinned block)"
    }  # its padding
    for step in (program.first_step, program.later_step):
        peaks = Counter({"between steps": sum(storages[storage].nbytes for storage in live)})
        for op in (op for part in step for op in part.ops):
            if op.allocates or op.phase not in peaks:
                live.update(op.allocates)
                # Without overlap, ZeRO-1 reduces after backward. DeepSpeed's backward() does it, and dryfit's update.
                is_reducing = any(program.trace.labels.get(s, ("",))[0] == "(reduce bucket)" for s in live)
                phase = "backward" if op.phase == "recompute" or (stage == 1 and is_reducing) else op.phase
                phase = op.phase if op.phase == "forward" else phase
                peaks[phase] = max(peaks[phase], sum(storages[storage].nbytes for storage in live))
            live.difference_update(op.frees)
    return [peaks[moment] for moment in MOMENTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN")
    gc.freeze()  # or each collection would visit all that was imported
    warnings.simplefilter("ignore", FutureWarning)
    pattern, rows = parser.parse_args().only, []
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**CONFIG).save_pretrained(folder)
        for name in filter(re.compile(pattern).search, CASES):
            ranks = (0,) if CASES[name][0] == 3 else (0, RANKS - 1)  # which have the embedding, and the head
            real = map(max, zip(*(measured_apart(name, rank) for rank in ranks), strict=True))
            for moment, truth, figure in zip(MOMENTS, real, predicted(name, folder), strict=True):
                rows.append({"case": name, "moment": moment, "deepspeed_bytes": truth, "predicted_bytes": figure})
                print(f"{name:22} {moment:14} {truth:12,} {figure:12,} {figure / truth - 1:+7.1%}", flush=True)
    if not pattern:
        with RESULTS.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
