"""What DPO and GRPO add to a step: the reference's pass, and the completions that are generated and scored."""

from typing import Literal, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

DEFAULT_COMPLETION_TOKENS = 512  # TRL's max_completion_length
# A frozen copy of the model; the model with its adapters off; the model with a frozen copy of its saved adapters.
Reference = Literal["model", "base", "adapters"]


class Rollout(NamedTuple):
    """How often GRPO generates. One generation fills `micro_batches`, and each is trained on `iterations` times."""

    micro_batches: int
    iterations: int
    accumulate: int

    @property
    def period(self) -> int:
        """The micro-batches from one generation to the next."""
        return self.micro_batches * self.iterations

    @property
    def outlasts_update(self) -> bool:
        """Whether the weights change while completions are in use, so that their first log-probabilities are kept."""
        return self.accumulate % self.period != 0

    @property
    def meets_gradients(self) -> bool:
        """Whether some generation comes between two micro-batches of one step."""
        return self.period % self.accumulate != 0


def rollout_of(workload: Workload) -> Rollout:
    habits = ObjectiveHabits.of(workload)
    return Rollout(habits.steps_per_generation or workload.accumulate, habits.iterations, workload.accumulate)


def rollout_shape(workload: Workload) -> tuple[int, bool] | None:
    """Return what --accumulate changes in the ops of a trace, which is nothing outside GRPO."""
    if workload.objective != "grpo":
        return None
    rollout = rollout_of(workload)
    return rollout.micro_batches, rollout.outlasts_update


def reference_of(workload: Workload, *, has_adapters: bool) -> Reference | None:
    """Return what computes the reference's log-probabilities in each step, if anything does."""
    habits = ObjectiveHabits.of(workload)
    is_needed = workload.objective == "dpo" or (workload.objective == "grpo" and habits.kl_beta > 0)
    if not is_needed or habits.reference in ("precomputed", "none"):
        return None
    if habits.reference == "model" or not has_adapters:
        return "model"
    return "base" if workload.lora or workload.trainer == "llamafactory" else "adapters"


def builds_whole_logits(workload: Workload) -> bool:
    """Return whether log-probabilities come from all the logits at once, and not from TRL's tiles."""
    return workload.loss_kernel == "plain" or (workload.trainer == "llamafactory" and not workload.chunked_loss)


def lacks_loss_kernel(workload: Workload) -> bool:
    """Return whether --loss-kernel names a kernel that only supervised training has."""
    return workload.objective != "sft" and workload.loss_kernel not in (None, "plain", "chunked")


def rows_per_sample(workload: Workload) -> int:
    return 2 if workload.objective == "dpo" else 1


def tokens_per_sample(workload: Workload) -> int | None:
    """Return the tokens that count as a sample's work: those of both rows of a pair, or the new ones if any are."""
    length = workload.new_tokens or workload.seq
    return length and length * rows_per_sample(workload)


def check_objective(workload: Workload) -> None:
    """Refuse what DPO and GRPO cannot be combined with."""
    if workload.objective == "sft":
        return
    name, mesh = workload.objective.upper(), mesh_of(workload)
    if workload.trainer in ("transformers", "torchtitan", "megatron"):
        raise WorkloadError(f"--trainer {workload.trainer} has no {name}. Use --trainer trl.")
    if workload.trainer == "llamafactory" and workload.objective == "grpo":
        raise WorkloadError("--trainer llamafactory has no GRPO. Use --trainer trl.")
    if mesh.pipeline > 1 or mesh.in_one_process:
        kind = "a pipeline" if mesh.pipeline > 1 else "nn.DataParallel"
        raise WorkloadError(f"{name} does not run in {kind}. Use --parallel ddp, fsdp or zero3.")
    if workload.input:
        raise WorkloadError(f"{name} makes its own rows of tokens. Give their length with --seq, and drop --input.")
    if workload.objective == "grpo":
        if mesh.context > 1 or workload.sequence_parallel:
            raise WorkloadError("GRPO generates whole sequences, and cannot split them. Use --parallel ddp or fsdp.")
        if ObjectiveHabits.of(workload).reference == "precomputed":
            raise WorkloadError("GRPO's completions are new in each step, so none is scored ahead. Drop that --habit.")
