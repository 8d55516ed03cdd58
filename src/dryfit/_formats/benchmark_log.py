"""The log format of the uni-skip benchmark: a command, its set-up time, and a line for each phase."""

import shlex
from itertools import groupby

from dryfit._record.bench_result import Bench

_HEADINGS = {"forward": "Forward", "forward+backward": "Forward + Backward", "step": "Forward + Backward + Step"}


def benchmark_log(bench: Bench) -> str:
    """A line's seconds are its count of timings times their median, so that its rates are the result's."""
    model = " ".join(bench.workload.model.split())
    topic = "Embedding and GRU" if bench.runs[0].null_fraction is not None else model
    lines = [f"{topic} benchmark (on {'CPU' if bench.machine.device == 'cpu' else 'GPU'})"]
    for _, group in groupby((run for run in bench.runs if run.median_seconds), lambda run: run.set_up):
        first, *_ = runs = list(group)
        flags = ["--variant", first.variant, "--batch", str(first.batch), "--precision", first.precision]
        if first.null_fraction:
            lines.append(f"With {first.variant} and {first.null_fraction:.0%} of the sequence is null")
            flags += ["--null-fraction", f"{first.null_fraction:g}"]
        setup_seconds = first.build_seconds + sum(run.first_pass_seconds for run in runs)
        lines += [f"$ {shlex.join(['dryfit', 'bench', model, *flags])}", "Setup : compile + forward/backward x 1"]
        lines.append(f"--- {setup_seconds} seconds ---")
        for run in runs:
            samples, seconds = run.samples * len(run.seconds), (run.median_seconds or 0) * len(run.seconds)
            rates = f"{run.samples_per_second} samples/s, {run.microseconds_per_sample} microsec/samples"
            lines += [f"{_HEADINGS[run.phase]}:", f"--- {samples} samples in {seconds} seconds ({rates}) ---"]
    return "\n".join(lines) + "\n"
