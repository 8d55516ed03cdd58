"""Turns measurements into sums of launches, which is the form that the fit needs."""

import json
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import KernelTime, as_arrays, launches_of
from dryfit._estimate.timing.schedule import host_units
from dryfit._estimate.timing.uncertainty import regime_of
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.program import Program
from dryfit._ir.work import work_of
from dryfit._transform.program import program_of
from speed_fit.runs import Run, all_runs
from speed_fit.single_ops import timed_kernels
from speed_fit.traces import traced

# Runs of these tables wait for links or for the host, so the fit has to play their schedules.
SCHEDULED_TABLES = ("llm_train", "hf_finetune", "hf_generate", "neusight")


@dataclass
class Sample:
    """One measured time, of a whole run or a single kernel, with the launches that make it up."""

    table: str
    group: str
    gpu: str
    seconds: float
    launches: dict[str, tuple[np.ndarray, ...]]  # by family: ideal times, shape features, card features, copies
    host_units: float = 0.0
    run: Run | None = None
    program: Program | None = None
    regime: str = ""


def _packed(counts: Counter, device: Device) -> tuple[dict, float]:
    """Return the kernels' launches as arrays for each family, and the host's total time in units of one op."""
    by_family, units = defaultdict(Counter), 0.0
    for kernel, count in counts.items():
        work = work_of(kernel)
        launches = launches_of(kernel, work, device)
        units += count * host_units(kernel, KernelTime(work, 0.0, len(launches), False), device)
        for launch in launches:
            by_family[launch.family][launch] += count * launch.copies
    packed = {
        family: tuple(array.astype(np.float32) for array in (*as_arrays(list(copies)), np.array([*copies.values()])))
        for family, copies in by_family.items()
    }
    return packed, units


def _samples_of_model(runs: list[Run], folder: Path) -> list[Sample]:
    samples = []
    for run, trace in traced(runs, folder):
        program, counts = program_of(trace, fusing=True), Counter()
        for part in program.later_step:
            for (kernel, phase), count in Counter((op.kernel, op.phase) for op in part.ops).items():
                counts[kernel] += count * part.repeats * trace.repeats(phase)
        launches, units = _packed(counts, Device.running(trace.workload, find_gpu(run.options["gpu"])))
        samples.append(Sample(run.table, run.group, run.options["gpu"], run.seconds, launches, units, run))
        samples[-1].regime = regime_of(program)
    return samples


def by_model(runs: list[Run]) -> list[list[Run]]:
    """Group the runs that share a model."""
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(run.model)].append(run)
    return list(groups.values())


def load_samples(measurements: Path, folder: Path, jobs: int) -> list[Sample]:
    """Return a sample for every measured run and single kernel. Tracing uses `jobs` processes."""
    runs = all_runs(measurements)
    with ProcessPoolExecutor(jobs) as pool:
        groups = pool.map(partial(_samples_of_model, folder=folder), by_model(runs))
        samples = [sample for group in groups for sample in group]
    scheduled = [sample for sample in samples if sample.table in SCHEDULED_TABLES]
    sample_of = {id(sample.run): sample for sample in scheduled}
    for group in by_model([sample.run for sample in scheduled]):
        for run, trace in traced(group, folder):
            sample_of[id(run)].program = program_of(trace, fusing=True)
    for table, device, kernel, seconds in timed_kernels(measurements):
        launches, _ = _packed(Counter([kernel]), device)
        if launches:
            samples.append(Sample(table, device.gpu.id, device.gpu.id, seconds, launches))
    return samples
