"""The ways to save memory that remedies are made of."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from dryfit._hardware.gpus import Gpu
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.group import habit_text
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.trainer_support import STATE_OFFLOADS, SUPPORT, lacks_liger, objections
from dryfit._workload.workload import MAX_GPUS, Workload

_LORA_RANK = 16
_SMALL_BUCKET_ELEMENTS = 50_000_000  # a tenth of DeepSpeed's default, and still large enough to fill a link
_ADAMS = ("adamw", "adamw-fused", "adam")

EXPANDABLE = "expandable_segments"  # the one field of a step that is no option of the workload

Fields = dict[str, Any]
Step = Callable[[Workload], Fields]  # empty where it does not apply


class Harm(IntEnum):
    """What a saving costs, from the least to the most."""

    NONE = 0
    TIME = 1
    HOST_TRAFFIC = 2
    ROUNDING = 3  # this and those below it change what is learned
    QUANTIZED_WEIGHTS = 4
    ADAPTERS_ONLY = 5
    SHORTER_SAMPLES = 6
    MORE_GPUS = 7

    @property
    def changes_result(self) -> bool:
        return Harm.ROUNDING <= self < Harm.MORE_GPUS


class Saving(NamedTuple):
    """One way to save memory, in ever stronger steps of which a remedy takes one."""

    name: str
    harm: Harm
    steps: Sequence[Step]


def savings_for(workload: Workload, gpu: Gpu, model_type: object, *, is_quantized: bool) -> list[Saving]:
    """Return the savings in the order in which they apply, since one may depend on those before it.

    A checkpoint that `is_quantized` is not quantized again.
    """
    is_training, may_quantize = workload.mode == "train", not (workload.quant or is_quantized)
    found = [
        *_of_what_is_learned(workload, may_quantize),
        Saving("batch", Harm.TIME, [partial(_smaller_batch, size) for size in _smaller_sizes(workload.micro_batch)]),
        Saving("gpus", Harm.MORE_GPUS, _more_gpus(workload)),
        Saving("precision", Harm.NONE, [partial(_in_16_bits, "bf16" if gpu.bf16_tflops else "fp16")]),
        Saving("attention", Harm.NONE, [_when(workload.attention == "eager", attention="sdpa")]),
        Saving("schedule", Harm.NONE, [_one_forward_one_backward]),
        *(_of_training(workload, not lacks_liger(workload.trainer, model_type)) if is_training else ()),
        # axolotl's launcher has set it already.
        Saving("allocator", Harm.NONE, [_when(workload.trainer != "axolotl", **{EXPANDABLE: True})]),
    ]
    return [saving for saving in found if saving.steps]


def suggested_adapters(workload: Workload) -> Fields:
    """Trainers' recipes adapt every linear layer, and axolotl has no default to fall back on."""
    return {"lora": _LORA_RANK} if workload.trainer == "plain" else {"lora": _LORA_RANK, "lora_targets": "all-linear"}


def suggested_quant(workload: Workload) -> Fields:
    return {"quant": "nf4" if workload.trainer == "plain" else "nf4-double"}


def _when(applies: object, **fields: Any) -> Step:
    return lambda _: fields if applies else {}


def _with_habit(workload: Workload, name: str, value: object) -> Fields:
    return {"habit": (*workload.habit, habit_text(name, value))}


def _of_what_is_learned(workload: Workload, may_quantize: bool) -> Iterator[Saving]:
    has_trainer, lora, quant = workload.trainer != "plain", suggested_adapters(workload), suggested_quant(workload)
    if workload.mode == "train" and not workload.lora:
        yield Saving("lora", Harm.ADAPTERS_ONLY, [_when(True, **lora), _when(may_quantize, **lora, **quant)])
    if may_quantize or workload.quant == "int8":  # in training, this applies only if there are adapters
        yield Saving("quant", Harm.QUANTIZED_WEIGHTS, [_when(True, **quant)])
    if workload.mode == "train":
        eight_bit = _when(workload.optimizer in _ADAMS, optimizer="adamw-8bit")
        paged = _when(has_trainer and workload.optimizer in (*_ADAMS, "adamw-8bit"), optimizer="paged-adamw-8bit")
        yield Saving("optimizer", Harm.ROUNDING, [eight_bit, paged])
    shortened = "new_tokens" if workload.objective == "grpo" else "seq"  # GRPO's prompts are as long as they come
    lengths = [length for halvings in (1, 2, 3) if (length := (getattr(workload, shortened) or 0) >> halvings)]
    yield Saving(shortened, Harm.SHORTER_SAMPLES, [_when(True, **{shortened: length}) for length in lengths])


