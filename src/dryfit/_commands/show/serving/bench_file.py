"""Parses a serving benchmark's saved runs: one JSON object, a list of them, or one on each line."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dryfit._base.errors import DryfitError, first_problem, summarize
from dryfit._commands.serve.launch.metadata import set_up_in
from dryfit._commands.show.serving.result import FIGURE_NAMES, ServeBench, ServedRun, of_run
from dryfit._report import units
from dryfit._results.base import basis_of
from dryfit._tables.json_file import without_repeats
from dryfit._tables.surrounding_text import json_start, without_fences
from dryfit._workload.workload import Workload

MAX_RUNS = 1000
_OWN_KEY = re.compile(r'"(output_throughput|total_output_tokens)"\s*:')
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)  # which takes Infinity, unlike `json_in`
_SPACE = re.compile(r"\s*")

Count = Annotated[int, Field(ge=0, le=10**15)]
Amount = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False)]


class _Saved(BaseModel):
    """The keys that are read. Releases differ in the optional ones, and `--percentile-metrics` picks the latencies."""

    model_config = ConfigDict(protected_namespaces=(), coerce_numbers_to_str=True, defer_build=True)

    duration: Amount
    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count
    output_throughput: Amount
    request_throughput: Amount
    request_rate: Annotated[float, Field(gt=0)] | Literal["trace"] | None = None  # vLLM writes "inf", SGLang Infinity
    max_concurrency: Count | None = None
    num_prompts: Count | None = None
    failed: Count | None = None
    model_id: str | None = None
    date: str | None = None
    mean_ttft_ms: Amount | None = None
    p99_ttft_ms: Amount | None = None
    mean_tpot_ms: Amount | None = None
    p99_tpot_ms: Amount | None = None
    burstiness: float | None = None
    ramp_up_strategy: str | None = None
    spec_decode_acceptance_length: float | None = None
    accept_length: float | None = None  # SGLang's name for it
    errors: list[str | None] = Field(default_factory=list)  # with --save-detailed
    server_info: dict[str, Any] | None = None  # SGLang's


def looks_like_serve_bench(text: str) -> bool:
    return _OWN_KEY.search(text) is not None


def parse_serve_bench(name: str, text: str) -> ServeBench:
    objects = list(_objects(name, without_fences(text)))
    runs, warnings = [], []
    for number, fields in enumerate(objects, 1):
        saved = _validated(f"Run {number} of {name}" if len(objects) > 1 else name, fields)
        runs.append(_run_of(number, saved, set_up_in(fields.items())))
        warnings += [of_run(runs[-1], len(objects), warning) for warning in _warnings(saved, runs[-1])]
    if not any(run.output_tokens_per_second for run in runs):
        raise DryfitError(
            f"No request in {name} was answered. Check that the server was up, and run the benchmark again."
        )
    return ServeBench(
        workload=Workload(model=name), runs=runs, warnings=warnings, basis=basis_of(measured=FIGURE_NAMES)
    )


def _objects(name: str, text: str) -> Iterator[Any]:
    position, count = json_start(text), 0
    while not count or text[position : position + 1] in ("{", "["):
        try:
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DryfitError(
                f"{name} is cut short, or is not valid JSON ({summarize(error)}). Save it again."
            ) from error
        values = value if isinstance(value, list) else [value]
        count += len(values) or 1
        if count > MAX_RUNS:
            raise DryfitError(f"{name} has over {MAX_RUNS:,} runs, which is the limit. Give a part of it.")
        yield from values
        position = _SPACE.match(text, end).end()  # type: ignore[union-attr]
    if looks_like_serve_bench(text[position:]):
        line = text.count("\n", 0, position) + 1
        raise DryfitError(f"{name} has text that is no JSON before a run, in line {line}. Remove that text.")


def _validated(label: str, fields: Any) -> _Saved:
    try:
        return _Saved.model_validate(fields)
    except ValidationError as error:
        raise DryfitError(
            f"{label} is no whole result of a serving benchmark ({first_problem(error)}). "
            "Give the file that `vllm bench serve --save-result` wrote."
        ) from error


def _run_of(number: int, saved: _Saved, set_up: dict[str, str]) -> ServedRun:
    answered, rate = max(saved.completed, 1), saved.request_rate
    failed = saved.failed or max((saved.num_prompts or len(saved.errors)) - saved.completed, 0)
    served_model = (saved.server_info or {}).get("model_path")
    return ServedRun(
        run=number,
        model=saved.model_id or (served_model if isinstance(served_model, str) else None),
        date=saved.date,
        concurrency=saved.max_concurrency or None,
        rate=rate if isinstance(rate, float) and math.isfinite(rate) else None,
        requests=saved.completed + failed,
        failed_requests=failed,
        seconds=saved.duration,
        seq=saved.total_input_tokens / answered,
        new_tokens=saved.total_output_tokens / answered,
        ttft_seconds=_seconds(saved.mean_ttft_ms),
        ttft_seconds_p99=_seconds(saved.p99_ttft_ms),
        tpot_seconds=_seconds(saved.mean_tpot_ms),
        tpot_seconds_p99=_seconds(saved.p99_tpot_ms),
        output_tokens_per_second=saved.output_throughput,
        requests_per_second=saved.request_throughput,
        set_up=set_up,
    )


def _seconds(milliseconds: float | None) -> float | None:
    """The benchmarks write 0 for what they could not measure, such as the later tokens of one-token answers."""
    return milliseconds / 1000 if milliseconds else None


def _warnings(saved: _Saved, run: ServedRun) -> Iterator[str]:
    if run.failed_requests:
        reasons = Counter(error.strip().splitlines()[-1][:120] for error in saved.errors if error and error.strip())
        why = f" ({reasons.most_common(1)[0][0]})" if reasons else ""
        yield f"{run.failed_requests:,} of {units.plural(run.requests, 'request')} failed{why}, and are left out"
    is_poisson = not (
        saved.ramp_up_strategy or saved.request_rate == "trace" or (run.rate and saved.burstiness not in (None, 1))
    )
    if not is_poisson:
        yield "The arrivals were bursty, ramped or replayed, and a prediction is of steady Poisson arrivals"
    if saved.spec_decode_acceptance_length or saved.accept_length:
        yield "The server decoded speculatively, which a prediction leaves out"
