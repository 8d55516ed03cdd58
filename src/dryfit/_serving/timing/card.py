"""A replica's card, with the factors that all of its kernels share."""

from typing import NamedTuple

from dryfit._estimate.timing.device import Device
from dryfit._serving.formats import WeightFormat
from dryfit._serving.replica import Replica
from dryfit._serving.timing.constants import Constants
from dryfit._serving.timing.kernels import compute_bits, is_expanded, reading_rates, streaming_bytes_per_second

_USUAL_MHZ = 2000
_USABLE_SHARE_WITH_ECC = 0.95  # error codes take a sixteenth of GDDR6


class Card(NamedTuple):
    device: Device
    constants: Constants
    memory_factor: float
    compute_factor: float
    latency_factor: float
    kernel_seconds: float  # of a kernel with next to no work, inside a graph
    byte_seconds: float  # of a kernel that only streams

    @classmethod
    def of(cls, replica: Replica, constants: Constants) -> "Card":
        gpu, device = replica.gpu, Device(replica.gpu)
        memory, compute, latency = (
            constants[f"amd_{name}_factor"] if gpu.vendor == "amd" else 1.0 for name in ("memory", "compute", "latency")
        )
        latency *= _USUAL_MHZ / gpu.boost_mhz  # a small kernel takes so many cycles
        streaming_rate = streaming_bytes_per_second(device) / memory
        if not device.has_hbm:
            # The kernel model slows all of a low-powered card's kernels, but one that only reads draws little power.
            has_ecc = (gpu.usable_gib or gpu.memory_gib) < _USABLE_SHARE_WITH_ECC * gpu.memory_gib
            streaming_rate = device.bytes_per_second * constants["ecc_gddr_share" if has_ecc else "gddr_share"]
            memory = reading_rates(device)[1] / streaming_rate
        kernel_seconds = latency * constants["kernel_seconds"]
        byte_seconds = constants["streaming_factor"] / streaming_rate
        return cls(device, constants, memory, compute, latency, kernel_seconds, byte_seconds)

    def reading_byte_seconds(self, factor: float) -> float:
        """Return the time for a byte of a long read, by a kernel that is so much slower than a plain product."""
        seconds = factor * self.memory_factor / reading_rates(self.device)[1]
        return max(seconds, 1 / self.device.bytes_per_second)

    def compute_factor_of(self, weights: WeightFormat) -> float:
        kind = "expanded" if is_expanded(weights) else {4: "four_bit", 8: "eight_bit"}.get(compute_bits(weights))
        return self.compute_factor * (self.constants[f"{kind}_compute_factor"] if kind else 1)
