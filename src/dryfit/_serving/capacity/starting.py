"""Finds the settings with which an engine starts, changing as few as a user would have to."""

import math
from collections.abc import Iterator
from itertools import product

from dryfit._base.errors import WorkloadError
from dryfit._base.rounding import rounded_up
from dryfit._report.units import size
from dryfit._serving.capacity.capacity import Fit, Sizing
from dryfit._serving.capacity.pools import requests_held
from dryfit._serving.engines import VLLM_EXTENSIBLE_CACHE, step_limits, traits_of
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica, Settings
from dryfit._serving.support import check_runs

_HIGHEST_FRACTION = 0.97
_FEWEST_STEP_TOKENS = 512
_FEWEST_STEP_REQUESTS = 8  # fewer free only megabytes and end all batching, unless each holds a large state
_ROUND_TOKENS = 256
_WORTHWHILE_GAIN = 1.25  # in running requests
# What may change, in the order in which it is tried: the requests of a step, the fraction, and the tokens of a step.
_REMEDIES = ((False, False, False), (True, False, False), (False, True, False), (True, True, False), (True, True, True))


class DoesNotStart(WorkloadError):
    """No choice of the free settings makes room for a request. `missing_bytes` is the shortfall of one GPU."""

    def __init__(self, message: str, missing_bytes: int) -> None:
        super().__init__(message, missing_bytes)
        self.missing_bytes = missing_bytes

    def __str__(self) -> str:
        return str(self.args[0])


def startable(model: ServedModel, replica: Replica, request_tokens: int, prompt_tokens: int | None = None) -> Replica:
    """Return the replica with the settings that were pinned, and those that had to change to serve such a request.

    Unless the fraction is pinned, settings that start only just are a last resort, since the estimate may be off.
    """
    check_runs(model, replica)
    _check_settings(model, replica, request_tokens)
    sizing = Sizing(model, replica, request_tokens)
    given = _fitting_the_request(sizing, min(prompt_tokens or request_tokens, request_tokens))
    is_hopeless = max(stage.weight_bytes for stage in sizing.stages) > replica.gpu.usable_bytes
    tried: dict[Settings, Fit] = {}
    for remedy in _REMEDIES[:1] if is_hopeless else _REMEDIES:
        tried |= _tried(sizing, given, remedy, tried)
        is_pinned = given.memory_fraction is not None
        if good := [settings for settings, fit in tried.items() if fit.is_safe or (is_pinned and fit.starts)]:
            best = max(good, key=lambda settings: _running_requests(sizing, tried[settings]))
            return replica.with_settings(_with_room_for_pinned_limits(sizing, best, tried[best]))
    best = max(tried, key=lambda settings: (tried[settings].starts, _room_bytes(tried[settings])))
    if not tried[best].starts:
        raise _refusal(sizing, tried[best])
    return replica.with_settings(best)


def _check_settings(model: ServedModel, replica: Replica, request_tokens: int) -> None:
    given, engine, limit = replica.settings, replica.engine, model.context_tokens
    if given.max_model_len and request_tokens > given.max_model_len:
        raise WorkloadError(
            f"A request has {request_tokens:,} tokens, and --max-model-len is {given.max_model_len:,}. "
            "Raise it, or lower --seq or --new-tokens."
        )
    if limit and engine.name != "trtllm" and (longest := given.max_model_len or request_tokens) > limit:
        flags = "--max-model-len" if given.max_model_len else "--seq or --new-tokens"
        raise WorkloadError(
            f"The config of {model.name} allows {limit:,} tokens, so {engine.title} refuses {longest:,}. Lower {flags}."
        )
    tokens, seqs = step_limits(replica)
    if engine.name == "vllm" and tokens < seqs:
        raise WorkloadError(f"vLLM refuses --max-batched-tokens {tokens} below --max-seqs {seqs}. Raise the first.")


def _fitting_the_request(sizing: Sizing, prompt_tokens: int) -> Settings:
    """Return the pinned settings, with those raised whose defaults are too short for the request."""
    replica, given = sizing.replica, sizing.replica.settings
    if sizing.request_tokens > (sizing.fit(given).replica.settings.max_model_len or 0):
        given = given._replace(max_model_len=sizing.request_tokens)
    is_too_long = not traits_of(replica.engine).chunks_prompts and prompt_tokens > step_limits(replica)[0]
    if is_too_long and given.max_batched_tokens is None:
        given = given._replace(max_batched_tokens=rounded_up(prompt_tokens + 1, 1024))
    return given


