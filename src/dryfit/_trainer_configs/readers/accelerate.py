"""Reads a config of `accelerate launch`."""

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.draft import Draft, Dtype
from dryfit._trainer_configs.keys import Keys
from dryfit._trainer_configs.readers.deepspeed import read_offload, use_zero
from dryfit._trainer_configs.readers.fsdp import read_fsdp, read_parallelism_config
from dryfit._workload.workload import MAX_GPUS

_PRECISIONS: dict[str, Dtype | None] = {"no": None, "bf16": "bf16", "fp16": "fp16", "fp8": "bf16"}
# The files that TRL ships, which its key accelerate_config names without a path.
TRL_PRESETS: dict[str, dict[str, object]] = {
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"distributed_type": "MULTI_GPU"},
    **{f"zero{n}": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": n}} for n in (1, 2, 3)},
    **{f"fsdp{n}": {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": n}} for n in (1, 2)},
}
_PRESET_BASE = {"mixed_precision": "bf16", "num_processes": 8}


def read_accelerate(keys: Keys, draft: Draft) -> None:
    if not (kind := (keys.text("distributed_type") or "").upper()):
        raise WorkloadError(f"{keys.label} has no distributed_type, which accelerate needs. Add it.")
    if kind not in ("NO", "MULTI_GPU", "DEEPSPEED", "FSDP"):
        raise WorkloadError(
            f"{keys.label}: {keys.said('distributed_type')} is not modelled. Use --gpus and --parallel instead."
        )
    _read_processes(keys, draft)
    if kind == "NO":  # which starts one process, whatever the count says
        draft.gpus = 1
    draft.mixed = draft.mixed or keys.choice(_PRECISIONS, "mixed_precision")
    if keys.text("mixed_precision") == "fp8":
        draft.set(fp8="tensorwise")
        if keys.table("fp8_config").text("backend") == "TE":
            draft.set_habits(fp8_library="transformer-engine")
    dynamo = keys.table("dynamo_config")
    if (dynamo.text("dynamo_backend") or "no").lower() != "no":
        draft.set(compile=True)
        draft.set_habits(compile_scope="blocks" if dynamo.switch("dynamo_use_regional_compilation") else None)

    if kind == "FSDP":
        if draft.uses_deepspeed and "parallel" not in draft.given:
            raise WorkloadError(f"{keys.label} sets up FSDP, and the config sets up DeepSpeed too. Keep one of them.")
        draft.sharding = "fsdp"
        draft.habits = {"fsdp_version": 1, "fsdp_sync_each_batch": False} | draft.habits
        read_fsdp(keys.table("fsdp_config"), draft)
    if kind == "DEEPSPEED":
        _read_deepspeed_plugin(keys.table("deepspeed_config"), draft)
    read_parallelism_config(keys.table("parallelism_config"), draft)


def read_launch(keys: Keys, draft: Draft) -> None:
    """Read the launcher's keys that TRL's command line takes from its own config."""
    if preset := TRL_PRESETS.get(keys.text("accelerate_config") or ""):
        read_accelerate(Keys(keys.label, _PRESET_BASE | preset), draft)
    _read_processes(keys, draft)
    if per_node := keys.count("nproc_per_node", most=MAX_GPUS):
        draft.gpus = per_node * (keys.count("nnodes", most=MAX_GPUS) or 1)


def _read_processes(keys: Keys, draft: Draft) -> None:
    processes, machines = keys.count("num_processes", least=-1, most=MAX_GPUS) or -1, keys.count("num_machines") or 1
    if processes > 0:
        draft.gpus = processes
        if "gpus" not in draft.given and (machines > 1 or processes > 8):
            draft.set(gpus_per_node=max(processes // machines, 1))


def _read_deepspeed_plugin(keys: Keys, draft: Draft) -> None:
    if keys.text("deepspeed_config_file"):  # which is read as a file of its own
        return
    stage = keys.count("zero_stage", least=0, most=3)
    use_zero(keys, draft, 2 if stage is None else stage)
    read_offload(keys, draft, "offload_optimizer_device", "optimizer")
    read_offload(keys, draft, "offload_param_device", "weights")
    # Trainer's own count wins over this one.
    if not keys.is_auto("gradient_accumulation_steps") and draft.trainer == "plain":
        draft.set(accumulate=keys.count("gradient_accumulation_steps"))
    if not keys.is_auto("gradient_clipping") and keys.has("gradient_clipping"):
        draft.set_habits(clips_gradients=bool(keys.number("gradient_clipping")))
