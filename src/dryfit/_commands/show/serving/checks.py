"""Sets measured runs beside their predictions: a saved result of `serve`, or one made from a run's own metadata."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from dryfit._base.errors import DryfitError
from dryfit._commands.serve.api import serve
from dryfit._commands.serve.launch.metadata import serve_options
from dryfit._commands.serve.result import Deployment, Serving
from dryfit._commands.show.serving.matching import Match, best_match
from dryfit._commands.show.serving.result import FIGURE_NAMES, ServeBench, ServedCheck, ServedRun, of_run
from dryfit._models.find_model import find_model
from dryfit._report.progress import progress
from dryfit._results.base import basis_of
from dryfit._workload.option import flag

MAX_PREDICTED_RUNS = 32

Checked = tuple[ServedRun, list[str]]  # with its warnings


def beside_saved(bench: ServeBench, saved: Sequence[tuple[str, Serving]]) -> ServeBench:
    """Return the benchmark with each run beside the saved deployment that is most like it."""
    return _with_runs(bench, list(map(partial(_beside_saved, saved), bench.runs)))


def beside_own_prediction(bench: ServeBench) -> ServeBench:
    """Return the benchmark with a prediction for each run whose metadata tells the set-up, under its own load."""
    wanted = [
        run.run for run in bench.runs if {"model", "gpu"} <= run.set_up.keys() and run.new_tokens and not run.checks
    ]
    with progress("Predicting the runs"):
        checked = [_predicted(run) if run.run in wanted[:MAX_PREDICTED_RUNS] else (run, []) for run in bench.runs]
    if wanted[MAX_PREDICTED_RUNS:]:
        checked[-1][1].append(
            f"Only the first {MAX_PREDICTED_RUNS} runs are predicted. Give the others in another file"
        )
    return _with_runs(bench, checked)


def load_options(run: ServedRun) -> dict[str, Any]:
    """Return the keywords that give `serve` the load that was measured."""
    lengths = {"seq": max(round(run.seq), 1), "new_tokens": max(round(run.new_tokens), 1)}
    return {**lengths, "concurrency": run.concurrency, "rate": run.rate, "requests": run.requests}


def flags_of(options: dict[str, object]) -> list[str]:
    spelled = {name: f"{value:.6g}" if isinstance(value, float) else value for name, value in options.items() if value}
    return [word for name, value in spelled.items() for word in (flag(name), str(value))]


def _with_runs(bench: ServeBench, checked: list[Checked]) -> ServeBench:
    warnings = [of_run(run, len(checked), warning) for run, warnings in checked for warning in warnings]
    runs = [run for run, _ in checked]
    basis = bench.basis | basis_of(predicted=["predicted"] if any(run.checks for run in runs) else [])
    return bench.model_copy(
        update={"runs": runs, "warnings": list(dict.fromkeys(bench.warnings + warnings)), "basis": basis}
    )


def _beside_saved(saved: Sequence[tuple[str, Serving]], run: ServedRun) -> Checked:
    match = best_match(run, saved)
    if match is None:
        return run, ["The saved prediction has no deployment to set beside it"]
    return _checked(run, match)


def _predicted(run: ServedRun) -> Checked:
    name = run.set_up["model"]
    try:
        options = serve_options(run.set_up) | load_options(run)
        options["shared_prefix"] = min(int(run.set_up.get("shared_prefix", 0)), options["seq"])
        spec = find_model(name, options.get("revision"))
        if spec.kind != "config":  # a file from elsewhere must not make dryfit run a factory
            raise DryfitError(f"{name} is no built-in name, config or Hub id")
        deployment = serve(spec, **options).deployments[0]
    except (DryfitError, ValueError) as error:
        return run, [f"The set-up in the metadata could not be predicted: {str(error).removesuffix('.')}"]
    is_uneven = "lengths" in run.set_up
    notes = ["The lengths were uneven, and the prediction is of their means. --emit saves an exact one"] * is_uneven
    return _checked(run, Match(shlex.join(["dryfit", "serve", name, *flags_of(options)]), deployment, 1.0, notes))


def _checked(run: ServedRun, match: Match) -> Checked:
    checks = list(_checks(run, match.deployment, match.share))
    warnings = list(match.differences)
    if not match.deployment.is_sustained:
        warnings.append(
            "The prediction is that this rate cannot be sustained, so latencies grow for as long as it runs"
        )
    if outside := [FIGURE_NAMES[check.figure] for check in checks if check.is_in_range is False]:
        warnings.append(f"Outside the predicted range: {'; '.join(outside)}")
    return run.model_copy(update={"predicted_by": match.origin, "checks": checks}), warnings


def _checks(run: ServedRun, deployment: Deployment, share: float) -> Iterator[ServedCheck]:
    for figure in FIGURE_NAMES:
        scale = share if figure == "output_tokens_per_second" else 1.0
        values = (getattr(deployment, figure + suffix, None) for suffix in ("", "_low", "_high"))
        (predicted, low, high), measured = (value and scale * value for value in values), getattr(run, figure)
        if predicted and measured:
            yield ServedCheck(
                figure=figure,
                measured=measured,
                predicted=predicted,
                predicted_low=low,
                predicted_high=high,
                error=predicted / measured - 1,
                is_in_range=low <= measured <= high if low and high else None,
            )
