"""The machines that can really be rented for a job."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from dryfit._base.errors import WorkloadError, suggest
from dryfit._commands.plan.job import Job
from dryfit._hardware.gpus import GIB, Gpu
from dryfit._hardware.prices import Offer
from dryfit._workload.consumer import PIPELINE_OPTIONS
from dryfit._workload.mesh import mesh_of
from dryfit._workload.request import names_gpu_count

Vendor = Literal["nvidia", "amd"]
_USUAL_NODE_GPUS = 8
_MOST_MACHINES = 128
UNKNOWN_NETWORK_GBITS = 10.0  # plain Ethernet, so that an unknown network is never flattered


class Machine(NamedTuple):
    """So many GPUs of one kind, in one node or several. `offer` is None for one's own machine, which has no price."""

    gpu: Gpu
    gpus: int
    gpus_per_node: int
    offer: Offer | None
    network_gbits: float | None = None

    @property
    def instances(self) -> int:
        return math.ceil(self.gpus / self.gpus_per_node)

    @property
    def is_rented_whole(self) -> bool:
        return self.offer is not None and _makes_up(self.offer, self.gpus)

    @property
    def usd_per_hour(self) -> float | None:
        return self.offer.usd_per_hour * self.gpus / self.offer.gpus if self.offer else None


def offers_by_card(
    offers: Sequence[Offer],
    gpus: Mapping[str, Gpu],
    card: str | None,
    provider: str | Sequence[str] | None,
    vendor: Vendor | None,
) -> dict[str, list[Offer]]:
    """Return the offers that the user allows. A card that was named is listed even with none, as one's own."""
    names = [name.strip().lower() for name in (provider.split(",") if isinstance(provider, str) else provider or ())]
    known = sorted({offer.provider.lower() for offer in offers})
    if unknown := next((name for name in names if name not in known), None):
        raise WorkloadError(f"There are no prices from {unknown!r}.{suggest(unknown, known)} Use {', '.join(known)}.")
    if card and vendor not in (None, gpus[card].vendor):
        raise WorkloadError(f"--gpu {card} is not made by --vendor {vendor}. Drop one of them.")
    by_card: dict[str, list[Offer]] = {card: []} if card else {}
    for offer in offers:
        is_wanted = card in (None, offer.gpu) and vendor in (None, gpus[offer.gpu].vendor)
        if is_wanted and (offer.provider.lower() in names or not names):
            by_card.setdefault(offer.gpu, []).append(offer)
    if card and names and not by_card[card]:
        raise WorkloadError(f"{card} has no known price there. Give one with --prices FILE.")
    if not by_card:
        raise WorkloadError(f"No offer is of a card by {vendor}. Drop --vendor or --provider, or give --prices FILE.")
    return by_card


def machines_of(job: Job, gpu: Gpu, offers: Sequence[Offer]) -> list[Machine]:
    """Return the cheapest instance of each size, and clusters of 2, 4, 8... machines from the offers that join."""
    if "gpus_per_node" in job.pinned:  # an instance is never divided, and only those of that size are joined
        size = job.workload.gpus_per_node
        offers = [o if o.gpus == size else o.model_copy(update={"joins": False}) for o in offers if o.gpus <= size]
    if "gpus" in job.pinned or names_gpu_count(job.workload.parallel) or not offers:
        return _machines_of_one_count(job, gpu, offers, mesh_of(job.workload).gpus)
    options = [
        (size, offer) for size in sorted({o.gpus for o in offers}) for offer in _worth_renting(job, offers, size)
    ]
    for offer in _worth_joining(offers):
        options += ((offer.gpus * 2**power, offer) for power in range(1, _MOST_MACHINES.bit_length()))
    least = 2 if "parallel" in job.pinned and not mesh_of(job.workload).sharding else 1
    return [_rented(job, gpu, count, offer) for count, offer in options if least <= count <= job.max_gpus]


def why_no_more(offers: Sequence[Offer], gpus: int, max_gpus: int) -> str:
    """Return why no more than so many of a card were tried."""
    if 2 * gpus > max_gpus:
        return "the most that were tried"
    if any(offer.gpus > gpus or offer.joins for offer in offers):
        return "and more do not suit the job's batch or flags"
    return "and no larger instance is listed, nor machines that join"


def _makes_up(offer: Offer, gpus: int) -> bool:
    return gpus == offer.gpus or (offer.joins and gpus % offer.gpus == 0)


def lacks_host_memory(offer: Offer, needed_bytes: int) -> bool:
    return offer.host_gib is not None and offer.host_gib * GIB < needed_bytes


def _worth_renting(job: Job, offers: Sequence[Offer], gpus: int) -> list[Offer]:
    """Return the cheapest instance of one size, the cheapest with enough host memory, and the one with most."""
    ordered = sorted((offer for offer in offers if offer.gpus == gpus), key=lambda offer: offer.usd_per_hour)
    needed_bytes = job.host_bytes_of(job.workload.without(PIPELINE_OPTIONS).replace(gpus=gpus, parallel="fsdp"))
    roomy = [offer for offer in ordered if not lacks_host_memory(offer, needed_bytes)]
    may_offload = job.workload.offload or (job.workload.trainer != "plain" and "offload" not in job.pinned)
    roomiest = sorted(ordered, key=lambda offer: -(offer.host_gib or 0)) if may_offload else []
    return list(dict.fromkeys(ordered[:1] + roomy[:1] + roomiest[:1]))


def _worth_joining(offers: Sequence[Offer]) -> list[Offer]:
    """Return the largest instances that join, less any for which another is as cheap and has as fast a network."""
    joining = [offer for offer in offers if offer.joins]
    size = max((offer.gpus for offer in joining), default=0)
    kept: list[Offer] = []
    for offer in sorted(joining, key=lambda offer: (offer.usd_per_hour, -_network_gbits(offer))):
        if offer.gpus == size and (not kept or _network_gbits(offer) > _network_gbits(kept[-1])):
            kept.append(offer)
    return kept


def _network_gbits(offer: Offer) -> float:
    return offer.network_gbits or UNKNOWN_NETWORK_GBITS


def _rented(job: Job, gpu: Gpu, count: int, offer: Offer) -> Machine:
    asked, is_cluster = job.workload, count > offer.gpus
    per_node = offer.gpus if is_cluster else max(offer.gpus, _USUAL_NODE_GPUS)
    if "gpus_per_node" in job.pinned:
        per_node = asked.gpus_per_node
    return Machine(gpu, count, per_node, offer, asked.network or (_network_gbits(offer) if is_cluster else None))


def _machines_of_one_count(job: Job, gpu: Gpu, offers: Sequence[Offer], count: int) -> list[Machine]:
    rented = _worth_renting(job, offers, count) or _worth_joining(
        [offer for offer in offers if _makes_up(offer, count)]
    )
    if rented or "gpu" not in job.pinned:
        return [_rented(job, gpu, count, offer) for offer in rented]
    # A machine that one has already is priced by the GPU, as the nearest instance would be. A cluster has no like.
    asked = job.workload
    nearest = min(offers, key=lambda offer: (abs(offer.gpus - count), offer.usd_per_hour), default=None)
    if count > asked.gpus_per_node:
        nearest = None
    return [Machine(gpu, count, asked.gpus_per_node, nearest, asked.network)]
