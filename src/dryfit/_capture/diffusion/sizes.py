"""The sizes of a sample, in pixels and in latents, from the flags, the configs and the pipeline's defaults."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._capture.config_settings import setting
from dryfit._capture.examples import parse_input
from dryfit._workload.workload import Workload

CLIP_TOKENS = 77
_USUAL_TOKENS = 256
_USUAL_SIDE, _USUAL_UNET_SIDE = 1024, 512
_USUAL_FRAMES = 17
_VIDEO_CLASS = re.compile("3D|Video|Motion|Temporal|I2V|SparseControl")
_PICTURE_CLASS = re.compile("Image(Edit|Transformer)")  # some take a picture as a video of one frame


class Compression(NamedTuple):
    """What a VAE makes of pixels: so many to a latent along each side and in time, and latents of so many channels."""

    side: int = 1
    frames: int = 1
    channels: int | None = None
    is_patched: bool = False  # the pipeline then folds each 2x2 patch into the channels


USUAL_COMPRESSION = Compression(8, 4)


def compression_of(vae: Any) -> Compression:
    attributes = SimpleNamespace(**vars(vae))  # asking the module would make diffusers warn of those in its config

    def stated(*names: str) -> Any:
        return setting(attributes, *names) or setting(vae.config, *names)

    levels = setting(vae.config, "block_out_channels", "encoder_block_out_channels", default=[None])
    return Compression(
        stated("spatial_compression_ratio", "scale_factor_spatial") or 2 ** (len(levels) - 1),
        stated("temporal_compression_ratio", "scale_factor_temporal") or 1,
        setting(vae.config, "latent_channels", "z_dim", "z_channels"),
        hasattr(vae, "bn"),
    )


def call_defaults(pipeline_class: Any) -> Mapping[str, Any]:
    """Return the numbers that a pipeline is called with unless its caller gives others."""
    parameters = inspect.signature(pipeline_class.__call__).parameters if pipeline_class else {}
    return {name: each.default for name, each in parameters.items() if isinstance(each.default, int | float)}


@dataclass(frozen=True)
class Sizes:
    """One sample. `frames` is None for a picture."""

    height: int
    width: int
    frames: int | None
    compression: Compression

    @property
    def latent_sides(self) -> tuple[int, int]:
        return self.height // self.compression.side, self.width // self.compression.side

    @property
    def latent_frames(self) -> int:
        return math.ceil((self.frames or 1) / self.compression.frames)

    @property
    def resolved(self) -> dict[str, Any]:
        return {"image": self.height if self.height == self.width else None}

    def described(self) -> str:
        picture = f"{self.height}x{self.width} pixels"
        if (self.frames or 1) == 1:
            return f"A sample is a picture of {picture}"
        return f"A sample is {self.frames} frames of {picture} (--input 3xFRAMESxHEIGHTxWIDTH gives another)"


def is_video_model(model: Any) -> bool:
    return bool(_VIDEO_CLASS.search(type(model).__name__))


def sizes_of(
    model: Any, workload: Workload, compression: Compression, defaults: Mapping[str, Any], *, is_video: bool
) -> Sizes:
    """Return the sample that the flags ask for. Without them it is the model's own, or else the pipeline's."""
    frames = None
    if is_video:
        frames = next((defaults[name] for name in ("num_frames", "frames", "video_length") if name in defaults), None)
        frames = frames or setting(model.config, "sample_frames", "num_frames", "video_length", default=_USUAL_FRAMES)
        frames = 1 if _PICTURE_CLASS.search(type(model).__name__) else frames
    if workload.input:
        return _given(workload, frames, compression)
    if workload.image:
        return Sizes(workload.image, workload.image, frames, compression)
    own = setting(model.config, "sample_size")
    if setting(model.config, "sample_height"):
        own = model.config.sample_height, model.config.sample_width
    if "height" in defaults and "width" in defaults and (is_video or not own):
        return Sizes(defaults["height"], defaults["width"], frames, compression)
    if not own:
        side = _USUAL_UNET_SIDE if hasattr(model, "down_blocks") or compression.side == 1 else _USUAL_SIDE
        return Sizes(side, side, frames, compression)
    height, width = (own, own) if isinstance(own, int) else own
    return Sizes(height * compression.side, width * compression.side, frames, compression)


def _given(workload: Workload, frames: int | None, compression: Compression) -> Sizes:
    shape, _ = parse_input(workload.input[0])
    if len(workload.input) > 1 or len(shape) != (3 if frames is None else 4) or workload.image not in (None, shape[-1]):
        form = "3xHEIGHTxWIDTH" if frames is None else "3xFRAMESxHEIGHTxWIDTH"
        raise WorkloadError(f"For {workload.model}, --input is one sample in pixels. Give {form} once, or --image.")
    return Sizes(shape[-2], shape[-1], frames and shape[1], compression)


def prompt_tokens(denoiser: Any, workload: Workload, defaults: Mapping[str, Any]) -> int:
    """Return the length that prompts are padded to."""
    own = setting(denoiser.config, "max_text_seq_length", "text_len")
    usual = CLIP_TOKENS if hasattr(denoiser, "down_blocks") else _USUAL_TOKENS
    return int(workload.seq or own or defaults.get("max_sequence_length") or usual)
