"""Predicts a check at one size, through the estimator that every command uses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._commands.run.estimate import ScriptEstimate
from dryfit._commands.run.launch import record_script
from dryfit._commands.validate.job import Claim
from dryfit._commands.validate.result import Figure
from dryfit._commands.validate.suite import Size, predicts_time
from dryfit._estimate.memory import Footprint, cudnn_scratch_at_peak, error_of_fit
from dryfit._estimate.replay import default_steps
from dryfit._hardware.gpus import DEFAULT_GPU, Gpu, find_gpu
from dryfit._ir.program import Program
from dryfit._ir.script_record import ScriptJob
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession
from dryfit._results.speed import Speed
from dryfit._workload.workload import Workload

SCRIPT = Path(__file__).with_name("train_script.py")
SCRIPT_STEPS = 3
_DRY_RUN_SECONDS = 300  # the runner's own limit comes first


class Predicted(NamedTuple):
    """A check at one size, with what dryfit claims of it. With no model, `flags` are the script's arguments."""

    model: ModelSpec | None
    workload: Workload
    flags: list[str]
    seconds_by_kind: dict[str, float]
    footprint: Footprint
    error_share: float
    claims: dict[Figure, Claim]


class SizePredictor:
    """Predicts sizes on one device, and builds each model only once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sessions: dict[str, ModelSession] = {}

    def __call__(self, size: Size) -> Predicted:
        is_timed = predicts_time(self._gpu, size) and (self._gpu.device == "cuda" or self._gpu.calibration is not None)
        if size.model is None:
            return self._script(size.options, is_timed)
        return self._model(size.model, size.options, is_timed)

    def _model(self, model: ModelSpec, options: Mapping[str, Any], is_timed: bool) -> Predicted:
        if model.name not in self._sessions:
            self._sessions[model.name] = ModelSession(model, None, None, None, {**options, "no_cache": True})
        session, gpu = self._sessions[model.name], self._gpu
        session.gpus = {**session.gpus, gpu.id: gpu}
        # A CPU is not named, since a prediction for one refuses 16 bits, whose memory is still worth comparing.
        workload = session.workload.replace(batch=options["batch"], gpu=gpu.id if gpu.device == "cuda" else None)
        trace = session.trace(workload)
        prediction = predict(trace, gpu)
        speed = prediction.speed() if is_timed else None
        flags = trace.workload.replace(gpu=None).flags()
        return self._claimed(model, flags, prediction.fullest_program, prediction.footprint(), speed)

    def _script(self, options: Mapping[str, Any], is_timed: bool) -> Predicted:
        argv = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        pretended = self._gpu if self._gpu.device == "cuda" else find_gpu(DEFAULT_GPU)
        job = ScriptJob(
            script=str(SCRIPT),
            is_module=False,
            argv=argv,
            gpu=pretended.model_dump_json(),
            gpus=1,
            rank=0,
            torchrun=False,
            steps=SCRIPT_STEPS,
        )
        estimate = ScriptEstimate(record_script(job, _DRY_RUN_SECONDS), self._gpu)
        speed = estimate.speed(estimate.steady) if is_timed else None
        return self._claimed(None, argv, estimate.program, estimate.footprint(), speed)

    def _claimed(
        self, model: ModelSpec | None, flags: list[str], program: Program, footprint: Footprint, speed: Speed | None
    ) -> Predicted:
        share = error_of_fit(program)
        nbytes: dict[Figure, int] = {"peak_allocated_bytes": footprint.peak_allocated_bytes}
        if self._gpu.device == "cuda":
            nbytes |= {"peak_reserved_bytes": footprint.peak_reserved_bytes, "capacity_bytes": footprint.capacity_bytes}
            if program.trace.workload.mode == "generate":  # dryfit says that a growing cache leaves more reserved
                del nbytes["peak_reserved_bytes"]
        claims = {figure: Claim(value, value * (1 - share), value * (1 + share)) for figure, value in nbytes.items()}
        # dryfit states cuDNN's scratch beside a peak, as something that may come on top.
        scratch = cudnn_scratch_at_peak(program, self._gpu, default_steps(program), expandable=False)
        for peak in claims.keys() - {"capacity_bytes"}:
            claims[peak] = claims[peak]._replace(high=claims[peak].high + scratch)
        if speed is not None:
            claims["step_seconds"] = Claim(speed.step_seconds, speed.step_seconds_low, speed.step_seconds_high)
        by_kind = speed.seconds_by_kind if speed else {}
        return Predicted(model, program.trace.workload, flags, by_kind, footprint, share, claims)
