"""Keeps the rows of `dryfit validate` on this machine, and rehearses its CUDA branch where there is no GPU.

python benchmarks/validation.py here [SAVED.json]
python benchmarks/validation.py rehearsal GPU [CHECK...]

A rehearsal gives the code that measures a check to `dryfit run`, on a card that is not there. That shows that the code
runs on "cuda", and that it runs the very step that was predicted. It says nothing of a real card.
"""

import csv
import sys
from functools import partial
from pathlib import Path

import dryfit
from dryfit._commands.validate.job import Claim
from dryfit._commands.validate.suite import CHECKS, SUITE
from dryfit._hardware.gpus import find_gpu
from dryfit._workload.workload import Workload

RESULTS = Path(__file__).with_name("results")


def write(name, rows):
    with (RESULTS / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def here(saved=None):
    result = dryfit.show(saved) if saved else dryfit.validate()
    machine = {"machine": result.machine.name, "threads": result.machine.threads}
    machine |= {name: result.machine.versions[name] for name in ("torch", "transformers")}
    figures = [check.model_dump(exclude={"risks_false_fit"}) for check in result.checks]
    rounded = [{key: round(x, 4) if isinstance(x, float) else x for key, x in row.items()} for row in figures]
    write(f"validation_{result.device}.csv", [row | machine for row in rounded])


def rehearsal(gpu_name, *names):
    """Replace the rows of these checks on this card, and keep the others."""
    from dryfit._commands.validate.sizing import sized

    with (RESULTS / "validation_rehearsal.csv").open() as file:
        rows = {(row["gpu"], row["check"]): row for row in csv.DictReader(file)}
    gpu = find_gpu(gpu_name)
    for spec in [CHECKS[name] for name in names] or SUITE:
        if spec.sizes[0].model is None:  # the script's prediction is a dry run already
            continue
        predicted = sized(spec, gpu, gpu.usable_bytes)
        argv = ["as-script", spec.name, predicted.model.name, predicted.workload.model_dump_json()]
        run = dryfit.run(__file__, argv, gpu=gpu.id, gpus=spec.ranks, torchrun=spec.ranks > 1, steps=100)
        ours, rehearsed = predicted.footprint.peak_allocated_bytes, run.peak_allocated_bytes
        row = {"gpu": gpu.id, "check": spec.name, "predicted_bytes": ours, "rehearsed_bytes": rehearsed}
        rows[gpu.id, spec.name] = row | {"error": round(ours / rehearsed - 1, 4) or 0.0}
        print(rows[gpu.id, spec.name], flush=True)
    write("validation_rehearsal.csv", list(rows.values()))


def as_script(name, model_name, workload_json):
    """Measure one check on cuda, as `validate` does."""
    import torch

    from dryfit._commands.validate.measuring import measure_model
    from dryfit._commands.validate.predicting import Predicted

    def statistics(device):
        peaks = {"current": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}
        return {kind: {"all": peaks} for kind in ("allocated_bytes", "reserved_bytes")}

    torch.cuda.memory_stats_as_nested_dict = statistics  # which a dry run does not answer
    for asked in ("device", "manual_seed", "mem_get_info"):  # a dry run answers the script, and not dryfit's own code
        setattr(torch.cuda, asked, partial(lambda answer, *args: answer(*args), getattr(torch.cuda, asked)))
    model = next(size.model for size in CHECKS[name].sizes if size.model.name == model_name)
    if CHECKS[name].ranks > 1:
        torch.distributed.init_process_group("nccl")
    claims = {"step_seconds": Claim(1, 1, 1)}
    predicted = Predicted(model, Workload.model_validate_json(workload_json), [], {}, None, 0, claims)
    stages = list(measure_model(predicted, torch.device("cuda", 0)))
    assert stages[-1].figures.keys() >= {"peak_reserved_bytes", "capacity_bytes", "step_seconds"}


if __name__ == "__main__":
    {"here": here, "rehearsal": rehearsal, "as-script": as_script}[sys.argv[1]](*sys.argv[2:])
