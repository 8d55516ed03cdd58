"""The machine that SkyPilot rents with GPUs at GCP, which prices the two apart.

The rules are those of `sky/catalog/gcp_catalog.py` in SkyPilot 0.14.1.
"""

import re

_GIB_PER_VCPU = 4

# Newer GPUs come only in their own machine types.
_FIXED_HOSTS = {
    "A100": {**{count: f"a2-highgpu-{count}g" for count in (1, 2, 4, 8)}, 16: "a2-megagpu-16g"},
    "A100-80GB": {count: f"a2-ultragpu-{count}g" for count in (1, 2, 4, 8)},
    "L4": {1: "g2-standard-4", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"},
    "H100": {count: f"a3-highgpu-{count}g" for count in (1, 2, 4, 8)},
    "H100-MEGA": {8: "a3-megagpu-8g"},
    "H200": {8: "a3-ultragpu-8g"},
    "B200": {8: "a4-highgpu-8g"},
    "RTXPRO6000": {count: f"g4-standard-{48 * count}" for count in (1, 2, 4, 8)},
}
_T4_VCPUS = {1: 4, 2: 8, 4: 48}


def can_host(instance: str, vcpus: float, host_gib: float, accelerator: str, gpus: int) -> bool:
    """Return whether SkyPilot would consider this machine type for the GPUs. It takes the cheapest such type."""
    if accelerator in _FIXED_HOSTS:
        return instance == _FIXED_HOSTS[accelerator].get(gpus)
    least_vcpus = _T4_VCPUS.get(gpus, 8 * gpus) if accelerator == "T4" else 8 * gpus
    is_large_enough = vcpus >= least_vcpus and host_gib >= _GIB_PER_VCPU * least_vcpus
    return is_large_enough and bool(re.match(r"n1-(standard|highmem|highcpu)", instance))
