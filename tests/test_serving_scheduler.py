"""The simulated scheduler: against a plain one, against queueing theory, and against what must always hold."""

import math
import random
from dataclasses import replace
from itertools import accumulate, repeat
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_scheduler import PlainEngine

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import find_gpu
from dryfit._serving.capacity.cache_pool import CacheGroup, CachePool
from dryfit._serving.engines import engine_of
from dryfit._serving.replica import Replica, Settings
from dryfit._serving.scheduling.blocks import Footprint
from dryfit._serving.scheduling.clients import Clients
from dryfit._serving.scheduling.engine_loop import EngineLoop
from dryfit._serving.scheduling.load import Lengths, Load
from dryfit._serving.scheduling.policy import policy_of
from dryfit._serving.scheduling.scheduler import Scheduler
from dryfit._serving.scheduling.simulate import simulate

FULL, STATE = CacheGroup("full"), CacheGroup("state")
GROUPS = [(FULL,), (FULL, CacheGroup("sliding", 40)), (FULL, FULL, STATE), (CacheGroup("sliding", 64),), (STATE,)]
ENGINES = ["vllm 0.12", "vllm 0.19", "vllm 0.35", "sglang 0.5", "trtllm 0.12", "trtllm 1.0"]
AMPLE = CachePool(10**7, 16)


class LinearTimes:
    def __init__(self, step=0.00503, context=1.1e-6, token=4.07e-5, admission=0.00313):
        self.step, self.context, self.token, self.admission = step, context, token, admission

    def step_seconds(self, decodes, mean_context_tokens, chunks=()):
        tokens = decodes + sum(tokens for tokens, _ in chunks)
        return self.step + self.context * decodes * mean_context_tokens + self.token * tokens

    def admission_seconds(self, prompt_tokens):
        return self.admission


TIMES, SECOND_A_STEP = LinearTimes(), LinearTimes(1, 0, 0, 0)


def replica_of(engine="vllm 0.19", tokens=2048, seqs=32, stages=1):
    limits = Settings(max_batched_tokens=tokens, max_seqs=seqs)
    return Replica(engine_of(*engine.split()), find_gpu("h100-sxm"), pipeline=stages, settings=limits)


def load_of(prompt, answer, **others):
    return Load((Lengths(prompt, answer),), **others)


def steps_of(load, replica, pool=AMPLE):
    record = []
    simulate(load, replica, pool, SECOND_A_STEP, record)
    return [(*[1] * run.decodes, *(chunk.tokens for chunk in run.chunks)) for run in record for _ in range(run.repeats)]


@pytest.mark.parametrize(
    ("engine", "steps"),
    [
        ("vllm 0.12", [(1500, 548), (1, 952, 1095), (1, 1, 405), (1, 1), (1,)]),  # as vLLM's own scheduler gave them
        ("sglang 0.5", [(1500, 548), (952, 1096), (404,), (1, 1, 1), (1, 1, 1)]),
        ("trtllm 1.0", [(1500,), (1, 1500), (1, 1, 1500), (1, 1), (1,)]),
    ],
)
def test_each_engine_cuts_three_prompts_in_its_own_way(engine, steps):
    assert steps_of(load_of(1500, 3, requests=3), replica_of(engine)) == steps


def test_tensorrt_llm_needs_chunks_for_a_prompt_over_its_budget():
    load, replica = load_of(3000, 1, requests=1), replica_of("trtllm 1.0")
    assert steps_of(load, replica) == [(2048,), (952,)]
    assert "chunked prefill" in simulate(load, replica, AMPLE, TIMES).assumptions[0]


def test_a_shared_prefix_is_skipped_in_whole_blocks_and_held_once():
    load = load_of(100, 2, shared_prefix_tokens=90, requests=3)
    pool = CachePool(5 + 3 * 2, 16)
    assert steps_of(load, replica_of(), pool) == [(100, 20, 20), (1, 1, 1)]
    with_states = AMPLE._replace(groups=(FULL, STATE))
    assert steps_of(load, replica_of(), with_states)[0] == (100, 100, 100)
    assert "caches no prefixes" in simulate(load, replica_of(), with_states, TIMES).assumptions[0]


def test_a_preempted_request_finds_the_blocks_that_nobody_took():
    # Both need a third block at their 33rd token. The first gets the second's last one, and has its own first.
    steps = steps_of(load_of(30, 6, requests=2), replica_of("vllm 0.12"), CachePool(4, 16))
    assert steps == [(30, 30), (1, 1), (1, 1), (1,), (1,), (1,), (17,), (1,), (1,)]


