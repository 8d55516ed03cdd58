"""Gives the same random loads to dryfit's scheduler and to vLLM 0.19's own, and compares every step.

pip install --no-deps --target VLLM vllm==0.19.0, with those of its dependencies that importing it asks for
PYTHONPATH=VLLM python benchmarks/serving_scheduler.py

Both run on a clock that counts steps. A step is the same if it has as many decodes over as much context, and the same
chunks of prompts after the same cached tokens. Once a step differs all later ones may, so the totals are compared too.
"""

import csv
import json
import random
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

vllm.platforms._current_platform = CpuPlatform()

# ruff: noqa: E402  (vLLM reads the platform as it is imported)
from vllm import SamplingParams
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from dryfit._serving.capacity.cache_pool import CacheGroup, CachePool
from dryfit._serving.scheduling.blocks import Footprint
from dryfit._serving.scheduling.clients import Clients
from dryfit._serving.scheduling.engine_loop import EngineLoop
from dryfit._serving.scheduling.load import Lengths
from dryfit._serving.scheduling.policy import Policy
from dryfit._serving.scheduling.scheduler import Scheduler

RESULTS = Path(__file__).parent / "results/serving_scheduler.csv"
LOADS_OF_A_KIND = 30
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
FULL = CacheGroup("full")


class Kind(NamedTuple):
    name: str
    overlaps: bool = False
    is_tight: bool = False
    caches: bool = False
    shares: bool = False
    groups: tuple[CacheGroup, ...] = (FULL,)
    admission: str = "prompt"


KINDS = (
    Kind("chunked prefill"),
    Kind("chunked prefill, async", overlaps=True),
    Kind("shared prefix, async", overlaps=True, caches=True, shares=True),
    Kind("preemption", is_tight=True),
    Kind("preemption, async", overlaps=True, is_tight=True),
    Kind("preemption, admitted by first chunk", is_tight=True, admission="first chunk"),
    Kind("preemption, prefix cache", is_tight=True, caches=True, shares=True),
    Kind("preemption, prefix cache, async", overlaps=True, is_tight=True, caches=True, shares=True),
    Kind("preemption, states", is_tight=True, groups=(FULL, CacheGroup("state"), CacheGroup("state"))),
    Kind("preemption, sliding window", is_tight=True, groups=(FULL, CacheGroup("sliding", 128))),
)


class Case(NamedTuple):
    policy: Policy
    pool: CachePool
    prefix_tokens: int
    due: list[tuple[float, Lengths]]


def random_case(kind, seeded):
    prefix_tokens = seeded.randint(20, 200) if kind.shares else 0
    gap_steps, steps, due = seeded.choice([0, 2, 10]), -0.5, []
    for _ in range(40):
        steps += int(seeded.expovariate(1) * gap_steps)
        due.append((max(steps, 0), Lengths(prefix_tokens + seeded.randint(2, 600), seeded.randint(1, 200))))
    pool = CachePool(10_000, seeded.choice([16, 32]), kind.groups)
    if kind.is_tight:
        longest = max(sum(lengths) for _, lengths in due)
        pool = pool._replace(blocks=int(Footprint(pool).blocks(longest, longest) * seeded.uniform(1.2, 6)))
    limits = seeded.choice([64, 256, 1024]), seeded.choice([4, 16, 64])
    policy = Policy(*limits, kind.admission, caches_prefixes=kind.caches, steps_in_flight=1 + kind.overlaps)
    return Case(policy, pool, prefix_tokens, due)


class StepCounter:
    def step_seconds(self, decodes, mean_context_tokens, chunks=()):
        return 1.0


def dryfits_steps(case):
    record, clients = [], Clients(iter(case.due), None, len(case.due), lambda _: 0.0)
    scheduler = Scheduler(case.policy, case.pool, case.prefix_tokens, has_room_for_all=False)
    EngineLoop(scheduler, clients, StepCounter(), record).run()
    steps = [
        (run.decodes, round(run.decodes * (run.mean_context_tokens + step - (run.repeats - 1) / 2)), run.chunks)
        for run in record
        for step in range(run.repeats)
    ]
    return steps, sum(request.preemptions for request in clients.sent)


