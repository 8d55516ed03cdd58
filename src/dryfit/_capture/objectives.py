"""The drivers of DPO and GRPO, which follow TRL's trainers.

Every pass runs on the one model, in a phase that says whose it is. `_transform/objectives.py` gives a reference model
its own weights, and repeats GRPO's generation and scoring as often as they run.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.utils.hooks import RemovableHandle

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture import steps
from dryfit._capture.fused.losses import kernel_loss
from dryfit._capture.log import Log
from dryfit._capture.media.features import forward_parameters
from dryfit._capture.objective_notes import objective_assumptions, objective_warnings
from dryfit._capture.source import Example, Source
from dryfit._capture.transformers_support import is_transformers_model, without_peft
from dryfit._ir.trace import ADAPTER_FACT, LIFETIME, Phase
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import dtypes_of
from dryfit._workload.objectives import (
    DEFAULT_COMPLETION_TOKENS,
    Reference,
    builds_whole_logits,
    reference_of,
    rollout_of,
)
from dryfit._workload.precision import uniform_precision
from dryfit._workload.workload import Workload

_CLIP_RANGE = 0.2  # TRL's epsilon; no value changes the ops


class _Scores(NamedTuple):
    """Each token's log-probability. LLaMA-Factory holds on to the logits until it has the loss, for its metrics."""

    log_probs: Tensor
    logits: Tensor | None = None


@dataclass
class _Completions(Example):
    """A micro-batch of prompts with their completions, and all the prompts that are completed at once."""

    prompts: Example = field(default_factory=Example)

    def inputs(self) -> list[Tensor]:
        return super().inputs() + self.prompts.inputs()

    def tensors(self) -> list[Tensor]:
        return super().tensors() + self.prompts.tensors()

    def replace_tensors(self, twin: Callable[[Tensor], Tensor]) -> None:
        super().replace_tensors(twin)
        self.prompts.replace_tensors(twin)


def objective_example(source: Source, workload: Workload) -> Example:
    """Return DPO's chosen and rejected rows as one batch, or GRPO's prompts and completions."""
    _check_is_language_model(source, workload)

    def example_with(**changes: Any) -> Example:
        return source.example(workload.model_copy(update=changes))

    if workload.objective == "dpo":
        example = example_with(batch=2 * workload.micro_batch)
    else:
        new_tokens = workload.new_tokens or DEFAULT_COMPLETION_TOKENS
        count = workload.micro_batch * rollout_of(workload).micro_batches
        prompts = example_with(mode="generate", batch=count, new_tokens=new_tokens)
        length = prompts.resolved.get("seq") or _token_ids(prompts, workload).shape[1]
        try:
            rows = example_with(seq=length + new_tokens, new_tokens=None)
        except WorkloadError as error:
            raise WorkloadError(
                "GRPO trains on rows that are longer than the prompts, and these inputs have a fixed length. "
                "Drop them, and give the prompt's length with --seq."
            ) from error
        example = _Completions(**vars(rows), prompts=prompts)
        example.resolved |= {"seq": length, "new_tokens": new_tokens}
    example.kwargs.pop("labels", None)
    if "use_cache" in forward_parameters(without_peft(source.model)):
        example.kwargs["use_cache"] = False
    if _token_ids(example, workload).shape[1] < 2:
        raise WorkloadError("DPO needs a prompt and an answer. Use a --seq of 2 or more.")
    example.assumptions += objective_assumptions(workload, _reference(source, workload))
    example.warnings += objective_warnings(workload)
    return example


def _check_is_language_model(source: Source, workload: Workload) -> None:
    name, model = workload.objective.upper(), without_peft(source.model)
    generates = is_transformers_model(model) and model.can_generate() and not model.config.is_encoder_decoder
    if not generates or model.get_output_embeddings() is None:
        raise WorkloadError(
            f"{name} trains a causal language model of transformers, and {workload.model} is not one. Drop --objective."
        )
    if source.loss is not None:
        raise WorkloadError(f"{name} has its own loss. Drop loss=, or the objective.")


def _token_ids(example: Example, workload: Workload) -> Tensor:
    ids = example.kwargs.get("input_ids", next(iter(example.args), None))
    if not (isinstance(ids, Tensor) and ids.dim() == 2):
        raise WorkloadError(f"{workload.objective.upper()} needs input_ids with a row for each sample. Pass them so.")
    return ids


def _has_adapters(source: Source, workload: Workload) -> bool:
    return bool(workload.lora) or ADAPTER_FACT in source.facts


def _reference(source: Source, workload: Workload) -> Reference | None:
    return reference_of(workload, has_adapters=_has_adapters(source, workload))


def run_objective(source: Source, example: Example, workload: Workload, log: Log) -> None:
    """Run one micro-batch of DPO, or one of GRPO with the generation and scoring that come before it."""
    disable_dropout = ObjectiveHabits.of(workload).disable_dropout
    if workload.objective == "dpo" if disable_dropout is None else disable_dropout:
        for module in source.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
    passes = _Passes(source, example, workload, log)
    with torch.enable_grad():
        loss = _grpo_loss(passes, example.prompts) if isinstance(example, _Completions) else _dpo_loss(passes)
    if not loss.requires_grad:
        raise ModelError("The loss depends on no parameter that needs a gradient. Unfreeze some.")
    steps.backward(loss, log)


