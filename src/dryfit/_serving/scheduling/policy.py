"""The rules by which one replica's scheduler makes its steps, for one load."""

from typing import Literal, NamedTuple

from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.engines import step_limits, traits_of
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load

# What there must be room for before a request is admitted.
Admission = Literal["first chunk", "prompt", "likely answers", "answer"]

_VLLM_CHECKS_WHOLE_PROMPT = (0, 19)
_VLLM_OVERLAPS_PIPELINES = (0, 35)


class Policy(NamedTuple):
    step_tokens: int
    max_running: int
    admission: Admission
    chunks_prompts: bool = True
    mixes_prefill_and_decode: bool = True
    caches_prefixes: bool = True
    stages: int = 1
    steps_in_flight: int = 1  # scheduled, and not yet read back


def policy_of(replica: Replica, pool: CachePool, load: Load) -> Policy:
    engine, traits, stages = replica.engine, traits_of(replica.engine), replica.pipeline
    step_tokens, max_seqs = step_limits(replica)
    admission: Admission = "answer" if traits.reserves_answers else "likely answers"
    if engine.name == "vllm":
        admission = "prompt" if engine.version >= _VLLM_CHECKS_WHOLE_PROMPT else "first chunk"
    has_states = any(group.kind == "state" for group in pool.groups)
    may_overlap = stages == 1 or (engine.name == "vllm" and engine.version >= _VLLM_OVERLAPS_PIPELINES)
    # TensorRT-LLM's limit is on each batch in a pipeline, and the others' on all of them together.
    max_running = max_seqs * stages if engine.name == "trtllm" else max_seqs
    return Policy(
        step_tokens=step_tokens,
        max_running=min(max_running, pool.max_requests or max_running),
        admission=admission,
        # Without chunks the engine would turn such a prompt away, so it has to be started with them.
        chunks_prompts=traits.chunks_prompts or load.longest_prompt_tokens > step_tokens,
        mixes_prefill_and_decode=traits.mixes_prefill_and_decode,
        caches_prefixes=traits.caches_prefixes_of_states if has_states else traits.caches_prefixes,
        stages=stages,
        steps_in_flight=stages + (traits.overlaps_scheduling and may_overlap),
    )
