"""How many requests one replica holds, and whether its engine would start."""

from bisect import bisect_right
from dataclasses import dataclass

from dryfit._estimate.allocator import MIB
from dryfit._serving.capacity.budget import Budget, budget_of, default_fraction
from dryfit._serving.capacity.cache_pool import CacheGroup, CachePool
from dryfit._serving.capacity.notes import assumptions_of, warnings_of
from dryfit._serving.capacity.pools import pools_of, requests_held
from dryfit._serving.capacity.stage import loaded_stages
from dryfit._serving.capacity.working_memory import FITTED, Overheads, working_memory
from dryfit._serving.engines import step_limits
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica, Settings

_UNLIMITED_CONTEXT_TOKENS = 2**24  # where the search for the longest context ends, if the config sets no limit
_UNSTATED_CONTEXT_TOKENS = 2048  # what the engines then take


@dataclass(frozen=True)
class Capacity:
    """The bytes are those of one GPU, in the pipeline stage that has room for the fewest tokens."""

    weight_bytes: int
    peak_bytes: int  # of the largest step
    graph_bytes: int
    other_bytes: int  # the CUDA context, NCCL, loaded kernels and the attention kernels' workspace
    kv_cache_bytes: int  # with the states, if there are any
    kv_cache_tokens: int  # with windows or states, of as many requests of the given length as fit
    max_concurrency: int  # how many requests of that length the cache holds, whatever `max_seqs` allows
    longest_context_tokens: int  # the greatest `max_model_len` that the cache and the config allow
    starts: bool  # and serves such a request
    missing_bytes: int  # if it does not
    pool: CachePool
    settings: Settings
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fit:
    """How a replica's memory meets its needs under one choice of settings."""

    replica: Replica  # with its settings filled in
    budgets: tuple[Budget, ...]  # of each stage
    slack_bytes: int  # of cache, beyond what it takes to start; negative if that is missing
    spare_bytes: int  # of the card, at the busiest moment

    @property
    def doubt_bytes(self) -> int:
        """How far the estimate of a cache may be off: more than the worst error on any start-up report."""
        return round(0.005 * self.replica.gpu.usable_bytes) + 200 * MIB

    @property
    def overdraft_bytes(self) -> int:
        """How far the memory outside the fraction surely overflows. Up to half of its estimate is in doubt."""
        working = min(self.budgets, key=lambda budget: budget.spare_bytes).working
        return max(-self.spare_bytes - (working.graph_bytes + working.setup_bytes) // 2, 0)

    @property
    def starts(self) -> bool:
        return self.slack_bytes >= 0 and not self.overdraft_bytes

    @property
    def is_safe(self) -> bool:
        return self.slack_bytes >= self.doubt_bytes and self.spare_bytes >= 0


class Sizing:
    """A model on a replica, with all that the engine's settings do not change worked out once."""

    def __init__(self, model: ServedModel, replica: Replica, request_tokens: int, overheads: Overheads = FITTED):
        self.model, self.replica, self.request_tokens = model, replica, request_tokens
        self.stages = loaded_stages(model, replica)
        self._pools, self._overheads = pools_of(model, replica, self.stages), overheads

    def fit(self, settings: Settings) -> Fit:
        replica = self._filled(self.replica.with_settings(settings))
        budgets = tuple(
            budget_of(replica, stage.weight_bytes, working_memory(self.model, replica, stage, self._overheads))
            for stage in self.stages
        )
        # vLLM refuses to start without room for its longest request. The others shorten that to what they hold.
        longest_tokens = replica.settings.max_model_len if replica.engine.name == "vllm" else None
        slack_bytes = self._slack_bytes(replica, budgets, max(longest_tokens or 0, self.request_tokens))
        return Fit(replica, budgets, slack_bytes, min(budget.spare_bytes for budget in budgets))

    def longest_context_tokens(self, fit: Fit, kept_free_bytes: int = 0) -> int:
        limit = max(self.model.context_tokens or _UNLIMITED_CONTEXT_TOKENS, fit.replica.settings.max_model_len or 0)

        def lacking_bytes(tokens: int) -> int:
            return -self._slack_bytes(fit.replica, fit.budgets, tokens)

        if lacking_bytes(limit) <= -kept_free_bytes:
            return limit
        return bisect_right(range(1, limit + 1), -kept_free_bytes, key=lacking_bytes)

    def pool(self, fit: Fit) -> tuple[CachePool, int]:
        """Return the pool, and the stage that limits it."""
        return self._pools.pool(fit.replica, [budget.cache_bytes for budget in fit.budgets], self.request_tokens)

    def capacity(self, fit: Fit) -> Capacity:
        pool, stage = self.pool(fit)
        budget, requests = fit.budgets[stage], requests_held(pool, self.request_tokens)
        working, is_plain = budget.working, pool.groups == (CacheGroup("full"),)
        return Capacity(
            weight_bytes=budget.weight_bytes,
            peak_bytes=working.peak_bytes,
            graph_bytes=working.graph_bytes,
            other_bytes=working.setup_bytes + working.non_torch_bytes + working.backend_bytes,
            kv_cache_bytes=max(budget.cache_bytes, 0),
            kv_cache_tokens=pool.blocks * pool.block_tokens if is_plain else round(requests * self.request_tokens),
            max_concurrency=int(requests),
            longest_context_tokens=self.longest_context_tokens(fit),
            starts=fit.starts and self.request_tokens <= (fit.replica.settings.max_model_len or 0),
            missing_bytes=max(-fit.slack_bytes, -fit.spare_bytes if fit.overdraft_bytes else 0, 0),
            pool=pool,
            settings=fit.replica.settings,
            assumptions=tuple(assumptions_of(self.model, self.replica, self.stages)),
            warnings=tuple(warnings_of(self.model, fit.replica, fit.slack_bytes, fit.spare_bytes, fit.doubt_bytes)),
        )

    def _filled(self, replica: Replica) -> Replica:
        given, (tokens, seqs) = replica.settings, step_limits(replica)
        context_tokens = given.max_model_len or self.model.context_tokens or _UNSTATED_CONTEXT_TOKENS
        fraction = given.memory_fraction or default_fraction(self.model, replica)
        return replica.with_settings(Settings(context_tokens, tokens, seqs, fraction))

    def _slack_bytes(self, replica: Replica, budgets: tuple[Budget, ...], context_tokens: int) -> int:
        needed = (self._pools.needed_bytes(replica, context_tokens, stage) for stage in range(len(budgets)))
        return min(budget.cache_bytes - nbytes for budget, nbytes in zip(budgets, needed, strict=True))


def capacity_of(model: ServedModel, replica: Replica, request_tokens: int) -> Capacity:
    """Return what the replica holds with the settings that it has, for requests of this many tokens in all."""
    sizing = Sizing(model, replica, request_tokens)
    return sizing.capacity(sizing.fit(replica.settings))
