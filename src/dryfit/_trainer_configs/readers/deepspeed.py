"""Reads a DeepSpeed config. Its "auto" values take what the trainer's own keys, or the flags, say."""

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.draft import Draft, Dtype
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.fsdp import named_file
from dryfit._workload.precision import DTYPES

_HALVES: dict[str, Dtype] = {"bfloat16": "bf16", "float16": "fp16"}
_MOST_ELEMENTS = 10**15
_SIZES_WITH_AUTO = ("reduce_bucket_size", "prefetch_bucket_size", "param_persistence_threshold")
_SIZES = ("sub_group_size", "max_live_parameters", "max_reuse_distance")
_OPTIMIZERS = {"adam": "adamw-fused", "adamw": "adamw-fused", "fusedadam": "adamw-fused", "muon": "muon", "sgd": "sgd"}


def read_inline_deepspeed(keys: Keys, draft: Draft) -> None:
    """Read a main file's `deepspeed`, where it holds the settings and not a path."""
    if named_file(keys, "deepspeed") is None and (settings := keys.table("deepspeed")).values:
        read_deepspeed(settings, draft)


def read_deepspeed(keys: Keys, draft: Draft) -> None:
    zero = keys.table("zero_optimization")
    use_zero(keys, draft, zero.count("stage", least=0, most=3) if not zero.is_auto("stage") else 2)
    _read_precision(keys, draft)
    _read_batches(keys, draft)
    if keys.is_auto("gradient_clipping"):
        draft.habits.setdefault("clips_gradients", True)
    elif keys.has("gradient_clipping"):
        draft.set_habits(clips_gradients=bool(keys.number("gradient_clipping")))
    optimizer = keys.table("optimizer")
    if name := optimizer.text("type"):
        draft.set(optimizer=_OPTIMIZERS.get(name.lower(), "adamw-fused"))
        if name.lower() not in _OPTIMIZERS:
            draft.not_modelled(optimizer, "type", instead="adamw-fused stands in for it")
    draft.set_degrees(tensor=keys.table("tensor_parallel").count("autotp_size", least=0))

    read_offload(zero.table("offload_optimizer"), draft, "device", "optimizer")
    read_offload(zero.table("offload_param"), draft, "device", "weights")
    if zero.switch("cpu_offload") and draft.sharding:
        draft.offload("optimizer")
    if zero.switch("cpu_offload_params", "cpu_offload_param") and draft.sharding == "zero3":
        draft.offload("weights")
    for switch in ("overlap_comm", "contiguous_gradients", "round_robin_gradients"):
        draft.set_habits(**{switch: zero.switch(switch)})
    for size in (*_SIZES_WITH_AUTO, *_SIZES):
        names = (f"stage3_{size}", size)
        if not zero.is_auto(*names):
            draft.set_habits(**{size: zero.count(*names, least=0, most=_MOST_ELEMENTS)})
        elif size in _SIZES_WITH_AUTO:
            draft.set_habits(**{size: "auto"})


def use_zero(keys: Keys, draft: Draft, stage: int | None) -> None:
    if draft.sharding == "fsdp" and "parallel" not in draft.given:
        raise WorkloadError(f"{keys.label} sets up DeepSpeed, and the config sets up FSDP too. Keep one of them.")
    draft.uses_deepspeed, draft.sharding = True, f"zero{stage}" if stage else None


def read_offload(keys: Keys, draft: Draft, name: str, what: str) -> None:
    """Read where the optimizer or the weights wait. Only stage 3 offloads weights, and stage 0 offloads nothing."""
    device = None if keys.is_auto(name) else keys.choice({"cpu": "cpu", "nvme": "nvme", "none": None, "no": None}, name)
    if device and (draft.sharding == "zero3" or (draft.sharding and what == "optimizer")):
        draft.offload(what)
        if device == "nvme":
            draft.not_modelled(keys, name, instead="the figures are for host memory, which is faster than a disk")


def _read_precision(keys: Keys, draft: Draft) -> None:
    tables: dict[Dtype, Keys] = {"bf16": keys.table("bf16", "bfloat16"), "fp16": keys.table("fp16")}
    if "precision" in draft.given:
        draft.mixed = _HALVES.get(DTYPES[draft.given["precision"]].compute)
    for dtype, table in tables.items():
        if not table.is_auto("enabled") and table.switch("enabled"):
            draft.mixed = dtype


def _read_batches(keys: Keys, draft: Draft) -> None:
    for option, name in (("batch", "train_micro_batch_size_per_gpu"), ("accumulate", "gradient_accumulation_steps")):
        count = None if keys.is_auto(name) else keys.count(name)
        if count and draft.options.get(option, count) != count and option not in draft.given:
            draft.warnings.append(
                f"{keys.label} has {keys.said(name)}, and the trainer's config has {draft.options[option]}. "
                'The larger was used; Trainer refuses the pair, so write "auto"'
            )
            count = max(count, draft.options[option])
        draft.set(**{option: count})
    total = None if keys.is_auto("train_batch_size") else keys.count("train_batch_size")
    if total and "accumulate" not in draft.options:
        draft.global_batch = total, keys.said("train_batch_size")
