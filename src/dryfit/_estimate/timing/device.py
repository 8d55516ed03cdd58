"""Derives the time model's rates and features from a GPU's specification."""

import math
from functools import lru_cache
from typing import NamedTuple

from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.features import CARD
from dryfit._hardware.gpus import Gpu
from dryfit._workload.workload import Workload

_HBM_CAPABILITIES = (None, 60, 70, 80, 90, 100, 103)
_HALVED_FLOPS_PER_CYCLE = 768  # of one SM: between the 512 of a GeForce and the 1,024 of its workstation twin


class Device(NamedTuple):
    """A GPU, with the settings that decide which of its units a kernel uses."""

    gpu: Gpu
    tf32_matmul: bool = False
    tf32_convolution: bool = True  # torch's default
    is_compiled: bool = False
    operands_cached: bool = False  # true of a kernel timed in a loop; in a model, weights come from memory
    sustained_slowdown: float = 1  # a factor on tensor-core kernels' times, which is not fitted

    @classmethod
    def running(cls, workload: Workload, gpu: Gpu) -> "Device":
        """Return the GPU with the settings of a workload."""
        slowdowns = hand_set.TRAINING_SLOWDOWN if workload.mode == "train" else hand_set.SUSTAINED_SLOWDOWN
        slowdown = 1 if gpu.calibration else slowdowns.get(gpu.capability, 1)  # a calibration has measured it already
        return cls(gpu, workload.dtypes.allows_tf32, is_compiled=workload.compile, sustained_slowdown=slowdown)

    @property
    def bytes_per_second(self) -> float:
        return self.gpu.bandwidth_gbs * 1e9

    @property
    def has_hbm(self) -> bool:
        return self.gpu.capability in _HBM_CAPABILITIES

    @property
    def sm_cycles_per_second(self) -> float:
        return self.gpu.sms * self.gpu.boost_mhz * 1e6

    @property
    def held_boost(self) -> float:
        """The clock that the GPU holds under load, as a multiple of its stated boost clock."""
        gpu = self.gpu
        is_geforce = _is_tensor_halved(gpu.capability, gpu.fp16_tflops, self.sm_cycles_per_second)
        return hand_set.GEFORCE_BOOST.get(gpu.capability or 0, 1) if is_geforce else 1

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
        """Return the share of `nbytes` that fits in the L2 cache beside other data."""
        return min(1.0, self.gpu.l2_mib * 2**20 * hand_set.USABLE_L2_SHARE / max(nbytes, 1))

    def features(self, rate: float, on_tensor_cores: bool) -> tuple[float, ...]:
        """Return the features that distinguish GPUs beyond their peak rates.

        They enter the model linearly, so that it extrapolates safely to GPUs that were never measured.
        """
        gpu = self.gpu
        rates = gpu.fp32_tflops, gpu.fp16_tflops, self.sm_cycles_per_second, self.bytes_per_second, rate
        return _card_features(gpu.capability, gpu.watts, gpu.boost_mhz, *rates, on_tensor_cores)


def _is_tensor_halved(capability: int | None, fp16_tflops: float | None, sm_cycles_per_second: float) -> bool:
    return (capability or 0) >= 75 and (fp16_tflops or 0) * 1e12 < _HALVED_FLOPS_PER_CYCLE * sm_cycles_per_second


@lru_cache(maxsize=1024)  # every launch asks, and these few numbers hash faster than a Gpu does
def _card_features(
    capability: int | None,
    watts: float,
    boost_mhz: float,
    fp32_tflops: float,
    fp16_tflops: float | None,
    sm_cycles_per_second: float,
    bytes_per_second: float,
    rate: float,
    on_tensor_cores: bool,
) -> tuple[float, ...]:
    watts_per_tflops, at_mhz = hand_set.FULL_POWER.get(capability or 0, (0, 1))
    needed_watts = watts_per_tflops * fp32_tflops * boost_mhz / at_mhz
    needed_watts *= 1 if on_tensor_cores else hand_set.PLAIN_POWER_SHARE.get(capability or 0, 1)
    power_deficit = min(math.log(max(needed_watts / watts, 1)), 1.0)
    flops_per_sm_cycle = rate / sm_cycles_per_second
    return CARD(
        power_deficit=power_deficit,
        power_deficit_squared=power_deficit**2,
        tensor_power_deficit_squared=power_deficit**2 if on_tensor_cores else 0.0,
        log_tensor_flops_per_sm_cycle=math.log(flops_per_sm_cycle / 1024) / 2 if on_tensor_cores else 0.0,
        log_bytes_per_sm_cycle=math.log(bytes_per_second / sm_cycles_per_second / 6),
        is_tensor_halved=on_tensor_cores and _is_tensor_halved(capability, fp16_tflops, sm_cycles_per_second),
        is_fp32_doubled=not on_tensor_cores and (capability or 0) >= 86,
        has_hbm=capability in _HBM_CAPABILITIES,
        is_amd=capability is None,
        is_before_volta=(capability or 80) < 70,
        is_tensor_before_ampere=on_tensor_cores and (capability or 80) < 80,
        is_tensor_from_hopper=on_tensor_cores and capability in (90, 100, 103),
        is_tensor=on_tensor_cores,
    )
