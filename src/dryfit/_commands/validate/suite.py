"""The fixed suite of checks, and the sizes that each can run at."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dryfit._commands.validate.models import bert, llama, mixtral, mobilenet, resnet, vit
from dryfit._hardware.gpus import Gpu
from dryfit._models.model_spec import ModelSpec


class Size(NamedTuple):
    """A model with a batch and other workload options. With no model, the options are the script's arguments."""

    model: ModelSpec | None
    options: Mapping[str, Any]


class CheckSpec(NamedTuple):
    """The definition of a check. On a GPU it runs at one of `sizes`, which rise, mostly by doubling."""

    name: str
    options: Mapping[str, Any]
    sizes: tuple[Size, ...]
    cpu_size: Size | None
    libraries: tuple[str, ...] = ()
    ranks: int = 1
    fills_card: bool = False
    compares_capacity: bool = False  # which differs only with the libraries that a check starts

    def sizes_on(self, gpu: Gpu) -> list[Size]:
        """Return the sizes with all their options, in a precision that the device has."""
        sizes = self.sizes if gpu.device == "cuda" or self.cpu_size is None else (self.cpu_size,)
        options = dict(self.options)
        if gpu.device != "cuda":
            options["precision"] = "fp32"
        elif "bf16" in options["precision"] and not gpu.bf16_tflops:
            options["precision"] = "amp-fp16" if options.get("mode", "train") == "train" else "fp16"
        return [Size(size.model, {**options, **size.options}) for size in sizes]


def predicts_time(gpu: Gpu, size: Size) -> bool:
    """Return whether dryfit has a time for this size. Off CUDA, a calibration holds for one process in fp32."""
    return gpu.device == "cuda" or (size.options["precision"] == "fp32" and "gpus" not in size.options)


def _doubling(model: ModelSpec | None, first: int, last: int, **options: Any) -> tuple[Size, ...]:
    batches = (2**power for power in range(first.bit_length() - 1, last.bit_length()))
    return tuple(Size(model, {"batch": batch, **options}) for batch in batches)


def _on_cpu(model: ModelSpec | None, batch: int, **options: Any) -> Size:
    return Size(model, {"batch": batch, **options})


# Few wide blocks have the kernels of a large model, and take only seconds to build.
_SMALL, _WIDE, _TINY = llama(768, 6, 32000), llama(2048, 4, 32000), llama(128, 4, 2048)
_DECODERS = _doubling(_SMALL, 1, 4, seq=1024) + _doubling(_WIDE, 4, 32, seq=1024)
# On a CPU the models are narrow, so that activations and not the optimizer decide the peak.
_TINY_DECODER = _on_cpu(_TINY, 8, seq=128)
_MIXED = {"precision": "amp-bf16"}

SUITE = (
    CheckSpec("decoder", {"precision": "fp32"}, _DECODERS[:-2], _TINY_DECODER, compares_capacity=True),
    CheckSpec(
        "cnn",
        {"precision": "fp32", "optimizer": "sgd-momentum"},
        _doubling(resnet(64, [3, 4, 6, 3]), 4, 256, image=224),
        _on_cpu(resnet(32, [1, 1, 1, 1]), 8, image=112),
        compares_capacity=True,
    ),
    CheckSpec("vit", _MIXED, _doubling(vit(768, 12), 2, 256), _on_cpu(vit(192, 4), 4)),
    CheckSpec("mixed-precision", _MIXED, _DECODERS, _on_cpu(_TINY, 4, seq=128, **_MIXED)),
    CheckSpec("lora", {"precision": "bf16", "lora": 16}, _DECODERS, _TINY_DECODER, libraries=("peft",)),
    CheckSpec("checkpointing", {**_MIXED, "checkpointing": True}, _DECODERS, _TINY_DECODER),
    CheckSpec("chunked-loss", {**_MIXED, "chunked_loss": True}, _DECODERS, _on_cpu(llama(64, 1, 4096), 24, seq=128)),
    CheckSpec(
        "experts",
        {"precision": "bf16"},
        _doubling(mixtral(512, 4, 32000), 1, 4, seq=1024) + _doubling(mixtral(1024, 4, 32000), 4, 32, seq=1024),
        _on_cpu(mixtral(128, 2, 2048), 8, seq=128),
    ),
    CheckSpec(
        "generation",
        {"precision": "bf16", "mode": "generate"},
        _doubling(_SMALL, 1, 4, seq=512, new_tokens=32) + _doubling(_WIDE, 4, 64, seq=512, new_tokens=32),
        _on_cpu(llama(256, 4, 2048), 8, seq=128, new_tokens=8),
    ),
    CheckSpec(
        "inference",
        {"precision": "bf16", "mode": "infer"},
        _doubling(bert(768, 12, 30522), 1, 128, seq=512),
        _on_cpu(bert(256, 4, 4096), 8, seq=128),
    ),
    CheckSpec(
        "script",
        _MIXED,
        _doubling(None, 1, 32, width=768, layers=8, seq=1024, vocabulary=32768),
        _on_cpu(None, 4, width=256, layers=3, seq=128, vocabulary=2048),
    ),
    CheckSpec(
        "depthwise-cnn",
        {**_MIXED, "optimizer": "sgd-momentum", "channels_last": True},
        _doubling(mobilenet(), 4, 256, image=224),
        _on_cpu(mobilenet(), 4, image=96),
        libraries=("torchvision",),
    ),
    CheckSpec("full-card", _MIXED, (_DECODERS[0], _DECODERS[3]), None, fills_card=True),
    CheckSpec(
        "ddp", {**_MIXED, "gpus": 2, "parallel": "ddp"}, _DECODERS, _TINY_DECODER, ranks=2, compares_capacity=True
    ),
    CheckSpec("fsdp", {**_MIXED, "gpus": 2, "parallel": "fsdp"}, _DECODERS, _TINY_DECODER, ranks=2),
)
CHECKS = {spec.name: spec for spec in SUITE}
