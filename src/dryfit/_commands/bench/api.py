"""bench and trimmed."""

import os
from collections.abc import Sequence
from itertools import product
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._base.files import write_atomically
from dryfit._commands.bench import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.bench.job import Case, Job
from dryfit._commands.bench.log_file import benchmark_log_text
from dryfit._commands.bench.result import Bench, BenchPhase, Run
from dryfit._commands.bench.sentence_lengths import SHAPES, sentence_lengths
from dryfit._predict.session import Loss, ModelSession
from dryfit._predict.stepping import Step
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._results.base import basis_of
from dryfit._runtime.noise import noise_in
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import MAX_BATCH, Precision, Workload, parse_options

if TYPE_CHECKING:
    from torch import nn

MAX_CASES = 256
_RNN_VARIANTS = ("padded", "packed", "trimmed")
_OTHER_VARIANTS = ("eager", "compiled")


def _listed(value: Any) -> Any:
    items = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    return list(dict.fromkeys(items)) if isinstance(items, Sequence) else [items]


_Listed = BeforeValidator(_listed)


class _Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    batch: Annotated[list[Annotated[int, Field(ge=1, le=MAX_BATCH)]], _Listed] = []
    precision: Annotated[list[Precision], _Listed] = []
    variant: Annotated[list[str], _Listed] = []
    null_fraction: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], _Listed] = []
    phase: Annotated[list[BenchPhase], _Listed] = []
    time_budget: float = Field(default=3.0, gt=0, le=86_400)


def bench(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    batch: int | str | Sequence[int] | None = None,
    precision: str | Sequence[str] | None = None,
    variant: str | Sequence[str] | None = None,
    null_fraction: float | str | Sequence[float] | None = None,
    lengths: str | Sequence[int] | None = None,
    phase: str | Sequence[str] | None = None,
    layers: bool = False,
    device: str | None = None,
    time_budget: float | None = None,
    log: Destination = None,
    output: Destination = None,
    **workload: Any,
) -> Bench:
    """Times the model on this machine. Lists of batches, precisions, variants or null fractions make a sweep.

    Each row is repeated until its median is stable, or for `time_budget` seconds. After Ctrl-C the result has the rows
    so far, and `interrupted` is True.
    """
    lists = {"batch": batch, "precision": precision, "variant": variant, "null_fraction": null_fraction, "phase": phase}
    options = parse_options(_Options, lists | {"time_budget": time_budget})
    check_destinations(output, log, inputs=[model])
    session = ModelSession(model, args, kwargs, loss, workload)
    from dryfit._commands.bench.launching import run_job
    from dryfit._runtime.devices import find_device  # only now, so that a slip in a flag need not wait for torch

    find_device(device)
    _check(session, options, layers)
    spelled = lengths if lengths is None or isinstance(lengths, str) else ",".join(map(str, lengths))
    cases, assumptions = _cases(session, options, spelled)
    mode = session.workload.mode
    usual: list[BenchPhase] = ["forward", "forward+backward"][: 1 + (mode == "train")]  # type: ignore[assignment]
    phases = options.phase or (["step"] if mode == "generate" else usual)
    outcome = run_job(Job(session.spec, cases, phases, device, options.time_budget, layers), perf_counter)
    varied = {name: None for name in ("batch", "precision") if len(getattr(options, name)) > 1}
    result = Bench(
        workload=cases[0].workload.replace(**varied, compile=session.workload.compile),
        assumptions=assumptions,
        warnings=_warnings(outcome.runs, outcome.interrupted),
        basis=basis_of(
            measured=("setup_seconds", "seconds", "samples_per_second", "microseconds_per_sample", "layers")
        ),
        **dict(outcome),
    )
    if is_reporting_rank(result):
        write_output(output, result)
        if log is not None:
            write_atomically(log, benchmark_log_text(result))
    return result


def is_reporting_rank(result: Bench) -> bool:
    """Under torchrun every rank has the result, and only the first writes or prints it."""
    return os.environ.get("RANK", "0") == "0" or mesh_of(result.workload).gpus == 1


def _check(session: ModelSession, options: _Options, layers: bool) -> None:
    from dryfit._runtime.passes import check_runnable

    workload, mesh = session.workload, mesh_of(session.workload)
    check_runnable(workload)
    is_compiled = workload.compile or "compiled" in options.variant
    is_plain_spread = mesh.gpus in (mesh.replicate, mesh.pipeline) or (
        mesh.policy.parameters.is_sharded and mesh.shard == mesh.gpus
    )
    if session.saved is not None:
        raise WorkloadError("A saved trace cannot be run. Pass the model itself.")
    if workload.gpu is not None:
        raise WorkloadError("bench runs on this machine, so --gpu cannot apply. Use --device.")
    if mesh.in_one_process or not is_plain_spread:
        raise WorkloadError("bench runs ddp, fsdp or pipeline, one at a time. Change --parallel.")
    if workload.mode != "train" and "forward+backward" in options.phase:
        raise WorkloadError("Only training has a backward phase. Use --mode train, or drop it from --phase.")
    if layers and (is_compiled or mesh.gpus > 1):
        raise WorkloadError("--layers needs the eager model in one process. Drop --compile and --gpus.")
    if mesh.gpus > 1 and workload.chunked_loss:
        raise WorkloadError("bench runs --chunked-loss in one process only. Drop it, or --gpus.")
    if mesh.pipeline > 1 and (is_compiled or workload.mode == "generate" or workload.checkpointing):
        raise WorkloadError("bench does not compile, checkpoint or generate in a pipeline. Drop those flags.")


