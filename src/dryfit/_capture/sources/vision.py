"""Loads torchvision:NAME and timm:NAME."""

from typing import Any

import torch
from torch import nn

from dryfit._base.errors import ModelError, WorkloadError, suggest
from dryfit._capture.examples import DEFAULT_IMAGE_SIDE, filled, from_input_flags, needless_seq, unknown
from dryfit._capture.log import MAX_TRACE_OPS
from dryfit._capture.source import Building, Example, Source, import_extra
from dryfit._workload.workload import Workload

_VIDEO_FRAMES = 16
_DETECTION_SIDE = 800
_FLOW_SIDE = 512
_MIN_OPS_PER_DETECTED_IMAGE = 50  # to normalize, resize and pad it, and to place its anchors


def _refuse_length(workload: Workload) -> None:
    if workload.seq:
        raise needless_seq(workload, "takes images", "--image SIDE")


def _images(workload: Workload, leading: tuple[int, ...], own_size: tuple[int, ...]) -> Example:
    _refuse_length(workload)
    classes = filled((workload.micro_batch,), 0)
    if workload.input:
        return Example(from_input_flags(workload, torch.float32), classes=classes)
    size = (workload.image,) * 2 if workload.image else own_size
    resolved = {"image": size[0]} if size[0] == size[1] else {}
    return Example((unknown(workload.micro_batch, *leading, *size),), classes=classes, resolved=resolved)


def load_timm(name: str, image: int | None, building: Building) -> Source:
    timm = import_extra("timm", "vision")
    if not timm.is_model(name):
        raise ModelError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    with building():
        model = timm.create_model(name, pretrained=False)
        config = model.pretrained_cfg
        channels, *own_size = config.get("input_size", (3, DEFAULT_IMAGE_SIDE, DEFAULT_IMAGE_SIDE))
        if image and [image, image] != own_size and config.get("fixed_input_size"):
            model = timm.create_model(name, pretrained=False, img_size=image)
    return Source(model, lambda workload: _images(workload, (channels,), tuple(own_size)))


def load_torchvision(name: str, image: int | None, building: Building) -> Source:
    models = import_extra("torchvision", "vision").models
    if name.lower() not in models.list_models():
        raise ModelError(f"torchvision has no model {name!r}.{suggest(name, models.list_models())}")
    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    preset = models.get_model_weights(name).DEFAULT.transforms
    settings = getattr(preset, "keywords", {})
    options: dict[str, Any] = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
    if task == "vision_transformer":  # its position table is built for one size
        options["image_size"] = image or settings["crop_size"]
    with building():
        model = builder(weights=None, **options)

    if task == "detection":
        return Source(model, lambda workload: _detection(model, workload))
    if task == "optical_flow":
        return Source(model, _frame_pair)
    size = settings.get("crop_size") or settings.get("resize_size") or DEFAULT_IMAGE_SIDE
    own_size = tuple(size) if isinstance(size, tuple) else (size, size)
    return Source(model, lambda workload: _images(workload, (3, _VIDEO_FRAMES) if task == "video" else (3,), own_size))


def _frame_pair(workload: Workload) -> Example:
    example = _images(workload, (3,), (_FLOW_SIDE, _FLOW_SIDE))
    return Example((example.args[0], torch.empty_like(example.args[0])), resolved=example.resolved)


def _detection(model: nn.Module, workload: Workload) -> Example:
    _refuse_length(workload)
    if workload.micro_batch * _MIN_OPS_PER_DETECTED_IMAGE > MAX_TRACE_OPS:
        raise WorkloadError(
            f"{workload.model} loops over its images, so {workload.micro_batch:,} of them would pass the limit of "
            f"{MAX_TRACE_OPS:,} ops in a trace. Lower --batch."
        )
    side = workload.image or _DETECTION_SIDE
    images = [unknown(3, side, side) for _ in range(workload.micro_batch)]
    if workload.mode != "train":
        return Example((images,), resolved={"image": side})
    keypoint_head = getattr(getattr(model, "roi_heads", None), "keypoint_predictor", None)

    def target() -> dict[str, torch.Tensor]:
        box = [side / 4, side / 4, side * 3 / 4, side * 3 / 4]
        fields = {"boxes": filled((1, 4), box, torch.float32), "labels": filled((1,), 1)}
        fields["masks"] = filled((1, side, side), 1, torch.uint8)
        if keypoint_head is not None:
            fields["keypoints"] = filled((1, keypoint_head.out_channels, 3), [side / 2, side / 2, 1], torch.float32)
        return fields

    targets = [target() for _ in images]
    return Example((images, targets), resolved={"image": side}, assumptions=["Each image shows one object"])
