"""Warns of a --habit that nothing in the workload reads."""

from collections.abc import Collection, Iterator

from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import in_words
from dryfit._workload.workload import Workload

_OF_VLLM = ("vllm_memory_share", "vllm_sleep", "vllm_tensor_parallel")
_OF_GRPO = ("kl_beta", "generations", "steps_per_generation", "iterations", "vllm", *_OF_VLLM)
_OF_FSDP = [name for name in FsdpHabits.declarations() if name.startswith("fsdp_")]
_OF_BATCHES = ("pad_to", "pad_multiple", "group_by_length", "overlong", "packer")


def idle_habit_warnings(workload: Workload, given: Collection[str], *, is_searched: bool) -> Iterator[str]:
    """Yield a warning for the `given` habits that refine something that is off. A search may yet turn some on."""
    needs = [*_fixed_needs(workload), *(() if is_searched else _searched_needs(workload))]
    for habits, is_met, option in needs:
        if not is_met and (idle := [name for name in given if name in habits]):
            given = [name for name in given if name not in idle]
            yield f"--habit {in_words(idle)} {'was' if len(idle) == 1 else 'were'} ignored, for want of {option}"


def _fixed_needs(workload: Workload) -> Iterator[tuple[Collection[str], object, str]]:
    objective, habits = workload.objective, ObjectiveHabits.of(workload)
    yield ObjectiveHabits.declarations(), objective != "sft", "--objective dpo or grpo"
    yield _OF_GRPO, objective == "grpo", "--objective grpo"
    yield _OF_VLLM, habits.vllm == "colocate", "--habit vllm=colocate"
    yield ("reference",), objective == "dpo" or habits.kl_beta or habits.reference != "model", "--habit kl_beta above 0"
    yield _OF_BATCHES, workload.data or workload.mean_seq, "--data or --mean-seq"
    yield ("modules_to_save",), workload.lora, "--lora"
    yield ("compile_scope",), workload.compile, "--compile"
    yield ("fp8_library", "fp8_all_gather"), workload.fp8, "--fp8"


def _searched_needs(workload: Workload) -> Iterator[tuple[Collection[str], object, str]]:
    mesh, recompute, loss = mesh_of(workload), workload.recompute or "", workload.running_loss_kernel
    yield ("fused_norms", "fused_rotary", "fused_activations"), workload.fused_kernels, "--fused-kernels"
    yield ("chunked_kind", "loss_chunks"), loss == "chunked", "--loss-kernel chunked"
    yield ("cut_cross_entropy",), loss == "fused-linear", "--loss-kernel fused-linear"
    yield ("reentrant",), workload.checkpointing or recompute, "--checkpointing"
    yield ("selective_policy", "recompute_modules"), recompute == "selective", "--recompute selective"
    yield ("recomputed_block",), recompute.startswith("every"), "--recompute every=N"
    yield ("offloaded_activations", "offload_streams"), "activations" in workload.offload, "--offload activations"
    yield _OF_FSDP, mesh.sharding == "fsdp", "--parallel fsdp"
    yield ("regather_inputs", "async_tensor_parallel"), workload.sequence_parallel, "--sequence-parallel"
    yield ("context_exchange",), mesh.context > 1, "--parallel context"
    yield ("expert_load",), mesh.expert > 1, "--parallel expert"
    yield ("pipeline_cuts",), mesh.pipeline > 1, "--parallel pipeline"
