"""Compares dryfit with a real CPU run, for every model type in transformers at a tiny size.

    HF_HUB_OFFLINE=1 ./run python benchmarks/breadth.py [--again OUTCOME ...] [--only PATTERN]

Each row is saved as it is made, and a run takes up only the types that have none. `--again` repeats those with these
outcomes, and `--only` those whose name matches. docs/accuracy.md gives the method.
"""

import argparse
import csv
import gc
import inspect
import re
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from model_types.real_runs import forward_flops, model_classes, saved_and_loaded
from model_types.reference_inputs import TOKENS, reference_inputs
from model_types.tiny_configs import tiny_settings

import dryfit
from dryfit._capture.sources.load import load_source
from dryfit._capture.values import view_of
from dryfit._models.find_model import find_model

RESULTS = Path(__file__).parent / "results/breadth.csv"
FIGURES = ("params", "param_bytes", "forward_flops")
COLUMNS = ("model_type", "class", "outcome", "size", "dtype", "inputs")
COLUMNS += (*FIGURES, *(f"real_{figure}" for figure in FIGURES), "cause", "left_out")
RUNS_FOR_REAL = ("agrees", "differs", "refused", "crashes")
OUTCOMES = (*RUNS_FOR_REAL, "does not run", "does not build")
FLOP_TOLERANCE = 0.01
MAX_CPU_SECONDS = 30  # for one type

Row = dict[str, Any]


class TooSlow(BaseException):
    """A type took too long. No `except Exception` may catch this."""


def brief(error: BaseException) -> str:
    text = str(error) if isinstance(error, dryfit.DryfitError) else f"{type(error).__name__}: {error}"
    return re.sub(r"/\S*/tmp\w+|/tmp/\w+", "MODEL", " ".join(text.split()))[:300]


def dryfit_profile(folder: Path, model: Any) -> Any:
    """Profile the model with its default inputs, but smaller where that is free and a real run would be slow."""
    accepted = " ".join(inspect.signature(model.forward).parameters)
    has_media = re.search("pixel_values|patches|input_features|input_values", accepted)
    has_own_text = "input_ids" in accepted and (not has_media or "input_ids" not in accepted.split())
    options: dict[str, Any] = {"seq": TOKENS} if has_own_text else {}
    if re.search("input_features|input_values", accepted) and not hasattr(model.config, "time_stride"):
        options["audio"] = 2
    if has_media and hasattr(getattr(model.config, "vision_config", model.config), "spatial_merge_size"):
        options["image"] = 224
    with suppress(dryfit.DryfitError):
        return dryfit.profile(folder, no_cache=True, **options)
    return dryfit.profile(folder, no_cache=True)


def inputs_like_dryfits(folder: Path, workload: Any) -> dict[str, Any]:
    """Return real inputs of the shapes that dryfit traced, since FLOPs can be compared only on those."""

    def real(tensor: torch.Tensor) -> torch.Tensor:
        view = view_of(tensor)
        content = view.evaluate().clone() if view else torch.rand(tensor.shape)
        return content.float() if content.is_floating_point() else content

    example = load_source(find_model(folder), workload.image).example(workload)
    example.replace_tensors(real)
    return example.kwargs


def compare(folder: Path, model: Any) -> Row:
    """Return the outcome for a model that is saved in this folder."""
    parameters = list(model.parameters())
    sizes = sum(each.numel() for each in parameters), sum(each.nbytes for each in parameters)
    model.float()  # FLOPs do not depend on the dtype, and most CPUs are slow in bf16
    try:
        profile = dryfit_profile(folder, model)
    except Exception as error:
        row = {"outcome": "refused" if isinstance(error, dryfit.DryfitError) else "crashes", "cause": brief(error)}
    else:
        try:
            inputs = inputs_like_dryfits(folder, profile.workload)
            if any("use_cache=False" in note for note in profile.assumptions):
                inputs["use_cache"] = False
            flops = forward_flops(model, inputs)
        except Exception as error:
            row = {"outcome": "differs", "cause": f"dryfit answers where the real run raises {brief(error)}"}
        else:
            notes = (*profile.warnings, *profile.assumptions)
            left_out = next((note[:300] for note in notes if re.match("The input (has no|is text alone)", note)), "")
            return figures(profile, (*sizes, flops)) | {"inputs": " ".join(inputs), "left_out": left_out}
    for inputs in reference_inputs(model):
        try:
            return row | {"real_forward_flops": forward_flops(model, inputs), "inputs": " ".join(inputs)}
        except Exception:
            continue
    return row | {"outcome": "does not run"}


