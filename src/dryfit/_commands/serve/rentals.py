"""The machines that hold so many replicas. A machine is paid for whole, and may hold several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dryfit._commands.serve.splits import NODE_GPUS
from dryfit._hardware.prices import Offer


class Rental(NamedTuple):
    """Machines of one kind, with room for so many replicas. `offer` is None for one's own, which have no price."""

    offer: Offer | None
    instances: int
    gpus: int
    room: int

    @property
    def usd_per_hour(self) -> float | None:
        if self.offer is None:
            return None
        return round(self.offer.usd_per_hour * self.instances, 6)  # so that equal prices are equal

    @property
    def cost(self) -> float:
        """What a search minimizes: dollars an hour, or else GPUs."""
        return self.usd_per_hour or self.gpus


def holds(offer: Offer, replica_gpus: int) -> bool:
    return offer.gpus >= replica_gpus or (offer.joins and replica_gpus % offer.gpus == 0)


class Rentals:
    """The ways to rent replicas of one size on one card. With no offer that holds one, the machines are one's own."""

    def __init__(self, offers: Sequence[Offer], replica_gpus: int) -> None:
        self._offers = [offer for offer in offers if holds(offer, replica_gpus)]
        self._replica_gpus = replica_gpus

    def cheapest(self, replicas: int) -> Rental:
        """Return the cheapest for so many replicas; of equals, that with the most room, and then fewest machines."""
        if not self._offers:
            gpus = replicas * self._replica_gpus
            return Rental(None, math.ceil(gpus / NODE_GPUS), gpus, replicas)
        rentals = (self._of(offer, replicas) for offer in self._offers)
        return min(rentals, key=lambda rental: (rental.cost, -rental.room, rental.instances))

    def best_value(self) -> Rental:
        """Return the smallest of those that cost least for each replica, once they are full."""
        rentals = [self._of(offer, 1) for offer in self._offers] or [self.cheapest(1)]
        return min(rentals, key=lambda rental: (round(rental.cost / rental.room, 6), rental.room))

    def _of(self, offer: Offer, replicas: int) -> Rental:
        if on_one := offer.gpus // self._replica_gpus:
            instances = math.ceil(replicas / on_one)
            return Rental(offer, instances, instances * offer.gpus, instances * on_one)
        instances = replicas * self._replica_gpus // offer.gpus
        return Rental(offer, instances, instances * offer.gpus, replicas)
