"""The functions `bench` and `trimmed`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

from pydantic import BeforeValidator, Field, ValidateAs

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._base.files import write_atomically
from dryfit._commands.bench import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.bench.job import BenchJob, Case
from dryfit._commands.bench.log_file import benchmark_log_text
from dryfit._commands.bench.result import Bench, BenchPhase, Run
from dryfit._commands.bench.sentence_lengths import SHAPES, sentence_lengths
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, DeviceName, Output
from dryfit._predict.predict import predict
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._results.base import basis_of
from dryfit._runtime.noise import noise_in
from dryfit._runtime.real_run import REAL_RUN, unquantized_run_warnings
from dryfit._workload.consumer import Consumer, Ignored
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import Option, in_words
from dryfit._workload.workload import OPTIONS, Mode, Workload

if TYPE_CHECKING:
    from torch import nn

MAX_CASES = 256
_ROW_SECONDS = 3
_RNN_VARIANTS = ("padded", "packed", "trimmed")
_OTHER_VARIANTS = ("eager", "compiled")
_DEFAULT_PHASES: dict[Mode, list[BenchPhase]] = {
    "train": ["forward", "forward+backward"],
    "infer": ["forward"],
    "generate": ["step"],
}
_BENCH = replace(
    REAL_RUN,
    name="bench",
    honours=REAL_RUN.honours - {"hardware", "gpus_per_node"},
    ignores=(Ignored(("hardware", "gpus_per_node"), "bench runs on this machine"),),
)


class _SweepValues(NamedTuple):
    """The values that a sweep combines. An empty list stands for the default."""

    batch: list[int]
    precision: list[str]
    variant: list[str]
    null_fraction: list[float]
    phase: list[BenchPhase]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    items = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    return list(dict.fromkeys(items)) if isinstance(items, Sequence) else [items]


def _list_of(item: Any) -> Any:
    """Return a validator that takes one item, a sequence of them, or a text with commas."""
    kind: Any = Annotated[list[item], BeforeValidator(_listed)]
    return ValidateAs(kind, list)


@command(_BENCH)
def bench(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    batch: Annotated[
        int | str | Sequence[int] | None,
        _list_of(OPTIONS["batch"].annotation),
        Option("A micro-batch, or several with commas.", default="1", metavar="N,...", group="inputs"),
    ] = None,
    precision: Annotated[
        str | Sequence[str] | None,
        _list_of(OPTIONS["precision"].annotation),
        Option(
            f"{in_words(OPTIONS['precision'].choices, 'or')}, or several with commas.",
            default="the model's own",
            metavar="NAMES",
            group="precision",
        ),
    ] = None,
    variant: Annotated[
        str | Sequence[str] | None,
        _list_of(str),
        Option("eager or compiled; for uniskip padded, packed or trimmed. Several with commas.", metavar="NAMES"),
    ] = None,
    null_fraction: Annotated[
        float | str | Sequence[float] | None,
        _list_of(Annotated[float, Field(ge=0, lt=1)]),
        Option("uniskip's share of null steps, such as 0,0.5.", metavar="X,..."),
    ] = None,
    lengths: Annotated[
        str | Sequence[int] | None, Option("uniskip's lengths: fixed, uniform, geometric, a range 3-20, or a list.")
    ] = None,
    phase: Annotated[
        str | Sequence[str] | None,
        _list_of(BenchPhase),
        Option(
            f"What to time, with commas: {', '.join(get_args(BenchPhase))}.", default="the first two", metavar="NAMES"
        ),
    ] = None,
    layers: Annotated[bool, Option("Also time each module.")] = False,
    device: DeviceName = None,
    time_budget: Annotated[
        float | None,
        Field(gt=0, le=86_400),
        Option("The most time to spend on a row.", default=str(_ROW_SECONDS), metavar="SECONDS"),
    ] = None,
    log: Annotated[Destination, Option("Also write a plain benchmark log.", metavar="FILE", group=OUTPUT)] = None,
    output: Output = None,
    **workload: Any,
) -> Bench:
    """Time the model on this machine. Lists of batches, precisions, variants or null fractions make a sweep.

    Each row is repeated until its median is stable, or for `time_budget` seconds. After Ctrl-C the result has the rows
    so far, and `interrupted` is True.
    """
    sweep = _SweepValues(*map(_listed, (batch, precision, variant, null_fraction, phase)))
    check_destinations(output, log, inputs=[model])
    session = ModelSession(model, args, kwargs, loss, workload, _consumer_for(sweep))
    check_destinations(output, log, inputs=session.files)
    from dryfit._commands.bench.launching import run_job
    from dryfit._runtime.devices import find_device  # only now, so that a slip in a flag need not wait for torch

    find_device(device)
    _check(session, sweep, layers)
    spelled = lengths if lengths is None or isinstance(lengths, str) else ",".join(map(str, lengths))
    cases, assumptions = _cases(session, sweep, spelled)
    phases = sweep.phase or _DEFAULT_PHASES[session.workload.mode]
    outcome = run_job(BenchJob(session.spec, cases, phases, device, time_budget or _ROW_SECONDS, layers), perf_counter)
    varied = {name: None for name in ("batch", "precision") if len(getattr(sweep, name)) > 1}
    result = Bench(
        workload=cases[0].workload.replace(**varied, compile=session.workload.compile),
        assumptions=assumptions,
        warnings=[
            *session.warnings,
            *unquantized_run_warnings(session.spec),
            *_warnings(outcome.runs, outcome.interrupted),
        ],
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
    """Return whether this process writes and prints the result. Under torchrun only rank 0 does."""
    return os.environ.get("RANK", "0") == "0" or mesh_of(result.workload).gpus == 1


def _consumer_for(sweep: _SweepValues) -> Consumer:
    """Return what bench honours when it times these phases and variants."""
    ignored = list(_BENCH.ignores)
    if "step" not in sweep.phase:
        reason = "only a whole step is affected (--phase step times one)"
        ignored.append(Ignored(("optimizer",), reason, when=lambda workload: workload.mode == "train"))
        # A pipeline takes all its micro-batches through in every phase.
        ignored.append(Ignored(("accumulate",), reason, when=lambda workload: mesh_of(workload).pipeline == 1))
    if sweep.phase == ["forward"]:
        ignored.append(Ignored(("keep_grads",), "--phase forward makes no gradients"))
    if sweep.variant == ["eager"]:
        ignored.append(Ignored(("compile",), "--variant eager is not compiled"))
    return replace(_BENCH, ignores=tuple(ignored))


def _check(session: ModelSession, sweep: _SweepValues, layers: bool) -> None:
    workload, mesh = session.workload, mesh_of(session.workload)
    is_compiled = workload.compile or "compiled" in sweep.variant
    is_plain_spread = mesh.gpus in (mesh.replicate, mesh.pipeline) or (
        mesh.policy.parameters.is_sharded and mesh.shard == mesh.gpus
    )
    if session.saved is not None:
        raise WorkloadError("A saved trace cannot be run. Pass the model itself.")
    if workload.gpu is not None:
        raise WorkloadError("bench runs on this machine, so --gpu cannot apply. Use --device.")
    if mesh.in_one_process or not is_plain_spread:
        raise WorkloadError("bench runs ddp, fsdp or pipeline, one at a time. Change --parallel.")
    if workload.mode != "train" and "forward+backward" in sweep.phase:
        raise WorkloadError("Only training has a backward phase. Use --mode train, or drop it from --phase.")
    if layers and (is_compiled or mesh.gpus > 1):
        raise WorkloadError("--layers needs the eager model in one process. Drop --compile and --gpus.")
    if mesh.gpus > 1 and workload.chunked_loss:
        raise WorkloadError("bench runs --chunked-loss in one process only. Drop it, or --gpus.")
    if mesh.pipeline > 1 and (is_compiled or workload.mode == "generate" or workload.checkpointing):
        raise WorkloadError("bench does not compile, checkpoint or generate in a pipeline. Drop those flags.")


def _cases(session: ModelSession, sweep: _SweepValues, lengths: str | None) -> tuple[list[Case], list[str]]:
    is_rnn = session.spec.kind == "uniskip" and session.spec.args is None
    known = _RNN_VARIANTS if is_rnn else _OTHER_VARIANTS
    variants = sweep.variant or ["compiled" if session.workload.compile and not is_rnn else known[0]]
    if unknown := set(variants) - set(known):
        raise WorkloadError(f"{session.spec.name} has no variant {min(unknown)!r}. Use {' or '.join(known)}.")
    if not is_rnn and (sweep.null_fraction or lengths):
        raise WorkloadError("--null-fraction and --lengths apply to uniskip. For your own RNN, see dryfit.trimmed.")
    if sweep.null_fraction and lengths not in (None, *SHAPES):
        raise WorkloadError(f"--lengths {lengths} sets the share of null steps itself. Drop --null-fraction.")
    own = session.workload  # which a config file may have given a batch and a precision
    axes: list[list[Any]] = [
        sweep.batch or [own.batch],
        sweep.precision or [own.precision],
        sweep.null_fraction or [0.0],
    ]
    if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(variants) > MAX_CASES:
        raise WorkloadError(f"A sweep has {MAX_CASES} cases at most. Shorten the lists.")
    cases = []
    for (batch, precision, nulls), variant in product(product(*axes), variants):
        case = _case(session, session.workload.replace(batch=batch, precision=precision), variant)
        if is_rnn:
            sizes = case.workload.micro_batch, case.workload.seq or 1
            case = case._replace(lengths=sentence_lengths(lengths or "fixed", nulls, *sizes))
        cases.append(case)
    notes = []
    if session.spec.args is None:
        notes.append("Inputs are made up and stay on the device, so data loading is not timed")
    if session.spec.kind not in ("module", "factory"):
        notes.append("The weights are random")
    if session.workload.mode == "train":
        notes.append("Forward records the graph, as in a training step; --mode infer times inference")
    return list(dict.fromkeys(cases)), notes


def _case(session: ModelSession, workload: Workload, variant: str) -> Case:
    """Build a case, using a trace to fill in defaults, cut a pipeline and predict the host memory that it needs."""
    _BENCH.check(workload)  # with the sweep's precision
    is_compiled = variant == "compiled" or (workload.compile and variant != "eager")
    try:
        trace = session.trace(workload)
    except ModelError:  # a model that cannot be traced may still run
        if mesh_of(workload).pipeline > 1 or session.spec.kind not in ("module", "factory"):
            raise
        return Case(workload.replace(compile=is_compiled), variant)
    prediction = predict(trace, session.gpu(workload))
    processes, weight_bytes = mesh_of(workload).gpus, sum(parameter.spec.nbytes for parameter in trace.parameters)
    without_state = predict(session.trace(workload.replace(optimizer="none")), session.gpu(workload))
    return Case(
        trace.workload.replace(compile=is_compiled),
        variant,
        cuts=tuple(prediction.pipeline.cuts) if prediction.pipeline else (),
        weight_bytes=processes * weight_bytes,
        pass_bytes=processes * (without_state.footprint().peak_allocated_bytes - weight_bytes),
    )


def _warnings(runs: list[Run], interrupted: bool) -> list[str]:
    warnings = ["The benchmark was interrupted, so some rows have few timings or none"] if interrupted else []
    noisy = [(run, noise) for run in runs if run.status == "done" and (noise := noise_in(run.seconds))]
    warnings += [f"{run.phase} ({run.label}) {noise}" for run, noise in noisy[:3]]
    if len(noisy) > 3:
        warnings.append(f"{len(noisy) - 3} more rows are noisy or short of timings")
    return warnings


def trimmed(rnn: "nn.RNNBase") -> "nn.Module":
    """Wrap an nn.GRU, nn.LSTM or nn.RNN so that it skips null steps at any position.

    Call it as the layer, on a padded tensor: `output, state = wrapper(input, hx=None, mask=None)`. A step is null where
    `mask` is False, or without a mask where all its features are zero. It leaves the state as it was, and its output is
    zero. The layer keeps its own parameters, as `wrapper.rnn`.
    """
    from dryfit._runtime.trimmed_rnn import Trimmed

    return Trimmed(rnn)