def cache_spec(group, block_tokens):
    sizes = {"block_size": block_tokens, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if group.kind == "state":
        return kv.MambaSpec(block_size=8192, shapes=((1,),), dtypes=(torch.float32,))
    if group.kind == "sliding":
        return kv.SlidingWindowSpec(**sizes, sliding_window=group.window_tokens)
    return kv.FullAttentionSpec(**sizes)


def vllms_scheduler(case, model):
    policy, pool, overlaps = case.policy, case.pool, case.policy.steps_in_flight > 1
    config = VllmConfig(model_config=model)
    config.scheduler_config = SchedulerConfig(
        max_num_batched_tokens=policy.step_tokens,
        max_num_seqs=policy.max_running,
        max_model_len=model.max_model_len,
        is_encoder_decoder=False,
        async_scheduling=overlaps,
        scheduler_reserve_full_isl=policy.admission == "prompt",
    )
    config.cache_config = CacheConfig(block_size=pool.block_tokens, enable_prefix_caching=policy.caches_prefixes)
    config.cache_config.num_gpu_blocks = pool.blocks + 1  # vLLM keeps one as a placeholder
    groups = [
        kv.KVCacheGroupSpec([str(n)], cache_spec(group, pool.block_tokens)) for n, group in enumerate(pool.groups)
    ]
    cache = kv.KVCacheConfig(pool.blocks + 1, [], groups)
    kind = AsyncScheduler if overlaps else VllmScheduler
    return kind(config, cache, StructuredOutputManager(config), block_size=pool.block_tokens)


def vllms_requests(case):
    hasher = get_request_block_hasher(case.pool.block_tokens, sha256)
    for number, (seconds, (prompt, answer)) in enumerate(case.due, 1):
        tokens = [0] * case.prefix_tokens + [number] * (prompt - case.prefix_tokens)
        sampling = SamplingParams(max_tokens=answer, ignore_eos=True)
        yield seconds, Request(str(number), tokens, sampling, None, block_hasher=hasher)


def vllms_steps(case, model):
    """Drive the scheduler as vLLM's `step_with_batch_queue` does."""
    scheduler, requests = vllms_scheduler(case, model), list(vllms_requests(case))
    coming, in_flight, steps, decoding, now, busy_until = deque(requests), deque(), [], set(), 0.0, 0.0
    while True:
        if not scheduler.has_unfinished_requests():
            if not coming:
                return steps, sum(request.num_preemptions for _, request in requests)
            now = max(now, coming[0][0])
        while coming and coming[0][0] <= now:
            scheduler.add_request(coming.popleft()[1])
        step, sampled, contexts, chunks = scheduler.schedule(), [], [], []
        decoding -= step.preempted_req_ids
        for name, tokens in step.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            if name in decoding:
                contexts.append(request.num_computed_tokens)
            else:
                chunks.append((tokens, request.num_computed_tokens - tokens))
            sampled.append([] if request.is_prefill_chunk else [int(name)])
            decoding |= {name} if sampled[-1] else set()
        if names := list(step.num_scheduled_tokens):
            steps.append((len(contexts), sum(contexts), tuple(chunks)))
        if names or step.preempted_req_ids:
            busy_until = max(now, busy_until) + bool(names)
        output = ModelRunnerOutput(names, {name: index for index, name in enumerate(names)}, sampled)
        in_flight.append((busy_until if names else now, step, output))
        if len(in_flight) == case.policy.steps_in_flight:
            end, step, output = in_flight.popleft()
            now = max(now, end)
            scheduler.update_from_output(step, output)


def compared(kind, model):
    seeded, same_loads, steps, preemptions, step_errors, token_errors = random.Random(kind.name), 0, 0, 0, [], []
    for _ in range(LOADS_OF_A_KIND):
        case = random_case(kind, seeded)
        (ours, _), (theirs, preempted) = dryfits_steps(case), vllms_steps(case, model)
        same_loads += ours == theirs
        steps += len(theirs)
        preemptions += preempted
        step_errors.append(abs(len(ours) / len(theirs) - 1))
        token_errors.append(abs(computed_tokens(ours) / computed_tokens(theirs) - 1))
    return {
        "kind": kind.name,
        "loads": LOADS_OF_A_KIND,
        "loads_with_every_step_the_same": same_loads,
        "vllm_steps": steps,
        "vllm_preemptions": preemptions,
        "mean_error_in_steps": round(sum(step_errors) / LOADS_OF_A_KIND, 4),
        "worst_error_in_steps": round(max(step_errors), 4),
        "mean_error_in_tokens": round(sum(token_errors) / LOADS_OF_A_KIND, 4),
        "worst_error_in_tokens": round(max(token_errors), 4),
    }


def computed_tokens(steps):
    return sum(decodes + sum(tokens for tokens, _ in chunks) for decodes, _, chunks in steps)


def small_model():
    init_none_hash(sha256)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        return ModelConfig(folder, skip_tokenizer_init=True, dtype="float32")


if __name__ == "__main__":
    model = small_model()
    rows = [compared(kind, model) for kind in KINDS]
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(RESULTS.read_text())
