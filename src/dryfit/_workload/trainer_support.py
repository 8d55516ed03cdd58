"""What each trainer can be set to run. Remedies, searches and --emit offer nothing else."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, get_args

from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import Mesh, mesh_of, parse_degrees
from dryfit._workload.option import flag
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Fp8Recipe, LossKernel, Objective, Optimizer, Quant, Trainer, Workload


class Support(NamedTuple):
    """The values of each option that one trainer has a setting for. Each takes full checkpointing and torch.compile."""

    name: str  # as its makers spell it
    parallel: Collection[str]
    optimizer: tuple[Optimizer, ...]
    loss_kernel: tuple[LossKernel, ...] = ("plain",)
    objective: tuple[Objective, ...] = ("sft",)
    recompute: Collection[str] = ()  # "selective" and "every"
    quant: tuple[Quant, ...] = ()
    fp8: tuple[Fp8Recipe, ...] = ()
    lora: bool = True
    fused_kernels: bool = True
    offloads_state: bool = True
    offloads_activations: bool = True


_DATA_PARALLEL = ("ddp", "zero1", "zero2", "zero3", "fsdp")
_EIGHT_BIT = ("adamw-8bit", "paged-adamw-8bit")
_OF_TRAINER: tuple[Optimizer, ...] = ("adamw", "adamw-fused", "adamw-8bit", "paged-adamw-8bit", "adafactor", "sgd")
_OF_PEFT: tuple[Quant, ...] = ("nf4", "nf4-double", "int8", "gptq", "awq")

# Read in transformers 5.27, TRL 1.20, axolotl 0.21, LLaMA-Factory 0.9.5, torchtitan 0.2.2 and megatron-core 0.21.
SUPPORT: Mapping[Trainer, Support] = {
    "plain": Support(
        "A plain loop",
        ("dataparallel", *_DATA_PARALLEL, "tensor", "context", "pipeline", "expert"),
        get_args(Optimizer),
        loss_kernel=get_args(LossKernel),
        objective=get_args(Objective),
        recompute=("selective", "every"),
        quant=get_args(Quant),
        fp8=get_args(Fp8Recipe),
    ),
    "transformers": Support(
        "Trainer",
        _DATA_PARALLEL,
        _OF_TRAINER,
        loss_kernel=("plain", "fused-linear", "in-place"),
        recompute=("every",),
        quant=_OF_PEFT,
    ),
    "trl": Support(
        "TRL",
        _DATA_PARALLEL,
        _OF_TRAINER,
        loss_kernel=("chunked",),
        objective=("sft", "dpo", "grpo"),
        recompute=("every",),
        quant=_OF_PEFT,
    ),
    "axolotl": Support(
        "axolotl",
        (*_DATA_PARALLEL, "tensor", "context"),
        (*_OF_TRAINER, "muon"),
        loss_kernel=("plain", "chunked", "fused-linear", "in-place"),
        objective=("sft", "dpo", "grpo"),
        recompute=("selective",),
        quant=_OF_PEFT,
        fp8=("tensorwise", "rowwise"),
    ),
    "llamafactory": Support(
        "LLaMA-Factory",
        _DATA_PARALLEL,
        (*_OF_TRAINER, "muon"),
        loss_kernel=("plain", "fused-linear"),
        objective=("sft", "dpo"),
        quant=_OF_PEFT,
        fp8=("tensorwise",),
    ),
    "torchtitan": Support(
        "torchtitan",
        ("ddp", "fsdp", "tensor", "context", "pipeline", "expert"),
        ("adamw", "adamw-fused", "adam"),
        loss_kernel=("plain", "compiled"),
        recompute=("selective", "every"),
        fp8=get_args(Fp8Recipe),
        lora=False,
        fused_kernels=False,
        offloads_activations=False,
    ),
    "megatron": Support(
        "Megatron",
        ("ddp", "zero1", "tensor", "context", "pipeline", "expert"),
        ("adamw-fused", "sgd-momentum", "muon"),
        loss_kernel=("plain", "in-place"),
        recompute=("selective",),
        fp8=get_args(Fp8Recipe),
        lora=False,
        offloads_state=False,
        offloads_activations=False,
    ),
}

# What each kind of sharding can keep in host memory. FSDP moves its shards and their optimizer together.
STATE_OFFLOADS: Mapping[str | None, tuple[tuple[str, ...], ...]] = {
    "zero1": (("optimizer",),),
    "zero2": (("optimizer",),),
    "zero3": (("optimizer",), ("optimizer", "weights")),
    "fsdp": (("optimizer", "weights"),),
}

# The model types that LLaMA-Factory hands to Liger, and the others that Liger 0.8.7 patches. For any other, the
# trainers log a line and go on without it.
_LIGER_IN_ALL = frozenset(
    {"gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "glm4v", "gpt_oss", "granite", "llama", "llava", "mistral"}
    | {"mixtral", "mllama", "olmo2", "paligemma", "phi3", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_5"}
    | {"qwen3_moe", "qwen3_next"}
)
_LIGER_ELSEWHERE = frozenset(
    {"deepseek_v2", "deepseek_v3", "deepseek_v4", "exaone4", "falcon_h1", "gemma4", "gemma4_text", "glm4v_moe"}
    | {"hunyuan_v1_dense", "hunyuan_v1_moe", "internvl", "llama4", "llama4_text", "ministral", "nemotron", "olmo3"}
    | {"qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl", "qwen3_vl_moe", "smollm3", "smolvlm"}
)


def lacks_liger(trainer: Trainer, model_type: object) -> bool:
    """Return whether the trainer's fused kernels and loss are Liger's, and would do nothing for this type of model."""
    patched = _LIGER_IN_ALL if trainer == "llamafactory" else _LIGER_IN_ALL | _LIGER_ELSEWHERE
    return trainer in BUILT_ON_TRAINER and str(model_type) not in patched


def objections(workload: Workload) -> Iterator[str]:
    """Yield the reasons why the workload's trainer cannot be set to run it.

    A file for an older release may draw some, so a change is judged by those that it adds.
    """
    support, mesh = SUPPORT[workload.trainer], mesh_of(workload)
    yield from (f"{support.name} has no setting for {setting}" for setting in _lacking(workload, support))
    yield from _of_offload(workload, mesh)
    if workload.trainer in BUILT_ON_TRAINER:
        yield from _of_accelerate(workload, mesh)
    if workload.trainer in _OWN_RULES:
        yield from _OWN_RULES[workload.trainer](workload, mesh)


def _lacking(workload: Workload, support: Support) -> Iterator[str]:
    kinds = parse_degrees(workload.parallel) if workload.parallel else {}
    yield from (f"--parallel {kind}" for kind in kinds if kind not in support.parallel)
    for name in ("optimizer", "loss_kernel", "objective", "quant", "fp8"):
        value = "chunked" if name == "loss_kernel" and workload.chunked_loss else getattr(workload, name)
        if value and value not in getattr(support, name):
            yield f"{flag(name)} {value}"
    if workload.recompute and workload.recompute.partition("=")[0] not in support.recompute:
        yield f"--recompute {workload.recompute}"
    yield from (
        flag(name) for name in ("lora", "fused_kernels") if getattr(workload, name) and not getattr(support, name)
    )
    for part in workload.offload:
        if not (support.offloads_activations if part == "activations" else support.offloads_state):
            yield f"--offload {part}"
    if workload.trainer != "plain":
        yield from (flag(name) for name in ("keep_grads", "channels_last") if getattr(workload, name))


def _of_offload(workload: Workload, mesh: Mesh) -> Iterator[str]:
    state = tuple(part for part in workload.offload if part != "activations")
    kind = ("optimizer", "weights") if "weights" in state else state  # what offloads both also takes weights alone
    if state and kind not in STATE_OFFLOADS.get(mesh.sharding, ()):
        yield f"--parallel {mesh.sharding or 'ddp'} has no setting for --offload {','.join(state)}"
    if state and workload.optimizer in _EIGHT_BIT:
        yield "An 8-bit optimizer does not step on the CPU"


def _of_accelerate(workload: Workload, mesh: Mesh) -> Iterator[str]:
    is_deepspeed = mesh.sharding not in (None, "fsdp")
    if workload.quant and not workload.lora:
        yield "Quantized weights train only through adapters"
    if workload.quant not in (None, "nf4", "nf4-double") and mesh.policy.parameters.is_sharded:
        yield f"{mesh.sharding} cannot shard {workload.quant} weights"
    if workload.quant and (workload.fp8 or mesh.tensor > 1):
        yield "Quantized weights go with neither fp8 nor tensor parallelism"
    if mesh.sharding and mesh.replicate > 1 and (is_deepspeed or workload.trainer == "llamafactory"):
        yield f"{mesh.sharding} shards over all the GPUs here, and has no replicas"
    if is_deepspeed and workload.optimizer in ("adafactor", "muon"):
        yield f"DeepSpeed flattens the weights, and {workload.optimizer} needs their shapes"
    if workload.optimizer == "paged-adamw-8bit" and (mesh.sharding == "fsdp" or mesh.tensor > 1):
        yield "The optimizers of bitsandbytes cannot update the shards of FSDP2 or of tensor parallelism"
    if workload.sequence_parallel:
        yield "Trainer has no setting for --sequence-parallel"
    recomputes = workload.checkpointing or workload.recompute
    offloads_instead = workload.trainer == "trl" or (workload.trainer == "axolotl" and workload.lora)
    if "activations" in workload.offload and not (recomputes or offloads_instead):
        yield "Activations are offloaded only with checkpointing"


def _of_trl(workload: Workload, mesh: Mesh) -> Iterator[str]:
    if "activations" in workload.offload and workload.objective == "grpo":
        yield "TRL's GRPO does not offload activations"


def _of_axolotl(workload: Workload, mesh: Mesh) -> Iterator[str]:
    if workload.quant and mesh.sharding == "fsdp" and workload.objective == "dpo":
        yield "axolotl runs quantized DPO under DeepSpeed, and not under FSDP"
    if workload.quant and mesh.sharding == "fsdp" and mesh.replicate * mesh.context > 1:
        yield "axolotl shards 4-bit weights along one axis only"
    is_ligers_loss = workload.loss_kernel == "fused-linear" and not PassHabits.of(workload).cut_cross_entropy
    uses_liger = workload.fused_kernels or is_ligers_loss
    if mesh.tensor > 1 and (uses_liger or workload.optimizer in _EIGHT_BIT):
        yield "axolotl's tensor parallelism goes with neither Liger nor an 8-bit optimizer"
    if mesh.tensor * mesh.context > 1 and mesh.sharding != "fsdp" and mesh.replicas * mesh.context > 1:
        yield "axolotl adds tensor and context parallelism to FSDP only"
    if mesh.context > 1 and (workload.attention == "eager" or workload.micro_batch > 1):
        yield "axolotl's context parallelism needs fused attention, and a micro-batch of 1"
    if workload.objective != "sft" and workload.loss_kernel not in (None, "plain"):
        yield "axolotl's loss kernels are for supervised training"


def _of_llamafactory(workload: Workload, mesh: Mesh) -> Iterator[str]:
    if (workload.loss_kernel == "fused-linear") != (workload.fused_kernels and workload.objective == "sft"):
        yield "LLaMA-Factory switches Liger's loss and its other kernels on together"


def _of_torchtitan(workload: Workload, mesh: Mesh) -> Iterator[str]:
    if mesh.replicate > 1 and not mesh.sharding and mesh.gpus > mesh.replicate:
        yield "torchtitan's DDP goes with no other parallelism"
    if mesh.context > 1 and not mesh.sharding:
        yield "torchtitan's context parallelism shards the weights, as fsdp does"


_OWN_RULES = {"trl": _of_trl, "axolotl": _of_axolotl, "llamafactory": _of_llamafactory, "torchtitan": _of_torchtitan}
