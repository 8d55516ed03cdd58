"""The recording session under drivers other than the built-in one, and under threads."""

import gc
import logging
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
import torch
from small_models import Net
from torch import nn
from torch.utils.checkpoint import checkpoint

import dryfit
from dryfit._base.collector import collector_paused
from dryfit._capture.session import RecordingSession
from dryfit._hardware.gpus import find_gpu
from dryfit._workload.workload import Workload

WEIGHT_BYTES = 4 * (16 * 32 + 32 + 32 * 8 + 8)


def mlp():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


def record_loop(model, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    with RecordingSession(find_gpu("a100")) as session:
        session.track(model)
        for _ in range(steps):
            batch = torch.ones(4, 16).cuda()
            session.mark_inputs([batch])
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return session.finish(Workload(model="loop"))


def bytes_alive_at_the_end(trace):
    alive = set(trace.resident)
    for op in trace.ops:
        alive = (alive | set(op.allocates)) - set(op.frees)
    by_role = {}
    for storage in map(trace.storages.__getitem__, alive):
        by_role[storage.role] = by_role.get(storage.role, 0) + storage.nbytes
    return by_role


def test_a_loop_with_a_torch_optimizer_is_recorded_with_its_phases_and_state():
    trace = record_loop(mlp(), steps=3)
    assert [phase for phase, _ in groupby(op.phase for op in trace.ops)] == ["forward", "backward", "optimizer"] * 3
    assert bytes_alive_at_the_end(trace) == {"weight": WEIGHT_BYTES, "optimizer": 2 * WEIGHT_BYTES, "input": 4 * 16 * 4}
    assert sum(storage.nbytes for storage in trace.storages if storage.role == "gradient") == 3 * WEIGHT_BYTES
    assert sum(op.kernel.name == "aten._foreach_addcdiv_" for op in trace.ops) == 3  # CUDA's default, once a step


def test_a_loops_passes_are_those_of_the_built_in_driver():
    def passes(trace):
        work = [op for op in trace.ops if op.phase != "optimizer" and op.kernel.name != "aten._to_copy"]
        work = [op for op in work if op.kernel.trait != "marker"]
        return [(op.phase, trace.module_name(op), op.kernel.name, op.kernel.outputs) for op in work]

    assert passes(record_loop(mlp(), steps=1)) == passes(dryfit.trace(mlp(), input="16", batch=4))


def test_models_can_be_built_and_tracked_during_a_session():
    with RecordingSession(find_gpu("a100")) as session:
        student = mlp()
        session.track(student, "student")
        batch = torch.ones(4, 16, device="cuda")
        # "cuda" must still mean the recorded device when backward runs this again.
        scores = checkpoint(lambda x: student(x * torch.ones(16, device="cuda")), batch, use_reentrant=False)
        teacher = mlp().requires_grad_(False)
        session.track(teacher, "teacher")
        (scores - teacher(batch)).sum().backward()
    trace = session.finish(Workload(model="loop"))
    products = {(op.phase, trace.module_name(op)) for op in trace.ops if op.kernel.name in ("aten.addmm", "aten.mm")}
    assert {name for phase, name in products if phase == "backward"} == {"student.0", "student.2"}
    assert {("recompute", "student.0"), ("forward", "teacher.2")} <= products
    owned = {module.name: [trace.parameters[number].name for number in module.parameters] for module in trace.modules}
    assert owned["teacher.2"] == ["teacher.2.weight", "teacher.2.bias"]
    assert bytes_alive_at_the_end(trace)["weight"] == 2 * WEIGHT_BYTES


def process_state():
    patched = (torch.autocast.__enter__, torch.autocast.__init__, torch.cuda.is_bf16_supported)
    settings = (logging.root.manager.disable, gc.isenabled(), os.environ.get("USE_HUB_KERNELS"), list(warnings.filters))
    return patched, settings, torch.get_rng_state().tolist()


def test_a_session_that_fails_leaves_no_hook_or_patch():
    model = mlp()
    before = process_state()
    with pytest.raises(RuntimeError, match="scalar outputs"), RecordingSession(find_gpu("a100")) as session:
        session.track(model)
        model(torch.ones(4, 16, device="cuda")).backward()
    assert process_state() == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_traces_in_two_threads_leave_the_process_clean():
    """Without the lock the first to start ends first, and the second then restores the first's patches."""
    first_is_inside, second_is_inside, first_is_done = (threading.Event() for _ in range(3))

    def profile(announces, awaits):
        def forward(m, x):
            announces.set()
            awaits.wait(0.5)
            return m.fc(x)

        model = Net(forward, fc=nn.Linear(4, 4, device="meta"))
        return dryfit.profile(model, input="4", precision="amp-bf16").forward_flops

    expected = dryfit.profile(nn.Linear(4, 4), input="4", precision="amp-bf16").forward_flops
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(profile, first_is_inside, second_is_inside)
        first.add_done_callback(lambda _: first_is_done.set())
        assert first_is_inside.wait(60)
        second = pool.submit(profile, second_is_inside, first_is_done)
    assert first.result() == second.result() == expected
    assert process_state() == before


def test_the_collector_stays_paused_until_the_last_overlapping_pause_ends():
    first, second = collector_paused(), collector_paused()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    is_paused_in_between = not gc.isenabled()
    second.__exit__(None, None, None)
    assert is_paused_in_between
    assert gc.isenabled()
