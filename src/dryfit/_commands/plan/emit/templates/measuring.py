"""Prints the measured memory and step time beside the plan's, after the first steps of any run."""

import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

GIB = 2**30


class Measuring(transformers.TrainerCallback):
    def __init__(self, predicted: dict[str, Any], steps: int) -> None:
        self.predicted, self.steps, self.clock = predicted, steps, []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda":  # the plan's steps start with nothing left over from loading
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.clock = [time.perf_counter()]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if len(self.clock) > self.steps:
            return
        has_gpu = args.device.type == "cuda"
        if has_gpu:
            torch.cuda.synchronize()
        self.clock.append(time.perf_counter())
        if len(self.clock) > self.steps or state.global_step == state.max_steps:
            peaks = accelerate.utils.gather_object([torch.cuda.max_memory_reserved() if has_gpu else 0])
            seconds = [end - start for start, end in itertools.pairwise(self.clock)]
            # The first step also compiles, tunes kernels and makes the optimizer's state.
            measured = {
                "peak_reserved_bytes": max(peaks) or None,
                "step_seconds": statistics.median(seconds[1:] or seconds),
                "device": torch.cuda.get_device_name() if has_gpu else None,
            }
            if state.is_world_process_zero:
                print(self.table(measured), flush=True)
                figures = json.dumps({"predicted": self.predicted, "measured": measured}, indent=2)
                Path(args.output_dir, "measured.json").write_text(figures + "\n")

    def table(self, measured: dict[str, Any]) -> str:
        predicted, peak = self.predicted, measured["peak_reserved_bytes"]
        seconds = (predicted["step_seconds"], measured["step_seconds"])
        rows = [
            ("", "Predicted", "Measured"),
            (
                "Peak reserved",
                f"{predicted['peak_reserved_bytes'] / GIB:.2f} GiB",
                f"{peak / GIB:.2f} GiB" if peak else "no GPU",
            ),
            ("Step time", *(f"{step:.3g} s" for step in seconds)),
        ]
        if steps := predicted["steps"]:
            hours = [steps * step / 3600 for step in seconds]
            rows.append((f"{steps:,} steps", *(f"{figure:.3g} h" for figure in hours)))
            if price := predicted["usd_per_hour"]:
                rows.append(("Their price", *(f"${figure * price:,.2f}" for figure in hours)))
        return "\n" + "\n".join(f"{name:<18}{left:>12}{right:>12}" for name, left, right in rows)
