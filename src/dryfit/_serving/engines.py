"""The engines and releases that are known, and what each does when no flag says otherwise."""

import re
from typing import NamedTuple

from dryfit._base.errors import WorkloadError, suggest
from dryfit._serving.replica import TITLES, Engine, EngineName, Replica, Settings

NEWEST: dict[EngineName, tuple[int, int]] = {"vllm": (0, 35), "sglang": (1, 0), "trtllm": (1, 2)}
_LAST_WITH_THESE_RULES = NEWEST | {"vllm": (0, 36)}  # whose defaults and sizing of the cache have not changed since
OLDEST: dict[EngineName, tuple[int, int]] = {"vllm": (0, 8), "sglang": (0, 5), "trtllm": (0, 12)}

VLLM_V1 = (0, 8)  # the rewritten engine became the default
VLLM_CHARGES_GRAPHS = (0, 20)
VLLM_EXTENSIBLE_CACHE = (0, 34)
TRTLLM_PYTORCH = (1, 0)  # before it, a model was compiled into a TensorRT engine

_RELEASE = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?!\d)[\w.+-]*", re.ASCII)
# A card's memory in GiB, below which SGLang takes this chunk, and these graphs with under and over 4 tensor ranks.
_SGLANG_TIERS = {
    (0, 5): ((20, 2048, 8, 8), (35, 2048, 24, 80), (60, 4096, 32, 160), (160, 8192, 256, 512)),
    (1, 0): ((20, 2048, 8, 8), (60, 4096, 128, 160), (160, 8192, 256, 512)),
}


class Traits(NamedTuple):
    """How a release schedules by default."""

    chunks_prompts: bool  # or else a prompt must fit in one step
    mixes_prefill_and_decode: bool  # or else prefills go first and alone
    overlaps_scheduling: bool  # the next step is prepared during this one
    caches_prefixes: bool
    caches_prefixes_of_states: bool  # in models with state-space or linear-attention layers too
    reserves_answers: bool  # a request is admitted only with room for its longest answer, and is never preempted
    block_tokens: int


def engine_of(name: str, version: str | None = None) -> Engine:
    """Return the engine at a release such as 0.19 or v0.19.1rc2, by default the newest known."""
    known = next((known for known in TITLES if known == name), None)
    if known is None:
        raise WorkloadError(f"There is no engine {name!r}.{suggest(name, TITLES)} Use {', '.join(TITLES)}.")
    newest = Engine(known, NEWEST[known])
    if version is None:
        return newest
    found = _RELEASE.fullmatch(version.strip())
    if not found:
        raise WorkloadError(f"--engine-version {version!r} is no release. Write one such as {newest.release}.")
    return Engine(known, (int(found[1]), int(found[2])))


def release_warnings(engine: Engine) -> tuple[str, ...]:
    """Return a warning if the release lies outside those whose rules are known."""
    if OLDEST[engine.name] <= engine.version <= _LAST_WITH_THESE_RULES[engine.name]:
        return ()
    side = "newer" if engine.version > NEWEST[engine.name] else "older"
    return (f"{engine.title} is {side} than any release that dryfit knows, so the nearest rules stand in for its own",)


def traits_of(engine: Engine) -> Traits:
    version = engine.version
    if engine.name == "vllm":
        return Traits(
            chunks_prompts=True,
            mixes_prefill_and_decode=True,
            overlaps_scheduling=version >= (0, 14),
            caches_prefixes=version >= VLLM_V1,
            caches_prefixes_of_states=version >= VLLM_EXTENSIBLE_CACHE,
            reserves_answers=False,
            block_tokens=64 if version >= VLLM_EXTENSIBLE_CACHE else 16,
        )
    is_sglang = engine.name == "sglang"
    return Traits(
        chunks_prompts=is_sglang,
        mixes_prefill_and_decode=not is_sglang,
        overlaps_scheduling=is_sglang or version >= TRTLLM_PYTORCH,
        caches_prefixes=is_sglang or version >= TRTLLM_PYTORCH,
        caches_prefixes_of_states=is_sglang,
        reserves_answers=not is_sglang,
        block_tokens=1 if is_sglang else 32 if version >= (0, 18) else 64,
    )


def step_limits(replica: Replica) -> tuple[int, int]:
    """Return the most tokens and the most requests of one step: the replica's own, or else the engine's defaults."""
    if replica.engine.name == "vllm":
        tokens, seqs = _vllm_limits(replica)
    elif replica.engine.name == "sglang":
        tokens, seqs = _sglang_tier(replica)[0], 2048
    else:
        tokens, seqs = 8192, 2048
    tokens = replica.settings.max_batched_tokens or max(tokens, replica.settings.max_seqs or 0)
    return tokens, replica.settings.max_seqs or min(seqs, tokens)


def graph_tokens(replica: Replica) -> int:
    """Return the largest batch of decodes that replays a CUDA graph. vLLM's mixed steps replay pieces up to it too."""
    tokens, seqs = step_limits(replica)
    if replica.engine.name == "vllm":
        is_wide = replica.engine.version >= VLLM_EXTENSIBLE_CACHE and (replica.gpu.capability or 0) // 10 == 10
        return min(tokens, 8192) if is_wide else min(2 * seqs, tokens, 512)
    if replica.engine.name == "trtllm":
        return min(seqs, 128)
    default_seqs = step_limits(replica.with_settings(Settings()))[1]
    if replica.engine.version >= (1, 0) and seqs != default_seqs:
        return seqs  # --max-running-requests then sets the graphs too
    return min(seqs, _sglang_tier(replica)[1])


def prefill_graphs(replica: Replica) -> int:
    """Return how many sizes of prefill SGLang captures. Their spacing widens as they grow."""
    if replica.engine.name != "sglang" or replica.engine.version < (1, 0):
        return 0
    chunk_tokens = step_limits(replica)[0]
    spans = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256), (4096, chunk_tokens, 512))
    return sum(max(min(end, chunk_tokens) - start, 0) // spacing for start, end, spacing in spans)


def _vllm_limits(replica: Replica) -> tuple[int, int]:
    gpu, version = replica.gpu, replica.engine.version
    if version < VLLM_V1 or gpu.usable_bytes < 70 * 2**30 or "a100" in gpu.name.lower():
        return 2048, 256
    return 16_384 if version >= (0, 30) and gpu.usable_bytes >= 160 * 2**30 else 8192, 1024


def _sglang_tier(replica: Replica) -> tuple[int, int]:
    """Return the tokens of a prefill and the largest graph."""
    for below_gib, chunk_tokens, narrow, wide in _SGLANG_TIERS[(1, 0) if replica.engine.version >= (1, 0) else (0, 5)]:
        if replica.gpu.usable_bytes < below_gib * 2**30:
            return chunk_tokens, narrow if replica.tensor < 4 else wide
    return 16_384, 512
