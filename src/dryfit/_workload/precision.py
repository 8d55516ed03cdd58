"""The precisions that --precision names, and the dtypes that each one stands for."""

from typing import Literal, NamedTuple

Precision = Literal["fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16", "mixed-fp16", "mixed-bf16"]


class Dtypes(NamedTuple):
    """The dtype of each role in a step, by torch's names."""

    parameter: str  # of the weights that forward reads
    compute: str  # of matrix products
    reduction: str  # of the gradients that GPUs exchange
    master: str  # of the weights that the optimizer updates, and of its state
    allows_tf32: bool = False  # in fp32 matrix products; torch allows it in convolutions anyway
    autocasts: bool = False

    @property
    def has_master_copy(self) -> bool:
        return self.master != self.parameter

    @property
    def scales_loss(self) -> bool:
        """Whether a GradScaler runs, as it must where fp16 gradients update wider weights."""
        return self.compute == "float16" and self.master != "float16"

    def gathered(self) -> "Dtypes":
        """Return the dtypes under FSDP, which gathers weights and reduces gradients in the compute dtype."""
        return self._replace(parameter=self.compute, reduction=self.compute)


DTYPES: dict[Precision, Dtypes] = {
    "fp32": Dtypes("float32", "float32", "float32", "float32"),
    "tf32": Dtypes("float32", "float32", "float32", "float32", allows_tf32=True),
    "amp-fp16": Dtypes("float32", "float16", "float32", "float32", autocasts=True),
    "amp-bf16": Dtypes("float32", "bfloat16", "float32", "float32", autocasts=True),
    "fp16": Dtypes("float16", "float16", "float16", "float16"),
    "bf16": Dtypes("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    "mixed-fp16": Dtypes("float16", "float16", "float16", "float32"),
    "mixed-bf16": Dtypes("bfloat16", "bfloat16", "bfloat16", "float32"),
}


def uniform_precision(dtype: str) -> Precision:
    """Return the precision that uses this dtype in every role. Any dtype that has none counts as fp32."""
    uniform = Dtypes(dtype, dtype, dtype, dtype)
    return next((precision for precision, dtypes in DTYPES.items() if dtypes == uniform), "fp32")