def random_case(seed, stages):
    seeded = random.Random(seed)
    replica = replica_of(seeded.choice(ENGINES), seeded.choice([32, 100, 400]), seeded.choice([2, 5, 16]), stages)
    lengths = [
        Lengths(seeded.randint(1, 150), seeded.choice([1, 2, seeded.randint(1, 90)] + [40] * 3)) for _ in "." * 14
    ]
    rate = seeded.choice([math.inf, 5, 30])
    due = list(zip(accumulate(seeded.expovariate(rate) for _ in lengths), lengths, strict=True))
    pool, load = CachePool(0, seeded.choice([1, 4, 16]), seeded.choice(GROUPS)), Load(tuple(lengths))
    policy, longest = policy_of(replica, pool, load), load.longest_request_tokens
    crowding = seeded.choice([1.5, 2, 3, 100])
    pool = pool._replace(blocks=int(crowding * Footprint(pool).blocks(longest, longest)))
    if crowding < 100 and pool.groups == (FULL,) and replica.engine.name == "vllm":
        policy = policy._replace(caches_prefixes=False)  # the plain scheduler does not follow each block
    return policy, pool, min(seeded.choice([0, 50]), longest // 3), due, seeded.choice([None, 3, 8])


def both_runs(policy, pool, prefix, due, users):
    record, clients = [], Clients(iter(due), users, len(due), TIMES.admission_seconds)
    scheduler = Scheduler(policy, pool, prefix, has_room_for_all=False)
    EngineLoop(scheduler, clients, TIMES, record).run()
    full_groups = pool.groups.count(FULL)
    assert scheduler.blocks.free == pool.blocks - scheduler.blocks.prefix_blocks * full_groups
    return clients.sent, PlainEngine(policy, pool, prefix, TIMES).run(due, users), record


def test_every_request_is_served_just_as_a_plain_scheduler_serves_it():
    preemptions = 0
    for seed in range(150):
        fast, plain, record = both_runs(*random_case(seed, stages=1))
        assert [(r.first_token_seconds, r.finished_seconds, r.preemptions) for r in fast] == [
            pytest.approx((r.first_token, r.finished, r.preemptions)) for r in plain
        ], seed
        preemptions += sum(r.preemptions for r in fast)
        # Each token is a decode, or else comes at the end of a prefill.
        decoded, answered = sum(run.repeats * run.decodes for run in record), sum(r.answer_tokens for r in fast)
        assert 0 <= answered - len(fast) - decoded <= sum(r.preemptions for r in fast)
    assert preemptions > 50


def test_a_pipeline_is_served_nearly_as_a_plain_scheduler_serves_it():
    errors = []
    for seed in range(24):
        fast, plain, _ = both_runs(*random_case(seed, stages=2 + seed % 3))
        errors.append(abs(fmean(r.finished_seconds for r in fast) / fmean(r.finished for r in plain) - 1))
    assert np.median(errors) < 0.001
    assert max(errors) < 0.05


def test_a_lone_user_waits_for_the_steps_of_every_stage():
    outcome = simulate(load_of(100, 11, concurrency=1), replica_of(stages=3), AMPLE, LinearTimes(1, 0, 0, 0.5))
    assert outcome[:5] == pytest.approx((3.5, 3.5, 3, 3, 33.5))


def test_overlapped_scheduling_makes_a_new_request_wait_a_step_longer():
    load = load_of(10, 2000, rate=0.005)
    plain, overlapped = (simulate(load, replica_of(v), AMPLE, SECOND_A_STEP) for v in ("vllm 0.12", "vllm 0.19"))
    assert (plain.ttft_seconds, overlapped.ttft_seconds) == pytest.approx((1.5, 2.5), abs=0.06)


@pytest.mark.parametrize("busy_share", [0.3, 0.6, 0.8])
def test_one_seat_is_an_m_d_1_queue(busy_share):
    load, replica = load_of(10, 4, rate=busy_share / 4), replica_of("vllm 0.12", seqs=1)
    waits = [simulate(replace(load, seed=seed), replica, AMPLE, SECOND_A_STEP).ttft_seconds - 1 for seed in range(4)]
    assert fmean(waits) == pytest.approx(4 * busy_share / (2 * (1 - busy_share)), rel=0.15)


def test_a_rate_that_cannot_be_sustained_has_no_latency():
    load, replica = load_of(10, 4, rate=0.26), replica_of("vllm 0.12", seqs=1)
    outcome = simulate(load, replica, AMPLE, SECOND_A_STEP)
    assert (outcome.is_sustained, outcome.ttft_seconds) == (False, math.inf)
    assert (outcome.greatest_rate, outcome.output_tokens_per_second) == pytest.approx((0.25, 1))
    assert simulate(replace(load, rate=0.24), replica, AMPLE, SECOND_A_STEP).is_sustained


def test_a_long_run_beyond_the_greatest_rate_waits_as_a_fluid_does():
    load, replica = load_of(10, 1, rate=2, requests=100_000), replica_of("vllm 0.12", seqs=1)
    outcome = simulate(load, replica, AMPLE, SECOND_A_STEP)
    last_wait_seconds = 100_000 * (1 - 1 / 2)
    assert not outcome.is_sustained
    assert outcome[:2] == pytest.approx((last_wait_seconds / 2, 0.99 * last_wait_seconds), rel=0.01)


def test_arrivals_that_wait_for_a_user_are_not_yet_timed():
    load = load_of(10, 4, rate=100, concurrency=1, requests=20)
    outcome = simulate(load, replica_of("vllm 0.12"), AMPLE, SECOND_A_STEP)
    assert (outcome.is_sustained, outcome.ttft_seconds_p99, outcome.greatest_rate) == (False, pytest.approx(1), 0.25)


@pytest.mark.parametrize(("users", "requests"), [(6, 20), (6, 1500), (90, 1500), (1500, 1500)])
def test_the_figures_are_those_of_a_benchmark_of_every_request(users, requests):
    load, replica = load_of(100, 6, concurrency=users, requests=requests), replica_of(tokens=256, seqs=8)
    clients = Clients(repeat((0.0, load.lengths[0]), requests), users, requests, TIMES.admission_seconds)
    EngineLoop(Scheduler(policy_of(replica, AMPLE, load), AMPLE, 0, has_room_for_all=True), clients, TIMES, None).run()
    ttfts = [r.first_token_seconds - r.sent_seconds for r in clients.sent]
    tpots = [(r.finished_seconds - r.first_token_seconds) / 5 for r in clients.sent]
    throughput = 6 * requests / max(r.finished_seconds for r in clients.sent)
    outcome = simulate(load, replica, AMPLE, TIMES)
    assert (*outcome[:4], outcome.output_tokens_per_second) == pytest.approx(
        (fmean(ttfts), np.percentile(ttfts, 99), fmean(tpots), np.percentile(tpots, 99), throughput),
        rel=1e-9 if requests < 1000 else 0.03,
    )


lengths = st.builds(Lengths, st.integers(1, 3000), st.integers(2, 400))
replicas = st.builds(replica_of, st.sampled_from(ENGINES), stages=st.sampled_from([1, 1, 2]))
pools = st.sampled_from([AMPLE, CachePool(900, 16)])


@settings(max_examples=25)
@given(lengths, replicas, pools, st.integers(1, 200))
def test_users_obey_littles_law(lengths, replica, pool, users):
    outcome = simulate(Load((lengths,), concurrency=users), replica, pool, TIMES)
    latency = outcome.ttft_seconds + (lengths.answer_tokens - 1) * outcome.tpot_seconds
    assert outcome.output_tokens_per_second / lengths.answer_tokens * latency == pytest.approx(users)
    assert outcome.mean_running <= min(outcome.mean_in_flight, 1.05 * 32 * replica.pipeline)


@settings(max_examples=20)
@given(lengths, replicas, st.integers(1, 40))
def test_twice_the_users_wait_no_less_and_get_no_fewer_tokens(lengths, replica, users):
    few, many = (simulate(Load((lengths,), concurrency=n), replica, AMPLE, TIMES) for n in (users, 2 * users))
    assert many.ttft_seconds >= 0.99 * few.ttft_seconds
    assert many.latency_seconds >= 0.99 * few.latency_seconds
    assert many.output_tokens_per_second >= 0.95 * few.output_tokens_per_second


@settings(max_examples=6)
@given(lengths, replicas)
def test_latency_rises_with_the_rate_until_it_cannot_be_sustained(lengths, replica):
    greatest = simulate(Load((lengths,)), replica, AMPLE, TIMES).requests_per_second
    outcomes = [simulate(Load((lengths,), rate=share * greatest), replica, AMPLE, TIMES) for share in (0.1, 0.7, 1.01)]
    assert [outcome.is_sustained for outcome in outcomes] == [True, True, False]
    assert outcomes[0].latency_seconds < outcomes[1].latency_seconds


def test_a_seed_repeats_its_draws_and_another_gives_nearly_the_same():
    seeded = random.Random(0)
    load = Load(tuple(Lengths(seeded.randint(1, 900), seeded.randint(1, 200)) for _ in range(500)), rate=4)
    first, again, other = (simulate(replace(load, seed=seed), replica_of(), AMPLE, TIMES) for seed in (0, 0, 1))
    assert first == again != other
    assert other.latency_seconds == pytest.approx(first.latency_seconds, rel=0.1)


def test_the_work_does_not_grow_with_the_users_or_the_requests():
    record = []
    outcome = simulate(load_of(500, 20_000, concurrency=10**6, requests=10**9), replica_of(), AMPLE, TIMES, record)
    assert len(record) < 2000
    assert outcome.mean_in_flight == pytest.approx(10**6, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "--concurrency is 0"),
        ({"concurrency": 10**7}, "up to 1,000,000"),
        ({"rate": math.nan}, "--rate is nan"),
        ({"requests": -1}, "--requests is -1"),
        ({"shared_prefix_tokens": 11}, "Give 0 to 10"),
        ({"lengths": ()}, "needs a prompt and an answer"),
        ({"lengths": (Lengths(2**24, 1),)}, "the limit is 16,777,216"),
        ({"lengths": (Lengths(2**23 + 1, 1),)}, "over 4,096 steps of 2,048"),
        ({"lengths": (Lengths(100, 1),)}, "needs 7 blocks of cache, and there are 6"),
    ],
)
def test_a_load_that_cannot_be_served_is_refused(options, message):
    with pytest.raises(WorkloadError, match=message):
        simulate(replace(load_of(10, 10), **options), replica_of(), CachePool(6, 16), TIMES)