def figures(profile: Any, real: tuple[int, ...]) -> Row:
    row: Row = {}
    wrong = []
    for figure, expected, tolerance in zip(FIGURES, real, (0, 0, FLOP_TOLERANCE), strict=True):
        row |= {figure: getattr(profile, figure), f"real_{figure}": expected}
        if abs(row[figure] - expected) > tolerance * expected:
            wrong.append(figure)
    return row | {"outcome": "differs" if wrong else "agrees", "cause": " ".join(wrong)}


def check(model_type: str, class_name: str, best: Row) -> None:
    """Fill in `best` from the smallest config that runs for real, or else with why none does."""
    for attempt, (size, settings) in enumerate(tiny_settings(model_type)):
        if attempt > 1 and best.get("left_out"):  # its towers did not run at their own width either
            return
        for dtype in ("bfloat16", "float32"):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    model = saved_and_loaded(model_type, class_name, settings, dtype, Path(folder))
                except Exception as error:
                    if best["outcome"] == "does not build":
                        best["cause"] = best["cause"] or brief(error)
                    break
                row = compare(Path(folder), model)
            if dtype == "bfloat16" and re.search("Error: .*(bfloat16|dtype|scalar type)", row["cause"], re.I):
                continue  # some models run in fp32 alone
            is_as_before = error_in(row) == error_in(best) != ""  # in which case shrinking was not the cause
            if standing(row) > standing(best):
                best |= dict.fromkeys(COLUMNS[2:], "") | row | {"size": size, "dtype": dtype}
            if is_as_before or all(standing(row)):
                return
            break


def error_in(row: Row) -> str:
    return (row["cause"] or row.get("left_out", "")).partition("Error: ")[2]


def standing(row: Row) -> tuple[bool, ...]:
    """Rank a config by how much of the model runs for real. Whether the figures agree plays no part."""
    is_compared = bool(row.get("real_params"))
    is_whole = is_compared and not row.get("left_out")
    return row["outcome"] != "does not build", row["outcome"] in RUNS_FOR_REAL, is_compared, is_whole


def row_for(model_type: str, class_name: str) -> Row:
    def stop(*_: Any) -> None:
        raise TooSlow(f"over {MAX_CPU_SECONDS} s")

    row = {"model_type": model_type, "class": class_name, "outcome": "does not build", "cause": ""}
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        check(model_type, class_name, row)
    except TooSlow as error:
        is_in_dryfit = any(frame.name == "dryfit_profile" for frame in traceback.extract_tb(error.__traceback__))
        if row["outcome"] not in RUNS_FOR_REAL:
            row |= {"outcome": "crashes" if is_in_dryfit else "does not run", "cause": brief(error)}
    except Exception as error:  # there is no default config
        row["cause"] = brief(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return row


def saved_rows() -> dict[str, Row]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {row["model_type"]: row for row in csv.DictReader(lines)}


def save(row: Row) -> None:
    rows = saved_rows() | {row["model_type"]: row}
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=(), help="repeat the rows with these outcomes")
    parser.add_argument("--only", help="repeat the model types that this pattern matches in full, and run no others")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for model_type, class_name in model_classes().items():
        earlier = saved_rows().get(model_type)
        is_due = earlier is None or earlier["outcome"] in options.again
        if re.fullmatch(options.only, model_type) if options.only else is_due:
            started = time.process_time()
            save(row := row_for(model_type, class_name))
            print(
                model_type,
                row["outcome"],
                f"{time.process_time() - started:.0f} s",
                row["cause"],
                sep=" | ",
                flush=True,
            )
            gc.collect()
            gc.freeze()  # or each collection would walk all the libraries that are imported by now
    counts = Counter(row["outcome"] for row in saved_rows().values())
    running = sum(counts[outcome] for outcome in RUNS_FOR_REAL)
    print(", ".join(f"{outcome}: {counts[outcome]}" for outcome in OUTCOMES))
    print(f"{counts['agrees']} of the {running} that run for real agree: {counts['agrees'] / running:.1%}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
