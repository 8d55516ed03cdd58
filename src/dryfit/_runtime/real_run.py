"""The options that a real run honours. It imports no torch, so that a bad flag is reported at once."""

from dryfit._models.model_spec import ModelSpec
from dryfit._models.quantization_files import stated_quantization
from dryfit._workload.consumer import FIRST_RELEASE_OPTIONS, MEDIA_OPTIONS, Consumer

REAL_RUN = Consumer(
    "A real run",
    honours=MEDIA_OPTIONS | FIRST_RELEASE_OPTIONS - {"quant"},
    only_values={
        "optimizer": ("adamw", "adamw-fused", "adam", "adafactor", "sgd", "sgd-momentum", "none"),
        "precision": ("fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16"),
    },
    why_not="dryfit can predict it, but has no kernels to run it",
)


def unquantized_run_warnings(spec: ModelSpec) -> list[str]:
    """Warn that a real run builds a quantized checkpoint's model from its config, at full size."""
    if spec.kind == "config" and stated_quantization(spec.content):
        return [f"{spec.name} is quantized, but what is measured runs unquantized, on random weights"]
    return []
