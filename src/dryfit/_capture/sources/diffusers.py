"""Builds a diffusers model, or the models of a pipeline, from their configs. No code from a repository is run."""

import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

import torch
from torch import nn

from dryfit._base.errors import ModelError
from dryfit._capture.config_settings import context_length, setting
from dryfit._capture.diffusion.examples import model_example, pipeline_example
from dryfit._capture.diffusion.sizes import USUAL_COMPRESSION, Compression, call_defaults, compression_of
from dryfit._capture.diffusion.step import DENOISERS, DiffusionPipeline, denoising_loss
from dryfit._capture.diffusion.support import kept_in_fp32
from dryfit._capture.hub_kernels import no_kernel_downloads
from dryfit._capture.session import weightless
from dryfit._capture.source import Building, Example, Source, import_extra
from dryfit._ir.module_tree import FROZEN_PARTS_FACT
from dryfit._models.model_spec import ModelSpec
from dryfit._models.pipeline_folder import Component, PipelineFiles
from dryfit._workload.workload import MAX_SEQ, Workload

_PIXEL_CHANNELS = (1, 3, 6)  # grey, colour, and colour with its variance
_CLASS_ENDING = re.compile(r"(ControlNet|Transformer[123]D|[123]D)\w*")
# A family's first pipeline is named after its denoiser, except for these.
_PIPELINE_STEMS = {
    "SD3": "StableDiffusion3",
    "PixArt": "PixArtSigma",
    "LTXVideo": "LTX",
    "LTX2Video": "LTX2",
    "Cosmos": "CosmosTextToWorld",
    "Kandinsky5": "Kandinsky5T2V",
    "LuminaNextDiT": "Lumina",
}


def load_diffusers(spec: ModelSpec, building: Building, *, reads_weights: bool) -> Source:
    if reads_weights and isinstance(spec.content, PipelineFiles):
        raise ModelError(f"{spec.name} is a pipeline, whose weights are not loaded. Pass one model's folder.")
    with no_kernel_downloads():
        if isinstance(spec.content, PipelineFiles):
            source = _load_pipeline(spec.name, spec.content, building)
        else:
            source = _load_component(spec.name, spec.content, building, spec.checkpoint if reads_weights else None)
            source.example = _examples_of(source.model, spec.content.pipeline_name, spec.content.vae_config)
    source.loss, source.warnings = denoising_loss, [*spec.warnings, *source.warnings]
    return source


def describe_diffusers_model(source: Source) -> None:
    """Give a caller's own diffusers model its inputs and its loss. --input still gives its arguments one by one."""
    model, from_flags = source.model, source.example
    source.example = lambda workload: from_flags(workload) if workload.input else _examples_of(model)(workload)
    source.loss = source.loss or denoising_loss


def _examples_of(
    model: Any, pipeline_name: str | None = None, vae_config: Mapping[str, Any] | None = None
) -> Callable[[Workload], Example]:
    """Return the function that makes one model's inputs, at the sizes of the pipeline that it belongs to."""
    stem = _CLASS_ENDING.sub("", type(model).__name__)
    pipeline_class = _pipeline_class(pipeline_name or f"{_PIPELINE_STEMS.get(stem, stem)}Pipeline")
    compression = _compression(model, pipeline_class, vae_config)
    return partial(model_example, model, compression, call_defaults(pipeline_class))


def _pipeline_class(name: str) -> Any:
    with no_kernel_downloads():
        return getattr(import_extra("diffusers", "diffusion"), name, None)


def _compression(model: Any, pipeline_class: Any, vae_config: Mapping[str, Any] | None) -> Compression:
    """Return the compression of the VAE beside the model, or else of the one that its pipeline is declared to take."""
    if vae_config is not None:
        vae = Component("diffusers", vae_config.get("_class_name", ""), vae_config)
        return compression_of(_load_component("The VAE beside the model", vae, weightless).model)
    if setting(model.config, "out_channels", "in_channels") in _PIXEL_CHANNELS:
        return Compression()
    declared = inspect.signature(pipeline_class.__init__).parameters.get("vae") if pipeline_class else None
    vae_class = declared and (*get_args(declared.annotation), declared.annotation)[0]
    if isinstance(vae_class, type) and issubclass(vae_class, nn.Module):
        with weightless():
            compression = compression_of(vae_class())
        if compression.side > 1:  # AutoencoderKL's defaults are a toy's
            return compression
    return (
        USUAL_COMPRESSION._replace(frames=1) if hasattr(model, "down_blocks") or pipeline_class else USUAL_COMPRESSION
    )


