"""Runs a benchmark job on as many processes as it has GPUs."""

import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn

from dryfit._base.errors import ModelError, WorkloadError, summarize
from dryfit._base.files import write_atomically
from dryfit._base.folders import scratch_folder
from dryfit._commands.bench.job import BenchJob
from dryfit._commands.bench.measure import Benchmark, BenchOutcome
from dryfit._runtime.devices import find_device
from dryfit._runtime.sweep import Clock
from dryfit._workload.mesh import mesh_of

_TIMEOUT = timedelta(minutes=10)


def run_job(job: BenchJob, clock: Clock) -> BenchOutcome:
    """Run the job. Under torchrun this process is one of the ranks, and otherwise it starts them."""
    ranks, device = mesh_of(job.cases[0].workload).gpus, find_device(job.device)
    outcomes: list[BenchOutcome] = []

    def keep_last(outcome: BenchOutcome) -> None:
        outcomes[:] = [outcome]

    if ranks == 1:
        Benchmark(job, device, clock).run(keep_last)
    elif device.type == "mps":
        raise WorkloadError("torch.distributed does not run on MPS. Use --device cpu, or one GPU.")
    elif dist.is_torchelastic_launched():
        if int(os.environ["WORLD_SIZE"]) != ranks:
            raise WorkloadError(f"torchrun started {os.environ['WORLD_SIZE']} processes. Give that as --gpus.")
        _as_rank(job, clock, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), "env://", keep_last)
    elif device.type == "cuda" and ranks > torch.cuda.device_count():
        raise WorkloadError(f"This machine has {torch.cuda.device_count()} GPUs. Use fewer, or torchrun across hosts.")
    else:
        return _on_new_processes(job, clock, ranks)
    return outcomes[0]


def _as_rank(
    job: BenchJob, clock: Clock, rank: int, local_rank: int, address: str, report: Callable[[BenchOutcome], None]
) -> None:
    device = find_device(job.device)
    if device.type == "cuda":
        if local_rank >= torch.cuda.device_count():
            raise WorkloadError(f"This machine has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()
    if owns_group:
        backend, ranks = "nccl" if device.type == "cuda" else "gloo", mesh_of(job.cases[0].workload).gpus
        dist.init_process_group(backend, init_method=address, timeout=_TIMEOUT, world_size=ranks, rank=rank)
    Benchmark(job, device, clock).run(report)
    if owns_group:
        dist.destroy_process_group()


def _in_child(rank: int, job: BenchJob, clock: Clock, folder: Path, threads: int) -> None:
    def report(outcome: BenchOutcome) -> None:
        if rank == 0:
            write_atomically(folder / "outcome.json", outcome.to_json())

    os.dup2(2, 1)  # standard output is the result's
    torch.set_num_threads(threads)
    _as_rank(job, clock, rank, rank, (folder / "store").as_uri(), report)


def _on_new_processes(job: BenchJob, clock: Clock, ranks: int) -> BenchOutcome:
    with scratch_folder() as folder:
        threads = max(torch.get_num_threads() // ranks, 1)
        try:
            children = spawn(_in_child, (job, clock, folder, threads), ranks, join=False)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ModelError(
                f"The model or its loss cannot be sent to other processes ({summarize(error)}). Use file.py:factory."
            ) from error
        try:
            while not children.join():
                pass
        except KeyboardInterrupt:
            if not (folder / "outcome.json").exists():
                raise
        except (ProcessRaisedException, ProcessExitedException) as error:
            reason = str(error).strip().splitlines()[-1].split("Error: ", 1)[-1]
            raise ModelError(f"Rank {error.error_index} ended the benchmark: {reason}") from error
        finally:
            for child in children.processes:
                child.kill()
        return BenchOutcome.model_validate_json((folder / "outcome.json").read_text())
