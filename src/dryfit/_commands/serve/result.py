"""The result of `serve`."""

from typing import Literal

from pydantic import Field

from dryfit._commands.plan.result import Emitted, RuledOut
from dryfit._results.base import Record, Result


class Deployment(Record):
    """Replicas of one set-up, the machines that they run on, and how they bear the load.

    Bytes are one GPU's, `gpus`, `kv_cache_tokens` and `max_concurrency` one replica's, and the rest is of all replicas.
    A latency is a mean unless its name ends in `_p99`, and `_low` and `_high` give the mean's range. Latencies are None
    where requests arrive without end and faster than they are served. Dollars are None without a price.
    """

    gpu: str
    gpus: int
    parallel: str | None
    replicas: int
    precision: str
    quant: str | None
    kv_dtype: str
    max_model_len: int  # these four are what the engine runs with, whether `command` sets them or not
    max_batched_tokens: int
    max_seqs: int
    memory_fraction: float
    weight_bytes: int
    peak_bytes: int  # of activations and the sampler
    graph_bytes: int
    other_bytes: int
    kv_cache_bytes: int
    kv_cache_tokens: int
    max_concurrency: int  # requests of this load's length that the cache holds, with a shared prefix stored once
    longest_context_tokens: int  # with which the engine would start
    concurrency: int | None  # the users that it was run for
    is_sustained: bool
    ttft_seconds: float | None
    ttft_seconds_low: float | None
    ttft_seconds_high: float | None
    ttft_seconds_p99: float | None
    tpot_seconds: float | None
    tpot_seconds_low: float | None
    tpot_seconds_high: float | None
    tpot_seconds_p99: float | None
    output_tokens_per_second: float
    output_tokens_per_second_low: float
    output_tokens_per_second_high: float
    requests_per_second: float
    greatest_rate: float | None  # of requests a second, where that which was asked for is beyond it
    latency_seconds: float | None  # of a whole answer
    running_requests: float  # on average
    preemptions_per_request: float
    meets_limits: bool
    meets_limits_safely: bool  # even at the slow end of its range
    usd_per_hour: float | None
    usd_per_month: float | None
    usd_per_million_tokens: float | None  # of output
    usd_per_million_tokens_low: float | None
    usd_per_million_tokens_high: float | None
    provider: str | None
    instance: str | None
    instances: int
    idle_gpus: int  # which are paid for
    price_source: str | None
    price_date: str | None
    is_spot: bool
    command: str  # starts one replica
    bench_command: str  # puts one replica's share of the load on it
    warnings: list[str]

    @property
    def machine(self) -> str:
        return self.gpu if self.gpus == 1 else f"{self.gpus}x {self.gpu}"

    @property
    def title(self) -> str:
        return self.machine + (f" ×{self.replicas:,}" if self.replicas > 1 else "")


class Alternative(Record):
    """The best deployment with quantized weights or cache. Either changes the answers, so neither is chosen unasked."""

    flags: list[str]
    deployment: Deployment


class LoadPoint(Record):
    """How a deployment bears so many users."""

    concurrency: int
    ttft_seconds: float
    tpot_seconds: float
    output_tokens_per_second: float


class Serving(Result):
    """The answer of `serve`. `deployments` holds each card's cheapest that meets the limits, the cheapest first.

    A pinned set-up comes first whether it meets them or not. If nothing does, `deployments` is empty and `nearest` says
    what misses by least. `workload.seq` and `workload.new_tokens` are a request's lengths, or their means with --data.
    """

    format: Literal["dryfit-serve"] = "dryfit-serve"
    engine: str
    engine_version: str
    data: str | None = None
    shared_prefix: int = 0
    concurrency: int | None = None
    rate: float | None = None
    requests: int | None = None
    seed: int = 0
    ttft_limit_seconds: float | None = None  # on the mean
    tpot_limit_seconds: float | None = None
    is_pinned: bool = False
    deployments: list[Deployment]
    safe: Deployment | None = None  # the cheapest that meets the limits safely, if the first does not
    remedy: Deployment | None = None  # the cheapest on its card that meets the limits, if a pinned set-up does not
    nearest: Deployment | None = None
    alternatives: list[Alternative] = Field(default_factory=list)
    curve: list[LoadPoint] = Field(default_factory=list)  # of `lead`
    most_users: int | None = None  # that `lead` serves within the limits
    explanation: list[str] = Field(default_factory=list)
    ruled_out: list[RuledOut] = Field(default_factory=list)
    set_ups_searched: int = 1
    emitted: Emitted | None = None
    verbose: bool = False  # a terminal shows all of it, and not one screen

    @property
    def lead(self) -> Deployment | None:
        """The deployment that the report is about."""
        return self.deployments[0] if self.deployments else self.nearest
