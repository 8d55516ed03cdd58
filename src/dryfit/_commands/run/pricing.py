"""Prices a dry run on one kind of GPU."""

from collections.abc import Sequence

from dryfit._commands.run.estimate import ScriptEstimate
from dryfit._commands.run.result import OnGpu
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._ir.trace import KernelChoice


def runs_alike_on(choice: KernelChoice, gpu: Gpu) -> bool:
    """Return whether a recording stands for this GPU too. It does not if the script asked which one it had."""
    return gpu.kernel_family in choice.alike_on and choice.bandwidth_gbs in (None, gpu.bandwidth_gbs)


def cheapest_rental(offers: Sequence[Offer], gpu: Gpu, gpus: int) -> tuple[Offer, int] | None:
    """Return the cheapest way to rent this many GPUs: an offer, and how many of its machines."""
    ways = [(offer, -(-gpus // offer.gpus)) for offer in offers if offer.gpu == gpu.id]
    possible = [(offer, machines) for offer, machines in ways if machines == 1 or offer.joins]
    return min(possible, key=lambda way: way[0].usd_per_hour * way[1], default=None)


def on_gpu(estimate: ScriptEstimate, rental: tuple[Offer, int] | None) -> OnGpu:
    footprint, speed = estimate.footprint(), estimate.speed(estimate.steady)
    usd_per_hour = rental and rental[0].usd_per_hour * rental[1]
    return OnGpu(
        gpu=estimate.gpu.id,
        fits=footprint.fits,
        peak_reserved_bytes=footprint.peak_reserved_bytes,
        **speed.model_dump(include={"step_seconds", "step_seconds_low", "step_seconds_high"}),
        provider=rental and rental[0].provider,
        usd_per_hour=usd_per_hour,
        usd_per_thousand_steps=usd_per_hour and usd_per_hour * 1000 * speed.step_seconds / 3600,
    )