def _of_training(workload: Workload, has_kernels: bool) -> Iterator[Saving]:
    support = SUPPORT[workload.trainer]
    yield Saving("keep_grads", Harm.NONE, [_when(workload.keep_grads, keep_grads=False)])
    yield Saving("fused optimizer", Harm.NONE, [_fused_optimizer])
    yield Saving("loss", Harm.NONE, [partial(_smaller_loss, has_kernels)])
    yield Saving(
        "kernels", Harm.NONE, [_when(has_kernels and workload.trainer in BUILT_ON_TRAINER, fused_kernels=True)]
    )
    yield Saving("sequence_parallel", Harm.NONE, [_sequence_parallel])
    selective = _when(workload.trainer == "torchtitan" and not workload.checkpointing, recompute="selective")
    yield Saving("recompute", Harm.TIME, [selective, _when(True, checkpointing=True)])
    kinds = [kind for kind in _sharding_order(workload) if kind in support.parallel]
    yield Saving("sharding", Harm.TIME, [partial(_sharded, kinds[:1], None), partial(_sharded, kinds[1:], None)])
    yield Saving("offload", Harm.HOST_TRAFFIC, [partial(_sharded, kinds[:1], min), partial(_sharded, kinds[1:], max)])
    yield Saving("activation offload", Harm.HOST_TRAFFIC, [_offloaded_activations])
    yield Saving("keep_gathered", Harm.TIME, [_when(workload.keep_gathered, keep_gathered=False)])
    yield Saving("gradient sync", Harm.TIME, [_synced_gradients])
    yield Saving("buckets", Harm.NONE, [_smaller_buckets])


