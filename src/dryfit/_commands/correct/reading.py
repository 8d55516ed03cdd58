"""Reads a validation, a benchmark or a smoke run as a card and the evidence about it."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version

from pydantic import BaseModel, PositiveFloat, ValidationError

from dryfit._base.errors import DryfitError, ModelError, WorkloadError, first_problem
from dryfit._base.text_file import FilePath, read_text
from dryfit._commands.bench.result import Bench, Run
from dryfit._commands.correct.evidence import Evidence, Pair
from dryfit._commands.validate.result import Validation
from dryfit._hardware.gpus import Gpu, builtin_gpus, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._models.find_model import find_model
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession
from dryfit._results.base import Answer
from dryfit._results.calibration import LOCAL
from dryfit._results.corrections import MAX_FACTOR
from dryfit._results.result_file import parse_result, saved_format
from dryfit._tables.json_file import json_in

_KINDS: dict[str, type[Answer]] = {"dryfit-validation": Validation, "dryfit-bench": Bench}
_WANTED = "Give a result of validate or bench, or a smoke run's measured.json"
_UNCORRECTED = "was predicted with corrections, which cannot be corrected again. Make it without them"


class _SmokePlan(BaseModel, allow_inf_nan=False):
    gpu: str
    step_seconds: PositiveFloat
    peak_reserved_bytes: PositiveFloat
    is_corrected: bool = False


class _SmokeFigures(BaseModel, allow_inf_nan=False):
    step_seconds: PositiveFloat
    peak_reserved_bytes: PositiveFloat | None
    device: str | None = None


class _SmokeRun(BaseModel):
    predicted: _SmokePlan
    measured: _SmokeFigures


class Reader:
    """Reads the files of one command. `gpu` and `model` say what a benchmark ran, where its file is not enough."""

    def __init__(self, hardware: str | None, gpu: str | None, model: str | None) -> None:
        self._hardware, self._gpu, self._model = hardware, gpu, model
        self.warnings: list[str] = []

    def read(self, path: FilePath) -> tuple[Gpu, list[Evidence]]:
        text = read_text(path)
        if (kind := saved_format(text)) is None:
            card, runs = self._smoke_run(path, text)
        elif kind not in _KINDS:
            raise DryfitError(f"{path} holds no measured runs. {_WANTED}.")
        elif isinstance(result := parse_result(path, text, _KINDS), Validation):
            card, runs = self._validated_card(path, result), list(_checks_in(result))
        else:
            assert isinstance(result, Bench)
            card = self._benchmarked_card(path, result)
            runs = list(self._steps_in(path, result, card))
        if not runs:
            raise DryfitError(f"{path} has no whole step that was measured. For bench, run it with --phase step.")
        for run in runs:
            if run.seconds and not 1 / MAX_FACTOR < run.seconds.measured / run.seconds.predicted < MAX_FACTOR:
                raise DryfitError(
                    f"In {path}, {run.name} is over {MAX_FACTOR} times from its prediction. Check that the card and "
                    "the model are those that ran."
                )
        return card, runs

    def _named(self, name: str) -> Gpu:
        return find_gpu(name, known_gpus(self._hardware, [name])).uncorrected

    def _validated_card(self, path: FilePath, validation: Validation) -> Gpu:
        if validation.card.get("correction"):
            raise DryfitError(f"{path} {_UNCORRECTED}.")
        if (made_by := validation.machine.versions.get("dryfit")) != version("dryfit"):
            self.warnings.append(f"{path} has the predictions of dryfit {made_by}. Run `dryfit validate` again")
        if validation.calibration_date or validation.device != "cuda":
            with suppress(WorkloadError):
                card = self._named(LOCAL)
                if card.calibration and card.calibration.date == validation.calibration_date:
                    return card
            raise DryfitError(
                f"The times in {path} rest on a calibration that is not saved here. Run `dryfit calibrate`, and then "
                "`dryfit validate` again."
            )
        try:
            return Gpu(**validation.card)
        except ValidationError as error:
            raise DryfitError(f"{path} is damaged ({first_problem(error)}). Make it again.") from error

    def _benchmarked_card(self, path: FilePath, bench: Bench) -> Gpu:
        machine = bench.machine
        try:
            card = self._named(self._gpu or (machine.name if machine.device == "cuda" else LOCAL))
        except WorkloadError as error:
            raise WorkloadError(f"{path} ran on {machine.name}. {error} --gpu names its card.") from error
        own = card.calibration.machine if card.calibration else machine
        is_same = own.name == machine.name and (machine.device != "cpu" or own.threads == machine.threads)
        if card.device != machine.device or not is_same:
            raise WorkloadError(
                f"{path} ran on another device or thread count than {card.id} stands for. Name its card with --gpu, "
                "or calibrate there."
            )
        return card

    def _steps_in(self, path: FilePath, bench: Bench, card: Gpu) -> Iterator[Evidence]:
        """Predict each row that timed a whole step. A benchmark has no predictions of its own."""
        runs = [run for run in bench.runs if _is_whole_step(run, bench)]
        if not runs:
            return
        session = ModelSession(self._model_of(path, bench), None, None, None, {})
        session.gpus = {**session.gpus, card.id: card}
        for run in runs:
            precision = None if run.precision == "own" else run.precision
            workload = bench.workload.replace(gpu=card.id, batch=run.batch, precision=precision, hardware=None)
            optimizer = "none" if run.phase == "forward+backward" else workload.optimizer
            trace = session.trace(workload.replace(compile=run.variant == "compiled", optimizer=optimizer))
            speed = predict(trace, card).speed()
            seconds = Pair(run.samples / speed.samples_per_second, run.median_seconds or 0)
            name = f"{bench.workload.model} {run.phase} ({run.label})"
            yield Evidence(name, seconds, speed.seconds_by_kind, trace.workload.compute_dtype)

    def _model_of(self, path: FilePath, bench: Bench) -> ModelSpec:
        name = bench.workload.model
        own_code = ModelError(f"{path} ran a module, a factory or a config of yours. Name it yourself, with --model.")
        if self._model is None and name.isidentifier() and name[0].isupper():  # a class, which the Hub would not know
            raise own_code
        try:
            spec = find_model(self._model or name, bench.workload.revision)
        except ModelError as error:
            raise ModelError(f"The model of {path} was not found. {error} --model names it.") from error
        if self._model is None and spec.kind in ("factory", "trainer"):  # a data file must not choose code to run
            raise own_code
        return spec

    def _smoke_run(self, path: FilePath, text: str) -> tuple[Gpu, list[Evidence]]:
        try:
            smoke = _SmokeRun.model_validate(json_in(path, text) if "{" in text else None)
        except ValidationError as error:
            raise DryfitError(f"{path} holds no measured runs ({first_problem(error)}). {_WANTED}.") from error
        plan, measured = smoke.predicted, smoke.measured
        if plan.is_corrected:
            raise DryfitError(f"{path} {_UNCORRECTED}.")
        if measured.peak_reserved_bytes is None:
            raise DryfitError(f"{path} is of a run with no GPU. Run the job on the {plan.gpu} that it was planned for.")
        card, real = self._named(plan.gpu), None
        with suppress(WorkloadError):
            real = find_gpu(measured.device or "")
        if real is None:
            self.warnings.append(f"{path} is taken to have run on the {card.name}, as planned")
        elif card.id in builtin_gpus() and real.id != card.id:
            raise DryfitError(f"{path} was planned for {card.id} and ran on {real.id}. Plan it for that card.")
        seconds = Pair(plan.step_seconds, measured.step_seconds)
        peaks = Pair(plan.peak_reserved_bytes, measured.peak_reserved_bytes)
        return card, [Evidence("smoke run", seconds, peak_bytes=peaks)]


def _is_whole_step(run: Run, bench: Bench) -> bool:
    """A training's forward alone has no prediction, and nor has an RNN that skips null steps."""
    is_training = bench.workload.mode == "train"
    is_predicted = run.variant in ("eager", "compiled", "padded") and not (is_training and run.phase == "forward")
    return is_predicted and run.status == "done" and bool(run.median_seconds)


def _checks_in(validation: Validation) -> Iterator[Evidence]:
    for run in validation.runs:
        pairs = {c.figure: Pair(c.predicted, c.measured) for c in validation.checks if c.name == run.name}
        if pairs or run.is_false_fit:
            yield Evidence(
                run.name,
                pairs.get("step_seconds"),
                run.predicted_seconds_by_kind,
                run.compute_dtype,
                pairs.get("peak_reserved_bytes") or pairs.get("peak_allocated_bytes"),
                pairs.get("capacity_bytes"),
                run.predicted_peak_bytes if run.is_false_fit else 0,
            )
