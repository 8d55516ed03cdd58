"""Makes transformers' `generate` run to its token limit, and shortens the recording of a long one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.scans.recording import blank
from dryfit._capture.values import define_constant, is_unknown
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.script_record import Repeat
from dryfit._ir.trace import LIFETIME

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_RECORDED_PASSES = 8  # of the model in one generation, besides the prompt's, the first token's and the last's
_NOTE = "generate runs to its limit of tokens, since the weights would decide an earlier end. Its text is a stand-in"
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_FIXED_LAYERS = ("LinearAttentionLayer",)


def replace_generate(session: "ScriptSession", library: Any) -> None:
    from transformers.generation import stopping_criteria

    for name in ("_sample", "_beam_search"):
        replace(library.GenerationMixin, name, partial(_decode, session))
    for name in ("EosTokenCriteria", "StopStringCriteria"):
        replace(getattr(stopping_criteria, name), "__call__", _never_met)


def _never_met(real: Any, *args: Any, **kwargs: Any) -> Any:
    is_met = real(*args, **kwargs)
    with torch_private.without_function_modes():
        if is_met.is_meta:
            define_constant(is_met, False)
    return is_met


def _decode(
    session: "ScriptSession",
    real: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    session.log.assumptions.append(_NOTE)
    passes = _Passes(session.log, (stopping_criteria.max_length or 0) - input_ids.shape[-1])
    keeps_states = generation_config.output_attentions or generation_config.output_hidden_states
    with _ordinary_tokens(session, generation_config), passes.sampled(model, is_on=not keeps_states):
        return real(model, input_ids, passes.sampling(logits_processor), stopping_criteria, generation_config, **kwargs)


@contextmanager
def _ordinary_tokens(session: "ScriptSession", settings: Any) -> Iterator[None]:
    """Choose a token that no script takes for the end of a text, or for padding."""
    special = {
        settings.pad_token_id,
        settings.bos_token_id,
        *torch.tensor(settings.eos_token_id or 0).flatten().tolist(),
    }
    depth = len(session.log.open_calls)

    def choose(func: Any, args: Any, kwargs: Any) -> Any:
        chosen = func(*args, **kwargs)
        with torch_private.without_function_modes():
            if len(session.log.open_calls) == depth and is_unknown(args[0]) and chosen.numel() == len(args[0]):
                tokens = args[0].shape[-1]
                # Special tokens lie at the ends of a vocabulary, and common words soon after its start.
                define_constant(chosen, next((t for t in range(tokens // 32, tokens) if t not in special), 0))
        return chosen

    with session.calls.handling((torch.argmax, torch.multinomial), choose):
        yield


class _Passes:
    """The model's passes for each new token. Only some run, and each of those is timed for the ones skipped before it.

    The last always runs, with the whole cache, so the peak is that of a run that skips none.
    """

    def __init__(self, log: ScriptLog, tokens: int) -> None:
        self._log, self._left = log, tokens
        self._stride = -(tokens // -_RECORDED_PASSES)
        self._skipped = 0
        self._times = 1  # that the latest pass stands for, which is 0 if it was skipped
        self._last: tuple[type, dict[str, Any], torch.Size, torch.dtype] | None = None

    @contextmanager
    def sampled(self, model: Any, *, is_on: bool) -> Iterator[None]:
        own, forward = vars(model).get("forward"), model.forward
        if is_on:
            model.forward = wraps(forward)(partial(self._run, forward))
        try:
            yield
        finally:
            self._last = None  # `sampling` makes a class, whose cycle would keep the cache until the next collection
            vars(model).pop("forward", None)
            vars(model).update({"forward": own} if own else {})

    def sampling(self, processors: Any) -> Any:
        """Return the logits processors, to be skipped with the passes. A script's own may count on every token."""
        if not all(type(processor).__module__.startswith("transformers.") for processor in processors):
            return processors

        def process(own: Any, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Any:
            return self._repeated(processors, input_ids, scores, **kwargs) if self._times else scores

        return type("Sampled", (type(processors),), {"__call__": process})(processors)

    def _repeated(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        start, result = len(self._log.ops), function(*args, **kwargs)
        if self._times > 1:
            self._log.repeats.append(Repeat(start, len(self._log.ops), self._times))
        return result

    def _run(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._left -= 1
        if self._last and self._left > 0 and self._left % self._stride:
            self._skipped, self._times = self._skipped + 1, 0
            kind, caches, shape, dtype = self._last
            logits = blank(*shape, dtype=dtype)
            with torch_private.without_function_modes():
                self._log.append(LIFETIME, (), [logits])
            return kind(logits=logits, **caches)
        if self._last and self._skipped:
            for cache in self._last[1].values():
                _lengthen(cache, self._skipped)
        self._times, self._skipped, self._last = self._skipped + 1, 0, None
        outputs = self._repeated(forward, *args, **kwargs)
        caches = {name: value for name, value in outputs.items() if _layers_of(value)}
        is_decoding = any(_is_one_token(kwargs.get(name)) for name in ("input_ids", "decoder_input_ids"))
        if is_decoding and caches and all(map(_can_lengthen, caches.values())):
            self._last = type(outputs), caches, outputs.logits.shape, outputs.logits.dtype
        return outputs


def _is_one_token(ids: Tensor | None) -> bool:
    with torch_private.without_function_modes():
        return ids is not None and ids.is_meta and ids.shape[1:] == (1,)


def _layers_of(cache: Any) -> list[Any]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def _can_lengthen(cache: Any) -> bool:
    kinds = {type(layer).__name__ for layer in _layers_of(cache)}
    return kinds <= {*_GROWING_LAYERS, *_FIXED_LAYERS} and not getattr(cache, "offloading", False)


def _lengthen(cache: Any, tokens: int) -> None:
    """Add the skipped tokens to a cache. Their keys and values take no memory before they are in it."""
    for layer in _layers_of(cache):
        if type(layer).__name__ in _GROWING_LAYERS and layer.keys is not None and layer.keys.dim() == 4:
            layer.update(*(kept[:, :, :1].expand(-1, -1, tokens, -1) for kept in (layer.keys, layer.values)))
