"""One rank of one check: sizes it, predicts it, and runs it for real."""

import gc
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from dryfit._base.errors import summarize
from dryfit._commands.validate.job import Finding, Site, rank_label
from dryfit._commands.validate.measuring import measure_model, measure_script
from dryfit._commands.validate.predicting import Predicted
from dryfit._commands.validate.sizing import sized
from dryfit._commands.validate.suite import CheckSpec
from dryfit._report import units
from dryfit._runtime import devices

_GROUP_TIMEOUT = timedelta(minutes=5)  # the runner ends a rank that hangs long before
_LOST_ROOM_BYTES = 64 * 2**20


def run_check(folder: Path, spec: CheckSpec, rank: int) -> None:
    """Save the finding after each stage. A failure ends the process with status 1, which stops the other ranks."""
    site, finding = Site.load(folder), Finding()
    try:
        _run(folder, site, spec, rank, finding)
    except Exception as error:
        traceback.print_exc()
        finding.status = "out of memory" if finding.claims and devices.is_out_of_memory(error) else "failed"
        finding.reason = summarize(error)
    finding.save(folder, rank_label(spec.name, rank))
    if finding.status in ("out of memory", "failed"):
        sys.exit(1)


def _run(folder: Path, site: Site, spec: CheckSpec, rank: int, finding: Finding) -> None:
    free_bytes = min(site.free_bytes[: spec.ranks])
    predicted = sized(spec, site.gpu, free_bytes // (spec.ranks if site.shares_host_memory else 1))
    if predicted is None:
        finding.status = "skipped"
        finding.reason = f"Its smallest size is too large for the {units.size(free_bytes)} that is free"
        return
    _note_prediction(finding, predicted)

    def save() -> None:
        finding.save(folder, rank_label(spec.name, rank))

    save()
    device = torch.device(site.devices[rank])
    gc.collect()  # the traces, which a collection would otherwise walk during a timed step
    gc.freeze()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        finding.lost_room = torch.cuda.mem_get_info(device)[0] < site.free_bytes[rank] - _LOST_ROOM_BYTES
    if spec.ranks > 1:
        _join_group(folder / f"store-{spec.name}", device, rank, spec.ranks)
    for stage in (measure_script if predicted.model is None else measure_model)(predicted, device):
        finding.measured |= stage.figures
        finding.seconds = stage.seconds
        save()
    if spec.ranks > 1:
        dist.barrier()  # or a rank would lose its peer in the last collective
    finding.status = "done"


def _note_prediction(finding: Finding, predicted: Predicted) -> None:
    finding.model = "train_script.py" if predicted.model is None else predicted.model.name
    finding.flags, finding.compute_dtype = predicted.flags, predicted.workload.compute_dtype
    finding.claims, finding.predicted_seconds_by_kind = predicted.claims, predicted.seconds_by_kind
    finding.predicted_peak_bytes = predicted.footprint.peak_reserved_bytes


def _join_group(store: Path, device: torch.device, rank: int, ranks: int) -> None:
    # Both ranks are on this machine, whose own name may not resolve when it is offline.
    for library in ("GLOO", "NCCL"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    is_cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        init_method=store.as_uri(),
        timeout=_GROUP_TIMEOUT,
        world_size=ranks,
        rank=rank,
        device_id=device if is_cuda else None,
    )
