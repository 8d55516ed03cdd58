"""The options that a real run honours. It imports no torch, so that a bad flag is reported at once."""

from dryfit._workload.consumer import FIRST_RELEASE_OPTIONS, MEDIA_OPTIONS, Consumer

REAL_RUN = Consumer(
    "A real run",
    honours=MEDIA_OPTIONS | FIRST_RELEASE_OPTIONS - {"quant"},
    only_values={
        "optimizer": ("adamw", "adamw-fused", "adam", "sgd", "sgd-momentum", "none"),
        "precision": ("fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16"),
    },
    why_not="dryfit can predict it, but has no kernels to run it",
)
