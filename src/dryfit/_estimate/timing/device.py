"""Derives the time model's rates and features from a GPU's specification."""

import math
from typing import NamedTuple

from dryfit._hardware.gpus import Gpu
from dryfit._workload.workload import Workload

# Watts for each fp32 TFLOP/s on the highest-powered GPU of each capability. One with less cannot hold its clock.
_FULL_POWER = {60: 26.2, 61: 22.0, 70: 19.1, 75: 18.6, 80: 20.5, 86: 9.8, 89: 5.45, 90: 10.5, 100: 13.4, 120: 5.5}
_FULL_POWER[103] = _FULL_POWER[100]  # the B300 has the B200's SMs
_HBM_CAPABILITIES = (None, 60, 70, 80, 90, 100, 103)


class Device(NamedTuple):
    """A GPU, with the settings that decide which of its units a kernel uses."""

    gpu: Gpu
    tf32_matmul: bool = False
    tf32_convolution: bool = True  # torch's default
    is_compiled: bool = False
    operands_cached: bool = False  # true of a kernel timed in a loop; in a model, weights come from memory

    @classmethod
    def running(cls, workload: Workload, gpu: Gpu) -> "Device":
        """Return the GPU with the settings of a workload."""
        return cls(gpu, tf32_matmul=workload.dtypes.allows_tf32, is_compiled=workload.compile)

    @property
    def bytes_per_second(self) -> float:
        return self.gpu.bandwidth_gbs * 1e9

    @property
    def sm_cycles_per_second(self) -> float:
        return self.gpu.sms * self.gpu.boost_mhz * 1e6

    def matrix_rate(self, dtype: str, *, allows_tf32: bool) -> tuple[float, bool]:
        """Return the peak FLOP/s for a dtype, and whether that rate is on tensor cores."""
        gpu, tflops = self.gpu, None
        if dtype in ("float16", "bfloat16"):
            tflops = (gpu.bf16_tflops if dtype == "bfloat16" else None) or gpu.fp16_tflops
        elif dtype.startswith(("float8", "int8")):
            tflops = gpu.fp8_tflops or (gpu.fp16_tflops and 2 * gpu.fp16_tflops)
        elif dtype.startswith("float4"):
            tflops = gpu.fp4_tflops or (gpu.fp8_tflops and 2 * gpu.fp8_tflops)
        elif dtype == "float32" and allows_tf32:
            tflops = gpu.tf32_tflops
        return (tflops or gpu.fp32_matrix_tflops or gpu.fp32_tflops) * 1e12, tflops is not None

    def cached_share(self, nbytes: float) -> float:
        """Return the share of `nbytes` that fits in half of the L2 cache. The other half is left for other data."""
        return min(1.0, self.gpu.l2_mib * 2**19 / max(nbytes, 1))

    def features(self, rate: float, on_tensor_cores: bool) -> tuple[float, ...]:
        """Return the features that distinguish GPUs beyond their peak rates.

        They enter the model linearly, so that it extrapolates safely to GPUs that were never measured.
        """
        gpu = self.gpu
        full_power = _FULL_POWER.get(gpu.capability or 0)
        power_deficit = min(max(math.log(full_power * gpu.fp32_tflops / gpu.watts), 0.0), 1.0) if full_power else 0.0
        return (
            power_deficit,
            power_deficit**2,
            power_deficit**2 if on_tensor_cores else 0.0,
            math.log(rate / self.sm_cycles_per_second / 1024) / 2 if on_tensor_cores else 0.0,
            math.log(self.bytes_per_second / self.sm_cycles_per_second / 6),
            float(gpu.capability in _HBM_CAPABILITIES),
            float(gpu.capability is None),
            float((gpu.capability or 80) < 70),
            float(on_tensor_cores and (gpu.capability or 80) < 80),
            float(on_tensor_cores and gpu.capability in (90, 100, 103)),
        )