def _model_class(name: str, library: str, class_name: Any) -> Any:
    """Return a model class of diffusers, or of one of its pipelines' packages."""
    diffusers = import_extra("diffusers", "diffusion")
    home: Any = diffusers
    if library != "diffusers":
        is_package = library.isidentifier() and importlib.util.find_spec(f"diffusers.pipelines.{library}")
        home = importlib.import_module(f"diffusers.pipelines.{library}") if is_package else None
    if home is None:
        raise ModelError(
            f"{name} is {library}.{class_name}, from neither diffusers nor transformers, and dryfit runs no code from "
            "a repository. Pass the denoiser's folder, or build the model in file.py:factory."
        )
    found = getattr(home, class_name, None) if isinstance(class_name, str) else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ModelError(
            f"{name} has the class {class_name!r}, which is no model of diffusers {diffusers.__version__}. Pass a "
            "model's or a pipeline's folder, upgrade with `pip install --upgrade diffusers`, or use file.py:factory."
        )
    return found


def _load_pipeline(name: str, files: PipelineFiles, building: Building) -> Source:
    pipeline_class = _pipeline_class(files.class_name)
    denoiser_name = next((part for part in DENOISERS if part in files.components), None)
    if denoiser_name is None:
        raise ModelError(f"{name} lists no transformer or unet. Pass the folder of the model to size.")
    parts = {part: _load_component(f"{name}: {part}", each, building) for part, each in files.components.items()}
    pipeline = DiffusionPipeline({part: source.model for part, source in parts.items()}, denoiser_name)
    source = Source(pipeline, partial(pipeline_example, pipeline, call_defaults(pipeline_class)))
    for part in parts.values():
        source.include(part)
    vae = pipeline.autoencoder
    if hasattr(pipeline_class, "upcast_vae") and vae is not None and vae.config.get("force_upcast"):
        earlier, upcast = source.kept_in_fp32, {id(weight) for weight in vae.parameters()}
        source.kept_in_fp32 = lambda dtype: {*earlier(dtype), *(upcast if dtype == torch.float16 else ())}
    source.facts[FROZEN_PARTS_FACT] = list(pipeline.frozen_parts())
    contexts = (context_length(encoder) or MAX_SEQ for encoder in pipeline.text_encoders().values())
    source.facts["context_length"] = max(contexts, default=MAX_SEQ)
    if pipeline_class is None:
        source.warnings.append(
            f"The installed diffusers has no {files.class_name}, so it is taken to run its models as others do"
        )
    return source


def _load_component(name: str, component: Component, building: Building, checkpoint: str | None = None) -> Source:
    if component.library == "transformers":
        from dryfit._capture.sources.huggingface import load_huggingface

        spec = ModelSpec(name, "config", _as_its_class_reads(name, component), headers=component.headers)
        return load_huggingface(spec, building)
    model_class = _model_class(name, component.library, component.class_name)
    with building():
        if checkpoint is not None:
            model = model_class.from_pretrained(checkpoint, use_safetensors=True)
        elif issubclass(model_class, import_extra("diffusers", "diffusion").ModelMixin):
            model = model_class.from_config(dict(component.config))
        else:  # a transformers model of a pipeline's own, such as the safety checker
            from dryfit._capture.sources.huggingface import without_kernel_names

            model = model_class._from_config(model_class.config_class.from_dict(without_kernel_names(component.config)))
    warnings = [*component.headers.warnings(), *_unbuilt_weights(name, model, component)]
    example = partial(model_example, model, Compression(), {})
    return Source(model, example, warnings=warnings, kept_in_fp32=partial(kept_in_fp32, model))


def _as_its_class_reads(name: str, component: Component) -> dict[str, Any]:
    """Return a text or image encoder's config. The index names its class, which may read one tower of the config."""
    import transformers

    config_class = getattr(getattr(transformers, component.class_name, None), "config_class", None)
    if config_class is None:
        raise ModelError(
            f"{name} is a {component.class_name}, which is no model of transformers {transformers.__version__}. "
            "Upgrade with `pip install --upgrade transformers`, or pass the denoiser's folder."
        )
    config = component.config.get(config_class.base_config_key) or component.config
    return {**config, "architectures": [component.class_name], "model_type": config_class.model_type}


def _unbuilt_weights(name: str, model: nn.Module, component: Component) -> list[str]:
    """Warn if the checkpoint holds more than the model does. Names alone cannot tell, since diffusers renames some."""
    own, stored = model.state_dict(), component.headers.tensors
    sizes = {key: tensor.numel for key, tensor in stored.items() if tensor.dtype != "I64"}
    extra = sum(sizes.values()) - sum(tensor.numel() for tensor in own.values())
    if extra <= 0 or "quantization_config" in component.config:
        return []
    keys = [key for key in sizes if key not in own or tuple(own[key].shape) != tuple(stored[key].shape)]
    return [
        f"The checkpoint of {name} holds {extra:,} values more than the {type(model).__name__} that its config "
        f"describes, such as in {', '.join(keys[:3])}. They are not counted"
    ]
