"""Runs a benchmark job in this process, alone or as one rank."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch

from dryfit._base.errors import DryfitError, ModelError, summarize
from dryfit._capture.source import Source
from dryfit._capture.sources.load import load_source
from dryfit._capture.stand_in import snapshot
from dryfit._commands.bench import distributed, null_steps
from dryfit._commands.bench.job import BenchJob, Case
from dryfit._commands.bench.layer_times import layer_times
from dryfit._commands.bench.result import BenchPhase, LayerTime, Run
from dryfit._results.base import Record
from dryfit._results.machine import Machine
from dryfit._runtime import devices
from dryfit._runtime.noise import Quartiles, is_stable
from dryfit._runtime.passes import Passes
from dryfit._runtime.real_model import SharedWeights, materialized
from dryfit._runtime.sweep import Clock, Sweep, Timer, Work
from dryfit._workload.mesh import mesh_of

_HOST = torch.device("cpu")


class BenchOutcome(Record):
    machine: Machine
    runs: list[Run]
    interrupted: bool


class _PreparedCase(NamedTuple):
    """A prepared case. Cases share the modules, and each swaps in its own attributes for its turn."""

    passes: Passes
    swapped_in: Callable[[], AbstractContextManager[None]]


class Benchmark:
    def __init__(self, job: BenchJob, device: torch.device, clock: Clock) -> None:
        self._job, self._device = job, device
        synchronize = partial(devices.synchronize, device)
        self._sweep = Sweep(clock, job.budget_seconds, synchronize, is_out_of_memory=devices.is_out_of_memory)
        if mesh_of(job.cases[0].workload).gpus > 1:
            self._sweep.agree = partial(distributed.slowest_rank_seconds, device=device)
            self._sweep.after_out_of_memory = distributed.require_all_ranks_out_of_memory
        self._timers = {(c, p): Timer(partial(self._prepare, c, p)) for c in job.cases for p in job.phases}
        self._built: dict[Case, _PreparedCase] = {}
        self._resolved: dict[Case, dict[str, Any]] = {}  # the inputs may have a batch of their own
        self._crowded: set[tuple[Case, BenchPhase]] = set()
        self._phases_at_once = job.phases
        self._weights = SharedWeights()
        self._layers: dict[tuple[Case, BenchPhase], list[LayerTime]] = {}
        self._loading_seconds = 0.0
        self._source: Source

    def run(self, report: Callable[[BenchOutcome], None]) -> None:
        """Run the benchmark. `report` gets the rows so far after each round, and at the end even if interrupted."""
        self._sweep.after_round = lambda: report(self._outcome(interrupted=True))
        try:
            with devices.running_on(self._device):
                self._loading_seconds = self._sweep.timed(self._load)
                self._sweep.run(list(self._timers.values()))
                self._time_layers()
                self._repeat_alone()
        except KeyboardInterrupt:
            report(self._outcome(interrupted=True))
        except DryfitError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self._job.spec.name} failed on {self._device} ({summarize(error)}). --debug shows where."
            ) from error
        else:
            report(self._outcome(interrupted=False))

    def _load(self) -> None:
        needed = min(case.weight_bytes for case in self._job.cases)
        if self._job.spec.kind != "module" and needed > psutil.virtual_memory().available:
            for timer in self._timers.values():
                timer.prepare = _raise_out_of_memory
        else:
            self._source = load_source(self._job.spec, self._job.cases[0].workload.image, "random")

    def _prepare(self, case: Case, phase: BenchPhase) -> Callable[[], AbstractContextManager[Work]]:
        # The system would kill the whole process for what CUDA only refuses.
        if self._device.type == "cpu" and case.pass_bytes > psutil.virtual_memory().available:
            _raise_out_of_memory()
        if case not in self._built:
            self._built[case] = self._build(case)
            self._resolved[case] = self._built[case].passes.example.resolved
        passes, swapped_in = self._built[case]
        work = {"forward": passes.forward, "forward+backward": passes.forward_backward, "step": passes.step}[phase]

        @contextmanager
        def ready() -> Iterator[Work]:
            retries = devices.allocator_count("num_alloc_retries")
            with swapped_in(), passes.settings():
                try:
                    yield work
                except Exception:
                    if phase == "step":  # the row is over, and its state would take the others' room
                        passes.optimizer = None
                    raise
                finally:  # so would each case's gradients
                    passes.model.zero_grad(set_to_none=not case.workload.keep_grads)
            if self._timers[case, phase].seconds and devices.allocator_count("num_alloc_retries") > retries:
                self._crowded.add((case, phase))  # its timings include emptying the allocator's cache

        return ready

    def _build(self, case: Case) -> _PreparedCase:
        source, workload, mesh = self._source, case.workload, mesh_of(case.workload)
        if mesh.sharding:  # it changes the modules' classes, which no swap undoes
            source = replace(source, model=deepcopy(source.model))
        is_updated = "step" in self._phases_at_once and workload.mode == "train"
        # The whole model need not fit one GPU: FSDP moves it a block at a time, and a pipeline only this rank's part.
        device = _HOST if mesh.pipeline > 1 else self._device
        with materialized(
            source,
            workload,
            device,
            copies_weights=is_updated and self._job.spec.kind == "module",
            weight_device=_HOST if mesh.sharding else device,
            shared=self._weights,
        ) as example:
            model: Any = source.model
            if case.lengths:
                words = null_steps.sentences(case.lengths, workload.seq or 1, model.embedding.num_embeddings)
                example.args = (words.to(device),)
                model = null_steps.ENCODERS.get(case.variant, lambda encoder: encoder)(model)
            passes = distributed.distribute(Passes(model, example, workload, self._device, source.loss), case.cuts)
            if is_updated:
                passes.add_optimizer()
            return _PreparedCase(passes, snapshot(source.model))

    def _repeat_alone(self) -> None:
        """Time each row again that was short of memory, without the others' weights, gradients and optimizer state."""
        if len(self._timers) == 1:
            return
        for row, timer in list(self._timers.items()):
            if timer.is_out_of_memory or self._sweep.agree(float(row in self._crowded)):
                self._release_all()
                self._phases_at_once = [row[1]]
                self._timers[row] = Timer(timer.prepare)
                self._sweep.run([self._timers[row]])
                self._time_layers()

    def _release_all(self) -> None:
        self._built.clear()
        for timer in self._timers.values():
            timer.ready = None
        gc.collect()  # optimizers and wrapped models are in cycles
        torch.cuda.empty_cache()

    def _time_layers(self) -> None:
        def clock() -> float:
            self._sweep.synchronize()
            return self._sweep.clock()

        for (case, phase), timer in self._timers.items():
            if self._job.layers and timer.ready is not None:
                has_backward = phase != "forward" and case.workload.mode == "train"
                with timer.ready():
                    self._layers[case, phase] = layer_times(self._built[case].passes, clock, backward=has_backward)

    def _outcome(self, *, interrupted: bool) -> BenchOutcome:
        runs = [self._row(case, phase) for case, phase in self._timers]
        return BenchOutcome(machine=devices.machine_of(self._device), runs=runs, interrupted=interrupted)

    def _row(self, case: Case, phase: BenchPhase) -> Run:
        timer, workload = self._timers[case, phase], case.workload
        if case in self._resolved:
            workload = workload.replace(**self._resolved[case])
        mesh = mesh_of(workload)
        micro_batches = workload.micro_batches_per_step if phase == "step" or mesh.pipeline > 1 else 1
        samples = workload.micro_batch * mesh.replicas * micro_batches
        build_seconds = self._loading_seconds + max(self._timers[case, own].build_seconds for own in self._job.phases)
        figures: dict[str, Any] = {}
        if timer.seconds:
            low, median, high = Quartiles.of(timer.seconds)
            figures = {"median_seconds": median, "is_stable": is_stable(timer.seconds)}
            for suffix, seconds, opposite in (("", median, median), ("_low", low, high), ("_high", high, low)):
                figures[f"microseconds_per_sample{suffix}"] = 1e6 * seconds / samples
                figures[f"samples_per_second{suffix}"] = samples / opposite
        return Run(
            variant=case.variant,
            null_fraction=case.null_fraction,
            batch=workload.micro_batch,
            precision=workload.precision or "own",
            phase=phase,
            status="out of memory" if timer.is_out_of_memory else "done" if timer.is_done else "interrupted",
            samples=samples,
            setup_seconds=build_seconds + timer.first_pass_seconds,
            build_seconds=build_seconds,
            first_pass_seconds=timer.first_pass_seconds,
            seconds=timer.seconds,
            layers=self._layers.get((case, phase), []),
            **figures,
        )


def _raise_out_of_memory() -> Any:
    raise MemoryError