def _smaller_sizes(batch: int) -> Iterator[int]:
    """Yield ever smaller divisors, so that accumulation can keep the global batch."""
    while batch > 1:
        yield (batch := batch // next(parts for parts in range(2, batch + 1) if batch % parts == 0))


def _smaller_batch(size: int, workload: Workload) -> Fields:
    accumulate = workload.accumulate * workload.micro_batch // size
    return {"batch": size} | ({"accumulate": accumulate} if workload.mode == "train" else {})


def _in_16_bits(half: str, workload: Workload) -> Fields:
    if workload.trainer != "plain" and workload.lora and workload.dtypes.parameter == "float32":
        return {"precision": half}  # frozen weights gain nothing from fp32
    if workload.precision in ("fp32", "tf32"):
        return {"precision": f"amp-{half}" if workload.mode == "train" else half}
    return {}


def _one_forward_one_backward(workload: Workload) -> Fields:
    applies = workload.mode == "train" and workload.schedule not in (None, "1f1b")
    return {"schedule": "1f1b", "chunks": None, "at": ()} if applies else {}


def _fused_optimizer(workload: Workload) -> Fields:
    return {"optimizer": "adamw-fused"} if workload.optimizer == "adamw" else {}


def _smaller_loss(has_kernels: bool, workload: Workload) -> Fields:
    if workload.trainer == "plain":
        return {"chunked_loss": True} if workload.loss_kernel in (None, "plain") else {}
    leanest_first = ("fused-linear", "compiled", "in-place") if has_kernels else ("chunked",)
    best = next((kind for kind in leanest_first if kind in SUPPORT[workload.trainer].loss_kernel), None)
    with_others = {"fused_kernels": True} if workload.trainer == "llamafactory" else {}  # one key turns on both
    return {"loss_kernel": best, **with_others} if best and workload.loss_kernel != "fused-linear" else {}


def _sequence_parallel(workload: Workload) -> Fields:
    return {"sequence_parallel": True} if mesh_of(workload).tensor > 1 else {}


def _sharding_order(workload: Workload) -> list[str]:
    """Return the mild kind of sharding, and then those that shard weights too. A job keeps the library that it has."""
    sharding = mesh_of(workload).sharding
    if workload.trainer == "megatron":
        return ["zero1"]
    prefers_deepspeed = sharding.startswith("zero") if sharding else workload.trainer == "llamafactory"
    if workload.trainer == "plain" and not prefers_deepspeed:
        return ["fsdp", "fsdp"]
    mild = "zero2" if sharding in (None, "zero1") and not workload.lora else sharding
    return [mild or "ddp", *(("zero3", "fsdp") if prefers_deepspeed else ("fsdp", "zero3"))]


def _sharded(kinds: Sequence[str], offloads: Callable[..., Any] | None, workload: Workload) -> Fields:
    """Return the change to the first kind of sharding that the trainer does not object to.

    `offloads` picks the least or the most of what that kind can keep in host memory.
    """
    mesh, known = mesh_of(workload), set(objections(workload))
    if mesh.in_one_process or (mesh.replicas == 1 and not offloads):
        return {}
    for kind in (kind for kind in kinds if kind in STATE_OFFLOADS):
        if mesh.policy.parameters.is_sharded and not offloads:
            kind = str(mesh.sharding)
        fields: Fields = {"parallel": mesh._replace(replicate=1, shard=mesh.replicas, sharding=kind).spelled()}
        if offloads:
            fields["offload"] = (*workload.offload, *offloads(STATE_OFFLOADS[kind], key=len))
        if offloads and "8bit" in workload.optimizer:  # the host has room for whole state, and no 8-bit kernels
            fields["optimizer"] = "adamw-fused"
        elif kind == "fsdp" and workload.optimizer == "paged-adamw-8bit" and mesh.sharding != "fsdp":
            fields["optimizer"] = "adamw-8bit"
        if known.issuperset(objections(workload.replace(**fields))):
            return fields
    return {}


def _offloaded_activations(workload: Workload) -> Fields:
    if workload.trainer == "plain":
        return {}
    return {"offload": (*workload.offload, "activations"), "checkpointing": True}


def _synced_gradients(workload: Workload) -> Fields:
    """Without this, FSDP keeps whole gradients from one micro-batch to the next."""
    holds_whole = mesh_of(workload).sharding == "fsdp" and not FsdpHabits.of(workload).fsdp_sync_each_batch
    return _with_habit(workload, "fsdp_sync_each_batch", True) if holds_whole and workload.accumulate > 1 else {}


def _smaller_buckets(workload: Workload) -> Fields:
    elements = UpdateHabits.of(workload).reduce_bucket_size
    is_deepspeed = str(mesh_of(workload).sharding).startswith("zero") and workload.trainer != "megatron"
    is_large = isinstance(elements, int) and elements > _SMALL_BUCKET_ELEMENTS
    return _with_habit(workload, "reduce_bucket_size", _SMALL_BUCKET_ELEMENTS) if is_deepspeed and is_large else {}


def _more_gpus(workload: Workload) -> list[Step]:
    mesh = mesh_of(workload)
    if mesh.pipeline > 1:
        longer = mesh._replace(pipeline=2 * mesh.pipeline)
        return [_when(True, gpus=longer.gpus, parallel=longer.spelled(), at=())]
    if workload.trainer != "plain":
        return [partial(_widened, times) for times in (2, 4, 8, 16) if times * mesh.gpus <= MAX_GPUS]
    kind = "fsdp" if workload.mode == "train" else "tensor"
    has_gpus_to_use = mesh.gpus > 1 and not mesh.policy.parameters.is_sharded and kind == "tensor"
    gpus = mesh.gpus if has_gpus_to_use else max(2 * mesh.gpus, workload.gpus_per_node)
    return [_when(True, gpus=gpus, parallel=kind)] if mesh.tensor == 1 else []


def _widened(times: int, workload: Workload) -> Fields:
    """Return the change to so many times the GPUs, with the same global batch if accumulation has the room."""
    mesh = mesh_of(workload)
    wider = mesh._replace(shard=times * mesh.shard)
    if not mesh.sharding:
        wider = mesh._replace(replicate=times * mesh.replicate)
    accumulate = max(workload.accumulate // times, 1)
    return {"gpus": wider.gpus, "parallel": wider.spelled(), "accumulate": accumulate}
