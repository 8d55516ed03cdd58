"""Spares a search most long runs of Poisson arrivals. These rules only ever reject, so none can make a false "fits"."""

from dryfit._commands.serve.question import Limits
from dryfit._serving.engines import traits_of
from dryfit._serving.predict import Prediction, Server
from dryfit._serving.scheduling.load import Load

_TRIALS = ((32, 1.5), (160, 1.3))  # so many requests, and how far their means may lie above a whole run's
# How much another budget of tokens may speed up answers. Where prompts have steps of their own, it hardly matters.
_GAIN_IN_MIXED_STEPS, _GAIN_IN_SEPARATE_STEPS, _GAIN_IN_A_PIPELINE = 1.5, 1.03, 1.4
_SHORT_ANSWER_TOKENS = 32  # below it, single steps set an answer's pace
_FEW_PREEMPTIONS = 0.05  # for each request


def failed_trial(server: Server, limits: Limits, load: Load) -> Prediction | None:
    """Return a run of a few arrivals at an idle server, if it already misses the limits by more than its noise.

    A prompt that is mostly shared is not tried, since its first use would outweigh the rest.
    """
    if not (load.rate and limits.has_latency) or 2 * load.shared_prefix_tokens > load.mean_prompt_tokens:
        return None
    for requests, noise in _TRIALS:
        if load.requests and load.requests <= 2 * requests:
            break
        trial = server.trial(load, requests)
        usage = limits.for_means_on(server).usage_by(trial.ttft_seconds, trial.tpot_seconds)
        if usage > noise:
            return Prediction(server, load, trial)
        if usage < 1 / noise**2:  # then a longer trial would pass too
            break
    return None


def is_beyond_tuning(missed: Prediction, limits: Limits) -> bool:
    """Return whether answers are too slow for other settings to mend. Arrivals bring the same work under all."""
    replica, load, outcome = missed.server.replica, missed.load, missed.outcome
    tpot_seconds = limits.for_means_on(missed.server).tpot_seconds
    if not (load.rate and tpot_seconds) or load.mean_answer_tokens < _SHORT_ANSWER_TOKENS:
        return False
    gain = _GAIN_IN_MIXED_STEPS if traits_of(replica.engine).mixes_prefill_and_decode else _GAIN_IN_SEPARATE_STEPS
    gain *= _GAIN_IN_A_PIPELINE if replica.pipeline > 1 else 1
    return outcome.preemptions < _FEW_PREEMPTIONS and outcome.tpot_seconds > gain * tpot_seconds
