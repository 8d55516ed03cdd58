"""A replica's card, with the factors that all of its kernels share."""

from typing import NamedTuple

from dryfit._estimate.timing.device import Device
from dryfit._serving.formats import WeightFormat
from dryfit._serving.replica import Replica
from dryfit._serving.timing.constants import Constants
from dryfit._serving.timing.kernels import streaming_bytes_per_second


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
        device, is_amd = Device(replica.gpu), replica.gpu.vendor == "amd"
        memory, compute, latency = (
            constants[f"amd_{name}_factor"] if is_amd else 1.0 for name in ("memory", "compute", "latency")
        )
        kernel_seconds = latency * constants[f"{replica.engine.name}_kernel_seconds"]
        byte_seconds = memory * constants["streaming_factor"] / streaming_bytes_per_second(device)
        return cls(device, constants, memory, compute, latency, kernel_seconds, byte_seconds)

    def product_factors(self, weights: WeightFormat) -> tuple[float, float]:
        """Return the factors on a product's memory time and on its compute time."""
        memory = "expanded" if is_expanded(weights) else "product"
        compute = {4: "four_bit", 8: "eight_bit"}.get(compute_bits(weights), memory)
        return (
            self.memory_factor * self.constants[f"{memory}_memory_factor"],
            self.compute_factor * self.constants[f"{compute}_compute_factor"],
        )


def compute_bits(weights: WeightFormat) -> int:
    dtype = weights.compute_dtype
    return 4 if dtype.startswith("float4") else 8 if dtype.startswith(("float8", "int8")) else 16


def is_expanded(weights: WeightFormat) -> bool:
    """Return whether the kernel widens each weight to 16 bits before it multiplies, as Marlin does."""
    return weights.bits < 16 == compute_bits(weights)
