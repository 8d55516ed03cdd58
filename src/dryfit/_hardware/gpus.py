"""The built-in table of GPUs, and lookup by name."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from dryfit._base.errors import WorkloadError, suggest
from dryfit._results.calibration import LOCAL, Calibration
from dryfit._results.corrections import Correction
from dryfit._workload.precision import DTYPES
from dryfit._workload.workload import Workload

GIB = 2**30
# GPUs in one family pick the same kernels. AMD's are traced as the A100's are.
KERNEL_FAMILIES = {"sm60": 60, "sm70": 70, "sm80": 80, "sm86": 86, "sm90": 90, "sm100": 100, "sm120": 120}
DEFAULT_GPU = "a100-sxm-80gb"

_Figure = Annotated[float, Field(gt=0, le=1e18)]  # as in any table that is read
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|amd|radeon|instinct|generation")


class Gpu(BaseModel):
    """One GPU's specification. The fields are explained at the top of data/gpus.toml."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    id: str
    name: str
    aliases: tuple[str, ...] = ()
    architecture: str = ""
    capability: PositiveInt | None = None
    memory_gib: _Figure
    usable_gib: _Figure | None = None
    bandwidth_gbs: _Figure
    sms: PositiveInt
    boost_mhz: _Figure
    l2_mib: _Figure
    watts: _Figure
    fp32_tflops: _Figure
    fp32_matrix_tflops: _Figure | None = None
    tf32_tflops: _Figure | None = None
    fp16_tflops: _Figure | None = None
    bf16_tflops: _Figure | None = None
    fp8_tflops: _Figure | None = None
    fp4_tflops: _Figure | None = None
    pcie_generation: PositiveInt = 4
    link_gbs: _Figure | None = None
    purchase_usd: _Figure | None = None
    caveat: str = ""
    checked_against: str | None = None
    device: Literal["cuda", "cpu", "mps"] = "cuda"  # these two are set only by `dryfit calibrate`
    calibration: Calibration | None = Field(default=None, exclude=True, repr=False)
    correction: Correction | None = None  # set only by `dryfit correct`

    @property
    def uncorrected(self) -> "Gpu":
        return self.model_copy(update={"correction": None}) if self.correction else self

    @property
    def correction_notes(self) -> list[str]:
        return [self.correction.note(self.name)] if self.correction else []

    @property
    def usable_bytes(self) -> int:
        return int((self.usable_gib or 0.98 * self.memory_gib) * GIB)

    @property
    def vendor(self) -> Literal["nvidia", "amd"]:
        return "amd" if self.capability is None else "nvidia"

    @property
    def kernel_family(self) -> str:
        capability = max(self.capability or 80, 60)
        return [family for family, first in KERNEL_FAMILIES.items() if first <= capability][-1]

    @property
    def lacking_formats(self) -> tuple[str, ...]:
        """The formats of checkpoints that transformers has no kernels for on this GPU."""
        has_kernels = {
            "fp8": bool(self.fp8_tflops),
            "fbgemm_fp8": bool(self.fp8_tflops) and (self.capability or 90) >= 90,
            "mxfp4": (self.capability or 90) >= 75,
        }
        return tuple(name for name, is_supported in has_kernels.items() if not is_supported)

    def check_supports(self, workload: Workload) -> None:
        if self.device != "cuda" and (workload.dtypes != DTYPES["fp32"] or workload.quant or workload.compile):
            raise WorkloadError(f"The {self.name} is calibrated for plain eager fp32 only. Use --precision fp32 alone.")
        if workload.compute_dtype == "bfloat16" and not self.bf16_tflops:
            instead = "amp-fp16" if workload.mode == "train" else "fp16"
            raise WorkloadError(f"The {self.name} has no bf16 units. Use --precision {instead}, or a newer GPU.")
        if workload.dtypes.allows_tf32 and not self.tf32_tflops:
            raise WorkloadError(f"The {self.name} has no tf32 units. Use --precision fp32, or a newer GPU.")
        if workload.fp8 and not self.fp8_tflops:
            raise WorkloadError(f"The {self.name} has no fp8 units. Pass --fp8 none, or use a newer GPU.")
        if workload.fp8 == "mxfp8" and (self.capability or 0) < 100:
            raise WorkloadError(f"The {self.name} has no mxfp8 units. Use --fp8 tensorwise, or a Blackwell GPU.")
        if workload.quant == "fp8" and not self.fp8_tflops:
            raise WorkloadError(f"The {self.name} has no fp8 units. Use --quant int8, or a newer GPU.")


@cache
def builtin_gpus() -> Mapping[str, Gpu]:
    table = tomllib.loads((files(__package__) / "data/gpus.toml").read_text(encoding="utf-8"))
    return {gpu_id: Gpu(id=gpu_id, **fields) for gpu_id, fields in table.items()}


def find_gpu(name: str, gpus: Mapping[str, Gpu] | None = None) -> Gpu:
    """Return the GPU with this id, alias or marketing name. A near miss raises, and is never substituted."""
    gpus = gpus or builtin_gpus()
    if name in gpus:
        return gpus[name]
    for gpu in reversed(list(gpus.values())):  # the user's GPUs come last, and win
        if spelling(name) in map(spelling, (gpu.id, gpu.name, *gpu.aliases)):
            return gpu
    if name.lower() == LOCAL:
        raise WorkloadError("This machine is not calibrated yet. Run `dryfit calibrate`.")
    nearest = suggest(re.sub(r"[\s_]+", "-", _BRAND_WORDS.sub("", name.lower()).strip()), gpus)
    raise WorkloadError(f"There is no GPU {name!r}.{nearest} `dryfit hardware` lists them all.")


@cache
def spelling(name: str) -> tuple[str, ...]:
    """Normalize a GPU's name, so that "A100-SXM4-80GB" equals "a100 80GB SXM"."""
    text = re.sub(r"(\d+)\s*gi?b\b", r" \1gb ", _BRAND_WORDS.sub("", name.lower()))
    text = re.sub(r"sxm[4-9]\b", "sxm", text)  # only the V100 came with two sockets
    variant = re.compile(r"\d+gb|sxm\d?|pcie")
    return (re.sub(r"rtx|gtx|[^a-z0-9]", "", variant.sub("", text)), *sorted(variant.findall(text)))
