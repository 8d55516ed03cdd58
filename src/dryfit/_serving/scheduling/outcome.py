"""What a simulation finds, as `vllm bench serve` would report it."""

from typing import NamedTuple

from dryfit._serving.step import Chunk


class Outcome(NamedTuple):
    """One replica's figures. Latencies are means over requests. A queue that never stops growing is infinite."""

    ttft_seconds: float
    ttft_seconds_p99: float
    tpot_seconds: float
    tpot_seconds_p99: float
    latency_seconds: float  # from sending a request to its last token
    output_tokens_per_second: float
    requests_per_second: float
    is_sustained: bool
    mean_running: float  # requests that hold cache, over time
    mean_in_flight: float  # requests that are sent and not yet answered, over time
    preemptions: float  # for each request
    greatest_rate: float | None = None  # that can be sustained, where the load's cannot
    assumptions: tuple[str, ...] = ()


class Steps(NamedTuple):
    """A run of steps that are alike but for their growing context."""

    repeats: int
    decodes: int
    mean_context_tokens: float  # of the decodes, over the run
    chunks: tuple[Chunk, ...]
    start_seconds: float
    seconds: float  # of each