def _cases(session: ModelSession, options: _Options, lengths: str | None) -> tuple[list[Case], list[str]]:
    is_rnn = session.spec.kind == "uniskip" and session.spec.args is None
    known = _RNN_VARIANTS if is_rnn else _OTHER_VARIANTS
    variants = options.variant or [known[session.workload.compile and not is_rnn]]
    if unknown := set(variants) - set(known):
        raise WorkloadError(f"{session.spec.name} has no variant {min(unknown)!r}. Use {' or '.join(known)}.")
    if not is_rnn and (options.null_fraction or lengths):
        raise WorkloadError("--null-fraction and --lengths apply to uniskip. For your own RNN, see dryfit.trimmed.")
    if options.null_fraction and lengths not in (None, *SHAPES):
        raise WorkloadError(f"--lengths {lengths} sets the share of null steps itself. Drop --null-fraction.")
    axes: list[list[Any]] = [options.batch or [None], options.precision or [None], options.null_fraction or [0.0]]
    if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(variants) > MAX_CASES:
        raise WorkloadError(f"A sweep has {MAX_CASES} set-ups at most. Shorten the lists.")
    cases = []
    for (batch, precision, nulls), variant in product(product(*axes), variants):
        case = _case(session, session.workload.replace(batch=batch, precision=precision), variant)
        if is_rnn:
            sizes = case.workload.micro_batch, case.workload.seq or 1
            case = case._replace(lengths=sentence_lengths(lengths or "fixed", nulls, *sizes))
        cases.append(case)
    notes = ["Inputs are made up and stay on the device, so data loading is not timed"] * (session.spec.args is None)
    notes += ["The weights are random"] * (session.spec.kind not in ("module", "factory"))
    notes += ["Forward records the graph, as in a training step; --mode infer times inference"] * (
        session.workload.mode == "train"
    )
    return list(dict.fromkeys(cases)), notes


def _case(session: ModelSession, workload: Workload, variant: str) -> Case:
    """The trace fills in what the model decides, cuts a pipeline, and says what would exhaust the host's memory."""
    is_compiled = variant == "compiled" or (workload.compile and variant != "eager")
    try:
        trace = session.trace(workload)
    except ModelError:  # a model that cannot be traced may still run
        if mesh_of(workload).pipeline > 1 or session.spec.kind not in ("module", "factory"):
            raise
        return Case(workload.replace(compile=is_compiled), variant)
    step = Step(trace, session.gpu(workload))
    processes, weight_bytes = mesh_of(workload).gpus, sum(parameter.spec.nbytes for parameter in trace.parameters)
    without_state = Step(session.trace(workload.replace(optimizer="none")), session.gpu(workload))
    return Case(
        trace.workload.replace(compile=is_compiled),
        variant,
        cuts=tuple(step.pipeline.cuts) if step.pipeline else (),
        weight_bytes=processes * weight_bytes,
        pass_bytes=processes * (without_state.footprint().peak_allocated_bytes - weight_bytes),
    )


def _warnings(runs: list[Run], interrupted: bool) -> list[str]:
    warnings = ["The benchmark was interrupted, so some rows have few timings or none"] * interrupted
    noisy = [(run, noise) for run in runs if run.status == "done" and (noise := noise_in(run.seconds))]
    warnings += [f"{run.phase} ({run.set_up}) {noise}" for run, noise in noisy[:3]]
    return warnings + [f"{len(noisy) - 3} more rows are noisy or short of timings"] * (len(noisy) > 3)


def trimmed(rnn: "nn.RNNBase") -> "nn.Module":
    """Wraps an nn.GRU, nn.LSTM or nn.RNN so that it skips null steps, wherever they stand.

    Call it as the layer, on a padded tensor: `output, state = wrapper(input, hx=None, mask=None)`. A step is null where
    `mask` is False, or without a mask where all its features are zero. It leaves the state as it was, and its output is
    zero. The layer keeps its own parameters, as `wrapper.rnn`.
    """
    from dryfit._runtime.trimmed_rnn import Trimmed

    return Trimmed(rnn)