class _Passes:
    """Runs the model on one micro-batch: as the policy, as its reference, or to generate."""

    def __init__(self, source: Source, example: Example, workload: Workload, log: Log) -> None:
        self.workload, self.reference = workload, _reference(source, workload)
        self._model: Any = source.model
        self._example, self._log, self._has_adapters = example, log, _has_adapters(source, workload)

    def policy(self) -> _Scores:
        example, workload = self._example, self.workload
        with steps.autocast_for(workload), self._only_completions_scored():
            if not builds_whole_logits(workload):
                in_tiles = workload.replace(loss_kernel="chunked", habit=(*workload.habit, "chunked_kind=tiles"))
                return _Scores(-kernel_loss(self._model, replace(example, assumptions=[]), in_tiles, is_per_token=True))
            logits = self._model(*example.args, **example.kwargs).logits.float()
        scored = logits[:, :-1]
        targets = _token_ids(example, workload)[:, -scored.shape[1] :, None]
        return _Scores(scored.log_softmax(-1).gather(2, targets).squeeze(2), logits)

    def _only_completions_scored(self) -> AbstractContextManager[Any]:
        """GRPO gives the head no prompt. Whole logits have a last position too, which predicts nothing."""
        if not (new_tokens := self.workload.new_tokens):
            return nullcontext()
        count, head = new_tokens + builds_whole_logits(self.workload), self._model.get_output_embeddings()
        hook: RemovableHandle = head.register_forward_pre_hook(lambda _, args: args[0][:, -count:])
        return hook

    def without_gradients(self, phase: Phase) -> Tensor:
        """Return the log-probabilities of the reference, or of the policy before any update."""
        modules = list(self._model.modules()) if phase == "reference" else []
        with self._in_phase(phase), ExitStack() as stack:
            if self.reference != "adapters":
                stack.enter_context(_set_on(modules, "_disable_adapters", True))
            if self.reference == "model":
                stack.enter_context(_set_on(modules, "training", False))
            return self.policy().log_probs

    def generate(self, prompts: Example) -> None:
        """Sample with TRL's settings.

        accelerate wraps the model's forward in autocast, which so casts the weights anew for each token. peft generates
        past that wrapper, and so in the weights' own dtype.
        """
        from transformers import GenerationConfig

        model = without_peft(self._model)
        model.generation_config = GenerationConfig(do_sample=True, top_k=0, use_cache=True, pad_token_id=0)
        workload = self.workload
        if self._has_adapters and ObjectiveHabits.of(workload).vllm == "off":
            unmixed = uniform_precision(dtypes_of(workload).parameter)
            workload = workload.replace(precision=unmixed, habit=(*workload.habit, "autocast=false"))
        with self._in_phase("prefill"), model.register_forward_hook(lambda *_: torch.clear_autocast_cache()):
            steps.generate(self._model, prompts, workload, self._log)

    def begin_micro_batch(self) -> None:
        """End the passes that run less often than the policy's, and that must therefore hand it nothing."""
        self._log.phase = "forward"
        self._log.append(LIFETIME, ())

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        self._log.phase = phase
        with torch.no_grad(), _set_on(self._model.modules(), "gradient_checkpointing", False):
            yield


@contextmanager
def _set_on(modules: Iterable[nn.Module], name: str, value: bool) -> Iterator[None]:
    """Set a switch on the modules that have it, and on none of their children, for the length of the block."""
    with ExitStack() as stack:
        for module in modules:
            if name in vars(module):
                stack.enter_context(patch.object(module, name, value))
        yield


def _dpo_loss(passes: _Passes) -> Tensor:
    """The reference runs after the policy, so its temporaries come on top of all that the policy keeps for backward."""
    scores = passes.policy()
    margins = scores.log_probs.sum(1)
    if passes.reference:
        reference = passes.without_gradients("reference")
        passes.begin_micro_batch()
        margins = margins - reference.sum(1)
    chosen, rejected = margins.chunk(2)
    return -logsigmoid(chosen - rejected).mean()


def _grpo_loss(passes: _Passes, prompts: Example) -> Tensor:
    passes.generate(prompts)
    if rollout_of(passes.workload).outlasts_update:
        passes.without_gradients("scoring")
    if passes.reference:
        passes.without_gradients("reference")
    passes.begin_micro_batch()

    log_probs = passes.policy().log_probs
    advantages = log_probs.new_empty(len(log_probs), 1)
    ratios = (log_probs - log_probs.detach()).exp()
    losses = -torch.min(ratios * advantages, ratios.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE) * advantages)
    if passes.reference:
        gaps = torch.empty_like(log_probs) - log_probs
        losses = losses + (gaps.exp() - gaps - 1)
    return losses.mean()