def _tried(
    sizing: Sizing, given: Settings, remedy: tuple[bool, ...], known: dict[Settings, Fit]
) -> dict[Settings, Fit]:
    """Return the fit of every choice that this remedy allows, the largest settings first."""
    frees_seqs, frees_fraction, frees_tokens = remedy
    engine = sizing.replica.engine
    tokens, seqs = step_limits(sizing.replica.with_settings(given))
    token_choices, seq_choices = [given.max_batched_tokens], [given.max_seqs]
    if frees_tokens and given.max_batched_tokens is None and traits_of(engine).chunks_prompts:
        token_choices = [*_halves(tokens, max(_FEWEST_STEP_TOKENS, given.max_seqs or 0))]
    if frees_seqs and given.max_seqs is None:
        has_states = any(layer.state for layer in sizing.model.layers)
        seq_choices += _halves(seqs, 1 if has_states else _FEWEST_STEP_REQUESTS)
    sets_own_fraction = engine.name == "vllm" and engine.version >= VLLM_EXTENSIBLE_CACHE
    fits = {}
    for step_tokens, step_seqs in product(token_choices, seq_choices):
        settings = given._replace(max_batched_tokens=step_tokens, max_seqs=step_seqs)
        if step_tokens and step_seqs and step_seqs > step_tokens:
            continue
        if frees_fraction and given.memory_fraction is None and not sets_own_fraction:
            settings = settings._replace(
                memory_fraction=_highest_safe_fraction(sizing, settings, is_last_resort=frees_tokens)
            )
        if settings not in known:
            settings, fit = _with_context_that_fits(sizing, settings)
            fits[settings] = fit
    return fits


def _with_room_for_pinned_limits(sizing: Sizing, settings: Settings, fit: Fit) -> Settings:
    """SGLang derives its default fraction from its limits, so pinning one can starve the cache. Then raise it."""
    pinned = sizing.replica.settings
    is_derived = sizing.replica.engine.name == "sglang" and settings.memory_fraction is None
    if not (is_derived and (pinned.max_seqs or pinned.max_batched_tokens)):
        return settings
    raised = settings._replace(memory_fraction=_highest_safe_fraction(sizing, settings, is_last_resort=False))
    gain = _running_requests(sizing, sizing.fit(raised)) / max(_running_requests(sizing, fit), 1)
    return raised if gain >= _WORTHWHILE_GAIN else settings


def _halves(value: int, least: int) -> Iterator[int]:
    """Yield the powers of two below the value, down to the least."""
    yield from (2**power for power in reversed(range((value - 1).bit_length())) if 2**power >= least)


def _highest_safe_fraction(sizing: Sizing, settings: Settings, *, is_last_resort: bool) -> float:
    if sizing.replica.engine.name == "trtllm":  # its fraction is of what is left, and so always fits
        return 0.95
    fit = sizing.fit(settings._replace(memory_fraction=_HIGHEST_FRACTION))
    margin_bytes = fit.doubt_bytes
    if sizing.replica.engine.name == "sglang" and not is_last_resort:  # no report shows its activations, so double them
        margin_bytes += max(budget.working.peak_bytes + budget.working.graph_bytes for budget in fit.budgets)
    excess = max(margin_bytes - fit.spare_bytes, 0) / sizing.replica.gpu.usable_bytes
    return max(math.floor(round(100 * (_HIGHEST_FRACTION - excess), 6)), 1) / 100


def _with_context_that_fits(sizing: Sizing, settings: Settings) -> tuple[Settings, Fit]:
    """Shorten the context, if it is free and in doubt, to the power of two that surely fits, or else to the request."""
    fit = sizing.fit(settings)
    if settings.max_model_len or fit.slack_bytes >= fit.doubt_bytes or sizing.replica.engine.name != "vllm":
        return settings, fit
    surely_tokens = sizing.longest_context_tokens(fit, kept_free_bytes=fit.doubt_bytes)
    tokens = max(2 ** surely_tokens.bit_length() // 2, rounded_up(sizing.request_tokens, _ROUND_TOKENS))
    settings = settings._replace(max_model_len=min(tokens, fit.replica.settings.max_model_len or tokens))
    return settings, sizing.fit(settings)


def _running_requests(sizing: Sizing, fit: Fit) -> int:
    return min(int(requests_held(sizing.pool(fit)[0], sizing.request_tokens)), fit.replica.settings.max_seqs or 0)


def _room_bytes(fit: Fit) -> int:
    return fit.slack_bytes + min(fit.spare_bytes, 0) * (fit.slack_bytes >= 0)


def _refusal(sizing: Sizing, fit: Fit) -> DoesNotStart:
    replica, capacity = sizing.replica, sizing.capacity(fit)
    start = f"{replica.engine.title} would not start {sizing.model.name} on {replica.gpus} x {replica.gpu.name}"
    missing = size(capacity.missing_bytes)
    if fit.slack_bytes >= 0:
        reason = f"the fraction leaves {missing} too little for graphs and activations. Lower --memory-fraction"
        return DoesNotStart(f"{start}: {reason}.", capacity.missing_bytes)
    steps = ["Use more GPUs or larger ones"]
    if not replica.quant:
        steps.append("quantize with --quant")
    if replica.settings.max_model_len and capacity.longest_context_tokens >= sizing.request_tokens:
        steps = [f"Lower --max-model-len to {capacity.longest_context_tokens:,} or less"]
    elif pinned := [name for name in Settings._fields[1:] if getattr(replica.settings, name)]:
        steps.append(f"leave out {' and '.join('--' + name.replace('_', '-') for name in pinned)}")
    return DoesNotStart(
        f"{start}: beside {size(capacity.weight_bytes)} of weights, each GPU lacks {missing} for a request of "
        f"{replica.settings.max_model_len or sizing.request_tokens:,} tokens. {', or '.join(steps)}.",
        capacity.missing_bytes,
    )
