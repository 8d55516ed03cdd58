"""The built-in drivers of a recording session: a training pass, an inference call and a generation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._base.errors import WorkloadError
from dryfit._capture import torch_private
from dryfit._capture.generation_settings import (
    generation_notes,
    generation_options,
    has_fixed_cache,
    naming_faulty_settings,
)
from dryfit._capture.log import Log
from dryfit._capture.losses import forward_to_loss
from dryfit._capture.media.sequence import PER_TOKEN_ARGUMENTS
from dryfit._capture.media.wrappers import inner_generator, runnable_part
from dryfit._capture.nested import split_tensors
from dryfit._capture.source import Example, Source
from dryfit._capture.transformers_support import without_peft
from dryfit._capture.values import define_constant
from dryfit._ir.trace import LIFETIME, Op, Phase
from dryfit._workload.pass_dtypes import autocasts
from dryfit._workload.workload import Workload


def autocast_for(workload: Workload, device_type: str = "cuda") -> AbstractContextManager[Any]:
    return torch.autocast(device_type, getattr(torch, workload.compute_dtype)) if autocasts(workload) else nullcontext()


def run_step(source: Source, example: Example, workload: Workload, log: Log) -> None:
    """Run one step of the workload's mode."""
    if workload.mode == "train":
        train(source.model, example, workload, log, source.loss)
    elif workload.mode == "infer":
        infer(source.model, example, workload, log)
    else:
        generate(source.model, example, workload, log)


def train(
    model: nn.Module, example: Example, workload: Workload, log: Log, custom_loss: Callable[[Any], Tensor] | None
) -> None:
    with torch.enable_grad(), autocast_for(workload):
        loss = forward_to_loss(model, example, workload, custom_loss)
    backward(loss, log)


def backward(loss: Tensor, log: Log) -> None:
    log.phase = "backward"
    with torch.no_grad():
        torch_private.run_backward(loss)
        log.append(LIFETIME, ())


def infer(model: nn.Module, example: Example, workload: Workload, log: Log) -> None:
    with torch.no_grad(), autocast_for(workload):
        output = model(*example.args, **example.kwargs)
    log.append(LIFETIME, ())
    del output


def generate(model: Any, example: Example, workload: Workload, log: Log) -> None:
    """Trace the prefill, the first decode step and the last, through the model's own `generate`."""
    model = runnable_part(model)
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise WorkloadError(f"{workload.model} is not a transformers model that can generate. Use --mode infer.")
    from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

    new_tokens, config = workload.new_tokens or 1, model.generation_config
    assumptions, warnings = generation_notes(config)
    example.assumptions += assumptions
    example.warnings += warnings
    # The mixin's loop and not a subclass's, which may decide by the tokens when to stop or to start over.
    inner = inner_generator(without_peft(model))
    loop = (
        partial(GenerationMixin.generate, model) if isinstance(model, GenerationMixin) and not inner else model.generate
    )
    phases: list[Phase] = []
    starts: list[int] = []
    kept_scores: list[Tensor] = []
    begins_step = True  # a prefill in chunks is one step of several calls

    def next_phase(_: nn.Module, *arguments: Any) -> None:
        nonlocal begins_step
        with torch_private.without_function_modes():
            for tensor in filter(log.has, split_tensors(arguments)[1]):  # beam search has reordered them into new ones
                log.storage_of(tensor, "cache")
        if begins_step:
            starts.append(len(log.ops))
            log.phase = phases.pop(0) if phases else log.phase
        begins_step = False

    def end_step(skipped_tokens: int, _: Tensor, scores: Tensor) -> Tensor:
        nonlocal begins_step
        begins_step = True
        copies = bool(config.output_scores) + bool(config.output_logits) if config.return_dict_in_generate else 0
        if copies and skipped_tokens and not kept_scores:
            kept_scores.append(scores.new_empty(copies * skipped_tokens, *scores.shape))
        return scores

    def stop(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return tokens.new_full(tokens.shape[:1], not phases, dtype=torch.bool)

    def run(inputs: dict[str, Any], *upcoming: Phase, skipped_tokens: int = 0) -> None:
        phases[:] = upcoming
        options = generation_options(config, len(upcoming))
        if has_fixed_cache(config):  # it is sized for all the tokens from the start
            options = generation_options(config, new_tokens - skipped_tokens)
            options["stopping_criteria"] = StoppingCriteriaList([stop])
        with torch.no_grad(), autocast_for(workload), naming_faulty_settings(workload.model):
            loop(**inputs, **options, logits_processor=LogitsProcessorList([partial(end_step, skipped_tokens)]))

    decoder = inner or without_peft(model)
    decoder.register_forward_pre_hook(next_phase, prepend=True, with_kwargs=True)
    if (config.num_beams or 1) > 1:
        _count_beam_steps(decoder, lambda: bool(phases))
    log.phase = "prefill"
    inputs = dict(zip([model.main_input_name], example.args, strict=False)) | example.kwargs
    if new_tokens <= 3:
        every_phase: tuple[Phase, ...] = ("prefill", "first_decode", "last_decode")
        run(inputs, *every_phase[:new_tokens])
        return
    run(inputs, "prefill", "first_decode")

    # A longer prompt fills the cache as the skipped tokens would. One decode step then trims any sliding window.
    skipped_from = len(log.ops)
    log.append(LIFETIME, ())
    longer = _with_more_tokens(model, inputs, new_tokens - 3)
    run(longer, "last_decode", "last_decode", "last_decode", skipped_tokens=new_tokens - 3)
    del longer
    skipped = log.ops[skipped_from : starts[-1]]
    born = [storage for op in skipped for storage in op.allocates]
    died = {storage for op in skipped for storage in op.frees}
    survivors = tuple(storage for storage in born if storage not in died)
    log.ops[skipped_from : starts[-1]] = [
        Op(LIFETIME, "last_decode", frees=tuple(sorted(died.difference(born)))),
        Op(LIFETIME, "last_decode", allocates=survivors),
    ]


def _count_beam_steps(decoder: Any, has_steps_left: Callable[[], bool]) -> None:
    """Make beam search end by the count of steps. To read its own answers would compute every token of every beam."""
    is_unfinished, update = decoder._beam_search_has_unfinished_sequences, decoder._update_finished_beams

    def goes_on(*args: Any) -> Tensor:
        return torch.full((), has_steps_left(), device=is_unfinished(*args).device)

    def with_full_beams(*args: Any, **kwargs: Any) -> Any:
        sequences, scores, beam_indices, is_finished = update(*args, **kwargs)
        with torch_private.without_function_modes():
            define_constant(beam_indices, 0)  # the result's length is read from these
        return sequences, scores, beam_indices, is_finished

    decoder._beam_search_has_unfinished_sequences, decoder._update_finished_beams = goes_on, with_full_beams


def _with_more_tokens(model: Any, inputs: dict[str, Any], count: int) -> dict[str, Any]:
    first = next(iter(inputs.values()))
    if getattr(model.config, "is_encoder_decoder", False):
        start = model.generation_config.decoder_start_token_id or model.generation_config.bos_token_id or 0
        return inputs | {"decoder_input_ids": first.new_full((len(first), count + 1), start, dtype=torch.int64)}
    length = inputs.get("input_ids", first).shape[1]
    per_token = {name: inputs[name] for name in PER_TOKEN_ARGUMENTS if name in inputs}
    return inputs | {
        name: torch.cat([tensor, tensor[:, -1:].expand(-1, count, *tensor.shape[2:])], 1)
        for name, tensor in per_token.items()
        if tensor.shape[1] == length
    }
